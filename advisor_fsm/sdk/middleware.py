"""One line that makes any agent on the SDK safe with the advisor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, TypeVar

import anthropic
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext
from anthropic.types import ThreadNotFoundError

from ..errors import BudgetError, ConfigError
from ..governor import MEMORY, MEMORY_BYTES, Governor
from ..governor.attempt import Attempt
from ..governor.outgoing import ReplayNeeded
from ..governor.shelf import Shelver
from ..machine.events import Listener, UsageListener, log
from ..rules.refusal import Refusal
from ..spend.account import Account
from ..spend.around import scopes_around
from ..spend.budget import Budget
from ..spend.ledger import Usage
from ..wire.advisor import Advisor
from ..wire.blocks import Request, split_betas, without
from . import clients
from .charging import refuse_a_second_charge
from .watching import watch

_BETAS, _NAME, _USE = "anthropic-beta", "advisor-conversation", "advisor-use"
_MESSAGES, _COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
_BATCHES = "/v1/messages/batches"
Client = TypeVar("Client")


class AdvisorMiddleware(anthropic.Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    Two request headers are read, and not sent on. `advisor-conversation: ID` names the
    conversation, and `advisor-use: off` adds no advisor to that request.

    Args:
        advisor: The advisor to add wherever it can advise. With None, a request's own is governed.
        budget: Limits for each conversation, and for each `Scope` that has none of its own.
        repair: Whether to mend a request that the API would refuse.
        listener: Called with each `Consultation`.
        on_usage: Called as each request ends, with its `Usage` and its priced consultations.
        store: A `Store` for what it remembers, which then outlasts a restart and is shared.
        platform: Where requests go. By default it is read from the client and the model id.
        memory, memory_bytes: Without a store, the most responses to remember, and the most bytes.

    Raises:
        ConfigError: An argument is of the wrong kind. A request raises it for a pair of models that
            the API refuses, `RepairError` for a fault that is not mended, and `BudgetError` where
            the budget cannot be held.
    """

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        *,
        repair: bool = True,
        listener: Listener | None = None,
        on_usage: UsageListener | None = None,
        store: Shelver | None = None,
        platform: str | None = None,
        memory: int = MEMORY,
        memory_bytes: int = MEMORY_BYTES,
    ) -> None:
        policy = {
            "repair": repair,
            "platform": platform,
            "listener": listener,
            "on_usage": on_usage,
        }
        self._governor = Governor(
            advisor, budget or Budget(), memory, memory_bytes, store, **policy
        )
        self._scopes: tuple[Account, ...] = ()

    @property
    def usage(self) -> Usage:
        """The usage of all requests that have passed through."""
        return self._governor.usage

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """The SDK's hook: govern `request`, send it with `call_next`, and return the response."""
        if (body := self._body(request)) is None:
            return call_next(_rebuilt(request, None))
        attempt = None
        with _replay_as_the_api_asks(request):
            for _ in range(2):
                policy = self._policy(request, body, call_next)
                attempt = self._governor.start(body, attempt, **policy)
                with _failure_reported(attempt, is_free=policy["is_free"]):
                    response = call_next(_rebuilt(request, attempt.request))
                    if response.status_code == 400:
                        response.http_response.read()
                    if not _is_cured(attempt, response):
                        break
        return response

    async def handle_async(
        self, request: APIRequest, call_next: AsyncCallNext
    ) -> AsyncAPIResponse[Any]:
        """`handle`, for the `request` and `call_next` of an async client."""
        if (body := self._body(request)) is None:
            return await call_next(_rebuilt(request, None))
        attempt = None
        with _replay_as_the_api_asks(request):
            for _ in range(2):
                policy = self._policy(request, body, call_next)
                attempt = await self._governor.astart(body, attempt, **policy)
                try:
                    with _failure_reported(attempt, is_free=policy["is_free"]):
                        response = await call_next(_rebuilt(request, attempt.request))
                        if response.status_code == 400:
                            await response.http_response.aread()
                        if not _is_cured(attempt, response):
                            break
                finally:
                    await attempt.asave()
        return response

    def _body(self, request: APIRequest) -> Request | None:
        """The body of a request that carries a history, with its betas. None for any other."""
        path = _path(request) if request.method.lower() == "post" else ""
        if path.endswith(_BATCHES) and self._limits().max_total_cost is not None:
            raise BudgetError("max_total_cost cannot be held on a batch, whose cost comes later.")
        if not path.endswith((_MESSAGES, _COUNT_TOKENS)):
            return None
        body = request.json
        if body is None and isinstance(request.options.content, bytes):
            with suppress(ValueError):
                body = json.loads(request.options.content)
        if isinstance(body, dict):
            return {**body, "betas": split_betas(_headers(request).get(_BETAS, ""))}
        if self._limits().is_limited:
            raise BudgetError("The budget cannot be held on a body that cannot be read.")
        return None

    def _limits(self) -> Budget:
        return self._governor.policy._replace(scopes=scopes_around(self._scopes)).limits

    def _policy(self, request: APIRequest, body: Request, call_next: Any) -> dict[str, Any]:
        """What the request's headers, its client and its scopes add to the governor's policy."""
        policy, client = self._governor.policy, clients.client_behind(call_next)
        headers = _headers(request)
        name, use = headers.get(_NAME), headers.get(_USE, "on").lower()
        if use not in ("on", "off") or name == "":
            raise ConfigError(
                f"The header {_USE} must be on or off, and {_NAME} must not be empty."
            )
        clients.check_order(client, self)
        scopes, is_free = scopes_around(self._scopes), _path(request).endswith(_COUNT_TOKENS)
        if not is_free:
            refuse_a_second_charge(body, scopes)
        return {
            "advisor": policy.advisor if use == "on" else None,
            "platform": policy.platform or clients.platform_of(client),
            "name": name,
            "scopes": scopes,
            "is_free": is_free,
            "host_drops": "pydantic-ai" in headers.get("user-agent", ""),
        }


