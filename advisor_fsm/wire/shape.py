"""The fields that a content block must have."""

from typing import Any

from .blocks import SERVER_CALLS, is_server_result

_CALL = (("id", str), ("name", str), ("input", dict))
_RESULT = (("tool_use_id", str),)
_FIELDS: dict[str, tuple[tuple[str, type], ...]] = {
    "text": (("text", str),),
    "tool_use": _CALL,
    "tool_result": _RESULT,
    **dict.fromkeys(SERVER_CALLS, _CALL[:2]),
}


def block_fault(block: Any, *, any_input: bool = False) -> tuple[str, str] | None:
    """Where a block is malformed, as a suffix for its path, and what was expected there.

    `any_input` lets a call's input pass, for a caller that can correct it.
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
