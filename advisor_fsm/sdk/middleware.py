"""One line that makes any agent on the SDK safe with the advisor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar, Unpack

import anthropic
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext
from anthropic.types import ThreadNotFoundError

from ..errors import ConfigError, ReplayNeeded
from ..governor import Attempts, Governor, Options
from ..governor.attempt import Attempt
from ..history.finding import free_form
from ..machine.events import log
from ..rules.messages import WRONG_SHAPE
from ..rules.refusal import ABOUT_THE_REQUEST, Refusal
from ..spend.account import Account
from ..spend.around import HasAccount, scopes_around
from ..spend.budget import Budget
from ..spend.ledger import Usage
from ..wire.advisor import Advisor
from ..wire.blocks import Request, without
from ..wire.encoding import encode, is_plain_json
from . import clients, endpoints
from .charging import refuse_a_second_charge
from .endpoints import BETAS, NAME, USE
from .watching import watch

Client = TypeVar("Client")


class AdvisorMiddleware(anthropic.Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    Two request headers are read, and not sent on. `advisor-conversation: ID` names the
    conversation, and `advisor-use: off` adds no advisor to that request.

    Args:
        advisor, budget, **options: As for `Governor`. The platform is read from the client too.

    Raises:
        ConfigError: An argument is of the wrong kind. A request raises what `Governor.start` does.
    """

    _state: Mapping[str, Any] | None = None
    """The conversation's, where an adapter keeps one."""

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._governor = Governor(advisor, budget, **options)
        self._scopes: tuple[HasAccount, ...] = ()

    @property
    def usage(self) -> Usage:
        """The usage of all requests that have passed through."""
        return self._governor.usage

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """The SDK's hook: govern `request`, send it with `call_next`, and return the response."""
        if (body := self._body(request)) is None:
            return call_next(_without_our_headers(request))
        with _replay_as_the_api_asks(request):
            for attempt in self._attempts(request, body, call_next):
                with attempt:
                    response = call_next(self._governed(request, attempt, call_next))
                    if response.status_code in ABOUT_THE_REQUEST:
                        response.http_response.read()
                    _report(attempt, response)
        return response

    async def handle_async(
        self, request: APIRequest, call_next: AsyncCallNext
    ) -> AsyncAPIResponse[Any]:
        """`handle`, for the `request` and `call_next` of an async client."""
        if (body := self._body(request)) is None:
            return await call_next(_without_our_headers(request))
        with _replay_as_the_api_asks(request):
            async for attempt in self._attempts(request, body, call_next):
                async with attempt:
                    response = await call_next(self._governed(request, attempt, call_next))
                    if response.status_code in ABOUT_THE_REQUEST:
                        await response.http_response.aread()
                    _report(attempt, response)
        return response

    def _body(self, request: APIRequest) -> Request | None:
        """The body of a request that carries a history, with its betas. None for any other."""
        around = self._governor, self._scopes
        if not endpoints.carries_a_history(request.method, _path(request), *around):
            return None
        body = request.options.content if request.json is None else request.json
        return endpoints.read_body(body, _headers(request), *around)

    def _attempts(self, request: APIRequest, body: Request, call_next: Any) -> Attempts:
        clients.check_order(client := clients.client_behind(call_next), self)
        options = endpoints.options_of(_path(request), _headers(request))
        if not options["counts_tokens"]:
            refuse_a_second_charge(body, self._scopes)
        options |= {"platform": clients.platform_of(client), "scopes": self._scopes}
        options["state"] = self._state
        return self._governor.attempts(body, **options)

    def _governed(self, request: APIRequest, attempt: Attempt, call_next: Any) -> APIRequest:
        """Return the request to send. Encoding it here saves as much as governing costs."""
        governed = attempt.request
        body = without(governed, "betas")
        is_opaque = clients.takes_bytes(clients.client_behind(call_next), self)
        rebuilt = clients.with_body(
            request, encode(body) if is_opaque and _is_plain(body) else body
        )
        headers = {k: v for k, v in request.headers.items() if k.lower() != BETAS}
        betas = {BETAS: ",".join(governed["betas"])} if "betas" in governed else {}
        rebuilt.options.headers = {**headers, **_omitting_ours(request), **betas}
        return rebuilt


_FOR_BOUND_CLIENTS = AdvisorMiddleware()
"""One for all, so that it knows a conversation again however often its client is bound."""


def bound(client: Client, scope: HasAccount) -> Client:
    """`Scope.bind`: the client with the same middleware, which also charges this scope."""
    sdk: Any = client
    if not isinstance(chain := getattr(sdk, "middleware", None), list | tuple):
        raise ConfigError(f"bind needs a client of the anthropic SDK, not {type(client).__name__}.")
    chain = list(chain)
    if not any(isinstance(each, AdvisorMiddleware) for each in chain):
        chain.append(_FOR_BOUND_CLIENTS)
    for at, each in enumerate(chain):
        if isinstance(each, AdvisorMiddleware):
            chain[at] = copy(each)
            chain[at]._scopes = (*each._scopes, scope)
    copied: Client = sdk.with_options(middleware=chain)
    return copied


def without_default(client: Any) -> tuple[list[Any], tuple[HasAccount, ...]]:
    """A client's middleware without any that `bind` added, and the scopes which that charged."""
    chain = list(getattr(client, "middleware", ()))
    for each in chain:
        if getattr(each, "_governor", None) is _FOR_BOUND_CLIENTS._governor:
            chain.remove(each)
            return chain, each._scopes
    return chain, ()


def unbound(client: Any) -> tuple[Any, tuple[Account, ...]]:
    """For `run`: the client, and the scopes around it that no middleware of the host's charges."""
    chain, scopes = without_default(client)
    # Only the caller's thread can tell if a scope has lost its context.
    accounts = scopes_around(scopes)
    if any(isinstance(each, AdvisorMiddleware) for each in chain):
        return client, ()
    return client.with_options(middleware=chain) if scopes else client, accounts


@contextmanager
def _replay_as_the_api_asks(request: APIRequest) -> Iterator[None]:
    try:
        yield
    except ReplayNeeded as reason:
        log.info("Asking for the thread to be replayed: %s.", reason)
        body, asked = endpoints.thread_not_found(reason), httpx2.Request("POST", request.url)
        response = httpx2.Response(404, json=body, request=asked)
        raise ThreadNotFoundError(body["error"]["message"], response=response, body=body) from None


def _is_plain(body: Request) -> bool:
    """Any other body is left for the SDK to convert or refuse. `check` has seen to the texts."""
    try:
        return is_plain_json([without(body, "messages"), free_form(body["messages"])])
    except WRONG_SHAPE:
        return False


def _path(request: APIRequest) -> str:
    return request.url.partition("?")[0]  # `request.path` takes 20 µs.


def _headers(request: APIRequest) -> dict[str, str]:
    return {k.lower(): v.strip() for k, v in request.headers.items() if isinstance(v, str)}


def _report(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> None:
    """Show a response to the attempt: an error at once, and a body as the host reads it."""
    http = response.http_response
    if not http.is_success:
        attempt.fail(Refusal(http.status_code, http.text if http.is_stream_consumed else ""))
    elif not attempt.is_over:
        watch(attempt, response)


def _without_our_headers(request: APIRequest) -> APIRequest:
    ours = _omitting_ours(request)
    return request.copy(headers={**request.headers, **ours}) if ours else request


def _omitting_ours(request: APIRequest) -> dict[str, anthropic.Omit]:
    return {name: anthropic.omit for name in request.headers if name.lower() in (NAME, USE)}