_FOR_BOUND_CLIENTS = AdvisorMiddleware()
"""One for all, so that it knows a conversation again however often its client is bound."""


def bound(client: Client, scope: Account) -> Client:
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


def unbound(client: Client) -> tuple[Client, tuple[Account, ...]]:
    """For `run`: the client, and the scopes around it that no middleware of the host's charges."""
    sdk: Any = client
    chain = list(getattr(sdk, "middleware", ()))
    ours = next((each for each in chain if isinstance(each, AdvisorMiddleware)), None)
    if ours is None:
        return client, scopes_around()
    if ours._governor is not _FOR_BOUND_CLIENTS._governor:
        return client, ()
    chain.remove(ours)
    return sdk.with_options(middleware=chain), scopes_around(ours._scopes)


@contextmanager
def _failure_reported(attempt: Attempt, *, is_free: bool) -> Iterator[None]:
    if is_free:
        attempt.cancel()
    try:
        yield
    except BaseException as error:
        attempt.fail(error)
        raise


@contextmanager
def _replay_as_the_api_asks(request: APIRequest) -> Iterator[None]:
    try:
        yield
    except ReplayNeeded as reason:
        log.info("Asking for the thread to be replayed: %s.", reason)
        raise _thread_not_found(request, str(reason)) from None


def _path(request: APIRequest) -> str:
    return request.url.partition("?")[0]  # `request.path` takes 20 µs.


def _headers(request: APIRequest) -> dict[str, str]:
    return {k.lower(): v.strip() for k, v in request.headers.items() if isinstance(v, str)}


def _is_cured(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> bool:
    """Show the response to the governor. True if it is a 400 that one more attempt would cure."""
    http = response.http_response
    if not http.is_success:
        return attempt.fail(Refusal(http.status_code, http.text if http.status_code == 400 else ""))
    if not attempt.is_over:
        watch(attempt, response)
    return False


def _rebuilt(request: APIRequest, governed: Request | None) -> APIRequest:
    """The request without the library's own headers, and with the governed body if there is one."""
    ours = {name: anthropic.omit for name in request.headers if name.lower() in (_NAME, _USE)}
    if governed is None:
        return request.copy(headers={**request.headers, **ours}) if ours else request
    # `APIRequest.copy` would copy the whole history, only for it to be replaced.
    rebuilt = copy(request)
    options = rebuilt.options = copy(request.options)
    headers = {k: v for k, v in request.headers.items() if k.lower() != _BETAS} | ours
    if governed["betas"]:
        headers[_BETAS] = ",".join(governed["betas"])
    options.json_data, options.content, options.headers = without(governed, "betas"), None, headers
    return rebuilt


def _thread_not_found(request: APIRequest, reason: str) -> ThreadNotFoundError:
    """The API's own signal to resend the whole history, which the SDK's threads act on."""
    message = f"AdvisorMiddleware did not send this: {reason}. Resend it as a new thread."
    details = {"error_code": "thread_not_found"}
    error = {"type": "not_found_error", "message": message, "details": details}
    body = {"type": "error", "error": error}
    response = httpx2.Response(404, json=body, request=httpx2.Request(request.method, request.url))
    return ThreadNotFoundError(message, response=response, body=body)
