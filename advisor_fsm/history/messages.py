"""The messages that would be sent: with their cursor, as bytes, and quoted for an advisor.

A quote has one <entry> element for each block, whatever comes after it. So the quote of a longer
history extends that of a shorter one, and a client-side advisor's prompt can be cached.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from attrs import Factory, define

from ..wire import Block, FrozenDict, Message, Request, blocks
from ..wire.values import MAX_DEPTH, copy_fields, encode, freeze
from . import attachments, cuts
from .content import breakpoints, fit_messages
from .cursor import Cursor

_ATTRIBUTES = ("id", "tool_use_id", "name", "is_error")
_NOT_FOR_READING = ("cache_control", "signature", "encrypted_content", "encrypted_index")
_NOT_TEXT = ("base64", "url", "file")
"""The kinds of source that cannot be quoted, and so follow their entry as blocks of their own."""


def quoted_head(request: Request) -> list[Block]:
    """Quote the request's system prompt and tools for a client-side advisor."""
    tools = [{"type": "tool_definition", "tool": tool} for tool in request.get("tools", ())]
    return quoted({"role": "system", "content": [*blocks.as_blocks(request.get("system")), *tools]})


def quoted(message: Message) -> list[Block]:
    """Quote a message for a client-side advisor, as one entry for each block.

    Thinking is omitted, because a later edit may leave it out and so change the quote.
    """
    speaker, entries = "executor" if message["role"] == "assistant" else message["role"], []
    for block in blocks.blocks_of(message):
        if block["type"] in blocks.THINKING:
            continue
        # With no "<" left in it, no text can close the entry or open another.
        said = _said(block).replace("&", "&amp;").replace("<", "&lt;")
        entries.append(blocks.text_block(f"{_opening(speaker, block)}>\n{said}\n</entry>\n"))
        for each in attachments.attachments_in([block]):
            if blocks.field(each, "source", "type") in _NOT_TEXT:
                entries.append({"type": each["type"], "source": each["source"]})
    return list(map(freeze, entries))


def index_of_result(entries: list[Block], call_id: str) -> int | None:
    """Find the newest entry that quotes the result of this call."""
    opening = _opening("user", {"type": "tool_result", "tool_use_id": call_id})
    newest_first = reversed(range(len(entries)))
    return next((i for i in newest_first if entries[i].get("text", "").startswith(opening)), None)


def _opening(speaker: str, block: Block) -> str:
    """Return the opening tag of a block's entry, without its final ">"."""
    named = {"from": "tool" if block["type"] == "tool_result" else speaker, "type": block["type"]}
    named |= {name: block[name] for name in _ATTRIBUTES if block.get(name)}
    return "<entry " + " ".join(f'{name}="{escape(str(value))}"' for name, value in named.items())


def _said(block: Block) -> str:
    """Return the text that stands for a block in its entry."""
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] == "tool_result":
        return "\n".join(map(_said, blocks.blocks_of(block)))
    if "input" in block:
        return json.dumps(block["input"], ensure_ascii=False)
    return json.dumps(_readable(block), ensure_ascii=False)


def _readable(value: Any) -> Any:
    """Copy data without what an advisor cannot read: signatures, ciphertext and base64."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    left_out = (*_NOT_FOR_READING, "data") if value.get("type") == "base64" else _NOT_FOR_READING
    kept = blocks.without(value, *left_out)
    # A schema may have a property of any name.
    return {key: item if key == "input_schema" else _readable(item) for key, item in kept.items()}


class Note(FrozenDict):
    """A user message that the library wrote. It is no input, so `rewind` passes over it."""

    __slots__ = ()


def frozen_message(message: Message) -> Any:
    """Return a read-only copy of a message, or the message itself if it is one already."""
    return message if isinstance(message, FrozenDict) else freeze(message, MAX_DEPTH + 1)


@define
class History:
    """The messages that would be sent, with all that is derived from them kept up to date."""

    messages: list[Message] = Factory(list)
    cursor: Cursor = Factory(Cursor)
    _marked: list[int] = Factory(list)
    """The indexes of the messages that hold cache breakpoints."""
    _encoded: list[bytes] = Factory(list)
    _measured: tuple[int, int] = (0, 0)
    """How many messages have been measured, and their tokens."""
    _quoted: tuple[int, Sequence[Block]] = (0, ())
    """How many messages have been quoted, and their entries."""

    @classmethod
    def of(cls, messages: Iterable[Message]) -> "History":
        """Start from these messages, as after an edit. Only this reads a whole history."""
        history = cls()
        for message in messages:
            history.append(frozen_message(message))
        return history

    def append(self, message: Message) -> None:
        """Add a message at the end. A user's goes before any system messages that are there."""
        messages = self.messages
        if self.cursor.role == "system" and message["role"] == "user":
            self._insert_before_system(message)
            return
        content = message.get("content")
        if isinstance(content, list) and breakpoints(content):
            self._marked.append(len(messages))
        messages.append(message)
        self.cursor.see_one(message)

    def _insert_before_system(self, message: Message) -> None:
        """Put a user message before the system messages that end the history.

        No response was kept after them, and the API refuses them directly before a user message.
        """
        start = len(self.messages)
        while self.messages[start - 1]["role"] == "system":
            start -= 1
        moved = self.messages[start:]
        del self.messages[start:], self._encoded[start:]
        self._marked = [index for index in self._marked if index < start]
        self.cursor.role, self._measured, self._quoted = "", (0, 0), (0, ())
        for each in (message, *moved):
            self.append(each)

    def last_run(self) -> Sequence[Message]:
        """Return the assistant messages at the end, which the next response will merge with."""
        return self.messages[blocks.reply_start(self.messages, len(self.messages)) :]

    def since_last_response(self) -> Sequence[Message]:
        """Return the last assistant message and those after it, or all if there is none."""
        after = blocks.after_last(self.messages, "assistant", len(self.messages))
        return self.messages[max(after - 1, 0) :]

    def fit_breakpoints(self, request: Mapping[str, Any]) -> None:
        """Remove the oldest cache breakpoints that do not fit beside the request's own."""
        if not self._marked:
            return
        fitted = fit_messages(request, [self.messages[index] for index in self._marked])
        for index, message in zip(self._marked, fitted, strict=True):
            if message is not self.messages[index]:
                self.messages[index] = frozen_message(message)
                if index < len(self._encoded):
                    self._encoded[index] = encode(message)
        self._marked = [i for i in self._marked if breakpoints(blocks.blocks_of(self.messages[i]))]

    def encoded(self) -> list[bytes]:
        """Return each message as JSON. None is encoded twice."""
        self._encoded += [encode(each) for each in self.messages[len(self._encoded) :]]
        return self._encoded

    def rough_size(self) -> int:
        """Return a high estimate of its tokens. No message is measured twice."""
        count, tokens = self._measured
        self._measured = len(self.messages), tokens + cuts.rough_size(self.messages[count:])
        return self._measured[1]

    def quoted(self) -> Sequence[Block]:
        """Return the messages as quoted for a client-side advisor. None is quoted twice."""
        count, entries = self._quoted
        new = [entry for each in self.messages[count:] for entry in quoted(each)]
        self._quoted = len(self.messages), (*entries, *new)
        return self._quoted[1]

    copy = copy_fields
