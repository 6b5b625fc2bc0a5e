"""A conversation's state as JSON, for a host that keeps it with the history.

It holds what the conversation has spent, the record of its last response, and those of any advice
that the host drops. Putting these on the shelf under a name makes the next request like any named
one, so a state needs no rules of its own.
"""

from collections.abc import Mapping
from typing import Any, Self

from attrs import evolve, frozen

from ..errors import SnapshotError
from ..spend.account import Account
from ..spend.ledger import Ledger
from ..wire.frozen import thaw
from .lineage import name_key
from .records import Record, Records

_FORMAT = 1


@frozen
class State:
    id: str
    ledger: Ledger
    records: tuple[Record, ...] = ()
    """Oldest first."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        from . import codec  # On first use, since importing cattrs takes 15 ms.

        version = data.get("format") if isinstance(data, Mapping) else None
        if type(version) is not int or version < 1:
            raise SnapshotError("This is not a conversation's state: it has no format number.")
        if version > _FORMAT:
            raise SnapshotError(f"The state has format {version}. Upgrade advisor_fsm to read it.")
        try:
            return codec.read({key: data[key] for key in data if key != "format"}, cls)
        except codec.Unreadable:
            raise SnapshotError("The conversation's state is corrupt.") from None

    def to_dict(self) -> dict[str, Any]:
        from . import codec

        data = codec.write(evolve(self, records=tuple(map(_apart, self.records))))
        return {"format": _FORMAT, **thaw(data)}

    def after(self, record: Record, first_depth: int) -> Self:
        """With a new response, whose request began at this depth."""
        earlier = self.records if record.standing.edits.restores else ()
        advised = (e for e in earlier if e.dropped and first_depth <= e.depth < record.depth)
        return evolve(self, records=(*advised, record))

    def shelve(self, records: Records, name: str) -> None:
        """Add what the shelf does not know. It may know more, such as a request that was lost."""
        shelf, last = records.shelf, None
        account = shelf.account(name_key(name), Account(self.ledger.copy()))
        with shelf.changing(account):
            account.ledger = max(account.ledger, self.ledger.copy(), key=_spent)
        shelf.expect(evolve(each, name=name).likeness for each in self.records)
        for record in self.records:
            record = evolve(record, name=name)
            twins = records.twins(record.likeness)
            if not (known := records.get(twins.record_id) if twins else None):
                standing = evolve(record.standing, account=account, branch=self.ledger)
                links: dict[str, Any] = {
                    "parent": last and last.id,
                    "last_advised": last and last.id,
                }
                known = evolve(record, id=shelf.new_id(), standing=standing, **links)
                records.keep(known)
            last = known


def _apart(record: Record) -> Record:
    """Without what only its shelf can make sense of."""
    standing = evolve(record.standing, branch=Ledger())
    return evolve(
        record, id=0, parent=None, name=None, last_advised=None, retry=None, standing=standing
    )


def _spent(ledger: Ledger) -> tuple[int, Any]:
    return ledger.budgeted_calls, ledger.budgeted_total
