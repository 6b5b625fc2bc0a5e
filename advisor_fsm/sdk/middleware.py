"""One line that makes any agent on the SDK safe with the advisor."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any, Unpack, cast

import anthropic
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext
from anthropic.types import ThreadNotFoundError

from ..errors import ConfigError, ReplayNeeded
from ..governor import Attempt, Attempts, Governor, Options
from ..governor.state import ConversationState, new_id
from ..history.search import free_form
from ..machine import log
from ..rules import Refusal, repair, scan
from ..spend import Account, Budget, HasAccount, Ledger, Usage
from ..spend.accounts import scopes_around
from ..wire import Advisor, Block, Request, blocks
from ..wire.values import encode, is_plain_json
from . import compat, endpoints
from .scope import Client, refuse_a_second_charge

STATE = "advisor_state"
"""The key under which a framework keeps a conversation's state."""


class HasGovernor:
    """Makes the governor for the middleware or an adapter, which all take the same arguments."""

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._governor = Governor(advisor, budget, **options)


class AdvisorMiddleware(HasGovernor, anthropic.Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    Two request headers are read, and not sent on. `advisor-conversation: ID` names the
    conversation, and `advisor-use: off` adds no advisor to that request.

    Args:
        advisor, budget, **options: As for `Governor`. The platform is read from the client too.

    Raises:
        ConfigError: An argument is of the wrong kind. A request raises what `Governor.start` does.
    """

    _state: Mapping[str, Any] | None = None
    """The conversation's state, where an adapter keeps one."""
    _scopes: tuple[HasAccount, ...] = ()
    """The scopes that `bound` has given to this copy."""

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
                    if response.status_code in repair.ABOUT_THE_REQUEST:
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
                    if response.status_code in repair.ABOUT_THE_REQUEST:
                        await response.http_response.aread()
                    _report(attempt, response)
        return response

    def _body(self, request: APIRequest) -> Request | None:
        """Return the body, with its betas, if the request carries a history. Otherwise None."""
        limits = partial(self._governor._limits, self._scopes)
        if not endpoints.carries_a_history(request.method, _path(request), limits):
            return None
        body = request.options.content if request.json is None else request.json
        return endpoints.read_body(body, _headers(request), limits)

    def _attempts(self, request: APIRequest, body: Request, call_next: Any) -> Attempts:
        """Hand the request to the governor, which gives each attempt to make at it."""
        compat.check_order(client := compat.client_behind(call_next), self)
        options = endpoints.options_of(_path(request), _headers(request))
        if not options["counts_tokens"]:
            refuse_a_second_charge(body, self._scopes)
        options |= {"platform": compat.platform_of(client), "scopes": self._scopes}
        options["state"] = self._state
        return self._governor.attempts(body, **options)

    def _governed(self, request: APIRequest, attempt: Attempt, call_next: Any) -> APIRequest:
        """Return the request to send. Encoding it here saves as much as governing costs."""
        governed = attempt.request
        body = blocks.without(governed, "betas")
        is_opaque = compat.takes_bytes(compat.client_behind(call_next), self)
        rebuilt = compat.with_body(request, encode(body) if is_opaque and _is_plain(body) else body)
        headers = {k: v for k, v in request.headers.items() if k.lower() != endpoints.BETAS}
        betas = {endpoints.BETAS: ",".join(governed["betas"])} if "betas" in governed else {}
        rebuilt.options.headers = {**headers, **_omitting_ours(request), **betas}
        return rebuilt


_FOR_BOUND_CLIENTS = AdvisorMiddleware()
"""The middleware that `bind` adds. All clients share it, so it knows a conversation again."""


def bound(client: Client, scope: HasAccount) -> Client:
    """Copy a client so that its middleware also charges this scope, for `Scope.bind`."""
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
    return cast(Client, sdk.with_options(middleware=chain))


def without_default(client: Any) -> tuple[list[Any], tuple[HasAccount, ...]]:
    """Return a client's middleware without the one that `bind` added, and that one's scopes."""
    chain = list(getattr(client, "middleware", ()))
    for each in chain:
        if getattr(each, "_governor", None) is _FOR_BOUND_CLIENTS._governor:
            chain.remove(each)
            return chain, each._scopes
    return chain, ()


def unbound(client: Any) -> tuple[Any, tuple[Account, ...]]:
    """Return the client that `run` is to use, and the scopes that `run` itself must charge.

    There are none if the host has an `AdvisorMiddleware` of its own, since that charges them.
    """
    chain, scopes = without_default(client)
    # Only the caller's thread can tell if a scope has lost its context.
    accounts = scopes_around(scopes)
    if any(isinstance(each, AdvisorMiddleware) for each in chain):
        return client, ()
    return client.with_options(middleware=chain) if scopes else client, accounts


@contextmanager
def _replay_as_the_api_asks(request: APIRequest) -> Iterator[None]:
    """Turn `ReplayNeeded` into the SDK's error for a lost thread, so that the host resends it."""
    try:
        yield
    except ReplayNeeded as reason:
        log.info("Asking for the thread to be replayed: %s.", reason)
        body, asked = endpoints.thread_not_found(reason), httpx2.Request("POST", request.url)
        response = httpx2.Response(404, json=body, request=asked)
        raise ThreadNotFoundError(body["error"]["message"], response=response, body=body) from None


def _is_plain(body: Request) -> bool:
    """Whether the body is plain JSON data, which can be encoded here.

    Any other body is left for the SDK to convert or refuse. `check` has seen to the texts.
    """
    try:
        return is_plain_json([blocks.without(body, "messages"), free_form(body["messages"])])
    except scan.WRONG_SHAPE:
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
    return {name: anthropic.omit for name in request.headers if name.lower() in endpoints.OURS}


def watch(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> None:
    """Feed the body of a response to the attempt, now or as the host reads it."""
    source = response.http_response
    if source.is_stream_consumed:
        attempt.feed_bytes(source.content)
        attempt.end_of_bytes()
        return
    # The tee gives decoded bytes, which these two headers would misdescribe.
    stale = ("content-encoding", "content-length")
    headers = [pair for pair in source.headers.multi_items() if pair[0] not in stale]
    watched = httpx2.Response(source.status_code, headers=headers, stream=_Tee(source, attempt))
    watched.request = source.request
    watched.extensions = source.extensions
    response.http_response = watched


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes each chunk on as it comes, once the attempt has seen it."""

    def __init__(self, source: httpx2.Response, attempt: Attempt) -> None:
        self._source, self._attempt = source, attempt

    @property
    def elapsed(self) -> timedelta:
        """The time that the request took. A response asks its stream for this."""
        return self._source.elapsed

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._source.iter_bytes():
                self._attempt.feed_bytes(chunk)
                yield chunk
        finally:
            self._attempt.end_of_bytes()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._source.aiter_bytes():
                self._attempt.feed_bytes(chunk)
                await self._attempt.asave()
                yield chunk
        finally:
            self._attempt.end_of_bytes()
            await self._attempt.asave()

    def close(self) -> None:
        self._source.close()
        self._attempt.end_of_bytes()

    async def aclose(self) -> None:
        self._attempt.end_of_bytes()
        try:
            await self._source.aclose()
        finally:
            await self._attempt.asave()

    def __del__(self) -> None:
        """Settle the attempt of a stream that the host dropped without closing it."""
        if not self._attempt.is_over:
            self._attempt.end_of_bytes()
            self._attempt._draft.claim.save(later=True)  # Nothing can be awaited here.


def first_state(*seeds: object) -> dict[str, Any]:
    """Make the state of a new conversation, with an id that comes from the `seeds`.

    Until a reply is kept, a conversation is known only by what the framework can tell of it.
    """
    return ConversationState(new_id(*seeds), Ledger()).to_dict()


class ModelCall(AdvisorMiddleware):
    """Governs one call of a framework to its model, and keeps each attempt that the SDK makes."""

    def __init__(self, governor: Governor, state: Mapping[str, Any] | None) -> None:
        # The base class would make a governor, and this shares the adapter's.
        self._governor, self._state = governor, state
        self.attempts: list[Attempt] = []

    def client(self, client: Any) -> Any:
        """Copy the framework's client, so that the copy's requests belong to this call."""
        chain, self._scopes = without_default(client)
        if any(isinstance(each, AdvisorMiddleware) for each in chain):
            raise ConfigError("The adapter replaces AdvisorMiddleware. Leave that off the client.")
        return client.with_options(middleware=[*chain, self])

    def advisor_for(self, client: Any, model: str) -> Block | None:
        """Return the tool that the governor will add, which a framework must expect in replies."""
        policy = self._governor._policy_for({"platform": compat.platform_of(client)})
        advisor = policy.advisor
        return advisor.to_tool() if advisor and policy.adds_to({"model": model}) else None

    @property
    def state(self) -> Mapping[str, Any] | None:
        """The conversation's state after the last attempt."""
        return self.attempts[-1].state if self.attempts else self._state

    @property
    def cost(self) -> Decimal | None:
        """The cost of all attempts, or None until they are over. A lost one is estimated."""
        costs = [each._spent.estimated_cost if each._spent else None for each in self.attempts]
        return None if None in costs or not costs else sum(filter(None, costs), Decimal(0))

    def _governed(self, request: APIRequest, attempt: Attempt, call_next: Any) -> APIRequest:
        self.attempts.append(attempt)
        return super()._governed(request, attempt, call_next)
