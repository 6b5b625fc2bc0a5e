"""Telling what a JSON value is, in the API's formats and in those of other tools."""

import re
from typing import Any

from ...wire.blocks import field
from ...wire.stream import EVENTS

TRANSCRIPT = "line of a Claude Code transcript"
_CLAUDE_CODE_KEYS = {"sessionId", "session_id", "parentUuid", "leafUuid", "snapshot", "modelUsage"}
_OPENAI_PARTS = ("image_url", "input_text", "output_text", "input_image", "function_call")
_OPENAI_MODEL = r"(openai/)?(gpt-|chatgpt|o\d)"
_LANGCHAIN_TYPES = ("human", "ai", "AIMessageChunk", "constructor")


def kind_of(value: Any) -> str:
    """Name what a JSON value is, such as "request" or "snapshot", judging by its keys."""
    if isinstance(value, list):
        first = value[0] if value else None
        is_request = field(first, "messages") or field(first, "params")
        return "list of requests" if is_request else "messages"
    keys, kind = value.keys() if isinstance(value, dict) else set(), field(value, "type")
    if "format" in keys and "transcript" in keys:
        return "snapshot"
    if "custom_id" in keys:
        return "batch result" if "result" in keys else "batch entry"
    if isinstance(field(value, "requests"), list):
        return "batch"
    if kind == "error":
        return "error"
    wraps_message = kind in ("user", "assistant") and "message" in keys
    if wraps_message or (isinstance(kind, str) and not _CLAUDE_CODE_KEYS.isdisjoint(keys)):
        return TRANSCRIPT
    if kind in (*EVENTS, "ping"):
        return "stream event"
    if "usage" in keys or "stop_reason" in keys:
        return "response"
    if "role" in keys:
        return "message"
    return "request" if "messages" in keys or "model" in keys else "other value"


def foreign_format(value: Any) -> str | None:
    """Name the other tool whose history, request or response this plainly is, or return None."""
    messages = value if isinstance(value, list) else field(value, "messages")
    parts = [value, *(messages if isinstance(messages, list) else ())]
    return next(filter(None, (_maker_of(each) for each in parts if isinstance(each, dict))), None)


def _maker_of(value: dict[str, Any]) -> str | None:
    """Name the other tool whose typical keys this one object has, or return None."""
    content, tools = value.get("content"), value.get("tools")
    content = content if isinstance(content, list) else ()
    types = [field(each, "type") for each in (value, *content)]
    if value.get("kind") in ("request", "response") and "parts" in value:
        return "pydantic-ai"
    if types[0] in _LANGCHAIN_TYPES or "additional_kwargs" in value:
        return "LangChain"
    if value.keys() & {"candidates", "contents", "usageMetadata"} or value.get("role") == "model":
        return "Gemini"
    if "tool-call" in types or "tool-result" in types or value.keys() >= {"role", "parts"}:
        return "the Vercel AI SDK"
    untyped = (block for block in content if isinstance(block, dict) and "type" not in block)
    has_converse_block = any(block.keys() & {"text", "toolUse", "toolResult"} for block in untyped)
    has_converse_key = "inferenceConfig" in value or field(value, "usage", "inputTokens")
    if has_converse_key or (has_converse_block and not any(types[1:])):
        return "Bedrock Converse"
    signs = (
        str(value.get("object")).startswith(("chat.completion", "response")),
        "choices" in value or value.get("tool_calls") or value.keys() >= {"model", "input"},
        value.get("role") in ("tool", "function", "developer"),
        re.match(_OPENAI_MODEL, str(value.get("model"))) and _starts_with_system(value),
        any(kind in _OPENAI_PARTS for kind in types),
        isinstance(tools, list) and any(field(tool, "type") == "function" for tool in tools),
        field(value, "usage", "prompt_tokens") and not field(value, "usage", "input_tokens"),
    )
    return "OpenAI" if any(signs) else None


def _starts_with_system(request: dict[str, Any]) -> bool:
    """Return whether the first message has the role `system`, as is usual in OpenAI's format.

    An OpenAI model id alone proves nothing, since gateways serve any model in Anthropic's format.
    """
    messages = request.get("messages")
    return isinstance(messages, list) and any(field(m, "role") == "system" for m in messages[:1])
