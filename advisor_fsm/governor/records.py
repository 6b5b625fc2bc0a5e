"""What the governor remembers: a record of each response, with the edits then in force.

The records are kept in a `RecordStore`: in memory, here, or else in a `Store`.
"""

import json
from collections import OrderedDict
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, Protocol

from attrs import Factory, define, evolve, frozen

from ..history import Messages, edits
from ..machine import Offer
from ..rules import Rule
from ..spend import LOCK, Account, Ledger
from ..wire import Block, Message, Request, storage, stored
from ..wire.blocks import is_blank
from .rounds import Round, Rounds, TurnText, digest

Key = bytes | int | str
Groups = tuple[bytes, ...]

ENTRY_BYTES = 4700
"""What an entry holds at most, apart from content and server ids. Measured with `tracemalloc`."""


class RecordStore(Protocol):
    """Values by key. Most belong to a conversation's account, and some are in groups."""

    def opened(self) -> AbstractContextManager[object]:
        """Open it for all else that follows. This may be nested."""

    def reading(self) -> AbstractContextManager[object]:
        """`opened`, for long work that only gets and uses values, and need not keep others out."""

    def new_id(self) -> int:
        """Return a number that no record has. A later one is higher."""

    def account(self, key: bytes | None, new: Account) -> Account:
        """Return the account under this key, which is `new` if there is none, or no key."""

    def changing(self, account: Account) -> AbstractContextManager[object]:
        """Lock an account, so that it can be changed."""

    def expect(self, keys: Iterable[Key]) -> None:
        """Read at once what is about to be asked for, if that saves time."""

    def get(self, key: Key) -> Any: ...

    def use(self, key: Key) -> Any:
        """`get`, which also puts off forgetting it."""

    def group(self, name: bytes) -> dict[Key, Any]:
        """Return the values in a group, oldest first."""

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        """Keep a value, which holds `size` bytes of memory."""

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        """Put a small value that lasts as long as the one under `owner`."""

    def forget(self, key: Key) -> None: ...


def callers_key(caller: str | None, key: Any) -> Any:
    """Make a key this caller's own. Only those made from a request could be another's too."""
    return digest("caller", caller, key) if caller and isinstance(key, bytes) else key


class CallersStore:
    """The part of a record store that one caller sees."""

    def __init__(self, store: RecordStore, caller: str) -> None:
        self._records, self._own = store, partial(callers_key, caller)
        self.opened, self.reading = store.opened, store.reading
        self.new_id, self.changing = store.new_id, store.changing

    def account(self, key: bytes | None, new: Account) -> Account:
        return self._records.account(self._own(key), new)

    def expect(self, keys: Iterable[Key]) -> None:
        self._records.expect(map(self._own, keys))

    def get(self, key: Key) -> Any:
        return self._records.get(self._own(key))

    def use(self, key: Key) -> Any:
        return self._records.use(self._own(key))

    def group(self, name: bytes) -> dict[Key, Any]:
        return self._records.group(self._own(name))

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        self._records.put(self._own(key), value, account, size, tuple(map(self._own, groups)))

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        self._records.attach(self._own(key), value, owner, tuple(map(self._own, groups)))

    def forget(self, key: Key) -> None:
        self._records.forget(self._own(key))


