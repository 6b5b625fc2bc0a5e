"""Charging a `Conversation`'s request to scopes. It needs no SDK."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from ..conversation import Conversation
from ..conversation.controls import Controls
from ..errors import BudgetError, ConfigError
from ..signals import uninterrupted
from ..spend.account import Account, claim_on
from ..spend.around import HasAccount, scopes_around
from ..wire.blocks import Request
from .scope import Scope

_OPEN: ContextVar["Charge | None"] = ContextVar("advisor_fsm.charge", default=None)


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
    return Charge(chat, scopes_around(scopes), overrides, as_bytes)


class Charge:
    """Only the store's part is done in another thread, so the listener is called in this one."""

    def __init__(
        self, chat: Conversation, scopes: tuple[Account, ...], overrides: Request, as_bytes: bool
    ) -> None:
        self._chat, self._scopes, self._claim = chat, scopes, claim_on(scopes)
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
        claim = self._claim if self._scopes else None
        with self._claim.current():
            self._request = Controls(self._chat).next_request(
                self._overrides, claim, as_bytes=self._as_bytes
            )
            self._token = self._chat.request_token

    def _opened(self) -> Any:
        Controls(self._chat).announce()
        if self._scopes:
            _OPEN.set(self)
        return self._request

    def _end(self, error: BaseException | None) -> None:
        if _OPEN.get() is self:
            _OPEN.set(None)
        if self._token is not None and self._token == self._chat.request_token:
            self._chat.fail(error)


_UNSENT = BudgetError("The request was not sent.")


def refuse_a_second_charge(request: Request, bound: Iterable[HasAccount]) -> None:
    """For the middleware, which may be about to charge the request of an open `charged`."""
    charge = _OPEN.get()
    if charge and charge._token == charge._chat.request_token:
        is_same = request.get("messages") == charge._chat.messages
        if is_same and {each.key for each in scopes_around(bound)} & {
            each.key for each in charge._scopes
        }:
            raise ConfigError(
                "This request would be charged twice. Leave out `charged`, or send it with a "
                "client that is not bound and has no AdvisorMiddleware."
            )
