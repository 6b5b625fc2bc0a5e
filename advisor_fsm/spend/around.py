"""Which scopes the running code is inside."""

import contextlib
import inspect
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from types import FrameType
from typing import Protocol

from attrs import evolve

from ..errors import BudgetError, ConfigError
from .account import Account
from .ledger import Ledger

_ENTERED: ContextVar[tuple[Account, ...]] = ContextVar("advisor_fsm.scopes", default=())
_IN_GENERATORS: list[tuple[int, Account]] = []
"""The scopes that a generator is inside, each with the id of that generator's frame."""
_LOST_CONTEXT = (
    "A `with scope:` has lost its context, so requests cannot be charged to it. That happens in a "
    "generator that is resumed in another context, or in turns with another generator. Make the "
    "requests with `scope.bind(client)` instead."
)


class HasAccount(Protocol):
    """A `Scope`."""

    _account: Account


def enter(scope: Account, frame: FrameType) -> None:
    """`frame` is that of the `with` statement."""
    is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    # A `contextmanager` is a generator too, but one that yields in order to stay entered.
    if is_generator and not (frame.f_back and frame.f_back.f_globals is vars(contextlib)):
        _IN_GENERATORS.append((id(frame), scope))
    _ENTERED.set((*_ENTERED.get(), scope))


def leave(scope: Account, frame: FrameType, *, has_failed: bool) -> None:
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
    """These scopes and those that the calling code is inside."""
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