@define(repr=False)
class MemoryStore:
    """A `RecordStore` in memory, which forgets first what was used longest ago."""

    max_entries: int
    max_bytes: int
    size: int = 0
    _last_id: int = 0
    _entries: dict[Key, tuple[Any, Key | None, Groups]] = Factory(dict)
    """Each value, with its owner and its groups."""
    _by_age: OrderedDict[Key, tuple[int, list[Key]]] = Factory(OrderedDict)
    """For each value that has no owner, its size and the keys that were attached to it."""
    _groups: dict[bytes, dict[Key, Any]] = Factory(dict)

    def __len__(self) -> int:
        return len(self._by_age)

    def opened(self) -> AbstractContextManager[object]:
        return LOCK

    def reading(self) -> AbstractContextManager[object]:
        return nullcontext()

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def account(self, key: bytes | None, new: Account) -> Account:
        if key and not self.use(key):
            self.put(key, new, new, ENTRY_BYTES, ())
        return (self.get(key) if key else None) or new

    def changing(self, account: Account) -> AbstractContextManager[object]:
        return LOCK

    def expect(self, keys: Iterable[Key]) -> None:
        pass

    def get(self, key: Key) -> Any:
        return self._entries.get(key, (None,))[0]

    def use(self, key: Key) -> Any:
        with LOCK:
            if key in self._by_age:
                self._by_age.move_to_end(key)
        return self.get(key)

    def group(self, name: bytes) -> dict[Key, Any]:
        return self._groups.get(name, {})

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        self._set(key, value, None, groups)
        self._by_age[key] = size, []
        self.size += size
        while self._by_age and (len(self) > self.max_entries or self.size > self.max_bytes):
            self.forget(next(iter(self._by_age)))

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        if owner in self._by_age:
            if self._entries.get(key, (None, None))[1] != owner:
                self._by_age[owner][1].append(key)
            self._set(key, value, owner, groups)

    def _set(self, key: Key, value: Any, owner: Key | None, groups: Groups) -> None:
        self.forget(key)
        self._entries[key] = value, owner, groups
        for name in groups:
            self._groups.setdefault(name, {})[key] = value

    def forget(self, key: Key) -> None:
        if key not in self._entries:
            return
        for name in self._entries.pop(key)[2]:
            del self._groups[name][key]
            if not self._groups[name]:
                del self._groups[name]
        size, attached = self._by_age.pop(key, (0, ()))
        self.size -= size
        for each in attached:
            if self._entries.get(each, (None, None))[1] == key:
                self.forget(each)


@stored("depth offset message")
class Insertion(NamedTuple):
    """A message of the library's, which stands after `offset` blocks of the reply at `depth`."""

    depth: storage.Signed[int]
    offset: int
    message: Message


@stored(
    "offer max_uses inserted left_out restores has_paused drop_block frame thinking_from",
    repairs="cures",
    changes_refused="distrust",
)
class ReplayedEdits(NamedTuple):
    offer: Offer | None = None
    """What the last request did about the advisor."""
    max_uses: int | None = None
    """As last declared. A removed advisor stays in `tools` with it."""
    inserted: tuple[Insertion, ...] = ()
    left_out: frozenset[str] = frozenset()
    """The ids and signatures of blocks that must not go back."""
    repairs: frozenset[Rule] = frozenset()
    restores: bool = False
    """Whether the host has dropped advisor blocks from this conversation."""
    has_paused: bool = False
    """Whether the last response paused. A pause of text alone does not show in a history."""
    changes_refused: bool = False
    drop_block: bool = False
    frame: bytes | None = None
    """A digest of how the last request began, if its thinking is signed over that."""
    thinking_from: int = 0
    """The depth before which all thinking is void."""

    def repaired(self, request: Request) -> Request:
        """Repeat the repairs that earlier refusals called for. With none, this is the request."""
        if gone := self.left_out:
            request = {**request, "messages": edits.leave_out_ids(request["messages"], gone)}
        for rule in self.repairs:
            request = rule.apply(request)
        return request


def with_insertions(messages: Messages, inserted: Iterable[Insertion], shift: int) -> list[Message]:
    """Return the messages with these put in. `shift` is the depth of their first round."""
    rounds, due = Rounds(messages), sorted(inserted, key=lambda each: each[:2])[::-1]
    first = max(due[-1].depth - shift, 0) if due else len(rounds)
    later = [rounds[index] for index in range(first, len(rounds))]
    result = list(messages[: len(messages) - sum(len(r.question) + len(r.reply) for r in later)])
    for depth, shown in enumerate(later, shift + first):
        result += shown.question
        content, done = [block for block in shown.content if not is_blank(block)], 0
        while due and due[-1].depth <= depth:
            _, offset, message = due.pop()
            if before := content[done:offset]:
                result.append({"role": "assistant", "content": before})
            result.append(message)
            done = offset
        if not done:
            result += shown.reply
        elif content[done:]:
            result.append({"role": "assistant", "content": content[done:]})
    return result


