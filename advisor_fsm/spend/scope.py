"""An explicit budget for the middleware, which outlives trimming and restarts."""

from collections.abc import Mapping
from contextvars import ContextVar
from threading import RLock
from typing import Any, Self

from attrs import Factory, define

from ..wire import formats
from ..wire.frozen import copy_fields
from .ledger import Ledger, Usage

LOCK = RLock()
"""Guards every `Spend` and `Memory`. It is never held while waiting for the network."""


@define
class Spend:
    ledger: Ledger = Factory(Ledger)
    advice_ids: set[str] = Factory(set)
    """The consultations in the ledger, so that a history's are not counted again."""
    reserved: int = 0
    """The consultations that requests in flight may still bring."""
    copy = copy_fields


ENTERED: ContextVar[tuple[Spend, ...]] = ContextVar("advisor_fsm.scopes", default=())


class Scope:
    """One budget for the requests made inside `with scope:`, whatever their histories hold.

    It is a context variable: tasks inherit it, but a plain thread must enter the scope itself.
    """

    def __init__(self) -> None:
        self._spend = Spend()

    @property
    def usage(self) -> Usage:
        """The tokens, consultations and cost of the requests made inside it."""
        with LOCK:
            return self._spend.ledger.summary()

    def to_dict(self) -> dict[str, Any]:
        """Return the spend as JSON data that every later release opens."""
        with LOCK:
            advice_ids = sorted(self._spend.advice_ids)
            return formats.write(formats.Scope, self._spend, advice_ids=advice_ids)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Return the scope that `to_dict` saved as `data`. Raises `SnapshotError` if corrupt."""
        scope = cls()
        with formats.reading(formats.Scope, data) as stored:
            scope._spend = Spend(Ledger.from_stored(stored["ledger"]), set(stored["advice_ids"]))
        return scope

    def __enter__(self) -> Self:
        ENTERED.set((*ENTERED.get(), self._spend))
        return self

    def __exit__(self, *_: object) -> None:
        ENTERED.set(ENTERED.get()[:-1])
