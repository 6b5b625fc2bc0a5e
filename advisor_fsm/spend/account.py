"""Spend that several requests may draw on at once."""

from collections.abc import Iterable
from threading import RLock
from typing import NamedTuple

from attrs import Factory, define

from ..wire.blocks import Block
from .budget import Budget
from .ledger import Ledger

LOCK = RLock()
"""Guards every account, and the governor's records. It is never held during I/O or a repair."""


class Reservation(NamedTuple):
    """The consultations that a request in flight may still bring."""

    calls: int
    advisor: Block | None
    context_tokens: int

    def as_spent(self) -> Ledger:
        """The most that they can come to, which is what counts if nothing comes back."""
        spent = Ledger(unconfirmed_calls=self.calls, context_tokens=self.context_tokens)
        spent.add_unpriced(self.calls, self.advisor)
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
        return Account(self.ledger.copy(), self.budget)


def least(lefts: Iterable[int | None]) -> int | None:
    return min((left for left in lefts if left is not None), default=None)
