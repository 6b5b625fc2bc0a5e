"""A small agent loop that drives a `Conversation` with an SDK client."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from anthropic import Anthropic, AsyncAnthropic
from anyio import to_thread

from ..blocks import Request, field
from ..consultations import log
from ..conversation import Conversation
from ..core import ToolCall
from ..errors import ConfigError, InvalidInput, ProtocolError, StepLimitError
from ..frozen import as_data, thaw
from ..states import State

Tools = Mapping[str, Callable[..., Any]]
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
    """Send requests and run tools until it is the user's move, and return `chat.text`.

    Each tool is called with its input as keywords. `on_event` sees every stream event.
    """
    if any(map(inspect.iscoroutinefunction, (tools or {}).values())):
        raise ConfigError("An async tool needs arun.")
    with _interrupted_on_cancel(chat):
        for step in _steps(chat, stream or bool(on_event), max_steps, max_pauses):
            if isinstance(step, ToolCall):
                with _error_as_result(chat, step):
                    _answer(chat, step, _bound(tools, step)())
                continue
            with _failure_reported(chat):
                response: Any = client.beta.messages.create(**step)
                if not step["stream"]:
                    chat.receive(response)
                    continue
                with response:
                    for event in response:
                        _feed(chat, event, on_event)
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
    """`run` for an async client. A tool that is not async runs in a worker thread."""
    with _interrupted_on_cancel(chat):
        for step in _steps(chat, stream or bool(on_event), max_steps, max_pauses):
            if isinstance(step, ToolCall):
                with _error_as_result(chat, step):
                    call = _bound(tools, step)
                    is_async = inspect.iscoroutinefunction(call)
                    result = call() if is_async else await to_thread.run_sync(call)
                    _answer(chat, step, await result if inspect.isawaitable(result) else result)
                continue
            with _failure_reported(chat):
                response: Any = await client.beta.messages.create(**step)
                if not step["stream"]:
                    chat.receive(response)
                    continue
                async with response:
                    async for event in response:
                        if inspect.isawaitable(shown := _feed(chat, event, on_event)):
                            await shown
    return chat.text


def _steps(
    chat: Conversation, stream: bool, max_steps: int, max_pauses: int
) -> Iterator[Request | ToolCall]:
    if chat.request_token:
        chat.fail()  # It was saved in flight, and that answer will never come.
    steps = pauses = 0
    while True:
        yield from chat.pending_tool_calls
        if not chat.can_send:
            return
        steps, pauses = steps + 1, pauses + 1 if chat.state is State.PAUSED else 0
        if steps > max_steps or pauses > max_pauses:
            limit = f"max_steps={max_steps}" if steps > max_steps else f"max_pauses={max_pauses}"
            raise StepLimitError(f"The turn is not over after {limit}. Run again, or interrupt().")
        yield chat.next_request() | {"stream": stream}


def _feed(chat: Conversation, event: Any, on_event: Callable[[Any], object] | None) -> object:
    chat.feed(event)
    return on_event and on_event(event)


def _bound(tools: Tools | None, call: ToolCall) -> Callable[[], Any]:
    if not tools or call.name not in tools:
        raise LookupError(f"There is no tool named {call.name!r}.")
    return partial(tools[call.name], **thaw(call.input))


def _answer(chat: Conversation, call: ToolCall, result: Any) -> None:
    is_blocks = isinstance(result, list) and result != []
    is_blocks = is_blocks and all(field(as_data(b), "type") in _RESULT_BLOCKS for b in result)
    if not (isinstance(result, str) or is_blocks):
        result = json.dumps(result, ensure_ascii=False, default=str)
    try:
        chat.add_tool_result(call.id, result)
    except InvalidInput:
        chat.add_tool_result(call.id, json.dumps(result, ensure_ascii=False, default=str))


@contextmanager
def _error_as_result(chat: Conversation, call: ToolCall) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("The tool %r raised %s.", call.name, type(error).__name__)
        chat.add_tool_result(call.id, f"{type(error).__name__}: {error}", is_error=True)


@contextmanager
def _failure_reported(chat: Conversation) -> Iterator[None]:
    try:
        yield
        if chat.request_token:
            raise ProtocolError("The stream ended before message_stop.")
    except Exception as error:
        if not chat.request_token or not chat.fail(error):
            raise


@contextmanager
def _interrupted_on_cancel(chat: Conversation) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            chat.interrupt()
        raise
