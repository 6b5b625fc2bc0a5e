"""Whose conversation a request is, and so what it has spent and which edits are in force.

A request carries no conversation id, and a wrong guess leaks advice or resets a budget.

- A name is certain. Without one, the longest match wins (`matching.py`).
- Spend follows the match. Branches share an account only where their common history has shown an
  id or a signature. Others go on from a copy, since many users may say the very same.
- A retry of a request that brought no reply is the same conversation.
- What a history shows and no record holds is adopted, and its advice is counted.

Content needs more proof than spend does: see `restoring.py`.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from attrs import define, evolve

from ..history.voiding import signed
from ..spend.account import Account
from ..spend.ledger import Ledger
from ..wire.blocks import Block, all_blocks, is_advice, is_advisor_block
from .matching import LOOK_BACK, Match, find
from .records import Record, Records, Standing, past_after
from .rounds import Round, Rounds, canonical, digest, marks_in, wording_of
from .shelf import ENTRY_BYTES, Key

Retry = tuple[Key, Standing]
"""Where a conversation stands after an attempt, and the key under which that waits for the next."""


@define
class Lineage:
    """One request's place among the records. The caller has opened their shelf."""

    records: Records
    rounds: Rounds
    name: str | None
    standing: Standing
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
    def of(
        cls, records: Records, rounds: Rounds, name: str | None, match: Match | None
    ) -> "Lineage":
        if match is None:
            return cls(records, rounds, name, _with_account(records, name, Standing(), is_new=True))
        record, standing = match.record, match.record.standing
        records.use(record.id)
        if match.is_certain:
            standing = standing if standing.is_marked else evolve(standing, is_marked=True)
        elif not (standing.is_marked and match.is_complete):
            standing = standing.forked()
        standing = _with_account(records, name, standing, is_new=False)
        return cls(records, rounds, name, standing, record, record.depth - match.at, match.start)

    @property
    def depth(self) -> int:
        """Of the round to be answered."""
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
        """What stays the same in a retry, even one that adds a message: its first new one."""
        record, after = self.record, self.first_new
        question = self.rounds[after].question[:1] if after < len(self.rounds) else ()
        parent = (str(record.id) if self.standing.is_marked else record.chain) if record else None
        content = [signed(block) for block in all_blocks(question) if block["type"] != "text"]
        asked = wording_of(question), canonical(content)
        return digest("retry", self.name, self.sender, parent, *asked)

    def take_up_retry(self, own: Retry | None = None) -> None:
        """Go on from an earlier attempt at this request, if there was one: `own`, or the newest."""
        shelf = self.records.shelf
        if self.record and self.record.retry:
            # The host has kept what there was of a broken reply, so no retry of that will come.
            shelf.forget(self.record.retry)
        waiting = (
            shelf.group(self._retry_group()) if self.records.host.has_retries and not own else {}
        )
        if retry := own or next(reversed(waiting.items()), None):
            key, self.standing = retry
            self.is_retry = True
            shelf.forget(key)

    def leave_for_retry(self, retry: Retry) -> None:
        (key, standing), shelf = retry, self.records.shelf
        self.records.learn(has_retries=True)
        shelf.put(key, standing, standing.account, ENTRY_BYTES, (self._retry_group(),))

    def adopt(self, advice: int, price: Callable[[int], Ledger], *, is_incomplete: bool) -> None:
        """Count the advice that no record holds, and make records of the last unknown rounds.

        `advice` is how much the request shows, and `price` makes a ledger entry of some of it.
        """
        # A final reply of text alone is the host's prefill, which is no part of the history yet.
        end = len(self.rounds) - (not self.rounds[-1].is_signed)
        unknown = range(max(self.first_new, end - LOOK_BACK), end)
        standing, unseen = self.standing, advice - self.standing.branch.advisor_calls
        if self.record and not self.is_retry:
            unseen = max(unseen, sum(sum(map(is_advice, self.rounds[i].content)) for i in unknown))
        if unseen > 0:
            earlier = price(unseen)
            with self.records.shelf.changing(standing.account):
                standing.account.ledger.add(earlier)
            standing = evolve(standing, branch=standing.branch.plus(earlier))
        host = self.records.host
        if not self.record and (
            is_incomplete or (unknown and (host.drops or host.shortest_window))
        ):
            standing = evolve(standing, is_unknown=True)
        for index in unknown:
            shown = self.rounds[index]
            if not standing.is_marked and (shown.is_signed or advice):
                standing = evolve(standing, is_marked=True)
            keys = marks_in(block for block in shown.content if block["type"] != "tool_use")
            self.records.keep(record := self._next_record(index, shown, standing, keys=tuple(keys)))
            self.record = record
        self.standing = standing

    def remember(
        self, whole: Round, content: Sequence[Block], standing: Standing, size: int, **parts: Any
    ) -> Record:
        """Record a response. `whole` is its round, and `size` the bytes of what `parts` hold."""
        record = self._next_record(len(self.rounds) - 1, whole, standing, **parts)
        self.records.keep(record, marks_in(content), size)
        return record

    def _next_record(self, index: int, shown: Round, standing: Standing, **parts: Any) -> Record:
        records, last, depth = self.records, self.record, self.shift + index
        record_id = records.shelf.new_id()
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
        return Record(*place, asked, shown.said, standing, recent=recent, **parts)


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


def _with_account(
    records: Records, name: str | None, standing: Standing, *, is_new: bool
) -> Standing:
    """A name has an account of its own. A new name starts from its history's spend."""
    if name is None:
        records.shelf.account(None, standing.account)
        return standing
    account = records.shelf.account(name_key(name), Account(standing.branch.copy()))
    branch = account.ledger.copy() if is_new else standing.branch
    return evolve(standing, account=account, branch=branch)


def name_key(name: str) -> bytes:
    return digest("name", name)
