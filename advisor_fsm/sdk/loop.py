"""`run` and `arun`: an agent loop that drives a `Conversation` with an SDK client."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, cast

import anthropic
from attrs import Factory, define
from pydantic import TypeAdapter
from typing_extensions import TypeVar

from .. import prompts
from ..conversation import Controls, Conversation, ToolCall
from ..errors import AdvisorError, ConfigError, IncompleteTurn, StepLimitError, Suspended
from ..machine import State, exchange
from ..signals import uninterrupted
from ..wire.responses import DISCARDED
from .tools import Toolbox, Tools
from .transport import Awaiting, Blocking, EndedEarly, Sender, check_client

Waiter = Blocking | Awaiting
OnEvent = Callable[[Any], object]
Approve = Callable[[ToolCall], Any]
Output = TypeVar("Output", default=str)

_WHOLE = ("end_turn", "stop_sequence", "tool_use", "compaction", None)
"""The stop reasons of an answer that is complete."""


class Discard(anthropic.BaseModel):
    """Tells `on_event` that what came since the last `message_start` is no part of the answer."""

    type: Literal["discard"]


class _Stopped(BaseException):
    """Ends the loop after an interrupt. It is no `Exception`, which would count as a failure."""


@define
class Loop:
    """One turn of `run` or `arun`. The `waiter` does all that differs between the two."""

    chat: Conversation
    sender: Sender
    tools: Toolbox
    waiter: Waiter
    stream: bool = False
    on_event: OnEvent | None = None
    approve: Approve | None = None
    max_steps: int = exchange.MAX_STEPS
    max_pauses: int = exchange.MAX_PAUSES
    parallel: bool = False

    controls: Controls = Factory(lambda self: Controls(self.chat), takes_self=True)
    is_stopped: bool = False
    """Whether `chat.interrupt` was called. The conversation is then no longer this loop's."""
    _hook_error: Exception | None = None
    _failed_toolsets: set[str] = Factory(set)
    _undecided: dict[str, Sequence[ToolCall]] = Factory(dict)
    """For each call of this round that waits, the calls on which a person must decide."""

    async def drive(self) -> None:
        """Run the turn. The outer `try` makes Ctrl-C a Stop even while the inner one tidies up."""
        try:
            try:
                self.tools.check(takes_async=isinstance(self.waiter, Awaiting))
                self.controls.attach(self._stop)
                if self.chat.request_token:
                    self.chat.fail()  # It was saved in flight, and that answer will never come.
                await self._until_users_move()
            finally:
                self.controls.detach(self._stop)
        except (_Stopped, AdvisorError):
            if not self.is_stopped:
                raise
        except BaseException as error:
            self._interrupt_for(error)
            raise

    def _stop(self) -> None:
        """Tell the loop, from any thread, that the conversation was interrupted."""
        self.is_stopped = True
        self.waiter.wake()

    def _go_on(self) -> None:
        """Raise `_Stopped` if the conversation was interrupted."""
        if self.is_stopped:
            raise _Stopped

    @uninterrupted
    def _interrupt_for(self, error: BaseException) -> None:
        """End the turn if the `error` is Ctrl-C or a cancellation."""
        if not (isinstance(error, Exception) or self.is_stopped):
            self.controls.detach(self._stop)
            self.is_stopped = True
            self.chat.interrupt()

    async def _until_users_move(self) -> None:
        """Answer calls and send requests in turn, until there is nothing to send."""
        chat, steps, pauses = self.chat, 0, 0
        while True:
            self._go_on()
            if calls := chat.pending_tool_calls:
                await self._answer(calls)
                self._go_on()
            if not chat.can_send:
                return
            steps, pauses = steps + 1, pauses + 1 if chat.state is State.PAUSED else 0
            if steps > self.max_steps or pauses > self.max_pauses:
                name = "max_steps" if steps > self.max_steps else "max_pauses"
                fault = f"The turn is not over after {name}={getattr(self, name)}."
                raise StepLimitError(f"{fault} Run again, or interrupt().")
            await self._exchange()
            if wait := self.sender.wait:
                await self.waiter.sleep(wait)

    async def _exchange(self) -> None:
        """Send one request, and report what came of it."""
        chat, has_shown = self.chat, False

        async def take(item: Any) -> None:
            nonlocal has_shown
            (chat.feed if self.stream else chat.receive)(item, token=token)
            if self.on_event and not is_advisors:
                has_shown = True
                await self._show(item)

        async with self.waiter.charged(self.sender.charge()) as request:
            token, is_advisors = chat.request_token, self.controls.is_consulting
            send = self.sender.sending(request, stream=self.stream)
            try:
                await self.waiter.exchange(send, take, stream=self.stream)
                self._go_on()
                if chat.request_token == token:
                    raise EndedEarly("The stream ended before message_stop.")
            except Exception as error:
                self._go_on()
                if error is self._hook_error or chat.request_token != token:
                    raise
                fatal = self.sender.report(error, stream=self.stream)
            except BaseException as error:
                self._interrupt_for(error)  # Before the charge ends, to keep what was shown.
                raise
            else:
                self.sender.succeeded()
                fatal, has_shown = None, has_shown and chat.stop_reason in DISCARDED
        if has_shown:
            await self._show(Discard(type="discard"))
        if fatal:
            raise fatal from fatal.__cause__

    async def _show(self, event: Any) -> None:
        """Pass an event to `on_event`, noting an error as the hook's and not the request's."""
        assert self.on_event
        try:
            await self.waiter.result_of(self.on_event(event))
        except Exception as error:
            self._hook_error = error
            raise

    async def _answer(self, calls: list[ToolCall]) -> None:
        """Run or deny a round's calls, and raise `Suspended` if any wait for approval.

        It asks about every call first, so that a person can decide on all of them at once.
        """
        verdicts = [(call, await self._verdict(call)) for call in calls]
        for call, verdict in verdicts:
            if verdict is False or isinstance(verdict, str):
                self.tools.answer(call, f"{prompts.DENIED} {verdict or ''}".strip(), is_error=True)
        jobs = [partial(self._call, call) for call, verdict in verdicts if verdict is True]
        self._failed_toolsets.clear()
        self._undecided = {call.id: [call] for call, verdict in verdicts if verdict is None}
        # The actions of a toolset, such as a click and then a key, build on each other.
        is_parallel = self.parallel and not any(call.toolset_name for call in calls)
        if is_parallel and len(jobs) > 1 and isinstance(self.waiter, Awaiting):
            await self.waiter.together(jobs)
        else:
            for job in jobs:
                await job()
        self._go_on()
        for call in self.chat.pending_tool_calls:
            if call.id not in self._undecided:  # Its own task was cancelled.
                self.tools.answer(call, prompts.MISSING_RESULT, is_error=True)
        if self._undecided:
            undecided = [call for each in self._undecided.values() for call in each]
            error = Suspended(f"{len(undecided)} call(s) wait for approval. Run again to go on.")
            error.calls = undecided
            raise error

    async def _verdict(self, call: ToolCall) -> bool | str | None:
        """Ask `approve` about a call. With no such hook, every call is approved."""
        verdict = await self.waiter.result_of(self.approve(call)) if self.approve else True
        self._go_on()
        if not isinstance(verdict, bool | str | None):
            raise ConfigError("approve must return True, False, a reason to deny, or None to wait.")
        return verdict

    async def _call(self, call: ToolCall) -> None:
        """Run one tool, and add its result or its error to the conversation."""
        if self.is_stopped:
            return
        try:
            if call.toolset_name in self._failed_toolsets:
                raise RuntimeError("Not run, because an earlier action failed.")
            result = await self.waiter.call(self.tools.bound(call))
            has_failed = not self.is_stopped and self.tools.answer(call, result)
        except Suspended as inner:  # From a subagent's run. The tool will run again.
            self._undecided[call.id] = inner.calls
            return
        except Exception as error:
            has_failed = True
            with self.controls.lock:
                if not self.is_stopped:
                    self.tools.answer_with(call, error)
        if has_failed and call.toolset_name:
            self._failed_toolsets.add(call.toolset_name)


