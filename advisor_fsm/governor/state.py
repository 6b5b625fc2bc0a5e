"""A conversation's state as JSON, for a host that keeps it with the history.

It holds what the conversation has spent, the record of its last response, and those of any advice
that the host drops. Putting these in the record store under a name makes the next request like any
named one, so a state needs no rules of its own.
"""

from collections.abc import Mapping
from typing import Any, Self, cast

from attrs import evolve, frozen

from ..rules.check import check
from ..spend import Account, Ledger
from ..wire import Format, stored
from ..wire.blocks import block_fault
from ..wire.values import thaw
from .identify import Lineage, name_key
from .records import Inherited, Record, Records
from .rounds import digest

_PREFIX = "state-"


def new_id(*seeds: object) -> str:
    """Make a state's id, which names its conversation. The prefix keeps it from a host's names."""
    return _PREFIX + digest(*map(str, seeds)).hex()


@stored("id ledger records")
@frozen
class ConversationState:
    id: str
    ledger: Ledger
    records: tuple[Record, ...] = ()
    """Oldest first."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ConversationState":
        with _FORMAT.reading(data) as state:
            if not (state.id.startswith(_PREFIX) and all(map(_is_well_formed, state.records))):
                raise ValueError("its id or a message in it is malformed")
        return cast(ConversationState, state)

    def to_dict(self) -> dict[str, Any]:
        return dict(thaw(_FORMAT.write(evolve(self, records=tuple(map(_apart, self.records))))))

    def after(self, lineage: Lineage, record: Record | None, retry: Inherited | None) -> Self:
        """Return the state once an attempt is over, with its `record` and any advice to restore.

        `retry` is where the conversation stands if the host keeps no trace of the attempt.
        """
        kept, start = list(self.records), lineage.shift + lineage.start
        chain = lineage.record.chain if retry and lineage.record else None
        if record:
            restores = range(start, record.depth) if record.inherited.edits.restores else ()
            kept = [r for r in kept if r.chain == chain or (r.dropped and r.depth in restores)]
        kept = [evolve(r, inherited=retry) if retry and r.chain == chain else r for r in kept]
        return evolve(self, records=(*kept, record) if record else tuple(kept))

    def add_to(self, records: Records, name: str) -> None:
        """Add what the `records` lack. They may know more, such as a request that was lost."""
        store, last = records.store, None
        account = store.account(name_key(name), Account(self.ledger.copy()))
        with store.changing(account):
            account.ledger = max(account.ledger, self.ledger.copy(), key=_spent)
        store.expect(evolve(each, name=name).likeness for each in self.records)
        for record in self.records:
            record = evolve(record, name=name)
            same = store.get(record.likeness)
            if not (known := records.get(same.record_id) if same else None):
                inherited = evolve(record.inherited, account=account, branch=self.ledger)
                record = evolve(record, parent=last, last_advised=last)
                known = evolve(record, id=store.new_id(), inherited=inherited)
                records.keep(known)
            last = known.id


_FORMAT = Format("state", ConversationState, [], is_sparse=True)


def _apart(record: Record) -> Record:
    """Return a record without what only its record store can make sense of."""
    record = evolve(record, inherited=evolve(record.inherited, branch=Ledger()))
    return evolve(record, id=0, parent=None, name=None, last_advised=None, retry=None)


def _is_well_formed(record: Record) -> bool:
    """Whether the blocks and messages in a record have the shapes that the API gives them."""
    blocks = [block for _, block in record.dropped.blocks] if record.dropped else []
    inserted = [each.message for each in record.inherited.edits.inserted]
    problems = check(inserted) if inserted else []
    return not any(map(block_fault, blocks)) and all(each.rule != "shape" for each in problems)


def _spent(ledger: Ledger) -> tuple[int, Any]:
    return ledger.budgeted_calls, ledger.budgeted_total
