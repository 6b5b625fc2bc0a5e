"""`run` and `arun`: an agent loop that drives a `Conversation`, and runs the host's tools."""

import inspect
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, Literal, TypedDict, Unpack, cast, get_type_hints

import anthropic
import pydantic
from anthropic.tools import ToolError
from anthropic.types.beta import BetaToolUseBlock
from attrs import Factory, define
from typing_extensions import TypeVar

from .. import errors, prompts
from ..conversation import Controls, Conversation, ToolCall, settings
from ..errors import ConfigError
from ..history.content import FIELDS
from ..machine import State, exchange, log
from ..signals import uninterrupted
from ..wire import Block, responses, values
from ..wire.blocks import field, without
from .transport import Awaiting, Blocking, EndedEarly, Sender, check_client

Tools = Mapping[str, Any] | Iterable[Any]
"""A function or a runnable tool for each name, or a list of the SDK's runnable tools."""

_CLIENT_TYPES = ("custom", "bash_", "text_editor_", "memory_", "computer_", "browser_")
_RESULT_BLOCKS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"source": str, "title": str, "content": list},
    "tool_reference": {"tool_name": str},
}
"""What a result may hold, with the fields that tell such a block from a row of data."""
_OPTIONAL = {"type", "cache_control", "citations"}
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)


class Toolbox:
    """The functions behind a conversation's tools."""

    def __init__(self, chat: Conversation, tools: Tools | None) -> None:
        self._chat, self._controls = chat, Controls(chat)
        self._validators: dict[str, Callable[..., Block]] = {}
        self._given = dict(tools) if isinstance(tools, Mapping) else _by_name(list(tools or ()))

    def check(self, *, takes_async: bool) -> None:
        """Refuse what would otherwise fail only once the executor has called it."""
        functions = self._functions()
        for tool in self._controls.settings.tools:
            is_clients = str(tool.get("type") or "custom").startswith(_CLIENT_TYPES)
            name = _name_of(tool)
            # The members of a toolset may be given one by one, and their names are not known here.
            is_missing = name not in functions if "name" in tool else not functions
            if is_clients and is_missing:
                fix = f"Use anthropic.beta_tool, or pass tools={{{name!r}: function}}."
                raise ConfigError(f"The tool {name!r} has no function. {fix} Snapshots keep none.")
        for name, function in functions.items():
            if not callable(target := getattr(function, "call", function)):
                raise ConfigError(f"The tool {name!r} must be a function or a runnable tool.")
            if inspect.iscoroutinefunction(target) and not takes_async:
                raise ConfigError(f"The tool {name!r} is async, which needs arun.")

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        """Return the call's function with its input, validated as the SDK's tool runner would."""
        functions, arguments = self._functions(), values.thaw(call.input)
        offered = {_name_of(tool): tool for tool in self._controls.settings.tools}
        function = functions.get(call.toolset_name or "", functions.get(call.name))
        if function is None or (call.toolset_name or call.name) not in offered:
            raise LookupError(f"There is no tool named {call.name!r}.")
        if hasattr(function, "toolset_name"):
            names: Block = {"name": call.name, "toolset_name": call.toolset_name}
            use = BetaToolUseBlock(type="tool_use", id=call.id, input=arguments, **names)
            return partial(function.tool_result, use)
        if hasattr(function, "call") and hasattr(function, "to_dict"):
            return partial(function.call, arguments)
        if call.name not in self._validators:
            declared = field(offered[call.toolset_name or call.name], "input_schema", "properties")
            self._validators[call.name] = validator_for(function, declared or ())
        return partial(function, **self._validators[call.name](**arguments))

    def answer(self, call: ToolCall, result: Any, *, is_error: bool = False) -> bool:
        """Add whatever a tool returned as its result, and say whether that is an error."""
        if call.toolset_name and isinstance(result, dict) and result.get("tool_use_id") == call.id:
            is_error, content = bool(result.get("is_error")), result.get("content") or ""
        else:
            content = _as_content(result)
        self._chat.add_tool_result(call.id, content, is_error)
        return is_error

    def answer_with(self, call: ToolCall, error: Exception) -> None:
        """Add the error that a tool raised as its result."""
        log.warning("The tool %r raised %s.", call.name, type(error).__name__)
        if isinstance(error, ToolError):
            with suppress(errors.InvalidInput):
                self.answer(call, error.content, is_error=True)
                return
        self.answer(call, f"{type(error).__name__}: {error}", is_error=True)

    def _functions(self) -> dict[str, Any]:
        return {**self._controls.runnables, **self._given}


