"""Spend that several requests may draw on at once, and the scopes that code runs inside."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from threading import RLock
from types import FrameType
from typing import Any, Protocol

from attrs import Factory, define, evolve

from ..errors import BudgetError, ConfigError
from ..wire.values import copy_fields
from .budget import Budget, Estimate, share_of, tightest
from .ledger import Ledger

_ABOUT_LOSSES = (
    " Of that spend, ${:.4f} is the most that stopped or lost requests can have cost. To keep it"
    " low, stream, and give the advisor a small max_uses and max_tokens."
)
LOCK = RLock()
"""Guards every account, and records in memory. Take it after a conversation's own lock.

It is never held while waiting for the network, and the governor does not hold it while it repairs.
"""
_NOTHING_RESERVED, _NO_LIMIT = Estimate(), Budget()
_LONGEST_NAME = 500
"""The most characters in a scope's name. PostgreSQL cannot index much more than 2,000 bytes."""

_ENTERED: ContextVar[tuple["Account", ...]] = ContextVar("advisor_fsm.scopes", default=())
_IN_GENERATORS: list[tuple[int, "Account"]] = []
"""The scopes that a generator is inside, each with the id of that generator's frame."""
_LOST_CONTEXT = (
    "A `with scope:` has lost its context, so requests cannot be charged to it. That happens in a "
    "generator that is resumed in another context, or in turns with another generator. Make the "
    "requests with `scope.bind(client)` instead."
)


@define(eq=False)
class Account:
    """The spend of one conversation or scope, with its budget and what requests have reserved."""

    ledger: Ledger = Factory(Ledger)
    budget: Budget | None = None
    """Its limits, or None where the budget is that of whoever makes the request."""
    reserved: Estimate = _NOTHING_RESERVED
    """What all the requests in flight may still bring."""
    turn: Ledger | None = None
    """For a `Conversation`, the part of `ledger` since the user last had the move."""
    label: str = "this conversation"
    key: str = ""
    """Tells it from others, in any process. Only a scope's, or one in a store, needs that."""
    store: "StoreBackend | None" = None
    """Where it is kept. The numbers here are then a copy, current only inside `Claim.current`."""

    def settle(self, reservation: Estimate | None, spent: Ledger) -> None:
        """Release a request's reservation, and add what it really spent."""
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

    copy = copy_fields

    def at_worst(self, *, apart_from: Estimate | None = None) -> "Account":
        """Return a copy in which the requests in flight, `apart_from` one, count as lost."""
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

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the accounts are current. Take `LOCK` inside it.

        While both are held, nobody else changes the accounts.
        """
        return contextlib.nullcontext()

    def draw_on(self, *own: Account) -> None:
        """Add the conversation's accounts, its own first, to those of the scopes."""
        self.accounts[:0] = own

    def reserve(self, reservation: Estimate) -> None:
        """Add a request's estimate to what each of the accounts has reserved."""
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
        """Do the same as `save`, without blocking the event loop."""

    async def wait_for(self, work: Callable[[], object]) -> None:
        """Do work that may use the store, without blocking the event loop."""
        work()


class StoreBackend(Protocol):
    """What the engine knows of a store."""

    def _claim(self, accounts: Iterable[Account]) -> Claim: ...

    def _read(self, key: str) -> Account: ...

    def _records(self, claim: Claim) -> Any:
        """Return the governor's `RecordStore` for one request, in its claim's transactions."""


def check_store(store: object) -> None:
    """Raise `ConfigError` unless this is a store or None."""
    if store is not None and not hasattr(store, "_claim"):
        raise ConfigError("Pass the store as Store(url).")


