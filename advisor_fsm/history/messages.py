"""The messages that would be sent, and what follows from them, kept up one message at a time."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from attrs import Factory, define, evolve, field

from ..wire.blocks import (
    ADVISOR,
    SERVER_CALLS,
    TOOL_CHANGES,
    Block,
    Message,
    blocks_of,
    changed_tool,
    is_advice,
    is_advisor_block,
    is_advisor_call,
    is_directive,
    is_server_result,
    references,
    reply_start,
    tool_changes_in,
)
from ..wire.frozen import MAX_DEPTH, FrozenDict, freeze
from . import caching

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Note(FrozenDict):
    """A user message that the library wrote. It is no input, so `rewind` passes over it."""

    __slots__ = ()


def frozen_message(message: Message) -> Message:
    frozen: Message = message if isinstance(message, FrozenDict) else freeze(message, MAX_DEPTH + 1)
    return frozen


@define
class Cursor:
    """What the server would know after reading the messages so far."""

    role: str = ""
    open_calls: dict[str, Block] = Factory(dict)
    owed: dict[str, Block] = Factory(dict)
    used: int = 0
    """The advice in this turn. Where readings differ it is the lowest, which is the safe one."""
    advice_ids: list[str] = Factory(list)
    resumes: bool = False
    """Whether the last assistant message would pass for a paused one."""
    run_ids: set[str] = Factory(set)
    offered: dict[str, bool | None] = Factory(dict)
    """Each tool that was switched on or off. None where a compaction may have undone that."""
    inline_tools: dict[str, Block] = Factory(dict)
    instructions: list[str] = Factory(list)
    referenced: set[str] = Factory(set)
    has_advisor_blocks: bool = False
    has_system: bool = False
    revision: int = 0
    """Goes up whenever something happens that the declared tools must answer to."""

    def see(self, message: Message) -> None:
        role, content = message["role"], message.get("content")
        if role == "assistant":
            if self.role != role:
                self.role, self.resumes = role, False
                self.run_ids.clear()
            for block in () if isinstance(content, str) else content or ():
                if block["type"] == "tool_use":
                    self.owed[block["id"]] = block
                elif block["type"] != "text":
                    self._see_server_block(block)
        elif role == "user":
            self.role = role
            if isinstance(content, str):
                self.used = 0
                return
            for block in content or ():
                if block["type"] != "tool_result":
                    self.used = 0
                    continue
                self.owed.pop(block["tool_use_id"], None)
                if type(block.get("content")) is not str:
                    self._see_references(references(block))
        else:
            self._see_system(message)

    def _see_server_block(self, block: Block) -> None:
        kind = block["type"]
        if kind in SERVER_CALLS:
            self.open_calls[block["id"]] = block
            self.run_ids.add(block["id"])
            self.resumes = True
        elif is_server_result(block):
            self.open_calls.pop(block["tool_use_id"], None)
            if is_advice(block):
                self.used += 1
                self.advice_ids.append(block["tool_use_id"])
            self.resumes = True
            if kind == "tool_search_tool_result":
                self._see_references(references(block))
        elif kind == "compaction":
            self.resumes = True
            if block.get("content"):
                self.used, self.offered = 0, dict.fromkeys(self.offered)
                self.instructions.clear()
                self.revision += 1
                for change in tool_changes_in(block):
                    self._see_tool_change(change)
        if not self.has_advisor_blocks and is_advisor_block(block):
            self.has_advisor_blocks = True
            self.revision += 1

    def _see_references(self, names: list[str]) -> None:
        if not self.referenced.issuperset(names):
            self.referenced.update(names)
            self.revision += 1

    def _see_system(self, message: Message) -> None:
        self.has_system, self.used = True, 0
        self.revision += 1
        if not is_directive(message):
            self.role = "system"
        for block in blocks_of(message):
            if block["type"] == "text":
                self.instructions.append(block["text"])
            elif block["type"] in TOOL_CHANGES:
                self._see_tool_change(block)

    def _see_tool_change(self, change: Block) -> None:
        name, definition = changed_tool(change)
        self.offered[name or ""] = change["type"] == "tool_addition"
        if name and definition:
            self.inline_tools[name] = definition
        elif name:
            self.referenced.add(name)

    @property
    def advisor_calls(self) -> list[str]:
        """The ids of the advisor's open calls."""
        return [call_id for call_id, call in self.open_calls.items() if is_advisor_call(call)]

    @property
    def ends_in_pause(self) -> bool:
        return self.role == "assistant" and self.resumes

    @property
    def advisor_removed(self) -> bool:
        return self.offered.get(ADVISOR) is False

    @classmethod
    def after(cls, messages: Iterable[Message]) -> Self:
        cursor = cls()
        for message in messages:
            cursor.see(message)
        return cursor

    def copy(self) -> Self:
        containers = (
            "open_calls owed advice_ids run_ids offered inline_tools instructions referenced"
        )
        return evolve(self, **{name: getattr(self, name).copy() for name in containers.split()})


@define
class History:
    messages: list[Message] = Factory(list)
    cursor: Cursor = Factory(Cursor)
    _marked: list[int] = Factory(list)
    """The indexes of the messages that hold cache breakpoints."""
    _encoded: list[bytes] = field(factory=list, eq=False)

    def append(self, message: Message) -> None:
        messages = self.messages
        if self.cursor.role == "system" and message["role"] == "user":
            self._insert_before_system(message)
            return
        content = message.get("content")
        if isinstance(content, list) and caching.breakpoints(content):
            self._marked.append(len(messages))
        messages.append(message)
        self.cursor.see(message)

    def _insert_before_system(self, message: Message) -> None:
        """No response was kept after the system messages, and they may not precede a user's."""
        start = len(self.messages)
        while self.messages[start - 1]["role"] == "system":
            start -= 1
        moved = self.messages[start:]
        del self.messages[start:], self._encoded[start:]
        self._marked = [index for index in self._marked if index < start]
        self.cursor.role = ""
        for each in (message, *moved):
            self.append(each)

    def replace(self, messages: Iterable[Message]) -> None:
        """Start again from an edited history. This is the only step that reads all of it."""
        frozen = [frozen_message(message) for message in messages]
        self.messages, self._marked, self._encoded = [], [], []
        self.cursor = Cursor(revision=self.cursor.revision + 1)
        for message in frozen:
            self.append(message)

    def last_run(self) -> Sequence[Message]:
        """The assistant messages at the end, which the next response will merge with."""
        return self.messages[reply_start(self.messages, len(self.messages)) :]

    def fit_breakpoints(self, request: Mapping[str, Any]) -> None:
        if not self._marked:
            return
        fitted = caching.fit_messages(request, [self.messages[index] for index in self._marked])
        for index, message in zip(self._marked, fitted, strict=True):
            if message is not self.messages[index]:
                self.messages[index] = frozen_message(message)
                if index < len(self._encoded):
                    self._encoded[index] = encode(message).encode()
        self._marked = [i for i in self._marked if caching.breakpoints(blocks_of(self.messages[i]))]

    def encoded(self) -> list[bytes]:
        """Each message as JSON. None is encoded twice."""
        self._encoded += [encode(each).encode() for each in self.messages[len(self._encoded) :]]
        return self._encoded

    def copy(self) -> "History":
        return History(list(self.messages), self.cursor.copy(), list(self._marked))
