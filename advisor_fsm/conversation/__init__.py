"""`Conversation`: its moves and its views. The files beside this one do the work."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from itertools import takewhile
from threading import RLock
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from attrs import evolve, frozen

from .. import errors, prompts
from ..errors import ConfigError, InvalidInput, InvalidTransition
from ..history import cuts
from ..machine import AdvisorState, Due, Outcome, State, Transition, tables
from ..machine.exchange import Consultation, Listener, announce, log
from ..signals import uninterrupted
from ..spend import LOCK, Budget, Claim, Ledger, Usage
from ..spend.budget import needs_fixed_uses
from ..wire import Advisor, Message, Request, responses
from ..wire.blocks import MAX_MESSAGES, all_blocks, without
from ..wire.values import decode, encode, given, thaw
from . import encoding, inputs, receive, send, snapshot
from .data import ConversationData, Cut
from .settings import ROUTING, Settings, read_params, read_tools, refuse_near_misses, runnables_in

Content = str | Sequence[Any]
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate["Conversation", P], R]


@frozen
class ToolCall:
    """A call of one of the host's tools: its `id`, the tool's `name`, and the `input`.

    `toolset_name` is set for a member of one of the API's toolsets, such as "browser".
    """

    id: str
    name: str
    input: Mapping[str, Any]
    toolset_name: str | None = None


def _move(name: str, *, announces: bool = True) -> Callable[[Method[P, R]], Method[P, R]]:
    """Run a method as a move: refuse it where the table does, and tell the listener afterwards."""
    sources = frozenset(state for state in State if name in tables.ALLOWED[state])

    def decorate(method: Method[P, R]) -> Method[P, R]:
        whole = uninterrupted(method)

        @wraps(method)
        def run(self: "Conversation", /, *args: P.args, **kwargs: P.kwargs) -> R:
            with self._lock:
                try:
                    if self._data.position.state not in sources:
                        raise self._refusal(name, kwargs.get("token"))
                    result = whole(self, *args, **kwargs)
                except errors.AdvisorError as error:
                    error.state, error.allowed = self.state, self.allowed
                    raise
                news = self._take_news() if announces else ()
            if news:
                announce(news, self.listener)
            return result

        return run

    return decorate


class Conversation:
    """A conversation with Claude. It does no I/O: tell it what happened, and ask what to send.

    A move that raises has changed nothing. Use a conversation from one thread or task at a time.
    Only `queue_user` is safe from any, and `interrupt` while `run` drives it.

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

    __slots__ = ("__weakref__", "_data", "_lock", "_runnables", "_stop_run", "listener")
    _runnables: Mapping[str, Any]
    _stop_run: Callable[[], object] | None
    """Set while `run` drives the conversation."""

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
        data = ConversationData.of(settings.checked(warn=True), Ledger(), Ledger())
        self._start(data.begin(), listener, tools)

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
            InvalidInput: The history is broken. `repair` may help.
            ConfigError: The request's settings cannot work.
        """
        if isinstance(request, Mapping) and isinstance(request.get("tools"), Iterator):
            request = {**request, "tools": list(request["tools"])}
        data = inputs.adopt(request, budget or Budget(), platform)
        return cls.__new__(cls)._start(data, listener, request.get("tools"))

    @_move("add_user")
    def add_user(self, content: Content) -> None:
        """Add user input. If a server call is still open, it is held until that has ended.

        Args:
            content: Text, or a list of content blocks.

        Raises:
            InvalidTransition: A request is in flight, paused or owed results. Use `queue_user`.
            InvalidInput: The content is blank or malformed.
        """
        self._add_input("add_user", content)

    @_move("queue_user")
    def queue_user(self, content: Content) -> None:
        """Hold user input for the first request that may carry it. Legal in every state.

        Args:
            content: Text, or a list of content blocks.

        Raises:
            InvalidInput: The content is blank or malformed.
        """
        self._add_input("queue_user", content)

    @_move("next_request")
    def next_request(self, /, **overrides: Any) -> encoding.CreateParams:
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
        return cast(encoding.CreateParams, self._send(overrides, as_bytes=False))

    @_move("next_request")
    def next_request_bytes(self, /, **overrides: Any) -> encoding.EncodedRequest:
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
        return cast(encoding.EncodedRequest, self._send(overrides, as_bytes=True))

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
        return encoding.for_batch(self.next_request(**overrides), custom_id)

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
        return encoding.for_count_tokens(self._preview())

    @_move("receive")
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
        receive.take_response(self._data, response)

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
        sent = self._data.sent
        flight = sent.flight if token is None or token == sent.requests else None
        if flight and flight.stream.add_piece(event):
            return
        if not responses.is_ignored(event):
            self._feed(event, token=token)

    @_move("feed")
    def _feed(self, event: Any, *, token: int | None) -> None:
        self._check_token(token)
        receive.feed(self._data, responses.read_event(event))

    @_move("add_tool_result")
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
        data, owed = self._data, self._data.sent.history.cursor.owed
        if not (isinstance(id, str) and data.is_owed_by_host(id)):
            fault = "has its result already" if id in data.pending.results else "is not pending"
            pending = [each.id for each in self.pending_tool_calls]
            raise InvalidInput(f"The call {id!r} {fault}. Results are owed for {pending}.")
        result = inputs.tool_result(owed[id], content, is_error, data.settings)
        owed_by_host = len(owed) - len(data.pending.results) - len(data.consultations_due())
        data.move("add_tool_result", tables.outcome_in_turn(owes_results=owed_by_host > 1))
        data.add_results(result, by_host=True)

    @_move("fail")
    def fail(self, error: Any = None, *, token: int | None = None) -> bool:
        """Report that the request in flight failed. It can then be sent again.

        Args:
            error: The exception, the API's error body or its message. It tells whether the request
                may have been billed, and what would repair it.
            token: The `request_token` of the request that this belongs to, to guard against a late
                one.

        Returns:
            Whether it is worthwhile to go on at once. That is so if the cause was repaired, or if
            a client-side advisor failed, for which the executor gets an error result.

        Raises:
            InvalidTransition: No request is in flight.
            StaleResponse: `token` names another request.
        """
        self._check_token(token)
        return receive.fail(self._data, error)

    @_move("interrupt")
    def interrupt(self) -> None:
        """Abandon the turn, as a Stop button does. Legal in every state.

        Owed results become errors, open server calls are left out, and streamed text is kept. It is
        safe from any thread while `run` or `arun` drives the conversation, and stops that at once.
        """
        receive.interrupt(self._data)
        stop_run, self._stop_run = self._stop_run, None
        if stop_run:
            stop_run()

    @_move("rewind")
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
        return inputs.take_back(self._data, turns)

    @_move("compact")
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
        self._data.move("compact", Outcome.ANSWER_DUE)
        self._data.pending.set_compaction(given({"type": "summarize", "instructions": asked}))

    @_move("set_executor")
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
        settings = self._data.settings.with_params({**params, "model": model})
        changed = given({"advisor": advisor, "platform": platform})
        self._data.change(params=settings.params, warn=True, **changed)

    @_move("set_advisor")
    def set_advisor(self, advisor: Advisor | None) -> None:
        """Switch the advisor.

        Args:
            advisor: The new one, or None to go on without.

        Raises:
            ConfigError: It cannot advise the executor, or the budget could not be held with it.
        """
        self._data.change(advisor=advisor, warn=True)

    @_move("set_budget")
    def set_budget(self, budget: Budget) -> None:
        """Replace the limits.

        Args:
            budget: The new limits. What has been spent counts against them.

        Raises:
            ConfigError: The budget could not be held with this advisor.
        """
        settings, prefix, advisor = self._data.settings, self._data.sent.prefix, self.advisor
        is_fixed = needs_fixed_uses(settings.executor, settings.params)
        may_rise = advisor and ((prefix and prefix.advisor) or not advisor.max_uses)
        if advisor and may_rise and is_fixed and not advisor.client_side:
            # A larger budget must not raise `max_uses`, which would be an edit to the tools.
            advisor = evolve(advisor, max_uses=settings.budget.max_uses(advisor))
        self._data.change(advisor=advisor, budget=budget)

    @_move("disable_advisor")
    def disable_advisor(self) -> None:
        """Switch the advisor off until `enable_advisor`. A consultation under way still ends."""
        self._data.change(enabled=False)

    @_move("enable_advisor")
    def enable_advisor(self) -> None:
        """Switch the advisor on again.

        Raises:
            ConfigError: There is no advisor.
            InvalidTransition: The budget is spent.
        """
        self._need_advisor()
        self._data.change(enabled=True)

    @_move("force_consultation")
    def force_consultation(self) -> None:
        """Have the next request consult: by `tool_choice` where allowed, else by a reminder.

        Raises:
            ConfigError: There is no advisor, or it has `defer_loading`.
            InvalidTransition: The advisor is switched off, or the budget is spent.
        """
        self._need_advisor()
        if not self._data.settings.enabled:
            raise InvalidTransition("The advisor is switched off. Call enable_advisor first.")
        if self.advisor and self.advisor.defer_loading:
            raise ConfigError("An advisor with defer_loading cannot be forced: it is not loaded.")
        self._data.change()
        self._data.pending.set_force(True)

    @_move("add_tools")
    def add_tools(self, *tools: Any) -> None:
        """Offer more tools.

        Args:
            *tools: Definitions, as dicts or SDK objects.

        Raises:
            ConfigError: A definition is malformed, or its name is taken.
        """
        added, advisor = read_tools(tools)
        if advisor:
            raise ConfigError("The advisor is not added as a tool. Call set_advisor.")
        self._data.change(tools=(*self._data.settings.tools, *added))
        self._runnables = {**self._runnables, **runnables_in(tools)}

    @_move("remove_tools")
    def remove_tools(self, *names: str) -> None:
        """Withdraw tools. Their earlier calls stay in the history.

        Args:
            *names: The tools' names.

        Raises:
            ConfigError: No tool has one of these names.
        """
        tools = self._data.settings.tools
        known = [tool.get("name") for tool in tools]
        for name in names:
            if name is None or name not in known:
                raise ConfigError(f"There is no tool named {name!r}. The tools are {known}.")
        self._data.change(tools=tuple(tool for tool in tools if tool.get("name") not in names))
        self._runnables = without(self._runnables, *names)

    @_move("add_instruction")
    def add_instruction(self, text: str) -> None:
        """Add a standing instruction with the system's authority.

        Args:
            text: The instruction. One that is given again overrules those in between.

        Raises:
            InvalidInput: The text is blank.
        """
        earlier = (each for each in self._data.settings.instructions if each != text)
        self._data.change(instructions=(*earlier, inputs.nonblank(text, "An instruction")))

    @_move("trim")
    def trim(
        self,
        *,
        max_messages: int | None = None,
        max_tokens: int | None = None,
        count: cuts.Counter = cuts.rough_tokens,
    ) -> None:
        """Leave out the oldest messages that do not fit, as `advisor_fsm.trim` does.

        Args:
            max_messages, max_tokens: The limits. Give at least one.
            count: Gives the tokens of one message. The default is a rough, high estimate.

        Raises:
            InvalidInput: No limit is given, or one is below 1.
        """
        messages, waiting = self._data.sent.history.messages, self._data.pending.cut or Cut(0)
        start, _ = cuts.first_kept(messages, max_messages, max_tokens, count)
        cut = Cut(start, waiting.summary) if start > waiting.start else None
        inputs.cut_when_possible(self._data, cut)

    @_move("replace_history")
    def replace_history(self, summary: str) -> None:
        """Replace the history with a summary. Mid-turn, the prompt and the last exchange stay.

        Args:
            summary: The host's summary, which replaces any earlier one.

        Raises:
            InvalidInput: The summary is blank.
        """
        messages, is_over = self._data.sent.history.messages, self._data.position.stage == "over"
        start = len(messages) if is_over else max(cuts.cut_points(messages), default=0)
        inputs.cut_when_possible(self._data, Cut(start, inputs.nonblank(summary, "A summary")))

    @_move("forget")
    def forget(self) -> list[Message]:
        """Drop what the history no longer holds from `transcript` and `consultations`, and `path`.

        Call it after a trim or a summary, so that a long conversation stays small. `usage` stays.

        Returns:
            The entries of the transcript that were dropped, oldest first.
        """
        data = self._data
        data.change()
        data.position.forget_path()
        return data.journal.forget([*data.sent.history.messages, *data.pending.held])

    def subagent(self, model: str, *, advisor: Advisor | bool | None = True, **params: Any) -> Self:
        """Start a conversation that draws on this one's budget, and whose spend shows in `usage`.

        It inherits `max_tokens`, and the parameters that say where a request runs and who pays.
        Each request in flight reserves its `max_uses`, so subagents that run together need a small
        one.

        Args:
            model: The subagent's executor.
            advisor: Another advisor than this one's, or False for none.
            **params: Any other argument of `Conversation`. A `budget` is a further limit.

        Returns:
            The new conversation, with no messages.

        Raises:
            ConfigError: As for `Conversation`.
        """
        with self._lock, LOCK:
            parent, own = self._data, self._data.settings
            inherited = {name: own.params.get(name) for name in ("max_tokens", *ROUTING)}
            inherited["advisor"] = (parent.terms.advisor if advisor is True else advisor) or None
            inherited["budget"] = parent.accounts.without_scopes(own.budget).limits
            child = type(self)(model, **{"platform": own.platform, **inherited, **params})
            child._data.draw_on(parent, params.get("budget"))
        weakref.finalize(child, child._data.abandon)
        return child

    @property
    def state(self) -> State:
        """Where the conversation stands."""
        return self._current().position.state

    @property
    def advisor_state(self) -> AdvisorState:
        """Whether the executor may consult."""
        return self._current().position.advisor_state

    @property
    def allowed(self) -> tuple[str, ...]:
        """The names of the moves that are legal now."""
        sent, has_input = self._data.sent, inputs.has_input(self._data)
        has_reply = sent.prefix is not None and sent.history.cursor.role == "assistant"
        return tables.allowed(self.state, has_input=has_input, has_reply=has_reply)

    @property
    def can_send(self) -> bool:
        """Whether `next_request` is legal."""
        return self._data.position.state in tables.SENDABLE

    @property
    def request_token(self) -> int | None:
        """Names the request in flight. Pass it to `receive`, `feed` and `fail` as `token`."""
        return self._data.sent.requests if self._data.sent.flight else None

    @property
    def pending_tool_calls(self) -> list[ToolCall]:
        """The calls that still need `add_tool_result`, in the executor's order."""
        owed = self._data.sent.history.cursor.owed
        calls = [call for id, call in owed.items() if self._data.is_owed_by_host(id)]
        return [ToolCall(c["id"], c["name"], c["input"], c.get("toolset_name")) for c in calls]

    @property
    def text(self) -> str:
        """The assistant's text since the last user text or tool result, across pauses."""
        replies = () if self._data.hosts_results() else self._data.last_replies()
        texts = [block["text"] for block in all_blocks(replies) if block["type"] == "text"]
        return "".join(text for text in texts if not text.startswith(prompts.ADVICE_LABEL))

    @property
    def stop_reason(self) -> str | None:
        """Why the last response stopped. None before one, and after an interrupt or a rewind."""
        return self._data.sent.stop_reason

    @property
    def messages(self) -> list[Message]:
        """The history as it would be sent, with the changes that are waiting. It is read-only."""
        history, is_waiting = self._data.sent.history, self.state in tables.IN_FLIGHT
        if is_waiting or history.cursor.owed or not (self._data.pending.held or history.messages):
            return list(history.messages)
        return cast(list[Message], self._preview()["messages"])

    @property
    def transcript(self) -> list[Message]:
        """All that happened, with an entry of role "log" for whatever was left out."""
        return list(self._data.journal.transcript)

    @property
    def path(self) -> list[Transition]:
        """The transitions that led here."""
        return list(self._data.position.path)

    @property
    def usage(self) -> Usage:
        """The tokens, consultations and cost so far, with those of its subagents."""
        with LOCK:
            usage = self._data.accounts.own.ledger.summary()
        return evolve(usage, context_tokens=self._data.sent.context_tokens)

    @property
    def turn_usage(self) -> Usage:
        """The part of `usage` since the user last had the move. Each turn's add up to `usage`."""
        with LOCK:
            return (self._data.accounts.own.turn or Ledger()).summary()

    @property
    def consultations(self) -> list[Consultation]:
        """Each consultation that has ended, in advice or in an error, with its cost."""
        return list(self._data.journal.consultations)

    @property
    def model(self) -> str:
        """The executor's id."""
        return cast(str, self._data.settings.params["model"])

    @property
    def advisor(self) -> Advisor | None:
        """The advisor, whether or not it is on."""
        return self._data.settings.advisor

    @property
    def budget(self) -> Budget:
        """The limits on spend. A subagent's are what its parents leave it."""
        data, is_subagent = self._data, bool(self._data.accounts.parents)
        return data.accounts.apart(data.claim).limits if is_subagent else data.settings.budget

    def to_dict(self) -> dict[str, Any]:
        """Save the conversation, in any state.

        Returns:
            JSON data that every later release opens. It holds no credentials.
        """
        return cast(dict[str, Any], thaw(self._saved()))

    def _saved(self) -> dict[str, Any]:
        with self._lock:
            data = self._current()
            return snapshot.save(data.apart() if data.accounts.is_shared else data)

    @classmethod
    def from_dict(
        cls, data: Mapping[str, Any], *, listener: Listener | None = None, **params: Any
    ) -> Self:
        """Resume from a snapshot.

        Args:
            data: What `to_dict` returned.
            listener: As for `Conversation`.
            **params: The credentials that the snapshot left out, or parameters to replace.

        Returns:
            The conversation, in the state in which it was saved.

        Raises:
            SnapshotError: The snapshot is corrupt or newer, or `mcp_servers` is needed again.
            ConfigError: A parameter cannot be replaced this way.
        """
        loaded = snapshot.load(data)
        if params:
            refuse_near_misses(params)
            loaded.amend(lambda settings: settings.overridden(params).checked())
        snapshot.require_urls(loaded.settings, errors.SnapshotError)
        return cls.__new__(cls)._start(loaded, listener)

    def to_json(self) -> str:
        """Return `to_dict` as JSON text, in less time than `json.dumps` would take."""
        return encode(self._saved()).decode()

    @classmethod
    def from_json(
        cls, text: str | bytes, *, listener: Listener | None = None, **params: Any
    ) -> Self:
        """`from_dict`, for the `text` of `to_json`, with the same `listener` and `params`."""
        try:
            data = decode(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise errors.SnapshotError(f"The snapshot is not JSON: {error}") from None
        return cls.from_dict(data, listener=listener, **params)

    def __copy__(self, _memo: object = None) -> Self:
        """Return an independent conversation in the same state, with the same listener."""
        with self._lock:
            twin, data = type(self).__new__(type(self)), self._current().apart()
            return twin._start(data, self.listener, self._runnables.values())

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, data: Mapping[str, Any]) -> None:
        # Unpickling takes no arguments, so a URL that is missing is asked for at the next request.
        self._start(snapshot.load(data), None)

    def __repr__(self) -> str:
        count = len(self._data.sent.history.messages)
        return f"<{type(self).__name__} {self.model!r} {self.state}, {count} messages>"

    def _start(self, data: ConversationData, listener: Listener | None, tools: Any = None) -> Self:
        """Take up the data. Of the `tools`, it keeps those that bring their own function."""
        self._data, self._lock, self.listener = data, RLock(), listener
        self._runnables, self._stop_run = runnables_in(tools or ()), None
        return self

    def _take_news(self) -> Sequence[Consultation | Transition | str]:
        """Return what has not been announced, unless nobody would hear of it."""
        events, edges = self._data.journal.news, self._data.position.news
        is_heard = events or self.listener or log.isEnabledFor(logging.DEBUG)
        news = [*events, *edges] if is_heard else ()
        del events[:], edges[:]
        return news

    def _refusal(self, name: str, token: Any) -> errors.AdvisorError:
        if token is not None:
            return errors.StaleResponse(f"Request {token!r} is no longer in flight.")
        return InvalidTransition(f"{name} is not allowed while {tables.MEANINGS[self.state]}.")

    def _check_token(self, token: int | None) -> None:
        if token is not None and token != self.request_token:
            raise self._refusal("", token)

    def _current(self) -> ConversationData:
        """Return the data, once both machines have followed what others spent of its budget."""
        if (data := self._data).accounts.is_shared:
            with self._lock:
                is_shown_spent = data.position.state is tables.BUDGET_EXHAUSTED
                if data.position.state in tables.USERS_MOVE and data.is_spent() != is_shown_spent:
                    uninterrupted(data.change)()
                elif data.position.stage != "in flight":
                    data.move_advisor()
        return data

    def _preview(self) -> Request:
        with self._lock:
            return send.preview(self._data, {})

    def _add_input(self, move: str, content: Content) -> None:
        """Take user input, and pass it on at once if a request may carry it."""
        data, message = self._data, inputs.user_input(content, self._data.settings)
        data.move(move, Outcome.INPUT)
        data.journal.add(message)
        data.pending.hold(message)
        if data.position.state is tables.READY and data.due is Due.ANSWER:
            data.release()
            data.move_advisor()

    def _need_advisor(self) -> None:
        if not self.advisor:
            raise ConfigError("This conversation has no advisor. Call set_advisor first.")
        if self._data.is_spent():
            raise InvalidTransition("The budget allows no more consultations. Call set_budget.")

    def _send(self, overrides: Request, claim: Claim | None = None, *, as_bytes: bool) -> Any:
        """Put the next request in flight, and return it as keywords or as bytes."""
        data = self._data
        if as_bytes:
            encoding.check_version(data.settings.params, overrides)
        length = len(data.sent.history.messages) + len(data.pending.held)
        if length > MAX_MESSAGES - 3 and len(self.messages) > MAX_MESSAGES:
            raise InvalidTransition(f"The history is over {MAX_MESSAGES:,} messages. Call trim.")
        if overrides:
            refuse_near_misses(overrides)
            drops_container = overrides.get("container", "") is None
            send.check_overrides(data, overrides := given(overrides))
            overrides |= {"container": None} if drops_container else {}
        if "mcp_servers" in data.settings.params:
            snapshot.require_urls(data.settings, ConfigError)
        request = send.within_budget(data, overrides, claim)
        if "messages" not in request:  # Only a client-side advisor's request has them already.
            history = send.history_to_send(data)
            if as_bytes:
                return encoding.as_bytes(request, history.encoded())
            return {**request, "messages": history.messages.copy()}
        return encoding.as_bytes(request, [encode(request["messages"][0])]) if as_bytes else request

    _send_quietly = _move("next_request", announces=False)(_send)


