"""Messages and content blocks, which stay plain JSON data: their names and their shapes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

Block = dict[str, Any]
Message = dict[str, Any]
Request = dict[str, Any]
Params = Mapping[str, Any]
At = tuple[int, int]
"""The index of a message, and of a block in it."""

ADVISOR = "advisor"
ADVISOR_TYPE = "advisor_20260301"
ADVISOR_RESULT = "advisor_tool_result"

ADVISOR_BETA = "advisor-tool-2026-03-01"
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
THRESHOLD_BETA, ON_DEMAND_BETA = "compact-2026-01-12", "compact-2026-09-04"
"""The betas of the two kinds of compaction."""
BETAS = (ADVISOR_BETA, TOOL_CHANGES_BETA, INLINE_TOOLS_BETA, BINDING_BETA, ON_DEMAND_BETA)

THINKING = frozenset({"thinking", "redacted_thinking"})
SERVER_CALLS = frozenset({"server_tool_use", "mcp_tool_use"})
CALLS = SERVER_CALLS | {"tool_use"}
TOOL_CHANGES = frozenset({"tool_addition", "tool_removal"})
REPLACED = THINKING | {"connector_text", "tool_use"}
"""The types of block that must not be sent back from an attempt that a fallback model replaced."""
ID_PATTERNS = {
    "tool_use": re.compile(r"[a-zA-Z0-9_-]+"),
    "server_tool_use": re.compile(r"srvtoolu_[a-zA-Z0-9_]+"),
}

MAX_BREAKPOINTS = 4
MAX_MESSAGES = 100_000
API_VERSION = "2026-10-21"
"""The API version that the SDK sends. It no longer has the parameters in `SAMPLING`."""
SAMPLING = ("temperature", "top_p", "top_k")
TRANSPORT = ("extra_headers", "extra_query", "timeout")
AS_HEADERS = {
    "user_profile_id": "anthropic-user-profile-id",
    "workspace_id": "anthropic-workspace-id",
}
OUTSIDE_THE_BODY = ("betas", "extra_body", *AS_HEADERS, *TRANSPORT)
COMPACT_EDIT = "compact_20260112"

_CALL = (("id", str), ("name", str), ("input", dict))
_RESULT = (("tool_use_id", str),)
_Shape = tuple[tuple[str, type], ...]
_FIELDS: dict[str, _Shape] = {"text": (("text", str),), "tool_use": _CALL, "tool_result": _RESULT}
_FIELDS |= dict.fromkeys(SERVER_CALLS, _CALL[:2])
"""For each type of block, the fields that it must have, with their types."""


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def user_message(content: str | Sequence[Block]) -> Message:
    return {"role": "user", "content": content}


def error_result(call_id: str, text: str) -> Block:
    """Make the result that tells the model that its tool call failed."""
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": True}


def tool_change(kind: str, name: str) -> Block:
    """Make a `tool_addition` or `tool_removal` block, which switches a declared tool."""
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def as_blocks(content: Any) -> Sequence[Block]:
    """Return content as blocks. The API also takes a string, which stands for one text block."""
    if isinstance(content, str):
        return [text_block(content)] if content else []
    return content or []


def blocks_of(message: Message) -> Sequence[Block]:
    return as_blocks(message.get("content"))


def all_blocks(messages: Iterable[Message]) -> Iterator[Block]:
    return (block for message in messages for block in blocks_of(message))


def runs(messages: Iterable[Message]) -> Iterator[tuple[str, list[Message]]]:
    """Group neighbouring messages of one role, with that role. The API merges each such run."""
    return ((role, list(run)) for role, run in groupby(messages, lambda each: each["role"]))


def run_numbers(messages: Iterable[Message]) -> list[int]:
    """Return, for each message, the number of the run that it belongs to."""
    return [number for number, (_, run) in enumerate(runs(messages)) for _ in run]


def reply_start(messages: Sequence[Message], end: int) -> int:
    """Return the index at which the assistant messages that lead up to `end` begin."""
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return end


def after_last(messages: Sequence[Message], role: str, end: int) -> int:
    """Return the index after the last message of this role before `end`, or 0 if none is."""
    while end and messages[end - 1]["role"] != role:
        end -= 1
    return end


def as_message(message: Message) -> Message:
    """Reduce a whole response to its role and content. A plain message stays as it is."""
    whole_response = message.get("type") == "message"
    return {"role": message["role"], "content": message["content"]} if whole_response else message


def field(value: Any, *path: str) -> Any:
    """Return the value at a path of keys, or None where the data has another shape."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_list(value: Any) -> Sequence[Any]:
    """Return a list or a tuple as it is, and an empty one for any other value."""
    return value if isinstance(value, (list, tuple)) else ()


