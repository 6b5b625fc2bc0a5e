"""One line that makes any agent on the SDK safe with the advisor."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

import anthropic
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext

from ..errors import BudgetError
from ..governor import Governor
from ..governor.attempt import Attempt
from ..governor.outgoing import ReplayNeeded
from ..machine.events import Listener, log
from ..rules.refusal import Refusal
from ..spend.budget import Budget
from ..spend.ledger import Usage
from ..spend.scope import ENTERED
from ..wire.advisor import Advisor
from ..wire.blocks import Request, advisor_in, split_betas, without
from .watching import watch

_BETA_HEADER = "anthropic-beta"


class AdvisorMiddleware(anthropic.Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    Args:
        advisor: The advisor to add to each request. With None, a request's own is governed.
        budget: Limits for each conversation, or for each `Scope` inside one.
        repair: Whether to mend a request that the API would refuse.
        listener: Called with each `Consultation`.
        platform: Where requests go. By default it is read from the model id.
        memory: How many keys of conversations to remember.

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
        memory: int = 50_000,
    ) -> None:
        self._governor = Governor(advisor, budget or Budget(), repair, platform, listener, memory)
        self._has_warned = False

    @property
    def usage(self) -> Usage:
        """The usage of all requests that have passed through."""
        return self._governor.usage

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """The SDK's hook: govern `request`, send it with `call_next`, and return the response."""
        if (body := self._body(request)) is None:
            return call_next(request)
        attempt = None
        for _ in range(2):
            with self._attempt(request, body, attempt) as attempt:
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
            return await call_next(request)
        attempt = None
        for _ in range(2):
            with self._attempt(request, body, attempt) as attempt:
                response = await call_next(_rebuilt(request, attempt.request))
                if response.status_code == 400:
                    await response.http_response.aread()
                if not _is_cured(attempt, response):
                    break
        return response

    def _body(self, request: APIRequest) -> Request | None:
        """The Messages request with its betas, or None for any other call."""
        if request.method.lower() != "post" or not request.path.endswith("/v1/messages"):
            return None
        body = request.json
        if body is None and isinstance(request.options.content, bytes):
            with suppress(ValueError):
                body = json.loads(request.options.content)
        if not isinstance(body, dict):
            if self._governor.limited:
                raise BudgetError("The budget cannot be held on a body that cannot be read.")
            return None
        self._warn_if_forgetful(request, body)
        headers = (v for k, v in request.headers.items() if k.lower() == _BETA_HEADER)
        return {**body, "betas": split_betas(",".join(v for v in headers if isinstance(v, str)))}

    def _warn_if_forgetful(self, request: APIRequest, body: Request) -> None:
        adds_under_budget = self._governor.advisor and self._governor.limited
        if self._has_warned or ENTERED.get() or not adds_under_budget:
            return
        agent = next((v for k, v in request.headers.items() if k.lower() == "user-agent"), "")
        if "pydantic-ai" in str(agent) and not advisor_in(body.get("tools")):
            self._has_warned = True
            log.warning(
                "pydantic-ai drops the blocks of an advisor that it did not declare, so this "
                "budget holds only within this process. Use a Scope, or declare its AdvisorTool."
            )

    @contextmanager
    def _attempt(self, call: APIRequest, body: Request, after: Attempt | None) -> Iterator[Attempt]:
        try:
            attempt = self._governor.start(body, after)
            try:
                yield attempt
            except BaseException:
                attempt.fail()
                raise
        except ReplayNeeded as reason:
            log.info("Asking for the thread to be replayed: %s.", reason)
            raise _thread_not_found(call, str(reason)) from None


def _is_cured(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> bool:
    """Show the response to the governor. True if it is a 400 that one more attempt would cure."""
    http = response.http_response
    if not http.is_success:
        return attempt.fail(Refusal(http.status_code, http.text if http.status_code == 400 else ""))
    watch(attempt, response)
    return False


def _rebuilt(request: APIRequest, governed: Request) -> APIRequest:
    # `APIRequest.copy` deep-copies the body, so it is given one that has none.
    hollow = copy(request)
    hollow.options = copy(request.options)
    hollow.options.json_data = hollow.options.content = None
    headers = {k: v for k, v in request.headers.items() if k.lower() != _BETA_HEADER}
    if governed["betas"]:
        headers[_BETA_HEADER] = ",".join(governed["betas"])
    return hollow.copy(body=without(governed, "betas"), headers=headers)


def _thread_not_found(request: APIRequest, reason: str) -> anthropic.NotFoundError:
    """The API's own signal to resend the whole history, which the SDK's threads act on."""
    message = f"AdvisorMiddleware did not send this: {reason}. Resend it as a new thread."
    details = {"error_code": "thread_not_found"}
    error = {"type": "not_found_error", "message": message, "details": details}
    body = {"type": "error", "error": error}
    response = httpx2.Response(404, json=body, request=httpx2.Request(request.method, request.url))
    return anthropic.NotFoundError(message, response=response, body=body)
