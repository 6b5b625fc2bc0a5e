"""Whose conversation a request is, and so what it has spent and which edits are in force.

A request carries no conversation id, and a wrong guess leaks advice or resets a budget.

- A name is certain. Without one, the longest match wins.
- Spend follows the match. Branches share an account only where their common history has shown an
  id or a signature. Others go on from a copy, since many users may say the very same.
- A retry of a request that brought no reply is the same conversation.
- What a history shows and no record holds is adopted, and its advice is counted.

Content needs more proof than spend does: see `restore.py`.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple, Self

from attrs import define, evolve

from ..history.cleanup import signed
from ..spend import Account, Ledger
from ..wire.blocks import all_blocks, is_advice, is_advisor_block
from .records import ENTRY_BYTES, Inherited, Key, Record, Records, likeness, past_after
from .rounds import Round, Rounds, aliases_of, canonical, digest, server_ids_in, wording_of

LOOK_BACK = 16
"""How many replies at the end may be unknown, and how many rounds are compared to break a tie."""
_ENOUGH = 3
"""How many are compared where only one record has the same last reply, and no id confirms it."""
_CERTAIN = 1000
Retry = tuple[Key, Inherited]
"""Where a conversation stands after an attempt, and the key under which that waits for the next."""


class Match(NamedTuple):
    record: Record
    at: int
    """The index of its round in the request."""
    score: int = _CERTAIN
    """One for each question and each reply that is the same. A server id outweighs all."""
    start: int = 0
    """The index of the first round that its ancestry does not contradict."""
    is_tied: bool = False

    @property
    def is_certain(self) -> bool:
        return self.score >= _CERTAIN

    @property
    def is_complete(self) -> bool:
        """Whether it rests on more than one reply, and nothing speaks against it."""
        return self.is_certain or (self.score > 1 and not self.start)


def find(records: Records, rounds: Rounds, name: str | None) -> Match | None:
    """Find the record that a request continues: the longest match, from the end backwards."""
    best = None
    last = len(rounds) - 1 if rounds[-1].reply else len(rounds) - 2
    for at in range(last, max(last - LOOK_BACK, -1), -1):
        match = _match_at(records, rounds, name, at)
        if not match or match.score < 2:
            alias = next(filter(None, map(records.by_key, aliases_of(rounds[at], name))), None)
            match = Match(alias, at, score=2, start=at) if alias else match
        if match and (match.score > 1 or _may_stand_alone(rounds, match)):
            best = match if not best or _is_better(records, match, best) else best
        is_settled = best and (best.is_complete or (best.score > 1 and not best.record.is_adopted))
        if is_settled or (best and at <= last - 2):
            break
    return best


def _is_better(records: Records, earlier: Match, later: Match) -> bool:
    """Whether a match further back beats a later one.

    An ancestor never does: a host may pin its opening, and going back to that would lose spend.
    """
    record = later.record
    is_ancestor = not record.is_adopted and _descends(records, record.id, earlier.record)
    return earlier.score > later.score and not is_ancestor


def _descends(records: Records, record_id: int, other: Record) -> bool:
    """Whether a record's history begins just as the whole history of the `other` does."""
    record = records.get(record_id)
    while record and record.depth > other.depth:
        record = records.get(record.parent)
    return record is not None and record.chain == other.chain


def _may_stand_alone(rounds: Rounds, match: Match) -> bool:
    """Whether one reply is proof enough. It is so only at the end, as after a summary."""
    is_resumed = match.at == len(rounds) - 1 and match.record.inherited.edits.has_paused
    return (is_resumed or match.at == len(rounds) - 2) and not rounds[match.at].is_wordless


