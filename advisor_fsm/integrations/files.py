"""Reading JSON and JSON Lines files, and telling what each value in them is."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from attrs import frozen

from ..conversation import Conversation
from ..errors import AdvisorError
from ..wire.blocks import MAX_MESSAGES, field
from ..wire.responses import EVENTS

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


_PROGRESS_EVERY = 200
_NOT_A_REQUEST = (
    "this is a Claude Code transcript, not a request: Claude Code builds each request anew. "
    "`advisor-fsm usage` reads it."
)
_WHAT_IS_NEEDED = "Give what was sent to Anthropic's Messages API, or what came back from it."
MAX_VALUE_CHARS = 256 * 1024 * 1024
"""The longest JSON value: twice the API's limit on a request. JSON Lines may have any number."""


class Unreadable(AdvisorError):
    """A file or an argument is not what the command takes."""


@frozen
class Document:
    """One JSON value from a file.

    `source` says where it is, for messages. `is_line` says whether it is one line among many.
    """

    source: str
    value: Any
    is_line: bool = False

    def items(self) -> list["Document"]:
        """Return a document for each item of this one, which must hold a list."""
        return [Document(f"{self.source} ({i})", each) for i, each in enumerate(self.value)]

    def conversation(self) -> Conversation:
        """Load the snapshot that this document holds.

        A snapshot leaves out the URLs of its MCP servers. Empty ones do instead, since no command
        sends a request.
        """
        servers = field(self.value, "settings", "params", "mcp_servers")
        if not isinstance(servers, list) or not all(isinstance(each, dict) for each in servers):
            return Conversation.from_dict(self.value)
        return Conversation.from_dict(self.value, mcp_servers=[{"url": ""} | s for s in servers])

    @property
    def kind(self) -> str:
        """What the value is, as `kind_of` names it."""
        return kind_of(self.value)


Report = Callable[[Unreadable], None]


def _raise(error: Unreadable) -> None:
    raise error


def read(path: str, report: Report = _raise) -> Iterator[Document]:
    """Yield each JSON value in a file, or in standard input if `path` is "-".

    Errors go to `report`, which raises them by default. If it returns after a bad line, the other
    lines are still read. A value in another tool's format ends the file.
    """
    name = "<stdin>" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as binary:
            text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]))
            for document in _values(name, text, report):
                if document.kind != TRANSCRIPT and (maker := foreign_format(document.value)):
                    raise Unreadable(f"{name}: this is in the format of {maker}. {_WHAT_IS_NEEDED}")
                yield document
    except (OSError, UnicodeError) as error:
        report(Unreadable(f"{name}: {getattr(error, 'strerror', None) or error}"))
    except Unreadable as error:
        report(error)


def _values(name: str, text: io.TextIOWrapper, report: Report) -> Iterator[Document]:
    """Parse text as server-sent events, one JSON value or JSON Lines.

    The first two lines decide which, so that a long file of lines is never held in memory.
    """
    lines = _numbered_lines(name, text)
    start = list(islice(lines, 2))
    if not start:
        raise Unreadable(f"{name}: the file is empty")
    lines = chain(start, lines)
    number, first = start[0]
    second = start[-1][1]
    first_is_cut = not first.rstrip().endswith(("[", ":", ",")) and second.startswith("{")
    if first.startswith(("event:", "data:", ":", "HTTP/")):
        lines = _event_data(name, lines)
    elif len(start) == 1 or not (_is_json(first) or (first_is_cut and _is_json(second))):
        head = first + "".join("\n" * (at - number - 1) + line for at, line in start[1:])
        rest = text.read(max(0, MAX_VALUE_CHARS + 1 - len(head)))
        yield Document(name, _parse(name, head + rest, number))
        return
    for number, line in lines:
        try:
            yield Document(f"{name}:{number}", _parse(name, line, number), is_line=True)
        except Unreadable as error:
            report(error)


def _event_data(name: str, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yield the data of each server-sent event, after its line number."""
    has_data = False
    for number, line in lines:
        if line.startswith("data:") and line[5:].strip() != "[DONE]":
            has_data = True
            yield number, line[5:]
    if not has_data:
        raise Unreadable(f"{name}: not JSON, and no event of a stream")


def _numbered_lines(name: str, text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, after its number. On a terminal, show the progress."""
    number, shows_progress = 0, sys.stderr.isatty()
    while line := text.readline(MAX_VALUE_CHARS + 1):
        number += 1
        _refuse_if_huge(f"{name}:{number}", line)
        if shows_progress and number % _PROGRESS_EVERY == 0:
            print(f"{number:,} lines read", end="\r", file=sys.stderr, flush=True)
        if not line.isspace():
            yield number, line
    if shows_progress and number >= _PROGRESS_EVERY:
        print(" " * 30, end="\r", file=sys.stderr, flush=True)


def _refuse_if_huge(source: str, text: str) -> None:
    if len(text) > MAX_VALUE_CHARS:
        raise Unreadable(f"{source}: one JSON value is over {MAX_VALUE_CHARS >> 20} MB")


def _is_json(line: str) -> bool:
    try:
        _parse("", line, 1)
    except Unreadable:
        return False
    return True


def _parse(name: str, text: str, first_line: int) -> Any:
    """Parse JSON that starts at `first_line` of a file, or raise `Unreadable` with the place."""
    _refuse_if_huge(name, text)
    try:
        return json.loads(text.rstrip().removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        fault = f"{first_line + error.lineno - 1}:{error.colno}: not JSON: {error.msg}"
    except RecursionError:
        fault = f"{first_line}: the JSON is nested too deeply"
    except MemoryError:
        fault = f"{first_line}: the JSON does not fit in memory"
    except ValueError as error:
        fault = f"{first_line}: not usable JSON: {error}"
    raise Unreadable(f"{name}:{fault}")


def documents(path: str, report: Report = _raise) -> Iterator[Document]:
    """Yield a file's values as `read` does, for the commands that take requests.

    A file of one message a line gives one list of messages. A Claude Code transcript or a
    response's stream is reported as an error, since neither is a request.
    """
    name, messages = "<stdin>" if path == "-" else path, list[Document]()
    for document in read(path, report):
        kind, value = document.kind, document.value
        first = value[0] if kind == "messages" and value else None
        if TRANSCRIPT in (kind, kind_of(first)):
            report(Unreadable(f"{name}: {_NOT_A_REQUEST}"))
            return
        if kind == "stream event":
            report(Unreadable(f"{name}: this is a response's stream, not a request. Try `usage`."))
            return
        if kind not in ("message", "response") or "role" not in value:
            yield document
        elif len(messages) <= MAX_MESSAGES:
            messages.append(document)
    if any(each.kind == "message" for each in messages):
        yield Document(name, [each.value for each in messages])
    else:
        yield from messages[:1]