class Controls:
    """What `run` and `charged` need of a conversation, beyond its public members."""

    def __init__(self, chat: Conversation) -> None:
        self._chat, self._data, self.lock = chat, chat._data, chat._lock

    @property
    def settings(self) -> Settings:
        return self._data.settings

    @property
    def runnables(self) -> Mapping[str, Any]:
        """The tools that came with their own function, by name."""
        return self._chat._runnables

    @property
    def is_consulting(self) -> bool:
        """Whether the request in flight is a client-side advisor's."""
        return bool((flight := self._data.sent.flight) and flight.consults)

    @property
    def was_interrupted(self) -> bool:
        return self._data.position.last_move == "interrupt" and not self._chat.stop_reason

    @property
    def last_text(self) -> str:
        """The text at the end of the reply, after any consultation or search."""
        last_first = list(all_blocks(self._data.sent.history.last_run()))[::-1]
        texts = [block["text"] for block in takewhile(lambda b: b["type"] == "text", last_first)]
        return "".join(reversed(texts))

    def encoded_messages(self) -> list[bytes]:
        """Return the messages of the executor's request in flight, each as JSON."""
        return list(send.history_to_send(self._data).encoded())

    def next_request(self, overrides: Request, claim: Claim | None, *, as_bytes: bool) -> Any:
        """Build the next request under a claim. Call `announce` once a store's locks are free."""
        return self._chat._send_quietly(overrides, claim, as_bytes=as_bytes)

    def announce(self) -> None:
        with self.lock:
            news = self._chat._take_news()
        announce(news, self._chat.listener)

    def attach(self, stop: Callable[[], object]) -> None:
        """Have `interrupt` call `stop`, once. Only one loop may drive a conversation."""
        with self.lock:
            if self._chat._stop_run:
                raise InvalidTransition("This conversation is being run already. Use queue_user.")
            self._chat._stop_run = stop

    def detach(self, stop: Callable[[], object]) -> None:
        with self.lock:
            if self._chat._stop_run == stop:
                self._chat._stop_run = None
