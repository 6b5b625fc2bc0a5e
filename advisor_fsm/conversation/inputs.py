"""Private copies of what the host passes in, refused here if the API would refuse them."""

from typing import Any

from .. import prompts
from ..errors import InvalidInput
from ..history import edits
from ..history.pairing import owner_of
from ..wire.blocks import Block, Message, as_blocks, is_all_text, is_blank, is_programmatic
from ..wire.frozen import MAX_DEPTH, FrozenDict, FrozenList, freeze
from ..wire.shape import block_fault


def _content(content: Any, what: str) -> Any:
    if isinstance(content, str):
        _refuse_surrogates(content, what)
        return content
    if not isinstance(content, list | tuple):
        found = type(content).__name__
        raise InvalidInput(f"{what} must be a string or a list of blocks, not {found}.")
    blocks = freeze(content, MAX_DEPTH - 2)
    for index, block in enumerate(blocks):
        if fault := block_fault(block):
            raise InvalidInput(f"{what} is malformed: at {index}{fault[0]}, expected {fault[1]}.")
        if block["type"] == "text":
            _refuse_surrogates(block["text"], what)
        if owner_of(block) or "parsed_output" in block:
            kind = "parsed_output" if "parsed_output" in block else block["type"]
            raise InvalidInput(f"{what} cannot hold {kind!r}. Results go to add_tool_result.")
    return FrozenList(filter(edits.without_empty_text, blocks))


def _refuse_surrogates(text: str, what: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{what} is not text: a lone surrogate at {error.start}.") from None


def user_input(content: Any) -> Message:
    content = _content(content, "User input")
    if all(map(is_blank, as_blocks(content))):
        raise InvalidInput("User input is empty or only whitespace, which the API refuses.")
    return FrozenDict(role="user", content=content)


def tool_result(call: Block, content: Any, is_error: bool) -> Block:
    content = _content(content, "A tool result") or (prompts.FAILED if is_error else "")
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
    if type(content) is not str and is_programmatic(call) and not is_all_text(result):
        raise InvalidInput(f"Code made the call {call['id']!r}: its result must be text.")
    if is_error:
        result["is_error"] = True
    if call.get("toolset_name"):
        result["toolset_name"] = call["toolset_name"]
    return FrozenDict(result)


def nonblank(text: Any, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text that is not blank.")
    return text
