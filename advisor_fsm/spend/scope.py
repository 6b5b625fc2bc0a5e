"""A budget for whatever requests are made inside it."""

import contextlib
import inspect
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from ..errors import BudgetError, ConfigError
from ..wire import formats
from .account import LOCK, Account
from .budget import Budget
from .ledger import Ledger, Usage

Client = TypeVar("Client")
_ENTERED: ContextVar[tuple["Scope", ...]] = ContextVar("advisor_fsm.scopes", default=())
_IN_GENERATORS: list[tuple[int, "Scope"]] = []
"""The scopes that a generator is inside, each with the id of that generator's frame."""
_LOST_CONTEXT = (
    "A `with scope:` has lost its context, so requests cannot be charged to it. That happens in a "
    "generator that is resumed in another context, or in turns with another generator. Make the "
    "requests with `scope.bind(client)` instead."
)


class Scope:
    """One budget for the requests made inside it, whichever conversations they belong to.

    Make the requests with `scope.bind(client)`, or inside `with scope:`. Tasks inherit the second
    kind, but a plain thread must enter it itself. A request must fit every scope around it.

    Args:
        name: A label, which is saved with it.
        budget: Its limits. By default they are the middleware's.

    Raises:
        ConfigError: An argument is of the wrong kind.
        BudgetError: A `with scope:` has lost its context.
    """

    def __init__(self, name: str | None = None, *, budget: Budget | None = None) -> None:
        if not isinstance(name, str | None) or not isinstance(budget, Budget | None):
            raise ConfigError("Make a scope as Scope('a name', budget=Budget(...)).")
        self.name, self._account = name, Account(budget=budget)

    @property
    def budget(self) -> Budget | None:
        """Its own limits, if it has any."""
        return self._account.budget

    @property
    def usage(self) -> Usage:
        """The tokens, consultations and cost of the requests made inside it."""
        with LOCK:
            return self._account.ledger.summary()

    def bind(self, client: Client) -> Client:
        """Make a client whose requests are inside this scope, in any thread, task or generator.

        Args:
            client: An SDK client with an `AdvisorMiddleware`. It may be bound to other scopes.

        Returns:
            A copy of the client.

        Raises:
            ConfigError: The client has no `AdvisorMiddleware`, so nothing would be charged.
        """
        sdk: Any = client
        before = list(getattr(sdk, "middleware", ()))
        after = [each._inside(self) if hasattr(each, "_inside") else each for each in before]
        if after == before:
            raise ConfigError("bind needs a client with middleware=[AdvisorMiddleware(...)].")
        bound: Client = sdk.with_options(middleware=after)
        return bound

    def to_dict(self) -> dict[str, Any]:
        """Return the name, the budget and the spend, as JSON data that every later release opens.

        What requests in flight may still bring is saved as unconfirmed.
        """
        with LOCK:
            ledger = self._account.at_worst()
        return formats.write(formats.Scope, self, ledger=ledger)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Return the scope that `to_dict` saved as `data`. Raises `SnapshotError` if corrupt."""
        with formats.reading(formats.Scope, data) as stored:
            scope = cls(stored["name"], budget=stored["budget"] and Budget(**stored["budget"]))
            scope._account.ledger = Ledger.from_stored(stored["ledger"])
        return scope

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(),)

    def __enter__(self) -> Self:
        frame = sys._getframe(1)
        is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        # A `contextmanager` is a generator too, but one that yields in order to stay entered.
        if is_generator and not (frame.f_back and frame.f_back.f_globals is vars(contextlib)):
            _IN_GENERATORS.append((id(frame), self))
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if (entry := (id(sys._getframe(1)), self)) in _IN_GENERATORS:
            _IN_GENERATORS.remove(entry)
        entered = _ENTERED.get()
        if entered[-1:] == (self,):
            _ENTERED.set(entered[:-1])
            return
        _ENTERED.set(tuple(scope for scope in entered if scope is not self))
        if not error_type:
            raise BudgetError(_LOST_CONTEXT)


def accounts_around(bound: tuple[Scope, ...]) -> tuple[Account, ...]:
    """The accounts of these scopes, and of those that the calling code is inside."""
    scopes = dict.fromkeys((*_ENTERED.get(), *bound))
    if generators := list(_IN_GENERATORS):
        running, frame = set[int](), sys._getframe()
        while frame.f_back:
            running.add(id(frame := frame.f_back))
        own = {scope for generator, scope in generators if generator in running}
        others = {scope for _, scope in generators} - own
        if not own.issubset(scopes) or (own and not others.isdisjoint(_ENTERED.get())):
            raise BudgetError(_LOST_CONTEXT)
    return tuple(scope._account for scope in scopes)