def _by_name(tools: list[Any]) -> dict[str, Any]:
    if all(hasattr(tool, "call") for tool in tools):
        return settings.runnables_in(tools)
    raise ConfigError("Give tools as a list of the SDK's runnable tools, or as {name: function}.")


def _name_of(tool: Block) -> str:
    """Return a tool's name, or for a toolset the name in its type."""
    return str(tool.get("name") or tool["type"].partition("_toolset")[0])


def _as_content(result: Any) -> str | list[Any]:
    """Turn what a tool returned into a result's content: its own blocks, or else text."""
    result = list(result) if isinstance(result, tuple | Iterator) else result
    if result and isinstance(result, list) and all(map(_is_block, result)):
        return result
    text = result if isinstance(result, str) else _as_json(result)
    # A file name can hold lone surrogates, which no request can carry.
    return text.encode(errors="backslashreplace").decode()


def _is_block(value: Any) -> bool:
    """Whether a value is a content block that a result may hold, and not just data."""
    block = values.as_data(value)
    kind = block.get("type") if isinstance(block, dict) else None
    if not (isinstance(kind, str) and (needed := _RESULT_BLOCKS.get(kind))):
        return False
    known = {*needed, *_OPTIONAL, *FIELDS.get(kind, ())}
    return block.keys() <= known and all(isinstance(block.get(k), v) for k, v in needed.items())


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.model_dump(mode="json") if hasattr(part, "model_dump") else str(part)

    return json.dumps(value, ensure_ascii=False, default=plain)


def validator_for(function: Callable[..., Any], declared: Container[str]) -> Callable[..., Block]:
    """Make a function that takes a tool's input as keywords, and returns it validated.

    pydantic reads only plain functions, so a stand-in takes the signature of any other callable.
    `declared` are the names in the tool's schema. The model cannot replace what else a host bound.
    """
    bound = function.keywords if isinstance(function, partial) else {}
    fixed = [name for name in bound if name not in declared]

    def stand_in(**arguments: Any) -> Block:
        return without(arguments, *fixed)

    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in _BY_NAME and each.name not in fixed:
            kind = max(each.kind, Parameter.KEYWORD_ONLY)
            parameters.append(each.replace(annotation=_resolved(each, function), kind=kind))
    if all(each.annotation is Any for each in parameters):
        return stand_in
    stand_in.__dict__["__signature__"] = inspect.Signature(parameters)
    stand_in.__annotations__ = {each.name: each.annotation for each in parameters}
    stand_in.__qualname__ = "the tool's input"
    return pydantic.validate_call(config={"arbitrary_types_allowed": True})(stand_in)


def _resolved(parameter: Parameter, function: Any) -> Any:
    """Return a parameter's type, or `Any` if it has none or only a type checker imports it."""
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        hint = get_type_hints(holder, names, include_extras=True)["it"]
    except NameError:
        return Any
    return Any if hint is Parameter.empty else hint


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
        except (_Stopped, errors.AdvisorError):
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
                raise errors.StepLimitError(f"{fault} Run again, or interrupt().")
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
                fatal, has_shown = None, has_shown and chat.stop_reason in responses.DISCARDED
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
            error = errors.Suspended(f"{len(undecided)} call(s) wait for approval. Run it again.")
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
        except errors.Suspended as inner:  # From a subagent's run. The tool will run again.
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
        schema = anthropic.transform_schema(pydantic.TypeAdapter(kind).json_schema())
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
        error = errors.IncompleteTurn(f"The turn ended with {ending}, not with an answer.")
        error.stop_reason, error.text = reason, chat.text
        raise error
    if output_format is None:
        return chat.text
    return pydantic.TypeAdapter(output_format).validate_json(loop.controls.last_text)
