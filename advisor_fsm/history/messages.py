"""The messages that would be sent, with their cursor and their encoding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import Factory, define

from ..wire.blocks import Block, Message, blocks_of, reply_start
from ..wire.encoding import encode
from ..wire.frozen import MAX_DEPTH, FrozenDict, copy_fields, freeze
from . import caching, quoting, trimming
from .cursor import Cursor


class Note(FrozenDict):
    """A user message that the library wrote. It is no input, so `rewind` passes over it."""

    __slots__ = ()


def frozen_message(message: Message) -> Any:
    return message if isinstance(message, FrozenDict) else freeze(message, MAX_DEPTH + 1)


@define
class History:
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
        messages = self.messages
        if self.cursor.role == "system" and message["role"] == "user":
            self._insert_before_system(message)
            return
        content = message.get("content")
        if isinstance(content, list) and caching.breakpoints(content):
            self._marked.append(len(messages))
        messages.append(message)
        self.cursor.see_one(message)

    def _insert_before_system(self, message: Message) -> None:
        """No response was kept after the system messages, and they may not precede a user's."""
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
        """The assistant messages at the end, which the next response will merge with."""
        return self.messages[reply_start(self.messages, len(self.messages)) :]

    def since_last_response(self) -> Sequence[Message]:
        """The last assistant message, and those after it."""
        start = max(len(self.messages) - 1, 0)
        while start and self.messages[start]["role"] != "assistant":
            start -= 1
        return self.messages[start:]

    def fit_breakpoints(self, request: Mapping[str, Any]) -> None:
        if not self._marked:
            return
        fitted = caching.fit_messages(request, [self.messages[index] for index in self._marked])
        for index, message in zip(self._marked, fitted, strict=True):
            if message is not self.messages[index]:
                self.messages[index] = frozen_message(message)
                if index < len(self._encoded):
                    self._encoded[index] = encode(message)
        self._marked = [i for i in self._marked if caching.breakpoints(blocks_of(self.messages[i]))]

    def encoded(self) -> list[bytes]:
        """Each message as JSON. None is encoded twice."""
        self._encoded += [encode(each) for each in self.messages[len(self._encoded) :]]
        return self._encoded

    def rough_size(self) -> int:
        """A high estimate of its tokens. No message is measured twice."""
        count, tokens = self._measured
        self._measured = len(self.messages), tokens + trimming.rough_size(self.messages[count:])
        return self._measured[1]

    def quoted(self) -> Sequence[Block]:
        """For a client-side advisor. No message is quoted twice."""
        count, entries = self._quoted
        new = [entry for each in self.messages[count:] for entry in quoting.quoted(each)]
        self._quoted = len(self.messages), (*entries, *new)
        return self._quoted[1]

    copy = copy_fields