def _match_at(records: Records, rounds: Rounds, name: str | None, at: int) -> Match | None:
    """Find the best record for the round at this index, going by it and those before it."""
    shown = rounds[at]
    if owner := records.owner(shown):
        return Match(owner, at)
    if shown.is_signed and all(records.store.get(key) is None for key in shown.server_ids):
        return None
    alike = records.alike(name, shown.said)
    if len(alike) > 1 and at:
        alike = records.alike(name, digest(rounds[at - 1].said, shown.asked, shown.said)) or alike
    host = records.host
    may_be_trimmed = host.shortest_window and host.shortest_window <= len(rounds) <= LOOK_BACK
    if len(alike) > 1 and not may_be_trimmed:
        # In a crowd, a whole history that waits to be continued is found without a search.
        chain = _chain(rounds, at)
        keys = [likeness(name, chain, has_ids=has_ids) for has_ids in (False, True)]
        exact = list(filter(None, map(records.store.get, keys)))
        if any(same.waiting for same in exact) and (own := records.get(exact[0].record_id)):
            # But it may be the first window that the host cuts, of one that began in another way.
            waiting = (same for same in alike if same.waiting and 0 < at < LOOK_BACK)
            alike = exact + [s for s in waiting if not _descends(records, s.record_id, own)]
    records.store.expect(ids := [same.record_id for same in alike])
    depth = LOOK_BACK if len(ids) > 1 else 1 if shown.server_ids else _ENOUGH
    candidates = filter(None, map(records.get, ids))
    found = [_compare(records, rounds, record, at, depth) for record in candidates]
    matches = [match for match in found if match]
    if len(matches) < 2:
        return next(iter(matches), None)
    # A host that keeps the advisor's blocks shows a reply without them only if it had none.
    is_faithful = bool(host.keeps) and not host.drops
    ranks = {match: (match.score, is_faithful and not match.record.dropped) for match in matches}
    # Where nothing tells two apart, the one that spent more is the safe guess.
    best = max(matches, key=lambda each: (ranks[each], each.record.inherited.spent, each.record.id))
    return best._replace(is_tied=sum(rank == ranks[best] for rank in ranks.values()) > 1)


def _chain(rounds: Rounds, at: int) -> bytes:
    """Return the `chain` that round `at` has if the history is whole."""
    chain = digest(b"", rounds[0].asked, rounds[0].said)
    for index in range(1, at + 1):
        past = past_after(chain, rounds[index - 1])
        chain = digest(past, rounds[index].asked, rounds[index].said)
    return chain


def _compare(records: Records, rounds: Rounds, record: Record, at: int, depth: int) -> Match | None:
    """Walk back through the request and the record's ancestry together, for `depth` rounds."""
    score, start, shift = 0, 0, record.depth - at
    ancestor: Record | None = record
    while ancestor and at - depth < (index := ancestor.depth - shift) and index >= 0:
        shown = rounds[index]
        if shown.server_ids and (owner := records.owner(shown)):
            if owner.id != ancestor.id and owner.inherited.account is not record.inherited.account:
                return None
            return Match(record, at, _CERTAIN + score, 0 if owner.id == ancestor.id else index + 1)
        if shown.said != ancestor.said:
            start = index + 1
            break
        score += 1 + (shown.asked == ancestor.asked)
        ancestor = records.get(ancestor.parent)
    # One round in common with a shorter conversation is chance.
    return None if shift < 0 and score <= 2 else Match(record, at, score, max(start, -shift))


