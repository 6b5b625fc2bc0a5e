"""What the governor remembers: one immutable record per response, within a limit in bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any

from attrs import Factory, define, evolve, frozen

from ..spend.account import Account
from ..spend.ledger import Ledger
from ..wire.blocks import Block
from .recurring import Recurring
from .rounds import Round, TurnText, digest

ENTRY_BYTES, _KEY_BYTES = 3200, 130
"""What an entry and each of its keys hold at most, measured with `tracemalloc`."""


Likeness = tuple[bytes, bool]
"""A record's `chain`, and whether it has marks."""


@frozen
class Standing:
    """Where a conversation stands: all that its next request inherits."""

    account: Account = Factory(Account)
    branch: Ledger = Factory(Ledger)
    """The consultations on the way here, without those of other branches. It never changes."""
    edits: Recurring = Recurring()  # noqa: RUF009 (it is immutable)
    is_marked: bool = False
    """Whether its history has shown an id or a signature, so that its branches share `account`."""
    is_unknown: bool = False
    """Whether it may have consulted more often than anyone can tell."""
    context_tokens: int = 0
    turn: TurnText | None = None

    def forked(self) -> "Standing":
        """For a request that may be a stranger's: the same spend, on an account of its own."""
        return evolve(self, account=Account(self._ledger.copy()), is_marked=False)

    @property
    def _ledger(self) -> Ledger:
        return self.account.ledger if self.is_marked else self.branch

    @property
    def spent(self) -> tuple[bool, int, Decimal]:
        """For comparing two."""
        return self.is_unknown, self._ledger.budgeted_calls, self._ledger.budgeted_cost


@frozen
class Dropped:
    """The advisor's blocks in a reply, which the host may not send back."""

    blocks: tuple[tuple[int, Block], ...]
    """Each with its index among the blocks of the reply."""
    others: tuple[str, ...]
    """The types of the other blocks."""
    words: bytes


@frozen(eq=False)
class Record:
    id: int
    parent: int | None
    """By id, so that a record keeps no forgotten one alive."""
    depth: int
    """The number of rounds before it, those that the host has trimmed included."""
    name: str | None
    past: bytes
    """A digest of all the rounds before it."""
    asked: bytes
    said: bytes
    standing: Standing
    shape: bytes | None = None
    dropped: Dropped | None = None
    keys: tuple[bytes, ...] = ()
    """Its marks, and whatever else leads straight to it."""
    aliases: tuple[bytes, ...] = ()
    """What finds it if the host keeps the text of its turn in another form."""
    recent: bytes = b""
    """A digest of its round and the reply before."""
    retry: Hashable = None
    """For a reply that broke off, where a retry would find its spend."""
    chain: bytes = Factory(lambda self: digest(self.past, self.asked, self.said), takes_self=True)
    """A digest of its whole ancestry, itself included."""

    @property
    def is_adopted(self) -> bool:
        """Whether it was read from a history, and not seen to happen."""
        return self.shape is None

    @property
    def likeness(self) -> Likeness:
        return self.chain, bool(self.keys)


def past_after(chain: bytes, shown: Round) -> bytes:
    """The `past` of the next round. Marks tell apart conversations that say the same."""
    return digest(chain, *shown.marks[-1:])


@define
class Twins:
    """Records whose whole ancestry reads the same. The one that spent most stands for all."""

    record: Record
    waiting: int = 0
    """How many of them no later response continues."""


@define(repr=False)
class Records:
    """The caller holds `LOCK` for every change. What was used longest ago is forgotten first."""

    max_entries: int
    max_bytes: int
    host_drops: bool = False
    """Whether a request has come without advisor blocks that its history once had."""
    host_keeps: bool = False
    """Whether one has come with them."""
    shortest_window: float = float("inf")
    """The fewest rounds in a request that was seen to be trimmed."""
    has_retries: bool = False
    """Whether any request has been left for a retry. Until then, none need look for one."""
    has_warned: bool = False
    last_id: int = 0
    size: int = 0
    by_key: dict[bytes, Record | None] = Factory(dict)
    """None for a mark that came in two responses, and so proves nothing."""
    by_wording: dict[tuple[str | None, bytes], dict[Likeness, Twins]] = Factory(dict)
    _entries: OrderedDict[Hashable, tuple[Any, int]] = Factory(OrderedDict)

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Any:
        return self._entries.get(key, (None,))[0]

    def use(self, key: Hashable) -> Any:
        """`get`, which also puts off forgetting it."""
        if key in self._entries:
            self._entries.move_to_end(key)
        return self.get(key)

    def put(self, key: Hashable, value: Any, size: int = ENTRY_BYTES) -> None:
        self.forget(key)
        self._entries[key] = value, size
        self.size += size
        while self._entries and (len(self) > self.max_entries or self.size > self.max_bytes):
            self.forget(next(iter(self._entries)))

    def forget(self, key: Hashable) -> None:
        value, size = self._entries.pop(key, (None, 0))
        self.size -= size
        if not isinstance(value, Record):
            return
        for own in (*value.keys, *value.aliases):
            if self.by_key.get(own, value) in (value, None):
                self.by_key.pop(own, None)
        for wording in _wordings(value):
            alike = self.by_wording.get(wording, {})
            if (twins := alike.get(value.likeness)) and twins.record is value:
                del alike[value.likeness]
            if not alike:
                self.by_wording.pop(wording, None)

    def keep(self, record: Record, new_marks: Iterable[bytes] = (), extra_bytes: int = 0) -> None:
        repeated = [mark for mark in new_marks if mark in self.by_key]
        keys = [key for key in record.keys if self.by_key.get(key, record) is not None]
        self.by_key |= dict.fromkeys(keys, record) | dict.fromkeys(repeated)
        for alias in record.aliases:
            if record.standing.spent >= (self.by_key.get(alias) or record).standing.spent:
                self.by_key[alias] = record
        twins = Twins(record)
        for wording in _wordings(record):
            twins = self.by_wording.setdefault(wording, {}).setdefault(record.likeness, twins)
        twins.waiting += 1
        if record.standing.spent >= twins.record.standing.spent:
            twins.record = record
        self.use(twins.record.id)
        key_bytes = _KEY_BYTES * (len(record.keys) + len(record.aliases))
        self.put(record.id, record, ENTRY_BYTES + key_bytes + extra_bytes)

    def alike(self, name: str | None, wording: bytes) -> dict[Likeness, Twins]:
        """The records under this name whose `said` or `recent` is this."""
        return self.by_wording.get((name, wording), {})

    def owner(self, shown: Round) -> Record | None:
        """The record that a round's marks prove it to be."""
        return next(filter(None, map(self.by_key.get, reversed(shown.marks))), None)


def _wordings(record: Record) -> list[tuple[str | None, bytes]]:
    return [(record.name, wording) for wording in (record.said, record.recent) if wording]