class RunOptions(TypedDict, total=False):
    """The options that `run` and `arun` share. Each is a field of `Loop`."""

    stream: bool
    on_event: OnEvent | None
    approve: Approve | None
    max_steps: int
    max_pauses: int


def run(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: type[Output] | None = None,
    **options: Unpack[RunOptions],
) -> Output:
    """Send requests and run tools until it is the user's move.

    Args:
        chat: The conversation. `chat.interrupt()` from any thread, or Ctrl-C, stops its turn.
        client: An SDK client. The scopes around the call, and any that it is bound to, are charged.
        tools: Functions for the tools that the conversation has only as definitions: a list of the
            SDK's runnable tools, or a mapping of names to functions.
        output_format: A pydantic model, or another type, that the answer must fit.
        **options: Any of the following.
        stream: Whether to stream the responses.
        on_event: Called with each of the executor's stream events, so it implies `stream`. An event
            of type "discard" takes back all since the last `message_start`.
        approve: Called with each `ToolCall`. True runs it, False or a reason denies it, and None
            leaves it for a later run.
        max_steps, max_pauses: The most requests (50), and the most pauses in a row (10).

    Returns:
        `chat.text`, or with `output_format` the answer as that type.

    Raises:
        IncompleteTurn: The model refused or was cut off, or the turn was interrupted.
        Suspended: `approve` left a call undecided. The conversation can be saved and run again.
        StepLimitError: A limit was reached. The conversation can be run again.
        ConfigError: A tool has no function or is async, or a budget could not count the requests.
        BudgetError: A `max_total_cost` is reached, or a scope's store failed. Nothing was sent.
        anthropic.APIError: A request failed, in spite of any retries. It can be sent again.
    """
    loop = _new_loop(chat, client, tools, output_format, Blocking(), options)
    Blocking.finish(loop.drive())
    return cast(Output, _answer(loop, output_format))


