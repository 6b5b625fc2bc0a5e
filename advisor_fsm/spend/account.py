"""Spend that several requests may draw on at once."""

from collections.abc import Iterable
from threading import RLock
from typing import NamedTuple

from attrs import Factory, define

from ..wire.blocks import Block
from .budget import Budget
from .ledger import Ledger

LOCK = RLock()
"""Guards every account, and the governor's records. Take it after a conversation's own lock.

It is never held while waiting for the network, and the governor does not hold it while it repairs.
"""


class Reservation(NamedTuple):
    """The consultations that a request in flight may still bring."""

    calls: int
    advisor: Block | None
    context_tokens: int

    def as_spent(self) -> Ledger:
        """The most that they can come to, which is what counts if nothing comes back."""
        spent = Ledger(unconfirmed_calls=self.calls)
        spent.add_unpriced(self.calls, self.advisor, self.context_tokens)
        return spent


@define(eq=False)
class Account:
    ledger: Ledger = Factory(Ledger)
    budget: Budget | None = None
    """None where the budget is that of whoever makes the request."""
    reserved: dict[object, Reservation] = Factory(dict)
    """By the request that holds each."""

    def left(self, default: Budget, *more: Ledger, reserved: bool) -> int | None:
        """`Budget.left` after `more` is spent, and after the reservations if `reserved`."""
        held = [each.as_spent() for each in list(self.reserved.values())] if reserved else []
        return (self.budget or default).left(self.ledger, *more, *held)

    def settle(self, holder: object, spent: Ledger) -> None:
        self.reserved.pop(holder, None)
        self.ledger.add(spent)

    def copy(self) -> "Account":
        return Account(self.ledger.copy(), self.budget, dict(self.reserved))

    def at_worst(self, *, apart_from: object = None) -> Ledger:
        """The ledger, as it would be if the requests in flight were lost."""
        ledger = self.ledger.copy()
        for holder, reservation in list(self.reserved.items()):
            if holder is not apart_from:
                ledger.add(reservation.as_spent())
        return ledger


def least(lefts: Iterable[int | None]) -> int | None:
    return min((left for left in lefts if left is not None), default=None)
