"""A budget for whatever requests are made inside it. Only `bind` needs the SDK."""

import sys
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypedDict, TypeVar
from uuid import uuid4

from ..conversation import Controls, Conversation
from ..errors import BudgetError, ConfigError, SnapshotError
from ..signals import uninterrupted
from ..spend import Account, Budget, HasAccount, Ledger, Usage, accounts
from ..spend.ledger import budget_with_a_total, ledger_with_totals
from ..wire import Block, Format, Request, blocks

Store = accounts.StoreBackend
Client = TypeVar("Client")

_OPEN: ContextVar["Charge | None"] = ContextVar("advisor_fsm.charge", default=None)
_UNSENT = BudgetError("The request was not sent.")


class _Saved(TypedDict):
    name: str | None
    budget: Budget | None
    ledger: Ledger | None
    """The spend, or None if a store holds it."""


def _to_format_2(data: Block) -> Block:
    return {"name": None, "budget": None, **blocks.without(data, "advice_ids")}


def _to_format_3(data: Block) -> Block:
    return budget_with_a_total(data) | {"ledger": ledger_with_totals(data["ledger"])}


_FORMAT = Format("saved scope", _Saved, [_to_format_2, _to_format_3])


class Scope:
    """One budget for the requests made inside it, whichever conversations they belong to.

    Make the requests with `scope.bind(client)`, or inside `with scope:`. Tasks inherit the second
    kind, but a plain thread must enter it itself. A request must fit every scope around it.

    Args:
        name: A label. In a store, all scopes of one name share their spend.
        budget: Its limits. By default they are the middleware's. A store does not keep them.
        store: A `Store`, to share it between processes. By default it lives in this one.

    Raises:
        ConfigError: An argument is of the wrong kind, or a store is given without a name.
        BudgetError: A `with scope:` has lost its context.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        budget: Budget | None = None,
        store: Store | None = None,
    ) -> None:
        if not isinstance(name, str | None) or not isinstance(budget, Budget | None):
            raise ConfigError("Make a scope as Scope('a name', budget=Budget(...)).")
        accounts.check_store(store)
        key = accounts.scope_key(name) if store else uuid4().hex
        label = f"the scope {name!r}" if name else "a scope"
        self.name = name
        self._account = Account(budget=budget, label=label, key=key, store=store)

    @property
    def budget(self) -> Budget | None:
        """Its own limits, if it has any."""
        return self._account.budget

    @property
    def usage(self) -> Usage:
        """The tokens, consultations and cost of the requests made inside it.

        With a store this waits for a query, and raises `BudgetError` if that fails. A store cannot
        tell a slow worker from a dead one, so what is reserved shows as unconfirmed.
        """
        if store := self._account.store:
            return store._read(self._account.key).at_worst().ledger.summary()
        with accounts.LOCK:
            return self._account.ledger.summary()

    def bind(self, client: Client) -> Client:
        """Make a client whose requests are inside this scope, in any thread, task or generator.

        Args:
            client: An SDK client, which may be bound to other scopes. If it has no
                `AdvisorMiddleware`, it gets one with no advisor and no budget.

        Returns:
            A copy of the client.

        Raises:
            ConfigError: This is not a client of the SDK.
        """
        from .middleware import bound

        return bound(client, self)

    def to_dict(self) -> dict[str, Any]:
        """Return the name, the budget and the spend, as JSON data that every later release opens.

        What requests in flight may still bring is saved as unconfirmed. Spend that is in a store
        stays there.
        """
        with accounts.LOCK:
            ledger = None if self._account.store else self._account.at_worst().ledger
        return _FORMAT.write(_Saved(name=self.name, budget=self.budget, ledger=ledger))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, store: Store | None = None) -> Self:
        """Open a saved scope.

        Args:
            data: What `to_dict` returned.
            store: Its store. A scope that had none moves there, unless its name is there already.

        Returns:
            The scope.

        Raises:
            SnapshotError: The data is corrupt or newer, or needs its store.
        """
        with _FORMAT.reading(data) as saved:
            name, budget, ledger = saved["name"], saved["budget"], saved["ledger"]
        if not (ledger or store):
            raise SnapshotError("This scope's spend is in a store. Pass that as store=.")
        scope = cls(name, budget=budget, store=store)
        if ledger:
            scope._account.ledger = ledger
            with accounts.claim_on([scope._account]).current():
                pass  # A store takes the ledger of an account that it does not know.
        return scope

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self).from_dict, store=self._account.store), (self.to_dict(),)

    def __enter__(self) -> Self:
        accounts.enter(self._account, sys._getframe(1))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        accounts.leave(self._account, sys._getframe(1), has_failed=bool(error_type))


def charged(
    chat: Conversation, /, *scopes: Scope, as_bytes: bool = False, **overrides: Any
) -> "Charge":
    """Build the next request inside scopes, for a loop of your own. Use `with` or `async with`.

    Entering reserves in each scope, and gives the request. Send it inside the block, and report
    what came of it to `chat`. Leaving settles. A request that is still in flight then has failed,
    with the block's exception if there is one.

    Args:
        chat: The conversation.
        *scopes: Those to charge, besides any that the code is inside.
        as_bytes: Whether to give what `next_request_bytes` would.
        **overrides: As for `next_request`.

    Returns:
        The context manager.

    Raises:
        BudgetError: A `max_total_cost` is reached, or the store failed. The request is still due.
        InvalidTransition, ConfigError: As for `next_request`.
    """
    return Charge(chat, accounts.scopes_around(scopes), overrides, as_bytes)


class Charge:
    """Reserves for one request of a conversation on entering, and settles on leaving.

    When it is async, only the store's part is done in another thread, so that the listener is
    called in this one.
    """

    def __init__(
        self, chat: Conversation, scopes: tuple[Account, ...], overrides: Request, as_bytes: bool
    ) -> None:
        self._chat, self._scopes, self._claim = chat, scopes, accounts.claim_on(scopes)
        self._overrides, self._as_bytes = overrides, as_bytes
        self._request: Any = None
        self._token: int | None = None

    def __enter__(self) -> Any:
        self._refuse_reuse()
        try:
            self._reserve()
            return self._opened()
        except BaseException:
            self.__exit__(None, _UNSENT)
            raise

    async def __aenter__(self) -> Any:
        self._refuse_reuse()
        try:
            await self._claim.wait_for(self._reserve)
            return self._opened()
        except BaseException:
            await self.__aexit__(None, _UNSENT)
            raise

    @uninterrupted
    def __exit__(self, _kind: object, error: BaseException | None, *_: object) -> None:
        self._end(error)
        self._claim.save()

    async def __aexit__(self, _kind: object, error: BaseException | None, *_: object) -> None:
        self._end(error)
        await self._claim.asave()

    def _refuse_reuse(self) -> None:
        if self._token is not None:
            raise ConfigError("Call charged anew for each request.")

    @uninterrupted
    def _reserve(self) -> None:
        """Build the request, and reserve for it in each scope."""
        claim = self._claim if self._scopes else None
        with self._claim.current():
            controls = Controls(self._chat)
            self._request = controls.next_request(self._overrides, claim, as_bytes=self._as_bytes)
            self._token = self._chat.request_token

    def _opened(self) -> Any:
        """Tell the listener what has happened, note this charge as open, and give the request."""
        Controls(self._chat).announce()
        if self._scopes:
            _OPEN.set(self)
        return self._request

    def _end(self, error: BaseException | None) -> None:
        """Fail the request if it is still in flight."""
        if _OPEN.get() is self:
            _OPEN.set(None)
        if self._token is not None and self._token == self._chat.request_token:
            self._chat.fail(error)


def refuse_a_second_charge(request: Request, bound: Iterable[HasAccount]) -> None:
    """Raise if the middleware is about to charge a scope that `charged` has, for one request."""
    charge = _OPEN.get()
    is_in_flight = charge and charge._token == charge._chat.request_token
    if charge and is_in_flight and request.get("messages") == charge._chat.messages:
        charged_already = {each.key for each in charge._scopes}
        if any(each.key in charged_already for each in accounts.scopes_around(bound)):
            fix = "Leave out `charged`, or use an unbound client with no AdvisorMiddleware."
            raise ConfigError(f"This request would be charged twice. {fix}")