_KEY_BYTES = 200
"""What each key of a record holds at most, measured with `tracemalloc`."""
_AMBIGUOUS = 0
"""In place of a record's id, for a server id that came in two responses and so proves nothing."""


@stored("account branch edits is_unknown context_tokens turn", has_server_id="is_marked")
@frozen
class Inherited:
    """Where a conversation stands: all that its next request inherits."""

    account: Account = Factory(Account)
    branch: Ledger = Factory(Ledger)
    """What the budget counts on the way here, without other branches. It never changes."""
    edits: ReplayedEdits = ReplayedEdits()  # noqa: RUF009 (it is immutable)
    has_server_id: bool = False
    """Whether its history has shown an id or a signature, so that its branches share `account`."""
    is_unknown: bool = False
    """Whether it may have consulted more often than anyone can tell."""
    context_tokens: int = 0
    turn: TurnText | None = None

    def forked(self) -> "Inherited":
        """Copy the spend to an account of its own, for a request that may be a stranger's."""
        return evolve(self, account=Account(self._ledger.copy()), has_server_id=False)

    @property
    def _ledger(self) -> Ledger:
        return self.account.ledger if self.has_server_id else self.branch

    @property
    def spent(self) -> tuple[bool, int, Decimal, Decimal]:
        """Its spend, in a form by which two can be compared."""
        ledger, total = self._ledger, self.branch.budgeted_total
        return self.is_unknown, ledger.budgeted_calls, ledger.budgeted_cost, total


@stored("blocks others words")
@frozen
class Dropped:
    """The advisor's blocks in a reply, which the host may not send back."""

    blocks: tuple[tuple[int, Block], ...]
    """Each with its index among the blocks of the reply."""
    others: tuple[str, ...]
    """The types of the other blocks."""
    words: bytes


@stored(
    "id parent depth name past asked said shape dropped keys aliases recent "
    "last_advised retry chain",
    inherited="standing",
)
@frozen(eq=False)
class Record:
    id: int
    parent: int | None
    """The id of the record before. A reference would keep a forgotten one alive."""
    depth: int
    """The number of rounds before it, those that the host has trimmed included."""
    name: str | None
    past: bytes
    """A digest of all the rounds before it."""
    asked: bytes
    said: bytes
    inherited: Inherited
    shape: bytes | None = None
    """The `shape_of` its reply. Empty if that broke off or was refused."""
    dropped: Dropped | None = None
    keys: tuple[bytes, ...] = ()
    """Its server ids, and whatever else leads straight to it."""
    aliases: tuple[bytes, ...] = ()
    """What finds it if the host keeps the text of its turn in another form."""
    recent: bytes = b""
    """A digest of its round and the reply before."""
    last_advised: int | None = None
    """Its nearest ancestor that has `dropped`."""
    retry: int | None = None
    """For a reply that broke off, where a retry would find its spend."""
    chain: bytes = Factory(lambda self: digest(self.past, self.asked, self.said), takes_self=True)
    """A digest of its whole ancestry, itself included."""

    @property
    def is_adopted(self) -> bool:
        """Whether it was read from a history, and not seen to happen."""
        return self.shape is None

    @property
    def likeness(self) -> bytes:
        return likeness(self.name, self.chain, has_ids=bool(self.keys))


def likeness(name: str | None, chain: bytes, *, has_ids: bool) -> bytes:
    """Return the key of the `SameHistory` with this ancestry."""
    return digest("twins", name, chain, str(has_ids))


def past_after(chain: bytes, shown: Round) -> bytes:
    """Return the next round's `past`. Server ids tell apart conversations that say the same."""
    return digest(chain, *shown.server_ids[-1:])


class Host(NamedTuple):
    """What requests have shown of the host that builds them."""

    drops: bool | None
    """Whether a request has come without advisor blocks that its history once had."""
    keeps: bool | None
    """Whether one has come with them."""
    shortest_window: int | None
    """The fewest rounds in a request that was seen to be trimmed."""
    has_retries: bool | None
    """Whether any request has been left for a retry. Until then, none need look for one."""