def without(data: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Return a shallow copy that lacks these keys."""
    return {key: value for key, value in data.items() if key not in keys}


def is_server_result(block: Block) -> bool:
    """Whether this is the result of a tool that the server ran, such as the advisor."""
    kind: str = block["type"]
    return kind.endswith("_tool_result")


def is_advisor_call(block: Block) -> bool:
    return bool(block["type"] == "server_tool_use" and block.get("name") == ADVISOR)


def is_advisor_block(block: Block) -> bool:
    """Whether this is a call of the server's advisor, or its result."""
    kind = block["type"]
    return bool(kind == ADVISOR_RESULT or (kind == "server_tool_use" and is_advisor_call(block)))


def server_id_of(block: Block) -> str | None:
    """Return the block's server id: the unique string that the server put in it, if any."""
    if (kind := block["type"]) == "text":
        return None
    mark = block.get("id") or block.get("tool_use_id") or block.get("signature")
    if not mark and kind in ("redacted_thinking", "compaction"):
        mark = block.get("data") or block.get("content")
    return mark if isinstance(mark, str) else None


def is_advisor_tool(tool: Any) -> bool:
    kind = field(tool, "type")
    return isinstance(kind, str) and kind.startswith("advisor_")


def advisor_in(tools: Iterable[Any] | None) -> Block | None:
    """Return the definition of the server's advisor among these tools, if there is one."""
    return next(filter(is_advisor_tool, tools or ()), None)


def is_wait_tool(tool: Block) -> bool:
    """Whether this tool opts in to async tools, where one call has several results."""
    kind = tool.get("type")
    return isinstance(kind, str) and kind.startswith("wait_")


def resumes(block: Block) -> bool:
    """Whether this block makes a final assistant message a paused reply, and not a prefill."""
    kind: str = block["type"]
    return kind in SERVER_CALLS or kind == "compaction" or is_server_result(block)


def is_advice(block: Block) -> bool:
    """Whether this is a consultation's result, other than an error."""
    content = block.get("content")
    is_error = isinstance(content, dict) and content.get("type") == "advisor_tool_result_error"
    return not is_error and block["type"] == ADVISOR_RESULT


def is_declined(result: Block) -> bool:
    """Whether the advisor refused. That is billed like advice, but its text is none."""
    return bool(field(result, "content", "stop_reason") == "refusal")


def has_compact_edit(request: Params) -> bool:
    """Whether the request asks the server to compact the history at a threshold."""
    edits = as_list(field(request, "context_management", "edits"))
    return any(str(field(edit, "type")).startswith("compact_") for edit in edits)


def is_blank(block: Block) -> bool:
    return bool(block["type"] == "text" and not block["text"].strip())


def is_all_text(result: Block) -> bool:
    return all(part["type"] == "text" for part in blocks_of(result))


def is_programmatic(call: Block) -> bool:
    """Whether a tool call was made by code that the server ran, and not by the model."""
    return field(call, "caller", "type") not in (None, "direct")


def is_directive(message: Message) -> bool:
    """Whether this is a system message that only sets effort, and so may go anywhere."""
    return message["role"] == "system" and not message.get("content") and "output_config" in message


def starts_turn(message: Message) -> bool:
    """Whether this is a user message with more than tool results, which begins a turn."""
    return message["role"] == "user" and any(b["type"] != "tool_result" for b in blocks_of(message))


def changed_tool(change: Block) -> tuple[str | None, Block | None]:
    """Return the name that a tool change refers to, and its definition if it brings one."""
    definition = field(change, "tool", "definition")
    if isinstance(definition, dict):
        name = definition.get("name")
        return (name, definition) if isinstance(name, str) else (None, None)
    name = field(change, "tool", "name")
    by_name = field(change, "tool", "type") == "tool_reference" and isinstance(name, str)
    return (name if by_name else None), None


def tool_changes_in(block: Block) -> list[Block]:
    """Return the block if it is a tool change, or those that a compaction carries over."""
    carried = as_list(block.get("tool_changes")) if block["type"] == "compaction" else [block]
    return [each for each in carried if field(each, "type") in ("tool_addition", "tool_removal")]


def references(block: Block) -> list[str]:
    """Return the names of the deferred tools that a result has loaded."""
    content = block.get("content")
    found = content.get("tool_references") if isinstance(content, dict) else content
    if not isinstance(found, list | tuple):
        return []
    names = (field(part, "tool_name") for part in found if field(part, "type") == "tool_reference")
    return [name for name in names if isinstance(name, str)]


def tool_names(request: Mapping[str, Any], inline: Iterable[Block] = ()) -> set[str] | None:
    """Return the declared tools' names, or None if a toolset brings names that are hidden."""
    names = [tool.get("name") for tool in (*request.get("tools", ()), *inline)]
    return {str(name) for name in names} if all(names) and not request.get("mcp_servers") else None


def drops_invalid_thinking(request: Mapping[str, Any]) -> bool:
    """Whether the request tells the server to drop thinking that an edit has voided."""
    behavior = field(request, "thinking", "block_binding", "prefix_mismatch_behavior")
    return bool(behavior == "drop_block")


def token_of(request: Params) -> Any:
    """Return the token, if any, by which a request continues a cut-off or refused reply."""
    return request.get("fallback_credit_token") or field(request, "resumption", "token")


def container_of(request: Params) -> str | None:
    """Return the id of the code execution container that a request goes on in, if any."""
    found = field(request, "container", "id") or request.get("container")
    return found if isinstance(found, str) else None


def continues_thread(request: Params) -> bool:
    """Whether the server holds the history, so that the request has only its new messages."""
    return bool(field(request, "thread", "type") == "continue")


def split_betas(header: str) -> list[str]:
    """Split the value of an `anthropic-beta` header into its names."""
    return [beta for part in header.split(",") if (beta := part.strip())]


def with_betas(request: Request, *betas: str) -> Request:
    """Return the request with those of the `betas` added that it lacks."""
    own = request.get("betas", ())
    missing = [beta for beta in dict.fromkeys(betas) if beta not in own]
    return {**request, "betas": [*own, *missing]} if missing else request


def without_beta(request: Request, beta: str) -> Request:
    """Return the request without this beta, even where one string lists several."""
    if "betas" not in request:
        return request
    return {**request, "betas": [b for b in split_betas(",".join(request["betas"])) if b != beta]}


def block_fault(block: Any, *, any_input: bool = False) -> tuple[str, str] | None:
    """Find where a block is malformed. Return a suffix for its path, and what was expected.

    `any_input` lets a call's input be of any type, for a caller that can repair it.
    """
    if not isinstance(block, dict):
        return "", "a content block, which is an object"
    kind = block.get("type")
    if not isinstance(kind, str):
        return ".type", "a block type, which is a string"
    for name, expected in _FIELDS.get(kind) or (_RESULT if is_server_result(block) else ()):
        is_right = isinstance(block.get(name), expected)
        if not (is_right or (any_input and name == "input" and name in block)):
            return f".{name}", "a string" if expected is str else "an object"
    content = block.get("content") if kind == "tool_result" else None
    if content is None or isinstance(content, str):
        return None
    if not isinstance(content, list | tuple):
        return ".content", "a string or a list of blocks"
    for index, part in enumerate(content):
        nested = isinstance(part, dict) and part.get("type") == "tool_result"
        if fault := ("", "content, not a result") if nested else block_fault(part):
            return f".content.{index}{fault[0]}", fault[1]
    return None
