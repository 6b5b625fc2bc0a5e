"""The slow path of `check`: find wrong shapes, and turn SDK objects into data."""

from typing import Any

from ..wire.blocks import Block, Message
from ..wire.frozen import as_data
from ..wire.shape import block_fault
from .catalog import Findings

ROLES = ("user", "assistant", "system")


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
    if fault := block_fault(block, any_input=True):
        found.add("shape", path + fault[0], fault[1])
        return _STAND_IN
    return dict(block)
