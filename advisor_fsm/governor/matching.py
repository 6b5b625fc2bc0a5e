"""Finding the record that a request continues: the longest match, from the end backwards."""

from typing import NamedTuple

from .records import Record, Records, past_after
from .rounds import Rounds, digest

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
        # A reply alone is enough only at the end, where a summary may be all that precedes it.
        is_enough = match and (match.score > 1 or _may_stand_alone(rounds, at))
        if match and is_enough and (not best or match.score > best.score):
            best = match
        if best and (best.is_complete or at <= last - 2):
            break
    return best


def _may_stand_alone(rounds: Rounds, at: int) -> bool:
    return at == len(rounds) - 2 and not rounds[at].is_wordless


def _match_at(records: Records, rounds: Rounds, name: str | None, at: int) -> Match | None:
    shown = rounds[at]
    if owner := records.owner(shown):
        return Match.certain(owner, at)
    if shown.is_signed and not any(mark in records.by_key for mark in shown.marks):
        return None
    alike = records.alike(name, shown.said)
    candidates = list(alike.values())
    if len(alike) > 1 and len(rounds) < records.shortest_window:
        # In a crowd, a whole history that waits to be continued is found without a search.
        chain = _chain(rounds, at)
        exact = [alike[key] for key in ((chain, False), (chain, True)) if key in alike]
        candidates = exact if any(twins.waiting for twins in exact) else candidates
    depth = LOOK_BACK if len(candidates) > 1 else 1 if shown.marks else _ENOUGH
    found = [_compare(records, rounds, twins.record, at, depth) for twins in candidates]
    matches = [match for match in found if match]
    if len(matches) < 2:
        return next(iter(matches), None)
    # A host that keeps the advisor's blocks shows a reply without them only if it had none.
    is_faithful = records.host_keeps and not records.host_drops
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
            return Match(record, at, _CERTAIN + score) if owner is ancestor else None
        if shown.said != ancestor.said:
            start = index + 1
            break
        score += 1 + (shown.asked == ancestor.asked)
        ancestor = records.get(ancestor.parent)
    # One round in common with a shorter conversation is chance.
    return None if shift < 0 and score <= 2 else Match(record, at, score, max(start, -shift))
