"""What the middleware remembers of each conversation, and how it knows one again.

A request carries no conversation id. But it carries earlier responses, whose ids and signatures
are unique, so those serve as keys.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import islice
from threading import RLock
from typing import Any, Self

from attrs import Factory, define, frozen

from .. import snapshot
from ..blocks import Block, Message, blocks_of, mark_of
from ..history import Cursor
from ..usage import Ledger, Usage
from .hidden import Hidden

LOCK = RLock()
"""Guards every `Scope` and `Memory`. It is never held while waiting for the network."""

_ENTERED: ContextVar[tuple["Scope", ...]] = ContextVar("advisor_fsm.scopes", default=())
_LOOK_BACK = 8


@define
class Spend:
    ledger: Ledger = Factory(Ledger)
    advice_ids: set[str] = Factory(set)
    """The consultations in the ledger, so that a history's are not counted again."""


class Scope:
    """One budget for all requests made inside `with scope:`, whatever their histories hold."""

    def __init__(self) -> None:
        self._spend = Spend()
        self._reserved = 0

    @property
    def usage(self) -> Usage:
        with LOCK:
            return self._spend.ledger.summary()

    def to_dict(self) -> dict[str, Any]:
        with LOCK:
            return snapshot.save_record(self._spend)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        scope = cls()
        scope._spend = snapshot.load_record(data, Spend)
        return scope

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])


@frozen
class Thread:
    """A conversation that the server holds, as of one response."""

    response_id: str
    cursor: Cursor
    advisor: Block | None
    betas: list[str]


@define(eq=False)
class Memory:
    """The edits that must recur, because the framework's history will never show them."""

    own_scope: Scope = Factory(Scope)
    declared_uses: int | None = None
    is_off: bool = False
    removal_at: int | None = None
    distrust: bool = False
    drop_block: bool = False
    text_first: bool = False
    left_out: set[str] = Factory(set)
    hidden: Hidden = Factory(Hidden)
    thread: Thread | None = None

    def scope(self) -> Scope:
        self.own_scope = (self.own_scope, *_ENTERED.get())[-1]
        return self.own_scope


def _text(blocks: Sequence[Block]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _wording(messages: Sequence[Message], end: int, answer: Sequence[Block]) -> Hashable:
    """A key for an answer that has no ids, or whose framework drops the blocks that have."""
    asked = next((i for i in reversed(range(end)) if messages[i]["role"] == "user"), 0)
    ends = [_text(blocks_of(messages[i])) for i in (0, asked) if messages]
    return hash((asked, *ends, _text(answer)))


class Memories:
    """The newest `capacity` keys, each leading to its conversation's `Memory`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_key: OrderedDict[Hashable, Memory] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_key)

    def get(self, key: Hashable) -> Memory | None:
        return self._by_key.get(key)

    def recall(self, messages: Sequence[Message]) -> Memory:
        return next(filter(None, map(self.get, self._keys(messages))), None) or Memory()

    def _keys(self, messages: Sequence[Message]) -> Iterator[Hashable]:
        answers = (i for i in reversed(range(len(messages))) if messages[i]["role"] == "assistant")
        newest = list(islice(answers, _LOOK_BACK))
        for i in newest:
            yield from (hash(mark) for mark in map(mark_of, blocks_of(messages[i])) if mark)
        for i in newest[:1]:
            yield _wording(messages, i, blocks_of(messages[i]))

    def keep(self, memory: Memory, messages: Sequence[Message], answer: Sequence[Block]) -> None:
        keys: list[Hashable] = [hash(mark) for mark in map(mark_of, answer) if mark]
        keys.append(_wording(messages, len(messages), answer))
        if memory.thread:
            keys.append(memory.thread.response_id)
        for key in keys:
            self._by_key[key] = memory
            self._by_key.move_to_end(key)
        while len(self._by_key) > self._capacity:
            self._by_key.popitem(last=False)