async def arun(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: type[Output] | None = None,
    parallel: bool = True,
    **options: Unpack[RunOptions],
) -> Output:
    """`run`, for an async client. Cancelling it interrupts the turn too.

    Args:
        chat, client, tools, output_format, **options: As for `run`. Tools and hooks may be async,
            and a tool that is not runs in a thread.
        parallel: Whether the tools of one round run at the same time.

    Returns:
        What `run` does. It also raises the same.
    """
    waiter = Awaiting()
    loop = _new_loop(chat, client, tools, output_format, waiter, options)
    loop.parallel = parallel
    with waiter.scope:
        await loop.drive()
    return cast(Output, _answer(loop, output_format))


def _new_loop(
    chat: Conversation, client: Any, tools: Any, kind: Any, waiter: Waiter, options: RunOptions
) -> Loop:
    """Check the arguments of `run` or `arun`, and make its loop. `kind` is the answer's type."""
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise ConfigError(f"There is no option {min(unknown)!r}.")
    params, overrides = Controls(chat).settings.params, {}
    if kind is not None:
        schema = anthropic.transform_schema(TypeAdapter(kind).json_schema())
        config = params.get("output_config", {})
        overrides["output_config"] = {**config, "format": {"type": "json_schema", "schema": schema}}
    check_client(chat, client, is_async=isinstance(waiter, Awaiting))
    loop = Loop(chat, Sender(chat, client, overrides), Toolbox(chat, tools), waiter, **options)
    loop.stream = bool(options.get("stream", params.get("stream")) or loop.on_event)
    return loop


def _answer(loop: Loop, output_format: Any) -> Any:
    """Return the answer of a turn that is over, or raise `IncompleteTurn` if it has none."""
    chat = loop.chat
    was_interrupted = loop.is_stopped or loop.controls.was_interrupted
    if was_interrupted or chat.stop_reason not in _WHOLE:
        reason = None if was_interrupted else chat.stop_reason
        ending = reason or "an interrupt"
        error = IncompleteTurn(f"The turn ended with {ending}, not with an answer.")
        error.stop_reason, error.text = reason, chat.text
        raise error
    if output_format is None:
        return chat.text
    return TypeAdapter(output_format).validate_json(loop.controls.last_text)
