"""Sending the requests of `run`, and waiting for them.

Retries of lost requests are taken over from the SDK, so that the conversation can count each. The
loop is written once, as a coroutine. `Blocking` never suspends it, so it needs no event loop.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from random import uniform
from threading import Event, Thread
from typing import Any, cast

import anthropic
import anyio
import attrs
import httpx2
from anthropic import APIRequest

from ..conversation import Controls, Conversation, encoding
from ..errors import ConfigError, ProtocolError
from ..machine.exchange import is_transient, may_have_run
from ..spend.budget import tightest
from ..wire import Request
from . import compat, middleware
from .scope import Charge

Take = Callable[[Any], Awaitable[object]]
Job = Callable[[], Coroutine[Any, Any, object]]

_END = object()


def check_client(chat: Conversation, client: Any, *, is_async: bool) -> None:
    """Refuse a client that is wrongly sync or async, or whose platform lacks the advisor tool."""
    if not _is_sdk(client):
        return
    if inspect.iscoroutinefunction(client.post) != is_async:
        raise ConfigError("run takes a sync client, and arun an async one.")
    settings, platform = Controls(chat).settings, compat.platform_of(client)
    has_advisor_tool = settings.advisor and settings.enabled and not settings.is_client_side
    if platform and not settings.platform and has_advisor_tool:
        attrs.evolve(settings, platform=platform).checked()


def _is_sdk(client: Any) -> bool:
    """Whether this is an SDK client. A test's stand-in has no retries to take over."""
    return isinstance(getattr(client, "max_retries", None), int) and hasattr(client, "post")


class Sender:
    """Chooses the client and the scopes for each request of one run, and reports its failure."""

    def __init__(self, chat: Conversation, client: Any, overrides: Request) -> None:
        self._overrides = overrides
        self._chat, (self._client, self._scopes) = chat, middleware.unbound(client)
        self._is_sdk = _is_sdk(client)
        self._guard, self._guarded = _Guard(client), cast(Any, None)
        self._retries = 0
        limits = tightest(chat.budget, *(scope.budget for scope in self._scopes))
        if limits.max_total_cost is not None or (chat.advisor and limits.is_limited):
            self._refuse_unseen_requests()

    def charge(self) -> Charge:
        return Charge(self._chat, self._scopes, self._overrides, False)

    def sending(self, request: Request, *, stream: bool) -> Callable[[], Any]:
        """Return a function that sends the request in flight.

        `create` would copy and encode the whole history each time. So where the client allows, it
        gets no messages, and the guard puts in the bytes that the conversation has kept.
        """
        client, request = self._client, request | {"stream": stream}
        if not self._can_guard:
            return partial(client.beta.messages.create, **request)
        if self._guarded is None:
            self._guarded = client.with_options(middleware=[self._guard, *client.middleware])
        self._guard.messages = None
        if compat.takes_bytes(client) and not (controls := Controls(self._chat)).is_consulting:
            self._guard.messages, request["messages"] = controls.encoded_messages(), []
        return partial(self._guarded.beta.messages.create, **request)

    @property
    def _can_guard(self) -> bool:
        """Whether `_Guard` can be added. That copies the client, losing any patch to `create`."""
        return self._is_sdk and "create" not in vars(self._client.beta.messages)

    def _refuse_unseen_requests(self) -> None:
        """Raise if the client could send requests that a budget would not count."""
        for each in getattr(self._client, "middleware", ()):
            if isinstance(each, compat.SENDS_ITS_OWN):
                fault = f"A Conversation cannot count the requests of a {type(each).__name__}."
                raise ConfigError(f"{fault} Leave it out: pauses resume, and `fallbacks` works.")
        if self._is_sdk and self._client.max_retries and not self._can_guard:
            raise ConfigError("The retries of a patched client go uncounted. Set max_retries=0.")

    @property
    def wait(self) -> float:
        """The seconds to wait before the next request, as the SDK would."""
        backoff = min(0.25 * 2.0 ** min(self._retries, 9), 8)
        return backoff * uniform(0.75, 1) if self._retries else 0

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
    """Whether a stream failed after the request may have run, in a way that is worth a retry."""
    is_servers = isinstance(error, anthropic.APIError | httpx2.TransportError | EndedEarly)
    return is_servers and may_have_run(error) and is_transient(error)


class _Lost(Exception):
    """Carries an error past the SDK's retries."""


