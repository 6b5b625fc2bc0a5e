"""`run` and `arun`: an agent loop that drives a `Conversation` with an SDK client."""

from typing import Any, TypedDict, TypeVar, Unpack, overload

import anthropic
from pydantic import TypeAdapter

from ..conversation import Conversation
from ..conversation.controls import Controls
from ..errors import ConfigError, IncompleteTurn
from .retrying import Sender, check_client
from .tools import Toolbox, Tools
from .turn import Approve, OnEvent, Turn
from .waiting import Awaiting, Blocking

Output = TypeVar("Output")
_WHOLE = ("end_turn", "stop_sequence", "tool_use", "compaction", None)


class Options(TypedDict, total=False):
    stream: bool
    on_event: OnEvent | None
    approve: Approve | None
    max_steps: int
    max_pauses: int


@overload
def run(
    chat: Conversation, client: Any, tools: Tools | None = None, **options: Unpack[Options]
) -> str: ...
@overload
def run(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: type[Output],
    **options: Unpack[Options],
) -> Output: ...
def run(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: Any = None,
    **options: Unpack[Options],
) -> Any:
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
    turn = _turn(chat, client, tools, output_format, Blocking(), options)
    Blocking.finish(turn.drive())
    return _answer(turn, output_format)


@overload
async def arun(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    parallel: bool = True,
    **options: Unpack[Options],
) -> str: ...
@overload
async def arun(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: type[Output],
    parallel: bool = True,
    **options: Unpack[Options],
) -> Output: ...
async def arun(
    chat: Conversation,
    client: Any,
    tools: Tools | None = None,
    *,
    output_format: Any = None,
    parallel: bool = True,
    **options: Unpack[Options],
) -> Any:
    """`run`, for an async client. Cancelling it interrupts the turn too.

    Args:
        chat, client, tools, output_format, **options: As for `run`. Tools and hooks may be async,
            and a tool that is not runs in a thread.
        parallel: Whether the tools of one round run at the same time.

    Returns:
        What `run` does. It also raises the same.
    """
    waiter = Awaiting()
    turn = _turn(chat, client, tools, output_format, waiter, options)
    turn.parallel = parallel
    with waiter.scope:
        await turn.drive()
    return _answer(turn, output_format)


def _turn(
    chat: Conversation,
    client: Any,
    tools: Tools | None,
    output_format: Any,
    waiter: Blocking | Awaiting,
    options: Options,
) -> Turn:
    if unknown := options.keys() - Options.__optional_keys__:
        raise ConfigError(f"There is no option {min(unknown)!r}.")
    overrides = {}
    if output_format is not None:
        schema = anthropic.transform_schema(TypeAdapter(output_format).json_schema())
        config = Controls(chat).settings.params.get("output_config", {})
        overrides["output_config"] = {**config, "format": {"type": "json_schema", "schema": schema}}
    check_client(chat, client, is_async=isinstance(waiter, Awaiting))
    turn = Turn(chat, Sender(chat, client, overrides), Toolbox(chat, tools), waiter, **options)
    is_streamed = options.get("stream", Controls(chat).settings.params.get("stream"))
    turn.stream = bool(is_streamed or turn.on_event)
    return turn


def _answer(turn: Turn, output_format: Any) -> Any:
    chat = turn.chat
    was_interrupted = turn.is_stopped or turn.controls.was_interrupted
    if was_interrupted or chat.stop_reason not in _WHOLE:
        reason = None if was_interrupted else chat.stop_reason
        error = IncompleteTurn(
            f"The turn ended with {reason or 'an interrupt'}, not with an answer."
        )
        error.stop_reason, error.text = reason, chat.text
        raise error
    if output_format is None:
        return chat.text
    return TypeAdapter(output_format).validate_json(turn.controls.last_text)
