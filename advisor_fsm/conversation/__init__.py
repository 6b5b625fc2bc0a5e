"""The moves."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..errors import ConfigError, InvalidInput, InvalidTransition
from ..history import trimming
from ..machine.events import Listener
from ..machine.tables import State
from ..spend.budget import Budget
from ..wire import stream
from ..wire.advisor import Advisor
from ..wire.blocks import MAX_MESSAGES, Request
from ..wire.frozen import given
from . import adoption, building, changes, flights, inputs, rewinding, shapes, turns
from .core import Core, move
from .facts import Facts
from .settings import Settings, read_params, read_tools

Content = str | Sequence[Any]


class Conversation(Core):
    """A conversation with Claude. It does no I/O: tell it what happened, and ask what to send.

    Every other keyword is a parameter of `client.beta.messages.create`, and passes through.
    Use it from one thread or task at a time. Only `queue_user` is safe from any.
    """

    __slots__ = ()

    def __init__(
        self,
        model: str,
        max_tokens: int,
        *,
        tools: Sequence[Any] | None = None,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        platform: str | None = None,
        listener: Listener | None = None,
        **params: Any,
    ) -> None:
        own, declared = read_tools(tools)
        if advisor and declared:
            raise ConfigError("The advisor is given twice. Leave it out of tools.")
        if max_tokens is None:
            raise ConfigError("max_tokens must be a whole number.")
        params = read_params({"model": model, "max_tokens": max_tokens, **params})
        settings = Settings(params, own, advisor or declared, budget or Budget(), platform=platform)
        self._start(Facts(settings.checked(warn=True)).begin(State.IDLE), listener)

    @classmethod
    def from_request(
        cls,
        request: Mapping[str, Any],
        budget: Budget | None = None,
        *,
        platform: str | None = None,
        listener: Listener | None = None,
    ) -> Self:
        """Adopt an existing history: count its consultations and derive its state."""
        facts = adoption.adopt(request, budget or Budget(), platform)
        return cls.__new__(cls)._start(facts, listener)

    @move("add_user")
    def add_user(self, content: Content) -> None:
        """Add user input. If a server call is still open, it is held until that has ended."""
        turns.add_input(self._facts, "add_user", inputs.user_input(content))

    @move("queue_user")
    def queue_user(self, content: Content) -> None:
        """Hold user input for the first request that may carry it. Legal in every state."""
        turns.add_input(self._facts, "queue_user", inputs.user_input(content))

    @move("next_request")
    def next_request(self, /, **overrides: Any) -> Request:
        """The keywords for `client.beta.messages.create`. The request is now in flight."""
        request = self._take_off(overrides)
        request["messages"] = list(self._facts.history.messages)
        return request

    @move("next_request")
    def next_request_bytes(self, /, **overrides: Any) -> shapes.EncodedRequest:
        """`next_request` as JSON bytes and headers. Each message is encoded only once."""
        return shapes.as_bytes(self._take_off(overrides), self._facts.history.encoded())

    def next_batch_request(self, custom_id: str, **overrides: Any) -> Request:
        """`next_request` as the keywords for `client.beta.messages.batches.create`."""
        return shapes.for_batch(self.next_request(**overrides), custom_id)

    def count_tokens_request(self) -> Request:
        """The next request as the keywords for `count_tokens`. Nothing is put in flight."""
        if not self.can_send:
            error = self._refusal("count_tokens_request", None)
            error.state, error.allowed = self.state, self.allowed
            raise error
        return shapes.for_count_tokens(self._preview())

    @move("receive")
    def receive(self, response: Any, *, token: int | None = None) -> None:
        """Take a whole response, as a dict or an SDK message."""
        self._check_token(token)
        flights.receive(self._facts, response)

    def feed(self, event: Any, *, token: int | None = None) -> None:
        """Take one stream event, as a dict or an SDK object. `message_stop` ends the response."""
        flight = self._facts.flight
        if flight and token in (None, self._facts.requests) and flight.stream.add_piece(event):
            return
        if not stream.is_ignored(event):
            self._feed(event, token=token)

    @move("feed")
    def _feed(self, event: Any, *, token: int | None) -> None:
        self._check_token(token)
        flights.feed(self._facts, stream.read_event(event))

    @move("add_tool_result")
    def add_tool_result(self, id: str, content: Content, is_error: bool = False) -> None:
        """Answer one of `pending_tool_calls`, in any order."""
        facts = self._facts
        call = facts.history.cursor.owed.get(id) if isinstance(id, str) else None
        if call is None or id in facts.results:
            fault = "is not pending" if call is None else "has its result already"
            pending = [each.id for each in self.pending_tool_calls]
            raise InvalidInput(f"The call {id!r} {fault}. Results are owed for {pending}.")
        turns.add_result(facts, inputs.tool_result(call, content, is_error))

    @move("fail")
    def fail(self, error: Any = None, *, token: int | None = None) -> bool:
        """The request failed, and can be sent again. True if the cause has been cured."""
        self._check_token(token)
        return flights.fail(self._facts, error)

    @move("interrupt")
    def interrupt(self) -> None:
        """Abandon the turn. Owed results become errors, and text that was streamed is kept."""
        flights.interrupt(self._facts)

    @move("rewind")
    def rewind(self) -> Any:
        """Take back and return the last user input or round of results. The spend stays."""
        if "rewind" not in self.allowed:
            raise InvalidTransition("There is no input to take back.")
        return rewinding.rewind(self._facts)

    @move("set_executor")
    def set_executor(self, /, model: str, *, advisor: Advisor | None = None, **params: Any) -> None:
        """Switch the executor, with any advisor and parameters that it needs. None unsets one."""
        params = self._facts.settings.with_params({**params, "model": model}).params
        changes.change(self._facts, params=params, advisor=advisor or self.advisor, warn=True)

    @move("set_advisor")
    def set_advisor(self, advisor: Advisor | None) -> None:
        """Switch the advisor, or go on without one."""
        changes.change(self._facts, advisor=advisor, warn=True)

    @move("set_budget")
    def set_budget(self, budget: Budget) -> None:
        """Replace the limits. What has been spent counts against the new ones."""
        changes.set_budget(self._facts, budget)

    @move("disable_advisor")
    def disable_advisor(self) -> None:
        """Switch the advisor off until `enable_advisor`."""
        changes.change(self._facts, enabled=False)

    @move("enable_advisor")
    def enable_advisor(self) -> None:
        """Switch the advisor on again."""
        changes.need_advisor(self._facts)
        changes.change(self._facts, enabled=True)

    @move("force_consultation")
    def force_consultation(self) -> None:
        """Have the next request consult: by `tool_choice` where allowed, else by a reminder."""
        changes.force_consultation(self._facts)

    @move("add_tools")
    def add_tools(self, *tools: Any) -> None:
        """Offer more tools."""
        changes.add_tools(self._facts, tools)

    @move("remove_tools")
    def remove_tools(self, *names: str) -> None:
        """Withdraw tools by name."""
        changes.remove_tools(self._facts, names)

    @move("add_instruction")
    def add_instruction(self, text: str) -> None:
        """Add a standing instruction with the system's authority."""
        changes.add_instruction(self._facts, inputs.nonblank(text, "An instruction"))

    @move("trim")
    def trim(
        self,
        *,
        max_messages: int | None = None,
        max_tokens: int | None = None,
        count: trimming.Counter = trimming.rough_tokens,
    ) -> None:
        """Leave out the oldest messages that do not fit, as `advisor_fsm.trim` does."""
        start = trimming.first_kept(self._facts.history.messages, max_messages, max_tokens, count)
        changes.trim(self._facts, start)

    @move("replace_history")
    def replace_history(self, summary: str) -> None:
        """Replace the history with the host's summary. Mid-turn, the last exchange stays."""
        changes.replace_history(self._facts, inputs.nonblank(summary, "A summary"))

    def subagent(
        self, model: str, *, advisor: Advisor | bool | None = True, **settings: Any
    ) -> Self:
        """A new conversation with this one's advisor, and a copy of what is left of its budget."""
        return type(self)(model, **changes.inherited(self._facts, advisor) | settings)

    def _take_off(self, overrides: Mapping[str, Any]) -> Request:
        facts = self._facts
        may_be_too_long = len(facts.history.messages) + len(facts.held) > MAX_MESSAGES - 3
        if may_be_too_long and len(self.messages) > MAX_MESSAGES:
            raise InvalidTransition(f"The history is over {MAX_MESSAGES:,} messages. Call trim.")
        if overrides:
            building.check_overrides(facts, overrides := given(overrides))
        return building.take_off(facts, overrides)

    def _check_token(self, token: int | None) -> None:
        if token is not None and token != self.request_token:
            raise self._refusal("", token)