class _Guard(anthropic.Middleware):
    """A middleware that keeps the SDK from retrying a request that may have been billed.

    It also puts in the conversation's encoded messages, where `Sender` has left them out.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self.messages: list[bytes] | None = None
        """The encoded messages of the request in flight, if it was made without them."""

    def _whole(self, request: APIRequest) -> APIRequest:
        if not self.messages:
            return request
        body = encoding.joined(cast(Request, request.json), self.messages)
        return compat.with_body(request, body)

    def handle(self, request: APIRequest, call_next: anthropic.CallNext) -> Any:
        with _carrying_losses():
            response = call_next(self._whole(request))
            if response.status_code >= 400 and may_have_run(response):
                response.read()
                raise compat.error_of(self._client, response.http_response)
        return response

    async def handle_async(self, request: APIRequest, call_next: anthropic.AsyncCallNext) -> Any:
        with _carrying_losses():
            response = await call_next(self._whole(request))
            if response.status_code >= 400 and may_have_run(response):
                await response.read()
                raise compat.error_of(self._client, response.http_response)
        return response


@contextmanager
def _carrying_losses() -> Iterator[None]:
    """Wrap the error of a request that may have run in `_Lost`, which the SDK does not retry."""
    try:
        yield
    except anthropic.APIError as error:
        if may_have_run(error):
            raise _Lost(error) from None
        raise


class Blocking:
    """Does the waiting for `run`, with no event loop.

    A read from a socket cannot be stopped, so another thread does it while the caller's waits.
    """

    def __init__(self) -> None:
        self._stopped, self._inbox = Event(), SimpleQueue[Any]()

    @staticmethod
    def finish(coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine that never suspends to its end."""
        with suppress(StopIteration):
            coroutine.send(None)
            raise AssertionError("The loop awaited something else than `Blocking`.")

    def wake(self) -> None:
        """End any wait, from any thread."""
        self._stopped.set()
        self._inbox.put(_END)

    @asynccontextmanager
    async def charged(self, charge: Charge) -> AsyncIterator[Any]:
        try:
            with charge as request:
                yield request
        finally:  # Ctrl-C may come just as the `with` is left. Leaving twice does no harm.
            charge.__exit__(None, None)

    async def exchange(self, send: Callable[[], Any], take: Take, *, stream: bool) -> None:
        """Call `send` in a thread, and pass its response or each of its events to `take`."""
        inbox = self._inbox = SimpleQueue()
        is_wanted = True

        def read() -> None:
            try:
                if not stream:
                    inbox.put(send())
                    return
                with send() as events:
                    for event in events:
                        if not is_wanted:
                            return
                        inbox.put(event)
            except BaseException as error:
                inbox.put(error)
            finally:
                inbox.put(_END)

        Thread(target=copy_context().run, args=[read], daemon=True, name="advisor_fsm").start()
        try:
            while not self._stopped.is_set() and (item := inbox.get()) is not _END:
                if isinstance(item, BaseException):
                    raise item
                await take(item)
        finally:
            is_wanted = False

    async def sleep(self, seconds: float) -> None:
        self._stopped.wait(seconds)

    async def result_of(self, value: Any) -> Any:
        if inspect.iscoroutine(value):
            value.close()
            raise ConfigError("An async tool or hook needs arun.")
        return value

    async def call(self, tool: Callable[[], Any]) -> Any:
        return await self.result_of(tool())


class Awaiting:
    """Does the waiting for `arun`, on asyncio or trio. Its methods match those of `Blocking`."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        loop: Any = anyio.lowlevel.current_token().native_token
        self._from_any_thread = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon

    def wake(self) -> None:
        self._from_any_thread(self.scope.cancel)

    def charged(self, charge: Charge) -> AbstractAsyncContextManager[Any]:
        return charge

    async def exchange(self, send: Callable[[], Any], take: Take, *, stream: bool) -> None:
        if not stream:
            await take(await send())
            return
        async with await send() as events:
            async for event in events:
                await take(event)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def result_of(self, value: Any) -> Any:
        return await value if inspect.isawaitable(value) else value

    async def call(self, tool: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(tool):
            return await tool()
        return await self.result_of(await anyio.to_thread.run_sync(tool, abandon_on_cancel=True))

    async def together(self, jobs: Sequence[Job]) -> None:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)