@define
class Lineage:
    """One request's place among the records. The caller has opened their store."""

    records: Records
    rounds: Rounds
    name: str | None
    inherited: Inherited
    record: Record | None = None
    """The response that the request continues."""
    shift: int = 0
    """The rounds that the host has trimmed: a round's depth, less its index in the request."""
    start: int = 0
    """The index of the first round that is known to be of this conversation."""
    is_retry: bool = False
    sender: str = ""
    """Whatever else tells a retry from a stranger's request."""

    @classmethod
    def of(cls, records: Records, rounds: Rounds, name: str | None, match: Match | None) -> Self:
        """Take up what a `match` hands on. Without one, the conversation is new."""
        inherited = match.record.inherited if match else Inherited()
        if match and match.is_certain and not inherited.has_server_id:
            inherited = evolve(inherited, has_server_id=True)
        elif match and not (inherited.has_server_id and match.is_complete):
            inherited = inherited.forked()
        if name is None:
            records.store.account(None, inherited.account)
        else:
            # A name has an account of its own, which starts from its history's spend.
            account = records.store.account(name_key(name), Account(inherited.branch.copy()))
            branch = inherited.branch if match else account.ledger.copy()
            inherited = evolve(inherited, account=account, branch=branch)
        if not match:
            return cls(records, rounds, name, inherited)
        records.use((record := match.record).id)
        return cls(records, rounds, name, inherited, record, record.depth - match.at, match.start)

    @property
    def depth(self) -> int:
        """The number of rounds before the one to be answered, with any that were trimmed."""
        return self.shift + len(self.rounds) - 1

    @property
    def shown(self) -> Round | None:
        """`record`, as the request shows it."""
        return self.rounds[self.record.depth - self.shift] if self.record else None

    @property
    def first_new(self) -> int:
        """The index of the round after `record`."""
        return self.record.depth - self.shift + 1 if self.record else 0

    def _retry_group(self) -> bytes:
        """Return the key that a retry of this request would have too.

        It goes by the first new message alone, since a retry may add others.
        """
        record, after = self.record, self.first_new
        question = self.rounds[after].question[:1] if after < len(self.rounds) else ()
        has_id = self.inherited.has_server_id
        parent = (str(record.id) if has_id else record.chain) if record else None
        content = [signed(block) for block in all_blocks(question) if block["type"] != "text"]
        asked = wording_of(question), canonical(content)
        return digest("retry", self.name, self.sender, parent, *asked)

    def take_up_retry(self, own: Retry | None = None) -> None:
        """Go on from an earlier attempt at this request, if there was one: `own`, or the newest."""
        store = self.records.store
        if self.record and self.record.retry:
            # The host has kept what there was of a broken reply, so no retry of that will come.
            store.forget(self.record.retry)
        if not own and self.records.host.has_retries:
            own = next(reversed(store.group(self._retry_group()).items()), None)
        if own:
            key, self.inherited = own
            self.is_retry = True
            store.forget(key)

    def leave_for_retry(self, retry: Retry) -> None:
        """Keep what an attempt has spent and learnt, for when the same request comes again."""
        (key, inherited), store = retry, self.records.store
        self.records.learn(has_retries=True)
        store.put(key, inherited, inherited.account, ENTRY_BYTES, (self._retry_group(),))

    def adopt(self, advice: int, price: Callable[[int], Ledger], *, is_incomplete: bool) -> None:
        """Count the advice that no record holds, and make records of the last unknown rounds.

        `advice` is how much the request shows, and `price` makes a ledger entry of some of it.
        """
        # A final reply of text alone is the host's prefill, which is no part of the history yet.
        end = len(self.rounds) - (not self.rounds[-1].is_signed)
        unknown = range(max(self.first_new, end - LOOK_BACK), end)
        inherited, unseen = self.inherited, advice - self.inherited.branch.advisor_calls
        if self.record and not self.is_retry:
            unseen = max(unseen, sum(sum(map(is_advice, self.rounds[i].content)) for i in unknown))
        if unseen > 0:
            earlier = price(unseen)
            with self.records.store.changing(inherited.account):
                inherited.account.ledger.add(earlier)
            inherited = evolve(inherited, branch=inherited.branch.plus(earlier))
        may_hide_spend = unknown and (self.records.host.drops or self.records.host.shortest_window)
        if not self.record and (is_incomplete or may_hide_spend):
            inherited = evolve(inherited, is_unknown=True)
        for index in unknown:
            shown = self.rounds[index]
            if not inherited.has_server_id and (shown.is_signed or advice):
                inherited = evolve(inherited, has_server_id=True)
            keys = server_ids_in(block for block in shown.content if block["type"] != "tool_use")
            self.record = self.next_record(index, shown, inherited, keys=tuple(keys))
            self.records.keep(self.record)
        self.inherited = inherited

    def next_record(self, index: int, shown: Round, inherited: Inherited, **parts: Any) -> Record:
        """Make the record of the round at this `index`, as the child of `record`."""
        records, last, depth = self.records, self.record, self.shift + index
        record_id = records.store.new_id()
        parent, past, asked = None, b"" if not depth else digest(str(record_id)), shown.asked
        if last and last.depth == depth:  # A resumed reply takes the place of its beginning.
            parent, past, asked = last.parent, last.past, last.asked
        elif last:
            parent, past = last.id, past_after(last.chain, self.rounds[last.depth - self.shift])
        if last:
            records.continued(last)
        before = records.get(parent)
        recent = digest(before.said, asked, shown.said) if before else b""
        parts["last_advised"] = before and (before.id if before.dropped else before.last_advised)
        place = record_id, parent, depth, self.name, past
        return Record(*place, asked, shown.said, inherited, recent=recent, **parts)


def trace(records: Records, rounds: Rounds, name: str | None, *, learns: bool) -> Lineage:
    """Find a request's conversation, and if it `learns`, what this host does to histories."""
    match = find(records, rounds, name)
    lineage = Lineage.of(records, rounds, name, match)
    if learns and match and match.score > 1 and not match.is_tied:
        if lineage.shift > 0:
            records.learn(shortest_window=min(records.host.shortest_window or inf, len(rounds)))
        if match.record.dropped:
            is_kept = any(map(is_advisor_block, rounds[match.at].content))
            records.learn(keeps=is_kept, drops=not is_kept)
    return lineage


def name_key(name: str) -> bytes:
    return digest("name", name)