def scope_key(name: object) -> str:
    """Return the key of a named scope in a store. Raise `ConfigError` for an unusable name."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        needed = f"a name of 1 to {_LONGEST_NAME} printable characters"
        raise ConfigError(f"A scope in a store needs {needed}.")
    return f"scope:{name}"


def claim_on(accounts: Iterable[Account], store: StoreBackend | None = None) -> Claim:
    """Make a claim on these accounts, through their store if they have one.

    `store` is where an account that is added later may be.
    """
    accounts = list(accounts)
    stores = {each for each in (store, *(account.store for account in accounts)) if each}
    if len(stores) > 1:
        raise ConfigError(f"One request cannot reserve in two stores at once: {stores}.")
    return stores.pop()._claim(accounts) if stores else Claim(accounts)


@define
class Accounts:
    """The accounts that a request draws on. It must fit every one of them."""

    own: Account
    """The conversation's own account."""
    parents: tuple[Account, ...] = ()
    """For a subagent, those of the conversations that started it."""
    scopes: tuple[Account, ...] = ()
    default: Budget = _NO_LIMIT
    """The budget of each account that has none."""
    is_shared: bool = True
    """Whether anyone else may use them. If not, there is only `own`, and it needs no lock."""

    @property
    def limits(self) -> Budget:
        """The conversation's budget, with each limit lowered to the lowest of the others."""
        budget = self.own.budget or self.default
        if self.parents or self.scopes:
            return tightest(budget, *(each.budget for each in (*self.parents, *self.scopes)))
        return budget

    def left(self, *more: Ledger, reserved: bool = False) -> int | None:
        """Return the least `Budget.left` after `more`, and after the reservations if `reserved`."""
        if not self.is_shared:
            return (self.own.budget or self.default).left(self.own.ledger, *more)
        lefts = []
        with LOCK:
            for each in (self.own, *self.parents, *self.scopes):
                held = [each.reserved.as_spent()] if reserved and any(each.reserved) else []
                lefts.append((each.budget or self.default).left(each.ledger, *more, *held))
        return min((left for left in lefts if left is not None), default=None)

    def refuse_if_spent(self) -> None:
        """Raise `BudgetError` if any account has reached its `max_total_cost`."""
        for each in (self.own, *self.parents, *self.scopes):
            limit = (each.budget or self.default).max_total_cost
            if limit is None or each.ledger.budgeted_total + each.reserved.total_cost < limit:
                continue
            unconfirmed = each.ledger.summary().unconfirmed_cost
            spent, held = each.ledger.budgeted_total, each.reserved.total_cost
            fault = f"The max_total_cost of {each.label} is ${limit:f}. It has spent ${spent:.4f},"
            fault += f" and unsettled requests have reserved ${held:.4f}. Nothing was sent."
            raise BudgetError(fault + (_ABOUT_LOSSES.format(unconfirmed) if unconfirmed else ""))

    def reserve(self, claim: Claim, estimate: Estimate) -> None:
        """Reserve `estimate` for a request, or refuse it. The caller holds `LOCK`."""
        self.refuse_if_spent()
        claim.reserve(estimate)

    def without_scopes(self, budget: Budget) -> "Accounts":
        """Return the accounts that outlast a request, with `budget` as the conversation's."""
        if budget is self.own.budget and not self.scopes:
            return self
        return evolve(self, own=evolve(self.own, budget=budget), scopes=())

    def apart(self, claim: Claim | None) -> "Accounts":
        """Return a copy that shares nothing, and may spend all that the parents leave.

        Each request in flight counts as lost in it, except the one with this `claim`.
        """
        kept = claim.reservation if claim else None
        with LOCK:
            own, budget = self.own.at_worst(apart_from=kept), self.own.budget or self.default
            for parent in self.parents:
                whole = parent.at_worst(apart_from=kept).ledger
                share = share_of(parent.budget or self.default, whole, self.own.ledger)
                budget = tightest(budget, share)
        return Accounts(evolve(own, budget=budget), is_shared=False)

    copy = copy_fields


class HasAccount(Protocol):
    """What this module needs of a `Scope`."""

    _account: Account


def enter(scope: Account, frame: FrameType) -> None:
    """Record that the calling code is inside a scope. `frame` is that of the `with` statement."""
    is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    # A `contextmanager` is a generator too, but one that yields in order to stay entered.
    if is_generator and not (frame.f_back and frame.f_back.f_globals is vars(contextlib)):
        _IN_GENERATORS.append((id(frame), scope))
    _ENTERED.set((*_ENTERED.get(), scope))


def leave(scope: Account, frame: FrameType, *, has_failed: bool) -> None:
    """Record that the calling code has left a scope.

    If it was not the innermost one, this raises `BudgetError`, unless the body `has_failed`
    already.
    """
    if (entry := (id(frame), scope)) in _IN_GENERATORS:
        _IN_GENERATORS.remove(entry)
    entered = _ENTERED.get()
    if entered[-1:] == (scope,):
        _ENTERED.set(entered[:-1])
        return
    _ENTERED.set(tuple(each for each in entered if each is not scope))
    if not has_failed:
        raise BudgetError(_LOST_CONTEXT)


def scopes_around(bound: Iterable[HasAccount] = ()) -> tuple[Account, ...]:
    """Return the accounts of the scopes that the calling code is inside, and the `bound` ones.

    Raises `BudgetError` if a generator's scope is lost, since a request would then be charged
    wrongly.
    """
    try:
        scopes = dict.fromkeys((*_ENTERED.get(), *(scope._account for scope in bound)))
    except (AttributeError, TypeError):
        raise ConfigError("Each scope must be a Scope.") from None
    if generators := list(_IN_GENERATORS):
        running, frame = set[int](), sys._getframe()
        while frame.f_back:
            running.add(id(frame := frame.f_back))
        own = {scope for generator, scope in generators if generator in running}
        others = {scope for _, scope in generators} - own
        if not own.issubset(scopes) or (own and not others.isdisjoint(_ENTERED.get())):
            raise BudgetError(_LOST_CONTEXT)
    # A store's numbers are read into a copy, which no other caller sees.
    return tuple(evolve(each, ledger=Ledger()) if each.store else each for each in scopes)
