"""What a conversation is, apart from its moves: its state, its views, and how a move is run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from threading import RLock
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from attrs import evolve, frozen

from ..errors import AdvisorError, InvalidTransition, SnapshotError, StaleResponse
from ..machine import tables
from ..machine.events import Consultation, Event, Listener, announce, log
from ..machine.tables import AdvisorState, State, Transition
from ..spend.account import LOCK
from ..spend.budget import Budget
from ..spend.ledger import Ledger, Usage
from ..wire.advisor import Advisor
from ..wire.blocks import Message, Request
from ..wire.encoding import decode, encode
from ..wire.frozen import FrozenDict, thaw
from . import building, changes, rewinding, secrets, snapshot, turns
from .facts import Facts
from .spelling import refuse_near_misses

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound="Core")
_NONE = FrozenDict()


@frozen
class ToolCall:
    """A call of one of the host's tools: its `id`, the tool's `name`, and the `input`.

    `toolset_name` is set for a member of one of the API's toolsets, such as "browser".
    """

    id: str
    name: str
    input: Mapping[str, Any]
    toolset_name: str | None = None


def move(
    name: str, *, announces: bool = True
) -> Callable[[Callable[Concatenate[C, P], R]], Callable[Concatenate[C, P], R]]:
    """Run a method as a move: refuse it where the table does, and tell the listener afterwards."""
    sources = frozenset(state for state in State if name in tables.ALLOWED[state])

    def decorate(method: Callable[Concatenate[C, P], R]) -> Callable[Concatenate[C, P], R]:
        @wraps(method)
        def run(self: C, /, *args: P.args, **kwargs: P.kwargs) -> R:
            facts = self._facts
            with self._lock:
                try:
                    if facts.state not in sources:
                        raise self._refusal(name, kwargs.get("token"))
                    result = method(self, *args, **kwargs)
                except AdvisorError as error:
                    error.state, error.allowed = self.state, self.allowed
                    raise
                news = self._take_news() if announces else ()
            if news:
                announce(news, self.listener)
            return result

        return run

    return decorate


class Core:
    __slots__ = ("__weakref__", "_facts", "_lock", "_runnables", "_stop_run", "listener")

    def _start(
        self, facts: Facts, listener: Listener | None, runnables: Mapping[str, Any] = _NONE
    ) -> Self:
        self._facts, self._lock, self.listener = facts, RLock(), listener
        self._runnables = runnables
        self._stop_run: Callable[[], object] | None = None  # Set while `run` drives it.
        return self

    def _take_news(self) -> Sequence[Event | str]:
        """What has not been announced, unless nobody would hear of it."""
        facts = self._facts
        if not (facts.events or self.listener or log.isEnabledFor(logging.DEBUG)):
            facts.edges.clear()
            return ()
        news, facts.events, facts.edges = [*facts.events, *facts.edges], [], []
        return news

    def _announce(self) -> None:
        with self._lock:
            news = self._take_news()
        announce(news, self.listener)

    def _refusal(self, name: str, token: Any) -> AdvisorError:
        if token is not None:
            return StaleResponse(f"Request {token!r} is no longer in flight.")
        return InvalidTransition(f"{name} is not allowed while {tables.MEANINGS[self.state]}.")

    def _current(self) -> Facts:
        """The facts, once both machines have followed what others spent of a shared budget."""
        if (facts := self._facts).accounts.is_shared:
            with self._lock:
                is_shown_spent = facts.state is tables.BUDGET_EXHAUSTED
                if facts.state in tables.USERS_MOVE and facts.is_spent() != is_shown_spent:
                    changes.change(facts)
                elif facts.stage != "in flight":
                    facts.move_advisor()
        return facts

    @property
    def _is_consulting(self) -> bool:
        """Whether the request in flight is a client-side advisor's."""
        return bool((flight := self._facts.flight) and flight.consults)

    def _preview(self) -> Request:
        with self._lock:
            return building.preview(self._facts, {})

    @property
    def state(self) -> State:
        """Where the conversation stands."""
        return self._current().state

    @property
    def advisor_state(self) -> AdvisorState:
        """Whether the executor may consult."""
        return self._current().advisor_state

    @property
    def allowed(self) -> tuple[str, ...]:
        """The names of the moves that are legal now."""
        facts = self._facts
        has_reply = facts.head and facts.history.cursor.role == "assistant"
        needs = {"rewind": rewinding.can_rewind(facts), "compact": has_reply}
        return tuple(name for name in tables.ALLOWED[self.state] if needs.get(name, True))

    @property
    def can_send(self) -> bool:
        """Whether `next_request` is legal."""
        return self._facts.state in tables.SENDABLE

    @property
    def request_token(self) -> int | None:
        """Names the request in flight. Pass it to `receive`, `feed` and `fail` as `token`."""
        return self._facts.requests if self._facts.state in tables.IN_FLIGHT else None

    @property
    def pending_tool_calls(self) -> list[ToolCall]:
        """The calls that still need `add_tool_result`, in the executor's order."""
        facts = self._facts
        return [
            ToolCall(id, call["name"], call["input"], call.get("toolset_name"))
            for id, call in facts.history.cursor.owed.items()
            if facts.is_owed_by_host(id)
        ]

    @property
    def text(self) -> str:
        """The assistant's text since the last user text or tool result, across pauses."""
        return turns.text_of(self._facts)

    @property
    def stop_reason(self) -> str | None:
        """Why the last response stopped. None before one, and after an interrupt or a rewind."""
        return self._facts.stop_reason

    @property
    def messages(self) -> list[Message]:
        """The history as it would be sent, with the changes that are waiting. It is read-only."""
        facts, is_waiting = self._facts, self.state in tables.IN_FLIGHT
        if is_waiting or facts.history.cursor.owed or not (facts.held or facts.history.messages):
            return list(facts.history.messages)
        return cast(list[Message], self._preview()["messages"])

    @property
    def transcript(self) -> list[Message]:
        """All that happened, with an entry of role "log" for whatever was left out."""
        return list(self._facts.transcript)

    @property
    def path(self) -> list[Transition]:
        """The transitions that led here."""
        return list(self._facts.path)

    @property
    def usage(self) -> Usage:
        """The tokens, consultations and cost so far, with those of its subagents."""
        with LOCK:
            return evolve(self._facts.ledger.summary(), context_tokens=self._facts.context_tokens)

    @property
    def turn_usage(self) -> Usage:
        """The part of `usage` since the user last had the move. Each turn's add up to `usage`."""
        with LOCK:
            return (self._facts.accounts.own.turn or Ledger()).summary()

    @property
    def consultations(self) -> list[Consultation]:
        """Each consultation that has ended, in advice or in an error, with its cost."""
        return list(self._facts.consultations)

    @property
    def model(self) -> str:
        """The executor's id."""
        return cast(str, self._facts.settings.params["model"])

    @property
    def advisor(self) -> Advisor | None:
        """The advisor, whether or not it is on."""
        return self._facts.settings.advisor

    @property
    def budget(self) -> Budget:
        """The limits on spend. A subagent's are what its parents leave it."""
        facts = self._facts
        return (
            facts.accounts.apart(facts.claim).limits
            if facts.accounts.parents
            else facts.settings.budget
        )

    def to_dict(self) -> dict[str, Any]:
        """Save the conversation, in any state.

        Returns:
            JSON data that every later release opens. It holds no credentials.
        """
        return cast(dict[str, Any], thaw(self._saved()))

    def _saved(self) -> dict[str, Any]:
        with self._lock:
            facts = self._current()
            return snapshot.save(facts.apart() if facts.accounts.is_shared else facts)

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
        facts = snapshot.load(data)
        if params:
            refuse_near_misses(params)
            facts.settings = facts.settings.overridden(params).checked()
            if facts.head:
                settings = facts.head.settings.overridden(params).checked()
                facts.head = evolve(facts.head, settings=settings)
        secrets.require_urls(facts.settings, SnapshotError)
        return cls.__new__(cls)._start(facts, listener)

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
            raise SnapshotError(f"The snapshot is not JSON: {error}") from None
        return cls.from_dict(data, listener=listener, **params)

    def __copy__(self, _memo: object = None) -> Self:
        """An independent conversation in the same state, with the same listener."""
        with self._lock:
            facts = (
                self._current().apart() if self._facts.accounts.is_shared else self._facts.copy()
            )
            return type(self).__new__(type(self))._start(facts, self.listener, self._runnables)

    __deepcopy__ = __copy__

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, data: Mapping[str, Any]) -> None:
        # Unpickling takes no arguments, so a URL that is missing is asked for at the next request.
        self._start(snapshot.load(data), None)

    def __repr__(self) -> str:
        count = len(self._facts.history.messages)
        return f"<{type(self).__name__} {self.model!r} {self.state}, {count} messages>"
