"""Retries of lost requests, taken over from the SDK so that the conversation can count each."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import uniform
from typing import Any, cast

import anthropic
import attrs
import httpx2
from anthropic import APIRequest

from ..conversation import Conversation
from ..conversation.controls import Controls
from ..conversation.shapes import joined
from ..errors import ConfigError, ProtocolError
from ..machine.failure import is_transient, may_have_run
from ..spend.budget import tightest
from ..wire.blocks import Request
from .charging import Charge
from .clients import SENDS_ITS_OWN, error_of, platform_of, takes_bytes, with_body
from .middleware import unbound


def check_client(chat: Conversation, client: Any, *, is_async: bool) -> None:
    if not _is_sdk(client):
        return
    if inspect.iscoroutinefunction(client.post) != is_async:
        raise ConfigError("run takes a sync client, and arun an async one.")
    settings, platform = Controls(chat).settings, platform_of(client)
    has_advisor_tool = settings.advisor and settings.enabled and not settings.is_client_side
    if platform and not settings.platform and has_advisor_tool:
        attrs.evolve(settings, platform=platform).checked()


def _is_sdk(client: Any) -> bool:
    """Otherwise it is a test's stand-in, which has no retries to take over."""
    return isinstance(getattr(client, "max_retries", None), int) and hasattr(client, "post")


class Sender:
    """Chooses the client and the scopes for each request of one run, and reports its failure."""

    def __init__(self, chat: Conversation, client: Any, overrides: Request) -> None:
        self._overrides = overrides
        self._chat, (self._client, self._scopes) = chat, unbound(client)
        self._is_sdk = _is_sdk(client)
        self._guard, self._guarded = _Guard(client), cast(Any, None)
        self._retries = 0
        limits = tightest(chat.budget, *(scope.budget for scope in self._scopes))
        if limits.max_total_cost is not None or (chat.advisor and limits.is_limited):
            self._refuse_unseen_requests()

    def charge(self) -> Charge:
        return Charge(self._chat, self._scopes, self._overrides, False)

    def sending(self, request: Request, *, stream: bool) -> Callable[[], Any]:
        """The call that sends the request in flight.

        `create` would copy and encode the whole history each time. So where the client allows, it
        gets no messages, and the guard puts in the bytes that the conversation has kept.
        """
        client, request = self._client, request | {"stream": stream}
        if not self._can_guard:
            return partial(client.beta.messages.create, **request)
        if self._guarded is None:
            self._guarded = client.with_options(middleware=[self._guard, *client.middleware])
        self._guard.messages = None
        if takes_bytes(client) and not (controls := Controls(self._chat)).is_consulting:
            self._guard.messages, request["messages"] = controls.encoded_messages(), []
        return partial(self._guarded.beta.messages.create, **request)

    @property
    def _can_guard(self) -> bool:
        """Guarding takes a copy of the client, which would lose a patch to its `create`."""
        return self._is_sdk and "create" not in vars(self._client.beta.messages)

    def _refuse_unseen_requests(self) -> None:
        for each in getattr(self._client, "middleware", ()):
            if isinstance(each, SENDS_ITS_OWN):
                raise ConfigError(
                    f"A Conversation cannot count the requests of a {type(each).__name__}. Leave "
                    "it out: pauses are resumed anyway, and the parameter `fallbacks` works."
                )
        if self._is_sdk and self._client.max_retries and not self._can_guard:
            raise ConfigError("The retries of a patched client go uncounted. Set max_retries=0.")

    @property
    def wait(self) -> float:
        """The seconds to wait before the next request, as the SDK would."""
        return (
            min(0.25 * 2.0 ** min(self._retries, 9), 8) * uniform(0.75, 1) if self._retries else 0
        )

    def succeeded(self) -> None:
        self._retries = 0

    def report(self, error: Exception, *, stream: bool) -> Exception | None:
        """Tell the conversation of a failure. Returns the error to raise, or None to go on."""
        is_retried = isinstance(error, _Lost) or (stream and _has_broken_off(error))
        error = error.args[0] if isinstance(error, _Lost) else error
        if self._chat.fail(error):
            return None
        self._retries += 1
        may_retry = self._is_sdk and self._retries <= self._client.max_retries
        return None if is_retried and may_retry else error


class EndedEarly(ProtocolError):
    """A stream ended in the middle, and with no error."""


def _has_broken_off(error: Exception) -> bool:
    is_servers = isinstance(error, anthropic.APIError | httpx2.TransportError | EndedEarly)
    return is_servers and may_have_run(error) and is_transient(error)


class _Lost(Exception):
    """Carries an error past the SDK's retries."""


class _Guard(anthropic.Middleware):
    def __init__(self, client: Any) -> None:
        self._client = client
        self.messages: list[bytes] | None = None
        """Those of the request in flight, if it was made without them."""

    def _whole(self, request: APIRequest) -> APIRequest:
        return (
            with_body(request, joined(cast(Request, request.json), self.messages))
            if self.messages
            else request
        )

    def handle(self, request: APIRequest, call_next: anthropic.CallNext) -> Any:
        with _carrying_losses():
            response = call_next(self._whole(request))
            if response.status_code >= 400 and may_have_run(response):
                response.read()
                raise error_of(self._client, response.http_response)
        return response

    async def handle_async(self, request: APIRequest, call_next: anthropic.AsyncCallNext) -> Any:
        with _carrying_losses():
            response = await call_next(self._whole(request))
            if response.status_code >= 400 and may_have_run(response):
                await response.read()
                raise error_of(self._client, response.http_response)
        return response


@contextmanager
def _carrying_losses() -> Iterator[None]:
    try:
        yield
    except anthropic.APIError as error:
        if may_have_run(error):
            raise _Lost(error) from None
        raise
