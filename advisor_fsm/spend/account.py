"""Spend that several requests may draw on at once, and one request's claim on it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from threading import RLock
from typing import Protocol

from attrs import Factory, define, evolve

from ..errors import BudgetError, ConfigError
from .budget import Budget
from .estimates import Estimate
from .ledger import Ledger

_ABOUT_LOSSES = (
    " Of that spend, ${:.4f} is the most that stopped or lost requests can have cost. To keep it"
    " low, stream, and give the advisor a small max_uses and max_tokens."
)
LOCK = RLock()
"""Guards every account, and records in memory. Take it after a conversation's own lock.

It is never held while waiting for the network, and the governor does not hold it while it repairs.
"""
_NOTHING_RESERVED = Estimate()
_LONGEST_NAME = 500
"""PostgreSQL cannot index much more than 2,000 bytes."""


@define(eq=False)
class Account:
    ledger: Ledger = Factory(Ledger)
    budget: Budget | None = None
    """None where the budget is that of whoever makes the request."""
    reserved: Estimate = _NOTHING_RESERVED
    """What all the requests in flight may still bring."""
    turn: Ledger | None = None
    """For a `Conversation`, the part of `ledger` since the user last had the move."""
    label: str = "this conversation"
    key: str = ""
    """Tells it from others, in any process. Only a scope's, or one in a store, needs that."""
    store: "Keeper | None" = None
    """With one, the numbers here are a copy, which is current only inside `Claim.current`."""

    def left(self, default: Budget, *more: Ledger, reserved: bool) -> int | None:
        """`Budget.left` after `more` is spent, and after the reservations if `reserved`."""
        held = [self.reserved.as_spent()] if reserved and any(self.reserved) else []
        return (self.budget or default).left(self.ledger, *more, *held)

    def refuse_if_spent(self, default: Budget) -> None:
        limit = (self.budget or default).max_total_cost
        if limit is None:
            return
        spent, reserved = self.ledger.budgeted_total, self.reserved.total_cost
        if spent + reserved >= limit:
            unconfirmed = self.ledger.summary().unconfirmed_cost
            hint = _ABOUT_LOSSES.format(unconfirmed) if unconfirmed else ""
            raise BudgetError(
                f"The max_total_cost of {self.label} is ${limit:f}. It has spent ${spent:.4f}, "
                f"and unsettled requests have reserved ${reserved:.4f}. Nothing was sent.{hint}"
            )

    def settle(self, reservation: Estimate | None, spent: Ledger) -> None:
        if reservation:
            self.reserved = self.reserved.plus(reservation, times=-1)
        self.ledger.add(spent)
        if self.turn:
            self.turn.add(spent)

    def to_stored(self) -> None:
        """Store nothing of it inside a record. Whoever reads the record supplies the account."""

    @staticmethod
    def from_stored(_: None) -> "Account":
        return Account()

    def copy(self) -> "Account":
        return evolve(self, ledger=self.ledger.copy(), turn=self.turn and self.turn.copy())

    def at_worst(self, *, apart_from: Estimate | None = None) -> "Account":
        """A copy, as it would be if the requests in flight were lost."""
        twin, lost = self.copy(), self.reserved.plus(apart_from or _NOTHING_RESERVED, times=-1)
        twin.settle(self.reserved, lost.as_spent() if any(lost) else Ledger())
        return twin


class Claim:
    """What one request holds in the accounts that it draws on, until it is settled.

    The engine reserves and settles. This kind is for accounts in memory. A store gives out one that
    also reads and writes its rows, at moments that the edges choose.
    """

    def __init__(self, accounts: Iterable[Account] = ()) -> None:
        self.accounts = list(accounts)
        self.reservation: Estimate | None = None

    def current(self) -> AbstractContextManager[object]:
        """Inside this and then `LOCK`, the accounts are current and nobody else changes them."""
        return nullcontext()

    def draw_on(self, *own: Account) -> None:
        """Add the conversation's accounts, its own first, to those of the scopes."""
        self.accounts[:0] = own

    def reserve(self, reservation: Estimate) -> None:
        self.reservation = reservation
        for account in self.accounts:
            account.reserved = account.reserved.plus(reservation)

    def settle(self, spent: Ledger, then: Callable[[], object] | None = None) -> None:
        """Replace the reservation with `spent`. `then` runs as the conversation is charged.

        It never waits for a store. The caller holds `LOCK`, and an edge calls `save` afterwards.
        """
        for account in self.accounts:
            account.settle(self.reservation, spent)
        if then:
            then()

    def save(self, *, later: bool = False) -> None:
        """Write the settlement to the store, now or with its next work. This never raises."""

    async def asave(self) -> None:
        """`save`, without blocking the event loop."""

    async def wait_for(self, work: Callable[[], object]) -> None:
        """Do work that may use the store, without blocking the event loop."""
        work()


class Keeper(Protocol):
    """What the engine knows of a store."""

    def _claim(self, accounts: Iterable[Account]) -> Claim: ...

    def _read(self, key: str) -> Account: ...


def check_store(store: object) -> None:
    if store is not None and not hasattr(store, "_claim"):
        raise ConfigError("Pass the store as Store(url).")


def scope_key(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise ConfigError(
            f"A scope in a store needs a name of 1 to {_LONGEST_NAME} printable characters."
        )
    return f"scope:{name}"


def claim_on(accounts: Iterable[Account], store: Keeper | None = None) -> Claim:
    """`store` is where an account that is added later may be."""
    accounts = list(accounts)
    stores = {each for each in (store, *(account.store for account in accounts)) if each}
    if len(stores) > 1:
        raise ConfigError(f"One request cannot reserve in two stores at once: {stores}.")
    return stores.pop()._claim(accounts) if stores else Claim(accounts)


def least(lefts: Iterable[int | None]) -> int | None:
    return min((left for left in lefts if left is not None), default=None)
