"""Private copies of what the host passes in. What the API would refuse is corrected or refused."""

from typing import Any

from ..errors import InvalidInput
from ..history import edits
from ..history.attachments import attachments_in, map_attachments, relabelled
from ..history.content import (
    corrected,
    mixes_references,
    paths_to_surrogates,
    without_citations,
    without_stray_fields,
)
from ..history.pairing import owner_of
from ..wire.blocks import (
    Block,
    Message,
    as_blocks,
    is_all_text,
    is_blank,
    is_programmatic,
    user_message,
)
from ..wire.frozen import MAX_DEPTH, FrozenDict, freeze
from ..wire.media import data_of
from ..wire.shape import block_fault
from .settings import Settings


def _content(content: Any, what: str, settings: Settings) -> Any:
    if isinstance(content, str):
        return content if content.isascii() else _whole(content, what)
    if not isinstance(content, list | tuple):
        found = type(content).__name__
        raise InvalidInput(f"{what} must be a string or a list of blocks, not {found}.")
    blocks = _whole(freeze(content, MAX_DEPTH - 2), what)
    for index, block in enumerate(blocks):
        if fault := block_fault(block):
            raise InvalidInput(f"{what} is malformed: at {index}{fault[0]}, expected {fault[1]}.")
        if owner_of(block) or "parsed_output" in block:
            kind = "parsed_output" if "parsed_output" in block else block["type"]
            raise InvalidInput(f"{what} cannot hold {kind!r}. Results go to add_tool_result.")
    messages = without_stray_fields([user_message(list(map(without_citations, blocks)))])
    blocks = map_attachments(messages, relabelled)[0]["content"]
    for block in attachments_in(blocks):
        if block["type"] == "image" and (why := settings.limits.why_never(block)):
            raise InvalidInput(f"{what} cannot be sent: an image {why}.")
        if len(data_of(block) or "") > settings.limits.request_bytes:
            raise InvalidInput(
                f"{what} cannot be sent: a document is larger than a request may be."
            )
    return freeze(list(filter(edits.without_empty_text, blocks)))


def _whole(value: Any, what: str) -> Any:
    for path in paths_to_surrogates(value):
        raise InvalidInput(f"{what} is not text: it has a lone surrogate{path and ' at '}{path}.")
    return value


def user_input(content: Any, settings: Settings) -> Message:
    content = _content(content, "User input", settings)
    if all(map(is_blank, as_blocks(content))):
        raise InvalidInput("User input is empty or only whitespace, which the API refuses.")
    return FrozenDict(role="user", content=content)


def tool_result(call: Block, content: Any, is_error: bool, settings: Settings) -> Block:
    content = _content(content, "A tool result", settings) or ""
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
    if type(content) is not str and is_programmatic(call) and not is_all_text(result):
        raise InvalidInput(f"Code made the call {call['id']!r}: its result must be text.")
    if type(content) is not str and mixes_references(result):
        raise InvalidInput("A tool result that holds a tool_reference can hold nothing else.")
    if is_error:
        result = dict(freeze(corrected(result | {"is_error": True})))
    if call.get("toolset_name"):
        result["toolset_name"] = call["toolset_name"]
    return FrozenDict(result)


def nonblank(text: Any, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text that is not blank.")
    return str(_whole(text, what))
