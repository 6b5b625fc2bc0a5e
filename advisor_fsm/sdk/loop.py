"""A small agent loop that drives a `Conversation` with an SDK client."""

import inspect
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import anyio
from anthropic import Anthropic, AsyncAnthropic
from anyio import to_thread

from ..conversation import Conversation
from ..conversation.core import ToolCall
from ..errors import ConfigError, InvalidInput, InvalidTransition, StepLimitError
from ..machine.events import log
from ..machine.tables import State
from ..wire.blocks import field
from ..wire.frozen import as_data, thaw
from .retrying import Sender

Tools = Mapping[str, Callable[..., Any]]
_RUNNING: set[Conversation] = set()
_RESULT_BLOCKS = ("text", "image", "document", "search_result", "tool_reference")


def run(
    chat: Conversation,
    client: Anthropic,
    tools: Tools | None = None,
    *,
    stream: bool = False,
    on_event: Callable[[Any], object] | None = None,
    max_steps: int = 50,
    max_pauses: int = 10,
) -> str:
    """Send requests and run tools until it is the user's move.

    Args:
        chat: The conversation. Ctrl-C interrupts its turn.
        client: An SDK client. The scopes around the call, and any that it is bound to, are charged.
        tools: A function for each tool's name, called with the input as keywords. Its exception
            becomes an error result.
        stream: Whether to stream the responses.
        on_event: Called with each stream event. It implies `stream`.
        max_steps, max_pauses: The most requests, and the most pauses in a row.

    Returns:
        `chat.text`.

    Raises:
        StepLimitError: A limit was reached. The conversation can be run again.
        ConfigError: A tool is async, or the client sends requests that a budget could not count.
        BudgetError: A `max_total_cost` is reached, or a scope's store failed. Nothing was sent.
        anthropic.APIError: A request failed and was not cured. It can be sent again.
    """
    if any(map(inspect.iscoroutinefunction, (tools or {}).values())):
        raise ConfigError("An async tool needs arun.")
    sender, stream = Sender(chat, client), stream or bool(on_event)
    with _running(chat):
        for step in _steps(chat, max_steps, max_pauses):
            if step:
                with _error_as_result(chat, step):
                    _answer(chat, step, _bound(tools, step)())
                continue
            with sender.charge() as request, sender.failure_reported():
                response: Any = sender.messages.create(**request | {"stream": stream})
                if not stream:
                    chat.receive(response)
                    continue
                with response:
                    for event in response:
                        _feed(chat, event, on_event)
            if wait := sender.wait:
                time.sleep(wait)
    return chat.text


async def arun(
    chat: Conversation,
    client: AsyncAnthropic,
    tools: Tools | None = None,
    *,
    stream: bool = False,
    on_event: Callable[[Any], object] | None = None,
    max_steps: int = 50,
    max_pauses: int = 10,
) -> str:
    """`run`, for an async client. Cancelling it interrupts the turn.

    Args:
        chat, client, stream, max_steps, max_pauses: As for `run`.
        tools, on_event: As for `run`, and they may be async. A tool that is not runs in a thread.

    Returns:
        `chat.text`.

    Raises:
        StepLimitError, BudgetError, anthropic.APIError: As for `run`.
    """
    sender, stream = Sender(chat, client), stream or bool(on_event)
    with _running(chat):
        for step in _steps(chat, max_steps, max_pauses):
            if step:
                with _error_as_result(chat, step):
                    call = _bound(tools, step)
                    is_async = inspect.iscoroutinefunction(call)
                    result = call() if is_async else await to_thread.run_sync(call)
                    _answer(chat, step, await result if inspect.isawaitable(result) else result)
                continue
            async with sender.charge() as request:
                with sender.failure_reported():
                    response: Any = await sender.messages.create(**request | {"stream": stream})
                    if not stream:
                        chat.receive(response)
                        continue
                    async with response:
                        async for event in response:
                            if inspect.isawaitable(shown := _feed(chat, event, on_event)):
                                await shown
            if wait := sender.wait:
                await anyio.sleep(wait)
    return chat.text


def _steps(chat: Conversation, max_steps: int, max_pauses: int) -> Iterator[ToolCall | None]:
    """Each call to run, and None for each request to send."""
    steps = pauses = 0
    while True:
        yield from chat.pending_tool_calls
        if not chat.can_send:
            return
        steps, pauses = steps + 1, pauses + 1 if chat.state is State.PAUSED else 0
        if steps > max_steps or pauses > max_pauses:
            limit = f"max_steps={max_steps}" if steps > max_steps else f"max_pauses={max_pauses}"
            raise StepLimitError(f"The turn is not over after {limit}. Run again, or interrupt().")
        yield None


def _feed(chat: Conversation, event: Any, on_event: Callable[[Any], object] | None) -> object:
    chat.feed(event)
    return on_event and on_event(event)


def _bound(tools: Tools | None, call: ToolCall) -> Callable[[], Any]:
    if not tools or call.name not in tools:
        raise LookupError(f"There is no tool named {call.name!r}.")
    return partial(tools[call.name], **thaw(call.input))


def _answer(chat: Conversation, call: ToolCall, result: Any) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("The tool is async, which needs arun.")
    kinds = [field(as_data(each), "type") for each in result] if isinstance(result, list) else []
    if kinds and all(kind in _RESULT_BLOCKS for kind in kinds):
        # An image that cannot be sent is an error. As JSON it would fill the context.
        with suppress(*[InvalidInput] * ("image" not in kinds)):
            chat.add_tool_result(call.id, result)
            return
    if not isinstance(result, str):
        result = json.dumps(result, ensure_ascii=False, default=_as_json)
    chat.add_tool_result(call.id, _sendable(result))


def _sendable(text: str) -> str:
    """A file name can hold lone surrogates, which no request can carry."""
    return text.encode(errors="backslashreplace").decode()


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


@contextmanager
def _error_as_result(chat: Conversation, call: ToolCall) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("The tool %r raised %s.", call.name, type(error).__name__)
        chat.add_tool_result(call.id, _sendable(f"{type(error).__name__}: {error}"), is_error=True)


@contextmanager
def _running(chat: Conversation) -> Iterator[None]:
    if chat in _RUNNING:
        raise InvalidTransition("This conversation is being run already. Use queue_user.")
    _RUNNING.add(chat)
    try:
        if chat.request_token:
            chat.fail()  # It was saved in flight, and that answer will never come.
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            chat.interrupt()
        raise
    finally:
        _RUNNING.discard(chat)
