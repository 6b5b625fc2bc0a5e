"""A history as quoted context, for a client-side advisor to read.

Each block becomes one <entry> element, whatever comes after it. So the quote of a longer history
extends that of a shorter one, and the advisor's prompt can be cached.
"""

import json
from html import escape
from typing import Any

from ..wire import blocks
from ..wire.blocks import Block, Message, Request, blocks_of, field, text_block
from ..wire.frozen import freeze
from .attachments import attachments_in

_ATTRIBUTES = ("id", "tool_use_id", "name", "is_error")
_NOT_FOR_READING = ("cache_control", "signature", "encrypted_content", "encrypted_index")
_NOT_TEXT = ("base64", "url", "file")
"""The kinds of source that cannot be quoted, and so follow their entry as blocks of their own."""


def quoted_head(request: Request) -> list[Block]:
    tools = [{"type": "tool_definition", "tool": tool} for tool in request.get("tools", ())]
    return quoted({"role": "system", "content": [*blocks.as_blocks(request.get("system")), *tools]})


def quoted(message: Message) -> list[Block]:
    """Without thinking, which an edit may leave out later."""
    speaker, entries = "executor" if message["role"] == "assistant" else message["role"], []
    for block in blocks_of(message):
        if block["type"] in blocks.THINKING:
            continue
        # With no "<" left in it, no text can close the entry or open another.
        said = _said(block).replace("&", "&amp;").replace("<", "&lt;")
        entries.append(text_block(f"{_opening(speaker, block)}>\n{said}\n</entry>\n"))
        entries += [
            {"type": each["type"], "source": each["source"]}
            for each in attachments_in([block])
            if field(each, "source", "type") in _NOT_TEXT
        ]
    return list(map(freeze, entries))


def index_of_result(entries: list[Block], call_id: str) -> int | None:
    opening = _opening("user", {"type": "tool_result", "tool_use_id": call_id})
    newest_first = reversed(range(len(entries)))
    return next((i for i in newest_first if entries[i].get("text", "").startswith(opening)), None)


def _opening(speaker: str, block: Block) -> str:
    named = {"from": "tool" if block["type"] == "tool_result" else speaker, "type": block["type"]}
    named |= {name: block[name] for name in _ATTRIBUTES if block.get(name)}
    return "<entry " + " ".join(f'{name}="{escape(str(value))}"' for name, value in named.items())


def _said(block: Block) -> str:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] == "tool_result":
        return "\n".join(map(_said, blocks_of(block)))
    if "input" in block:
        return json.dumps(block["input"], ensure_ascii=False)
    return json.dumps(_readable(block), ensure_ascii=False)


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    left_out = (*_NOT_FOR_READING, "data") if value.get("type") == "base64" else _NOT_FOR_READING
    # A schema may have a property of any name.
    return {
        key: item if key == "input_schema" else _readable(item)
        for key, item in value.items()
        if key not in left_out
    }
