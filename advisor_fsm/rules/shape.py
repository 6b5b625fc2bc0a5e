"""The slow path of `check`: find wrong shapes, and turn SDK objects into data."""

from typing import Any

from ..blocks import SERVER_CALLS, Block, Message, is_server_result
from ..frozen import as_data
from .catalog import Findings

ROLES = ("user", "assistant", "system")
_CALL = (("id", str), ("name", str), ("input", dict))
_FIELDS: dict[str, tuple[tuple[str, type], ...]] = {
    "text": (("text", str),),
    "tool_use": _CALL,
    **dict.fromkeys(SERVER_CALLS, _CALL[:2]),
}


def block_fault(block: Any) -> tuple[str, str] | None:
    """Where a block is malformed, as a suffix for its path, and what was expected there."""
    if not isinstance(block, dict):
        return "", "a content block, which is an object"
    kind = block.get("type")
    if not isinstance(kind, str):
        return ".type", "a block type, which is a string"
    is_result = kind == "tool_result" or is_server_result(block)
    for name, expected in (("tool_use_id", str),) if is_result else _FIELDS.get(kind, ()):
        if not isinstance(block.get(name), expected):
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


def well_formed(messages: Any, found: Findings) -> list[Message]:
    """The messages as plain data, with a stand-in at the index of each malformed part."""
    return [_message(each, f"messages.{index}", found) for index, each in enumerate(messages)]


_STAND_IN = {"type": "malformed"}


def _message(message: Any, path: str, found: Findings) -> Message:
    message = as_data(message)
    if not isinstance(message, dict):
        found.add("shape", path, "a message, which is an object")
    elif message.get("role") not in ROLES:
        found.add("shape", f"{path}.role", "user, assistant or system")
    else:
        content = message.get("content", "" if message["role"] == "system" else None)
        if isinstance(content, str):
            return {**message, "content": str.__str__(content)}
        if isinstance(content, list | tuple):
            blocks = [_block(b, f"{path}.content.{at}", found) for at, b in enumerate(content)]
            return {**message, "content": blocks}
        found.add("shape", f"{path}.content", "a string or a list of blocks")
        return {**message, "content": [_STAND_IN]}
    return {"role": "system", "output_config": {}}


def _block(block: Any, path: str, found: Findings) -> Block:
    block = as_data(block)
    if isinstance(block, dict) and isinstance(block.get("content"), list | tuple):
        block = {**block, "content": [as_data(part) for part in block["content"]]}
    if fault := block_fault(block):
        found.add("shape", path + fault[0], fault[1])
        return _STAND_IN
    return dict(block)