@stored("record_id waiting")
class SameHistory(NamedTuple):
    """Records whose whole ancestry reads the same. The one that spent most stands for all."""

    record_id: int
    waiting: int
    """How many of them no later response continues."""


@define(repr=False)
class Records:
    """The records as one request sees them. The caller has opened their store."""

    store: RecordStore
    _host: Host | None = None

    @property
    def host(self) -> Host:
        """What is known of the host. Each fact has its own key, so that workers lose none."""
        if self._host is None:
            self.store.expect(keys := [name.encode() for name in Host._fields])
            self._host = Host._make(map(self.store.use, keys))
        return self._host

    def learn(self, **facts: Any) -> None:
        """Keep those of these facts about the host that are true. None is ever unlearnt."""
        for name, fact in facts.items():
            if fact and fact != getattr(self.host, name):
                self._host = self.host._replace(**{name: fact})
                self.store.put(name.encode(), fact, None, _KEY_BYTES, ())

    def get(self, record_id: int | None) -> Record | None:
        return self.store.get(record_id) if record_id else None

    def use(self, record_id: int | None) -> Record | None:
        return self.store.use(record_id) if record_id else None

    def by_key(self, key: bytes) -> Record | None:
        return self.get(self.store.get(key))

    def owner(self, shown: Round) -> Record | None:
        """Return the record that a round's server ids prove it to be."""
        return next(filter(None, map(self.by_key, reversed(shown.server_ids))), None)

    def alike(self, name: str | None, wording: bytes) -> Collection[SameHistory]:
        """Return the records under this name whose `said` or `recent` is this."""
        return self.store.group(_group(name, wording)).values()

    def expect_advice(self, name: str | None) -> None:
        """Let a store read at once the records under this name that have `dropped`."""
        self.store.group(_group(name, b"advised"))

    def keep(self, record: Record, new_ids: Iterable[bytes] = (), extra_bytes: int = 0) -> None:
        """Store a record with all its keys. One of the `new_ids` that is known proves nothing."""
        extra_bytes += bytes_of(record.dropped.blocks) if record.dropped else 0
        store, keys = self.store, (*record.keys, *record.aliases)
        store.expect((*keys, record.likeness))
        ambiguous = {key for key in new_ids if store.get(key) is not None}
        ambiguous.update(key for key in record.keys if store.get(key) == _AMBIGUOUS)
        same = self.store.get(record.likeness) or SameHistory(record.id, 0)
        highest_spend = _with_higher_spend(record, self.use(same.record_id))
        size = ENTRY_BYTES + _KEY_BYTES * len(keys) + extra_bytes
        groups = (_group(record.name, b"advised"),) if record.name and record.dropped else ()
        store.put(record.id, record, record.inherited.account, size, groups)
        for key in record.keys:
            store.attach(key, _AMBIGUOUS if key in ambiguous else record.id, record.id)
        for alias in record.aliases:
            if _with_higher_spend(record, self.by_key(alias)) is record:
                store.attach(alias, record.id, record.id)
        self._keep_same_history(highest_spend, same.waiting + 1)

    def continued(self, record: Record) -> None:
        """Note that a later response goes on from this record."""
        same = self.store.get(record.likeness)
        if same and same.waiting and (highest_spend := self.get(same.record_id)):
            self._keep_same_history(highest_spend, same.waiting - 1)

    def _keep_same_history(self, record: Record, waiting: int) -> None:
        """Let this record stand for all with the same history."""
        groups = tuple(_group(record.name, each) for each in (record.said, record.recent) if each)
        self.store.attach(record.likeness, SameHistory(record.id, waiting), record.id, groups)


def _with_higher_spend(newer: Record, older: Record | None) -> Record:
    return older if older and older.inherited.spent > newer.inherited.spent else newer


def _group(name: str | None, wording: bytes) -> bytes:
    return digest("alike", name, wording) if name else wording


def bytes_of(data: object) -> int:
    """Estimate the memory that JSON data holds, on the high side."""
    text = json.dumps(data)
    return len(text) + 400 * text.count('{"')
