"""Finding the record that a request continues: the longest match, from the end backwards."""

from typing import NamedTuple

from .records import Record, Records, likeness, past_after
from .rounds import Rounds, aliases_of, digest

LOOK_BACK = 16
"""How many replies at the end may be unknown, and how many rounds are compared to break a tie."""
_ENOUGH = 3
"""How many are compared where only one record has the same last reply, and no id confirms it."""
_CERTAIN = 1000


class Match(NamedTuple):
    record: Record
    at: int
    """The index of its round in the request."""
    score: int
    """One for each question and each reply that is the same. A mark outweighs all."""
    start: int = 0
    """The index of the first round that its ancestry does not contradict."""
    is_tied: bool = False

    @classmethod
    def certain(cls, record: Record, at: int) -> "Match":
        return cls(record, at, _CERTAIN)

    @property
    def is_certain(self) -> bool:
        return self.score >= _CERTAIN

    @property
    def is_complete(self) -> bool:
        """Whether it rests on more than one reply, and nothing speaks against it."""
        return self.is_certain or (self.score > 1 and not self.start)


def find(records: Records, rounds: Rounds, name: str | None) -> Match | None:
    best = None
    last = len(rounds) - 1 if rounds[-1].reply else len(rounds) - 2
    for at in range(last, max(last - LOOK_BACK, -1), -1):
        match = _match_at(records, rounds, name, at)
        if not match or match.score < 2:
            alias = next(filter(None, map(records.by_key, aliases_of(rounds[at], name))), None)
            match = Match(alias, at, score=2, start=at) if alias else match
        # A reply alone is enough only at the end, where a summary may be all that precedes it.
        if match and (match.score > 1 or _may_stand_alone(rounds, match)):
            best = match if not best or _is_better(records, match, best) else best
        is_settled = best and (best.is_complete or (best.score > 1 and not best.record.is_adopted))
        if is_settled or (best and at <= last - 2):
            break
    return best


def _is_better(records: Records, earlier: Match, later: Match) -> bool:
    """A host may pin its opening before a summary, and going back to that would lose spend."""
    is_ancestor = not later.record.is_adopted and _descends(records, later.record, earlier.record)
    return earlier.score > later.score and not is_ancestor


def _descends(records: Records, record: Record | None, other: Record) -> bool:
    """Whether a record's history begins just as the whole history of the `other` does."""
    while record and record.depth > other.depth:
        record = records.get(record.parent)
    return record is not None and record.chain == other.chain


def _may_stand_alone(rounds: Rounds, match: Match) -> bool:
    is_resumed = match.at == len(rounds) - 1 and match.record.standing.edits.has_paused
    return (is_resumed or match.at == len(rounds) - 2) and not rounds[match.at].is_wordless


def _match_at(records: Records, rounds: Rounds, name: str | None, at: int) -> Match | None:
    shown = rounds[at]
    if owner := records.owner(shown):
        return Match.certain(owner, at)
    if shown.is_signed and not any(map(records.knows, shown.marks)):
        return None
    alike = records.alike(name, shown.said)
    if len(alike) > 1 and at:
        alike = records.alike(name, digest(rounds[at - 1].said, shown.asked, shown.said)) or alike
    host = records.host
    may_be_trimmed = host.shortest_window and host.shortest_window <= len(rounds) <= LOOK_BACK
    if len(alike) > 1 and not may_be_trimmed:
        # In a crowd, a whole history that waits to be continued is found without a search.
        chain = _chain(rounds, at)
        keys = [likeness(name, chain, has_marks=has_marks) for has_marks in (False, True)]
        exact = list(filter(None, map(records.twins, keys)))
        if any(twins.waiting for twins in exact) and (own := records.get(exact[0].record_id)):
            # But it may be the first window that the host cuts, of one that began in another way.
            waiting = (twins for twins in alike if twins.waiting and 0 < at < LOOK_BACK)
            alike = [
                *exact,
                *(t for t in waiting if not _descends(records, records.get(t.record_id), own)),
            ]
    records.shelf.expect(ids := [twins.record_id for twins in alike])
    depth = LOOK_BACK if len(ids) > 1 else 1 if shown.marks else _ENOUGH
    candidates = filter(None, map(records.get, ids))
    found = [_compare(records, rounds, record, at, depth) for record in candidates]
    matches = [match for match in found if match]
    if len(matches) < 2:
        return next(iter(matches), None)
    # A host that keeps the advisor's blocks shows a reply without them only if it had none.
    is_faithful = bool(host.keeps) and not host.drops
    ranks = {match: (match.score, is_faithful and not match.record.dropped) for match in matches}
    # Where nothing tells two apart, the one that spent more is the safe guess.
    best = max(matches, key=lambda each: (ranks[each], each.record.standing.spent, each.record.id))
    return best._replace(is_tied=sum(rank == ranks[best] for rank in ranks.values()) > 1)


def _chain(rounds: Rounds, at: int) -> bytes:
    """The `chain` that round `at` has if the history is whole."""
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
        if shown.marks and (owner := records.owner(shown)):
            if owner.id != ancestor.id and owner.standing.account is not record.standing.account:
                return None
            return Match(record, at, _CERTAIN + score, 0 if owner.id == ancestor.id else index + 1)
        if shown.said != ancestor.said:
            start = index + 1
            break
        score += 1 + (shown.asked == ancestor.asked)
        ancestor = records.get(ancestor.parent)
    # One round in common with a shorter conversation is chance.
    return None if shift < 0 and score <= 2 else Match(record, at, score, max(start, -shift))
