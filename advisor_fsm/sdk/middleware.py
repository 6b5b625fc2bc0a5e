"""One line that makes any agent on the SDK safe with the advisor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any, Self

import anthropic
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext
from anthropic.types import ThreadNotFoundError

from ..errors import BudgetError, ConfigError
from ..governor import MEMORY, MEMORY_BYTES, Governor
from ..governor.attempt import Attempt
from ..governor.outgoing import ReplayNeeded
from ..machine.events import Listener, log
from ..rules.refusal import Refusal
from ..spend.budget import Budget, tightest
from ..spend.ledger import Usage
from ..spend.scope import Scope, accounts_around
from ..wire.advisor import Advisor
from ..wire.blocks import Request, split_betas, without
from . import clients
from .watching import watch

_BETAS, _NAME, _USE = "anthropic-beta", "advisor-conversation", "advisor-use"
_MESSAGES, _COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"


class AdvisorMiddleware(anthropic.Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    Two request headers are read, and not sent on. `advisor-conversation: ID` names the
    conversation, and `advisor-use: off` adds no advisor to that request.

    Args:
        advisor: The advisor to add wherever it can advise. With None, a request's own is governed.
        budget: Limits for each conversation, and for each `Scope` that has none of its own.
        repair: Whether to mend a request that the API would refuse.
        listener: Called with each `Consultation`.
        platform: Where requests go. By default it is read from the client and the model id.
        memory, memory_bytes: The most responses to remember, and the most bytes for that.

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
        platform: str | None = None,
        memory: int = MEMORY,
        memory_bytes: int = MEMORY_BYTES,
    ) -> None:
        policy = {"repair": repair, "platform": platform, "listener": listener}
        self._governor = Governor(advisor, budget or Budget(), memory, memory_bytes, **policy)
        self._scopes: tuple[Scope, ...] = ()

    @property
    def usage(self) -> Usage:
        """The usage of all requests that have passed through."""
        return self._governor.usage

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """The SDK's hook: govern `request`, send it with `call_next`, and return the response."""
        if (body := self._body(request)) is None:
            return call_next(_rebuilt(request, None))
        attempt = None
        for _ in range(2):
            with self._attempt(request, body, call_next, attempt) as attempt:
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
        for _ in range(2):
            with self._attempt(request, body, call_next, attempt) as attempt:
                response = await call_next(_rebuilt(request, attempt.request))
                if response.status_code == 400:
                    await response.http_response.aread()
                if not _is_cured(attempt, response):
                    break
        return response

    def _inside(self, scope: Scope) -> Self:
        """For `Scope.bind`: the same middleware, which also charges this scope."""
        bound = copy(self)
        bound._scopes = (*self._scopes, scope)
        return bound

    def _body(self, request: APIRequest) -> Request | None:
        """The body of a request that carries a history, with its betas. None for any other."""
        if request.method.lower() != "post" or not _path(request).endswith(
            (_MESSAGES, _COUNT_TOKENS)
        ):
            return None
        body = request.json
        if body is None and isinstance(request.options.content, bytes):
            with suppress(ValueError):
                body = json.loads(request.options.content)
        if isinstance(body, dict):
            return {**body, "betas": split_betas(_headers(request).get(_BETAS, ""))}
        budgets = (scope.budget for scope in accounts_around(self._scopes))
        if tightest(self._governor.policy.budget, *budgets).is_limited:
            raise BudgetError("The budget cannot be held on a body that cannot be read.")
        return None

    def _policy(self, request: APIRequest, call_next: Any) -> dict[str, Any]:
        """What the request's headers, its client and its scopes add to the governor's policy."""
        policy, client = self._governor.policy, clients.client_behind(call_next)
        headers = _headers(request)
        name, use = headers.get(_NAME), headers.get(_USE, "on").lower()
        if use not in ("on", "off") or name == "":
            raise ConfigError(
                f"The header {_USE} must be on or off, and {_NAME} must not be empty."
            )
        clients.check_order(client, self)
        return {
            "advisor": policy.advisor if use == "on" else None,
            "platform": policy.platform or clients.platform_of(client),
            "name": name,
            "scopes": accounts_around(self._scopes),
            "host_drops": "pydantic-ai" in headers.get("user-agent", ""),
        }

    @contextmanager
    def _attempt(
        self, request: APIRequest, body: Request, call_next: Any, after: Attempt | None
    ) -> Iterator[Attempt]:
        try:
            attempt = self._governor.start(body, after, **self._policy(request, call_next))
            if _path(request).endswith(_COUNT_TOKENS):
                attempt.cancel()
            try:
                yield attempt
            except BaseException as error:
                attempt.fail(error)
                raise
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
