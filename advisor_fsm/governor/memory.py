"""What the middleware remembers of each conversation, and how it knows one again.

A request carries no conversation id. But it carries earlier responses, whose ids and signatures
are unique, so those serve as keys. Wording is a key only for a framework that drops the advisor's
blocks, and it leads to a copy: conversations that say the same never share one `Memory`.
"""

import json
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from hashlib import blake2b
from itertools import islice

from attrs import Factory, define, evolve, frozen

from ..history.cursor import Cursor
from ..spend.scope import Spend
from ..wire.blocks import Block, Message, Request, all_blocks, mark_of, reply_start
from .hidden import Hidden
from .recurring import Recurring

_LOOK_BACK = 8
_DISTINCTIVE = 80
"""The length from which an answer's text is taken to belong to one conversation."""


@frozen
class Thread:
    """A conversation that the server holds, as of one response."""

    response_id: str
    cursor: Cursor
    advisor: Block | None


@define(eq=False)
class Memory:
    """The spend, and the edits that must recur because the framework's history never shows them."""

    spend: Spend = Factory(Spend)
    edits: Recurring = Factory(Recurring)
    hidden: Hidden = Factory(Hidden)
    thread: Thread | None = None
    needs_wording: bool = True
    """False once the framework has been seen to send the advisor's blocks back."""
    wording_keys: tuple[Hashable, ...] = ()

    def copy(self) -> "Memory":
        spend, hidden = self.spend.copy(), self.hidden.copy()
        return evolve(self, spend=spend, hidden=hidden, thread=None)


def _text(blocks: Sequence[Block]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _ending_key(request: Request, asked: Sequence[Message], answer: str) -> Hashable:
    """A key that outlives trimming, and so says too little to be trusted with any content."""
    question = _text(list(all_blocks(asked[-1:]))) + str(request.get("system"))
    return hash((answer, "" if len(answer) >= _DISTINCTIVE else question))


def _whole_key(request: Request, asked: Sequence[Message], answer: str) -> Hashable:
    blocks = [{**block, "cache_control": None} for block in all_blocks(asked)]
    whole = [request.get("system"), request.get("metadata"), blocks, answer]
    return blake2b(json.dumps(whole, sort_keys=True, default=str).encode()).digest()


class Memories:
    """The newest `capacity` keys, each leading to a `Memory`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_key: OrderedDict[Hashable, Memory] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_key)

    def get(self, key: Hashable) -> Memory | None:
        return self._by_key.get(key)

    def recall(self, request: Request, *, shows_advisor: bool) -> Memory:
        messages = request["messages"]
        answers = (i for i in reversed(range(len(messages))) if messages[i]["role"] == "assistant")
        newest = list(islice(answers, _LOOK_BACK))
        for block in all_blocks(messages[i] for i in newest):
            if (mark := mark_of(block)) and (memory := self.get(hash(mark))):
                for key in memory.wording_keys if shows_advisor else ():
                    self._by_key.pop(key, None)
                memory.needs_wording &= not shows_advisor
                return memory
        if not newest or shows_advisor:
            return Memory(needs_wording=not shows_advisor)
        start = reply_start(messages, newest[0])
        answer = _text(list(all_blocks(messages[start : newest[0] + 1])))
        wording = request, messages[:start], answer
        if not (similar := self.get(_ending_key(*wording))):
            return Memory()
        same = self.get(_whole_key(*wording))
        return same.copy() if same else Memory(similar.spend.copy())

    def keep(self, memory: Memory, request: Request, answer: Sequence[Block]) -> None:
        """`request` is the framework's own, which is what its next one will extend."""
        keys: dict[Hashable, Memory] = {hash(mark): memory for mark in map(mark_of, answer) if mark}
        if memory.thread:
            keys[memory.thread.response_id] = memory
        elif memory.needs_wording and (memory.hidden.by_message or memory.spend.advice_ids):
            messages = request["messages"]
            start = reply_start(messages, len(messages))
            wording = request, messages[:start], _text([*all_blocks(messages[start:]), *answer])
            memory.wording_keys = _ending_key(*wording), _whole_key(*wording)
            keys |= dict.fromkeys(memory.wording_keys, memory.copy())
        for key, value in keys.items():
            self._by_key[key] = value
            self._by_key.move_to_end(key)
        while len(self._by_key) > self._capacity:
            self._by_key.popitem(last=False)
