"""What the governor remembers: a record of each response, with the edits then in force."""

import json
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from attrs import Factory, define, evolve, frozen

from ..history import Messages, edits
from ..machine import Offer
from ..rules import Rule
from ..spend import Account, Ledger
from ..wire import Block, Message, Request, storage, stored
from ..wire.blocks import is_blank
from .memory import ENTRY_BYTES, RecordStore
from .rounds import Round, Rounds, TurnText, digest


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
