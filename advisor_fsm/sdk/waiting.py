"""The two ways in which the loop waits: by blocking for `run`, and on an event loop for `arun`.

The loop is written once, as a coroutine. `Blocking` never suspends it, so it needs no event loop.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

import anyio
from anyio import lowlevel, to_thread

from ..errors import ConfigError
from .charging import Charge

Take = Callable[[Any], Awaitable[object]]
Job = Callable[[], Coroutine[Any, Any, object]]
_END = object()


class Blocking:
    """A read from a socket cannot be stopped, so a thread does it while the caller's waits."""

    def __init__(self) -> None:
        self._stopped, self._inbox = Event(), SimpleQueue[Any]()

    @staticmethod
    def finish(coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            coroutine.send(None)
        except StopIteration:
            return
        raise AssertionError("The loop awaited something else than `Blocking`.")

    def wake(self) -> None:
        self._stopped.set()
        self._inbox.put(_END)

    @asynccontextmanager
    async def charged(self, charge: Charge) -> AsyncIterator[Any]:
        with charge as request:
            yield request

    async def exchange(self, send: Callable[[], Any], take: Take, *, stream: bool) -> None:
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
    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        loop: Any = lowlevel.current_token().native_token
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
        return await self.result_of(await to_thread.run_sync(tool, abandon_on_cancel=True))

    async def together(self, jobs: Sequence[Job]) -> None:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(job)
