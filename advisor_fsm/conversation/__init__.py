"""The moves."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from attrs import evolve

from ..errors import ConfigError, InvalidInput, InvalidTransition
from ..history import trimming
from ..machine.events import Listener
from ..machine.tables import Outcome, State
from ..spend.account import LOCK, Claim
from ..spend.budget import Budget, check_budget
from ..wire import stream
from ..wire.advisor import Advisor
from ..wire.blocks import MAX_MESSAGES, Message, Request, without
from ..wire.frozen import given
from . import (
    adoption,
    building,
    changes,
    flights,
    forgetting,
    inputs,
    rewinding,
    secrets,
    shapes,
    turns,
)
from .core import Core, move
from .facts import Facts
from .settings import Settings, read_params, read_tools, runnables_in
from .spelling import refuse_near_misses

Content = str | Sequence[Any]


class Conversation(Core):
    """A conversation with Claude. It does no I/O: tell it what happened, and ask what to send.

    A move that raises has changed nothing. Use a conversation from one thread or task at a time.
    Only `queue_user` is safe from any.

    Args:
        model: The executor, which is the model that answers.
        max_tokens: The limit on each of the executor's responses.
        tools: Tool definitions, as dicts or SDK objects. `run` calls those that are runnable.
        advisor: The model that the executor may consult.
        budget: Limits on the consultations and the cost. By default there are none.
        platform: Where requests go, such as "bedrock". By default it is read from the model id.
        listener: Called after each move, with each `Consultation` and `Transition`.
        **params: Any other parameter of `client.beta.messages.create`.

    Raises:
        ConfigError: The API would refuse these settings, or the budget could not be held.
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
        refuse_near_misses(params)
        tools = list(tools) if isinstance(tools, Iterator) else tools
        own, declared = read_tools(tools)
        if advisor and declared:
            raise ConfigError("The advisor is given twice. Leave it out of tools.")
        if max_tokens is None:
            raise ConfigError("max_tokens must be a whole number.")
        params = read_params({"model": model, "max_tokens": max_tokens, **params})
        settings = Settings(params, own, advisor or declared, budget or Budget(), platform=platform)
        facts = Facts(settings.checked(warn=True)).begin(State.IDLE)
        self._start(facts, listener, runnables_in(tools or ()))

    @classmethod
    def from_request(
        cls,
        request: Mapping[str, Any],
        budget: Budget | None = None,
        *,
        platform: str | None = None,
        listener: Listener | None = None,
    ) -> Self:
        """Adopt an existing history: count its consultations and derive its state.

        Args:
            request: The keywords of a Messages request. An advisor in its `tools` becomes the
                advisor.
            budget: Limits, against which the consultations in the history count.
            platform, listener: As for `Conversation`.

        Returns:
            A conversation that goes on from there.

        Raises:
            InvalidInput: The history is broken. `repair` may mend it.
            ConfigError: The request's settings cannot work.
        """
        if isinstance(request, Mapping) and isinstance(request.get("tools"), Iterator):
            request = {**request, "tools": list(request["tools"])}
        facts = adoption.adopt(request, budget or Budget(), platform)
        return cls.__new__(cls)._start(facts, listener, runnables_in(request.get("tools") or ()))

    @move("add_user")
    def add_user(self, content: Content) -> None:
        """Add user input. If a server call is still open, it is held until that has ended.

        Args:
            content: Text, or a list of content blocks.

        Raises:
            InvalidTransition: A request is in flight, paused or owed results. Use `queue_user`.
            InvalidInput: The content is blank or malformed.
        """
        turns.add_input(self._facts, "add_user", inputs.user_input(content, self._facts.settings))

    @move("queue_user")
    def queue_user(self, content: Content) -> None:
        """Hold user input for the first request that may carry it. Legal in every state.

        Args:
            content: Text, or a list of content blocks.

        Raises:
            InvalidInput: The content is blank or malformed.
        """
        turns.add_input(self._facts, "queue_user", inputs.user_input(content, self._facts.settings))

    @move("next_request")
    def next_request(self, /, **overrides: Any) -> shapes.CreateParams:
        """Build the next request, which is then in flight.

        Args:
            **overrides: Parameters for this request alone. A client-side advisor's request takes
                only `stream`, `betas` and those that a subagent inherits.

        Returns:
            The keywords for `client.beta.messages.create`.

        Raises:
            InvalidTransition: No request is due, or the history has too many messages.
            ConfigError: An override would edit the history or break a rule.
            BudgetError: `max_total_cost` is reached.
        """
        request: shapes.CreateParams = self._send(overrides, as_bytes=False)
        return request

    @move("next_request")
    def next_request_bytes(self, /, **overrides: Any) -> shapes.EncodedRequest:
        """`next_request`, for a raw HTTP client. Each message is encoded only once.

        Args:
            **overrides: Parameters for this request alone.

        Returns:
            The JSON `body` and the `headers`, which hold no authentication.

        Raises:
            InvalidTransition: No request is due, or the history has too many messages.
            ConfigError: An override would edit the history or break a rule.
            BudgetError: `max_total_cost` is reached.
        """
        encoded: shapes.EncodedRequest = self._send(overrides, as_bytes=True)
        return encoded

    def next_batch_request(self, custom_id: str, **overrides: Any) -> Request:
        """`next_request`, as a batch of one.

        Args:
            custom_id: The name of the entry in the batch.
            **overrides: Parameters for this request alone.

        Returns:
            The keywords for `client.beta.messages.batches.create`.

        Raises:
            InvalidTransition: No request is due, or the history has too many messages.
            ConfigError: An override would edit the history or break a rule.
            BudgetError: `max_total_cost` is reached.
        """
        return shapes.for_batch(self.next_request(**overrides), custom_id)

    def count_tokens_request(self) -> Request:
        """Preview the next request. Nothing is put in flight.

        Returns:
            The keywords for `client.beta.messages.count_tokens`.

        Raises:
            InvalidTransition: No request is due.
        """
        if not self.can_send:
            error = self._refusal("count_tokens_request", None)
            error.state, error.allowed = self.state, self.allowed
            raise error
        return shapes.for_count_tokens(self._preview())

    @move("receive")
    def receive(self, response: Any, *, token: int | None = None) -> None:
        """Take the whole response to the request in flight.

        Args:
            response: A dict or an SDK message.
            token: The `request_token` of the request that this belongs to, to guard against a late
                one.

        Raises:
            InvalidTransition: No request is in flight.
            StaleResponse: `token` names another request.
            ProtocolError: The response is malformed, or has been received before. Call `fail`.
        """
        self._check_token(token)
        flights.receive(self._facts, response)

    def feed(self, event: Any, *, token: int | None = None) -> None:
        """Take one event of the response's stream. `message_stop` ends the response.

        Args:
            event: A dict or an SDK object. Pings and events of unknown types are ignored.
            token: The `request_token` of the request that this belongs to, to guard against a late
                one.

        Raises:
            InvalidTransition: No request is in flight.
            StaleResponse: `token` names another request.
            ProtocolError: The event is malformed, out of order or an `error`. Call `fail`.
        """
        facts = self._facts
        flight = facts.flight if token is None or token == facts.requests else None
        if flight and flight.stream.add_piece(event):
            return
        if not stream.is_ignored(event):
            self._feed(event, token=token)

    @move("feed")
    def _feed(self, event: Any, *, token: int | None) -> None:
        self._check_token(token)
        flights.feed(self._facts, stream.read_event(event))

    @move("add_tool_result")
    def add_tool_result(self, id: str, content: Content, is_error: bool = False) -> None:
        """Answer one of `pending_tool_calls`, in any order.

        Args:
            id: The call's id.
            content: Text, or a list of content blocks.
            is_error: Whether the tool failed.

        Raises:
            InvalidTransition: No results are owed.
            InvalidInput: The call is not pending, or the content is malformed.
        """
        facts = self._facts
        if not (isinstance(id, str) and facts.is_owed_by_host(id)):
            fault = "has its result already" if id in facts.results else "is not pending"
            pending = [each.id for each in self.pending_tool_calls]
            raise InvalidInput(f"The call {id!r} {fault}. Results are owed for {pending}.")
        call = facts.history.cursor.owed[id]
        turns.add_result(facts, inputs.tool_result(call, content, is_error, facts.settings))

    @move("fail")
    def fail(self, error: Any = None, *, token: int | None = None) -> bool:
        """Report that the request in flight failed. It can then be sent again.

        Args:
            error: The exception, the API's error body or its message. It tells whether the request
                may have been billed, and what would cure it.
            token: The `request_token` of the request that this belongs to, to guard against a late
                one.

        Returns:
            Whether it is worthwhile to go on at once. That is so if the cause has been cured, or if
            a client-side advisor failed, for which the executor gets an error result.

        Raises:
            InvalidTransition: No request is in flight.
            StaleResponse: `token` names another request.
        """
        self._check_token(token)
        return flights.fail(self._facts, error)

    @move("interrupt")
    def interrupt(self) -> None:
        """Abandon the turn, as a Stop button does. Legal in every state.

        Owed results become errors, open server calls are left out, and streamed text is kept. It is
        safe from any thread while `run` or `arun` drives the conversation, and stops that at once.
        """
        flights.interrupt(self._facts)
        if stop_run := self._stop_run:
            self._stop_run = None
            stop_run()

    @move("rewind")
    def rewind(self, turns: int | None = None) -> Any:
        """Take back the last user input or round of results, and all after it. The spend stays.

        Args:
            turns: Take back this many whole turns instead. Each user input begins one.

        Returns:
            What was taken back: of several turns the first input, of `compact` its instructions.

        Raises:
            InvalidTransition: A request is in flight, or there is no input to take back.
            InvalidInput: The history has fewer turns.
        """
        if "rewind" not in self.allowed:
            raise InvalidTransition("There is no input to take back.")
        return rewinding.rewind(self._facts, turns)

    @move("compact")
    def compact(self, instructions: str | None = None) -> None:
        """Have the server replace the history with a summary. The next request asks for that.

        Args:
            instructions: A prompt for the summary, in place of the server's own.

        Raises:
            InvalidTransition: It is not the user's move, or there is nothing to summarise.
        """
        if "compact" not in self.allowed:
            raise InvalidTransition("There is no reply to summarise yet.")
        asked = None if instructions is None else inputs.nonblank(instructions, "The instructions")
        self._facts.move("compact", Outcome.ANSWER_DUE)
        self._facts.compaction = given({"type": "summarize", "instructions": asked})

    @move("set_executor")
    def set_executor(
        self,
        /,
        model: str,
        *,
        advisor: Advisor | None = None,
        platform: str | None = None,
        **params: Any,
    ) -> None:
        """Switch the executor, from the first request that may change it.

        Args:
            model: The new executor.
            advisor: A new advisor, if the present one cannot advise it.
            platform: Where requests go from now on. A paused turn is then ended and asked to go on.
            **params: Parameters to replace. None unsets one. `betas` are added to the present ones.

        Raises:
            ConfigError: The API would refuse the new settings.
        """
        refuse_near_misses(params)
        settings = self._facts.settings.with_params({**params, "model": model})
        changed = given({"advisor": advisor, "platform": platform})
        changes.change(self._facts, params=settings.params, warn=True, **changed)

    @move("set_advisor")
    def set_advisor(self, advisor: Advisor | None) -> None:
        """Switch the advisor.

        Args:
            advisor: The new one, or None to go on without.

        Raises:
            ConfigError: It cannot advise the executor, or the budget could not be held with it.
        """
        changes.change(self._facts, advisor=advisor, warn=True)

    @move("set_budget")
    def set_budget(self, budget: Budget) -> None:
        """Replace the limits.

        Args:
            budget: The new limits. What has been spent counts against them.

        Raises:
            ConfigError: The budget could not be held with this advisor.
        """
        changes.set_budget(self._facts, budget)

    @move("disable_advisor")
    def disable_advisor(self) -> None:
        """Switch the advisor off until `enable_advisor`. A consultation under way still ends."""
        changes.change(self._facts, enabled=False)

    @move("enable_advisor")
    def enable_advisor(self) -> None:
        """Switch the advisor on again.

        Raises:
            ConfigError: There is no advisor.
            InvalidTransition: The budget is spent.
        """
        changes.need_advisor(self._facts)
        changes.change(self._facts, enabled=True)

    @move("force_consultation")
    def force_consultation(self) -> None:
        """Have the next request consult: by `tool_choice` where allowed, else by a reminder.

        Raises:
            ConfigError: There is no advisor, or it has `defer_loading`.
            InvalidTransition: The advisor is switched off, or the budget is spent.
        """
        changes.force_consultation(self._facts)

    @move("add_tools")
    def add_tools(self, *tools: Any) -> None:
        """Offer more tools.

        Args:
            *tools: Definitions, as dicts or SDK objects.

        Raises:
            ConfigError: A definition is malformed, or its name is taken.
        """
        changes.add_tools(self._facts, tools)
        self._runnables = {**self._runnables, **runnables_in(tools)}

    @move("remove_tools")
    def remove_tools(self, *names: str) -> None:
        """Withdraw tools. Their earlier calls stay in the history.

        Args:
            *names: The tools' names.

        Raises:
            ConfigError: No tool has one of these names.
        """
        changes.remove_tools(self._facts, names)
        self._runnables = without(self._runnables, *names)

    @move("add_instruction")
    def add_instruction(self, text: str) -> None:
        """Add a standing instruction with the system's authority.

        Args:
            text: The instruction. One that is given again overrules those in between.

        Raises:
            InvalidInput: The text is blank.
        """
        changes.add_instruction(self._facts, inputs.nonblank(text, "An instruction"))

    @move("trim")
    def trim(
        self,
        *,
        max_messages: int | None = None,
        max_tokens: int | None = None,
        count: trimming.Counter = trimming.rough_tokens,
    ) -> None:
        """Leave out the oldest messages that do not fit, as `advisor_fsm.trim` does.

        Args:
            max_messages, max_tokens: The limits. Give at least one.
            count: Gives the tokens of one message. The default is a rough, high estimate.

        Raises:
            InvalidInput: No limit is given, or one is below 1.
        """
        start, _ = trimming.first_kept(
            self._facts.history.messages, max_messages, max_tokens, count
        )
        changes.trim(self._facts, start)

    @move("replace_history")
    def replace_history(self, summary: str) -> None:
        """Replace the history with a summary. Mid-turn, the prompt and the last exchange stay.

        Args:
            summary: The host's summary, which replaces any earlier one.

        Raises:
            InvalidInput: The summary is blank.
        """
        changes.replace_history(self._facts, inputs.nonblank(summary, "A summary"))

    @move("forget")
    def forget(self) -> list[Message]:
        """Drop what the history no longer holds from `transcript` and `consultations`, and `path`.

        Call it after a trim or a summary, so that a long conversation stays small. `usage` stays.

        Returns:
            The entries of the transcript that were dropped, oldest first.
        """
        changes.change(self._facts)
        return forgetting.forget(self._facts)

    def subagent(
        self, model: str, *, advisor: Advisor | bool | None = True, **settings: Any
    ) -> Self:
        """Start a conversation that draws on this one's budget, and whose spend shows in `usage`.

        It inherits `max_tokens`, and the parameters that say where a request runs and who pays.
        Each request in flight reserves its `max_uses`, so subagents that run together need a small
        one.

        Args:
            model: The subagent's executor.
            advisor: Another advisor than this one's, or False for none.
            **settings: Any other argument of `Conversation`. A `budget` is a further limit.

        Returns:
            The new conversation, with no messages.

        Raises:
            ConfigError: As for `Conversation`.
        """
        with self._lock, LOCK:
            parent = self._facts
            child = type(self)(model, **changes.inherited(parent, advisor) | settings)
            changes.share_budget(parent, child._facts, settings.get("budget"))
        weakref.finalize(child, child._facts.abandon)
        return child

    @move("next_request", announces=False)
    def _next_request_under(self, claim: Claim | None, overrides: Request, as_bytes: bool) -> Any:
        """For `charged`, which calls `_announce` once it has let go of a store's locks."""
        return self._send(overrides, claim, as_bytes=as_bytes)

    def _send(self, overrides: Request, claim: Claim | None = None, *, as_bytes: bool) -> Any:
        if as_bytes:
            shapes.check_version(self._facts.settings.params, overrides)
        request = self._build(overrides, claim)
        if "messages" in request:  # A client-side advisor's.
            return shapes.whole_as_bytes(request) if as_bytes else request
        history = self._facts.outgoing()
        if as_bytes:
            return shapes.as_bytes(request, history.encoded())
        return {**request, "messages": history.messages.copy()}

    def _build(self, overrides: Request, claim: Claim | None) -> Request:
        facts = self._facts
        may_be_too_long = len(facts.history.messages) + len(facts.held) > MAX_MESSAGES - 3
        if may_be_too_long and len(self.messages) > MAX_MESSAGES:
            raise InvalidTransition(f"The history is over {MAX_MESSAGES:,} messages. Call trim.")
        if overrides:
            refuse_near_misses(overrides)
            drops_container = overrides.get("container", "") is None
            building.check_overrides(facts, overrides := given(overrides))
            overrides |= {"container": None} if drops_container else {}
        if "mcp_servers" in facts.settings.params:
            secrets.require_urls(facts.settings, ConfigError)
        if not (claim or facts.accounts.is_shared):
            facts.accounts.refuse_if_spent()
            return building.send(facts, overrides)
        claim, settings = claim or Claim(), facts.settings
        accounts = evolve(facts.accounts, scopes=tuple(claim.accounts), is_shared=True)
        check_budget(
            accounts.limits, settings.advisor, settings.executor, {**settings.params, **overrides}
        )
        with LOCK:
            accounts.refuse_if_spent()
            facts.accounts = accounts
            request = building.send(facts, overrides)
            accounts.reserve(claim, facts.reservation(claim))
        return request

    def _check_token(self, token: int | None) -> None:
        if token is not None and token != self.request_token:
            raise self._refusal("", token)
