"""One line that makes any agent on the SDK safe with the advisor."""

import json
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from typing import Any

import httpx2
from anthropic import (
    APIRequest,
    APIResponse,
    AsyncAPIResponse,
    AsyncCallNext,
    CallNext,
    Middleware,
    NotFoundError,
)

from ..errors import BudgetError, ConfigError
from ..governor import govern
from ..governor.memory import Memories, Memory
from ..governor.mending import learn
from ..governor.outgoing import Policy, ReplayNeeded
from ..machine.events import Listener, log
from ..spend.budget import Budget
from ..spend.ledger import Ledger, Usage
from ..spend.scope import ENTERED, LOCK
from ..wire.advisor import Advisor
from ..wire.blocks import Request, advisor_in, split_betas, without
from ..wire.models import platform_of
from .attempt import Attempt

_BETA_HEADER = "anthropic-beta"


class AdvisorMiddleware(Middleware):
    """Adds or governs the advisor, repairs histories, holds the budget and keeps true usage.

    The budget is per conversation, or per `Scope` inside one. With `repair=False`, a request that
    needs a repair raises `RepairError`. `memory` bounds the keys by which conversations are known.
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
        if not isinstance(advisor, Advisor | None) or not isinstance(budget, Budget | None):
            raise ConfigError("Pass the advisor as Advisor(model) and the budget as Budget(...).")
        platform_of({}, platform)
        self._policy = Policy(advisor, budget or Budget(), repair, platform)
        self._listener, self._memories, self._total = listener, Memories(memory), Ledger()
        self._has_warned = False

    @property
    def usage(self) -> Usage:
        """The usage of all requests that have passed through."""
        with LOCK:
            return self._total.summary()

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        if (body := self._body(request)) is None:
            return call_next(request)
        for sent, attempt in self._attempts(request, body):
            with attempt:
                response = call_next(sent)
                if response.status_code == 400:
                    response.http_response.read()
                attempt.watch(response, is_events=bool(body.get("stream")))
        return response

    async def handle_async(
        self, request: APIRequest, call_next: AsyncCallNext
    ) -> AsyncAPIResponse[Any]:
        if (body := self._body(request)) is None:
            return await call_next(request)
        for sent, attempt in self._attempts(request, body):
            with attempt:
                response = await call_next(sent)
                if response.status_code == 400:
                    await response.http_response.aread()
                attempt.watch(response, is_events=bool(body.get("stream")))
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
            if self._policy.limited:
                raise BudgetError("The budget cannot be held on a body that cannot be read.")
            return None
        self._warn_if_forgetful(request, body)
        headers = (v for k, v in request.headers.items() if k.lower() == _BETA_HEADER)
        return {**body, "betas": split_betas(",".join(v for v in headers if isinstance(v, str)))}

    def _warn_if_forgetful(self, request: APIRequest, body: Request) -> None:
        if self._has_warned or ENTERED.get() or not (self._policy.advisor and self._policy.limited):
            return
        agent = next((v for k, v in request.headers.items() if k.lower() == "user-agent"), "")
        if "pydantic-ai" in str(agent) and not advisor_in(body.get("tools")):
            self._has_warned = True
            log.warning(
                "pydantic-ai drops the blocks of an advisor that it did not declare, so this "
                "budget holds only within this process. Use a Scope, or declare its AdvisorTool."
            )

    def _attempts(self, request: APIRequest, body: Request) -> Iterator[tuple[APIRequest, Attempt]]:
        """The governed request, and then once more if the API's answer has a known cure."""
        try:
            attempt = self._start(body, None)
            yield _rebuilt(request, attempt.out.request), attempt
            with LOCK:
                cured = (
                    self._policy.repair and attempt.failure and learn(attempt.out, attempt.failure)
                )
            if cured:
                attempt = self._start(body, attempt.out.memory)
                yield _rebuilt(request, attempt.out.request), attempt
        except ReplayNeeded as reason:
            log.info("Asking for the thread to be replayed: %s.", reason)
            raise _thread_not_found(request, str(reason)) from None

    def _start(self, body: Request, memory: Memory | None) -> Attempt:
        with LOCK:
            out = govern(body, self._policy, self._memories, memory)
            return Attempt(out, body, self._memories, self._total, self._listener)


def _rebuilt(request: APIRequest, governed: Request) -> APIRequest:
    # `APIRequest.copy` deep-copies the body, so it is given one that has none.
    hollow = copy(request)
    hollow.options = copy(request.options)
    hollow.options.json_data = hollow.options.content = None
    headers = {k: v for k, v in request.headers.items() if k.lower() != _BETA_HEADER}
    if governed["betas"]:
        headers[_BETA_HEADER] = ",".join(governed["betas"])
    return hollow.copy(body=without(governed, "betas"), headers=headers)


def _thread_not_found(request: APIRequest, reason: str) -> NotFoundError:
    """The API's own signal to resend the whole history, which the SDK's threads act on."""
    message = f"AdvisorMiddleware did not send this: {reason}. Resend it as a new thread."
    details = {"error_code": "thread_not_found"}
    error = {"type": "not_found_error", "message": message, "details": details}
    body = {"type": "error", "error": error}
    response = httpx2.Response(404, json=body, request=httpx2.Request(request.method, request.url))
    return NotFoundError(message, response=response, body=body)
