"""The two state machines, as tables.

Theory of operation
-------------------

A request to Claude carries the whole history, and the API refuses a history whose parts do not
fit. What may be added next depends on how the last response ended. That is the conversation's
*state*:

    IDLE               The turn is over, and the user speaks next.
    BUDGET_EXHAUSTED   The same, but the next turn will have no advisor.
    READY              There is input to answer, so a request can be built.
    AWAITING_RESPONSE  A request is in flight.
    AWAITING_ADVISOR   A request is in flight, and the advisor has been called but has not answered.
    TOOL_USE_PENDING   The executor called the host's tools, and each call needs a result.
    PAUSED             The server stopped half-way, and wants the same request again with its own
                       output appended. User text now would break every later request.

The host reports what happens by making a *move*, such as `receive`. Every move has three steps:

1. It checks its arguments, and has a function at the end of this file choose its *outcome*, such as
   "paused" or "tools owed". This changes nothing, so a move that is refused here has had no effect.
2. The table maps the state and the outcome to exactly one next state.
3. Only then does the move change the history and the ledger.

A move is legal in a state if it has a row for that state. `chat.allowed`, the errors and the
diagrams are all read from the rows. One move is not the host's: where a subagent has spent the
budget, its parent makes a `change` by itself when its state is next read.

The server runs a consultation within the executor's request. With a *client-side* advisor, the
executor calls an ordinary tool instead, which the library answers. Once the host has answered its
own calls, the conversation is READY, and the next request is the advisor's. `Due` lists all that
the next request can be for.

A budget can run out in any of these states, but the advisor cannot be switched off in all of them:
a turn that is under way must go on with the tools that it began with. So the advisor has a second
machine, which `offer.decide` reads and moves:

    ON        The executor may consult.
    DUE_OFF   It should go off, but the turn still needs it to be declared.
    OFF       No new request lets a consultation run. Only being wanted again ends this.

`Conversation` runs both machines. The governor does not own its history, so the host's request
tells it where the turn stands, and it runs only the second.
"""

import logging
from collections.abc import Iterable
from enum import Enum, StrEnum, auto
from functools import cache
from types import SimpleNamespace
from typing import Generic, Literal, TypeVar

from attrs import Factory, define, frozen
from transitions import Machine

from ..wire import responses, values


class State(StrEnum):
    """Where a conversation stands, and so which moves are legal."""

    IDLE = "IDLE"
    READY = "READY"
    AWAITING_RESPONSE = "AWAITING_RESPONSE"
    AWAITING_ADVISOR = "AWAITING_ADVISOR"
    PAUSED = "PAUSED"
    TOOL_USE_PENDING = "TOOL_USE_PENDING"
    BUDGET_EXHAUSTED = "BUDGET_EXHAUSTED"


class AdvisorState(StrEnum):
    """Whether the executor may consult the advisor."""

    ON = "ON"
    DUE_OFF = "DUE_OFF"
    OFF = "OFF"


class Outcome(StrEnum):
    INPUT = "input"
    ANSWER_DUE = "answer due"
    EXECUTOR_WORKS = "executor works"
    ADVISOR_WORKS = "advisor works"
    PAUSE = "paused"
    TOOLS_OWED = "tools owed"
    ADVISOR_CALLED = "advisor called"
    ADVISOR_ANSWERED = "advisor answered"
    TURN_OVER = "turn over"
    BUDGET_SPENT = "turn over, budget spent"
    INPUT_HELD = "turn over, input held"
    NO_EFFECT = "no effect on the turn"
    # Of the advisor's machine:
    WANTED = "wanted, and within budget"
    NEEDED = "needed by the turn"
    UNWANTED = "neither wanted nor needed"


class Due(Enum):
    """What the next request is for."""

    ANSWER = auto()
    """The executor answers the input, or the tool results, at the end of the history."""
    NEW_TURN = auto()
    """The last turn is over, and input that was held begins the next."""
    RESUME = auto()
    """The turn is paused or has a server call open, so it must go on as it began."""
    ADVICE = auto()
    """The executor has called a client-side advisor."""
    SUMMARY = auto()
    """`compact` has asked for a summary."""


Stage = Literal["over", "open", "paused", "in flight"]
"""As much of the conversation's state as the governor can read from a request, too."""


@frozen
class Transition:
    """One edge of either machine: `move` led from the state `source` to the state `dest`."""

    move: str
    source: State | AdvisorState
    dest: State | AdvisorState


IDLE, READY, PAUSED = State.IDLE, State.READY, State.PAUSED
AWAITING_RESPONSE, AWAITING_ADVISOR = State.AWAITING_RESPONSE, State.AWAITING_ADVISOR
TOOL_USE_PENDING, BUDGET_EXHAUSTED = State.TOOL_USE_PENDING, State.BUDGET_EXHAUSTED
ON, DUE_OFF, OFF = AdvisorState.ON, AdvisorState.DUE_OFF, AdvisorState.OFF

USERS_MOVE = (IDLE, BUDGET_EXHAUSTED)
SENDABLE = (READY, PAUSED)
IN_FLIGHT = (AWAITING_RESPONSE, AWAITING_ADVISOR)
MID_TURN = (READY, *IN_FLIGHT, PAUSED, TOOL_USE_PENDING)
_WAITING = (*SENDABLE, TOOL_USE_PENDING)

_CONVERSATION = (
    # move, in these states, with this outcome, leads to (None: stays)
    ("add_user", (*USERS_MOVE, READY), Outcome.INPUT, READY),
    ("queue_user", (*USERS_MOVE, READY), Outcome.INPUT, READY),
    ("queue_user", (*IN_FLIGHT, PAUSED, TOOL_USE_PENDING), Outcome.INPUT, None),
    ("next_request", SENDABLE, Outcome.EXECUTOR_WORKS, AWAITING_RESPONSE),
    ("next_request", SENDABLE, Outcome.ADVISOR_WORKS, AWAITING_ADVISOR),
    ("receive", IN_FLIGHT, Outcome.TURN_OVER, IDLE),
    ("receive", IN_FLIGHT, Outcome.BUDGET_SPENT, BUDGET_EXHAUSTED),
    ("receive", IN_FLIGHT, Outcome.INPUT_HELD, READY),
    ("receive", IN_FLIGHT, Outcome.PAUSE, PAUSED),
    ("receive", IN_FLIGHT, Outcome.TOOLS_OWED, TOOL_USE_PENDING),
    # A client-side advisor is consulted by a request of its own.
    ("receive", IN_FLIGHT, Outcome.ADVISOR_CALLED, READY),
    ("receive", (AWAITING_ADVISOR,), Outcome.ADVISOR_ANSWERED, READY),
    # The last event of a stream is a `receive`, and most others are no move at all.
    ("feed", (AWAITING_RESPONSE,), Outcome.ADVISOR_WORKS, AWAITING_ADVISOR),
    ("feed", (AWAITING_ADVISOR,), Outcome.EXECUTOR_WORKS, AWAITING_RESPONSE),
    ("add_tool_result", (TOOL_USE_PENDING,), Outcome.TOOLS_OWED, TOOL_USE_PENDING),
    ("add_tool_result", (TOOL_USE_PENDING,), Outcome.ANSWER_DUE, READY),
    ("fail", IN_FLIGHT, Outcome.ANSWER_DUE, READY),
    ("fail", IN_FLIGHT, Outcome.PAUSE, PAUSED),
    ("interrupt", USERS_MOVE, Outcome.NO_EFFECT, None),
    ("interrupt", MID_TURN, Outcome.TURN_OVER, IDLE),
    ("interrupt", MID_TURN, Outcome.BUDGET_SPENT, BUDGET_EXHAUSTED),
    ("interrupt", MID_TURN, Outcome.INPUT_HELD, READY),
    ("rewind", USERS_MOVE, Outcome.NO_EFFECT, None),
    ("rewind", _WAITING, Outcome.TURN_OVER, IDLE),
    ("rewind", _WAITING, Outcome.BUDGET_SPENT, BUDGET_EXHAUSTED),
    ("rewind", _WAITING, Outcome.INPUT_HELD, READY),
    ("rewind", (*_WAITING, *USERS_MOVE), Outcome.ANSWER_DUE, READY),
    ("rewind", (*_WAITING, *USERS_MOVE), Outcome.TOOLS_OWED, TOOL_USE_PENDING),
    ("rewind", (PAUSED,), Outcome.PAUSE, PAUSED),
    ("compact", USERS_MOVE, Outcome.ANSWER_DUE, READY),
    ("change", USERS_MOVE, Outcome.TURN_OVER, IDLE),
    ("change", USERS_MOVE, Outcome.BUDGET_SPENT, BUDGET_EXHAUSTED),
    ("change", MID_TURN, Outcome.NO_EFFECT, None),
)

_ADVISOR = (
    ("wind_down", (ON, DUE_OFF), Outcome.NEEDED, DUE_OFF),
    ("switch_off", (ON, DUE_OFF, OFF), Outcome.UNWANTED, OFF),
    ("switch_off", (OFF,), Outcome.NEEDED, OFF),
    ("switch_on", (ON, DUE_OFF, OFF), Outcome.WANTED, ON),
)

CHANGES = (
    *("set_executor", "set_advisor", "set_budget", "disable_advisor", "enable_advisor"),
    *("force_consultation", "add_tools", "remove_tools", "add_instruction"),
    *("trim", "replace_history", "forget"),
)
"""The moves that share the rows named "change"."""

MEANINGS: dict[State | AdvisorState, str] = {
    IDLE: "it is the user's move",
    READY: "a request can be built",
    AWAITING_RESPONSE: "a request is in flight",
    AWAITING_ADVISOR: "the advisor is thinking",
    PAUSED: "the turn waits to be resumed",
    TOOL_USE_PENDING: "tool results are owed",
    BUDGET_EXHAUSTED: "the user goes on without advice",
    ON: "the executor may consult",
    DUE_OFF: "goes off once that is safe",
    OFF: "the executor works alone",
}

S = TypeVar("S", State, AdvisorState)


class Table(Generic[S]):
    """One `transitions` machine, shared by all conversations. Its triggers are the outcomes."""

    def __init__(self, rows: Iterable[tuple[str, tuple[S, ...], Outcome, S | None]]) -> None:
        self.rows = list[tuple[Transition, Outcome]]()
        for move, sources, outcome, dest in rows:
            self.rows += [(Transition(move, each, dest or each), outcome) for each in sources]
        self.edges = {(edge.move, edge.source, edge.dest): edge for edge, _ in self.rows}
        states = type(self.rows[0][0].source)
        self._machine = Machine(None, states, initial=None, auto_transitions=False, name=__name__)
        for edge, outcome in self.rows:
            self._machine.add_transition(outcome, edge.source, edge.dest)

    @cache  # noqa: B019 (the two tables live for ever)
    def next(self, state: S, outcome: Outcome) -> S:
        """The next state. `transitions` is slow beside a step, so its answers are cached."""
        position = SimpleNamespace(state=state)
        self._machine.events[outcome].trigger(position)
        return type(state)(position.state)


# `transitions` logs each trigger at INFO. This silences our machines, and not the host's own.
logging.getLogger("transitions.core").addFilter(lambda log: __name__ not in log.getMessage())

CONVERSATION = Table(_CONVERSATION)
ADVISOR = Table(_ADVISOR)

ADVISOR_EDGES = {(e.source, e.dest): e for e in ADVISOR.edges.values() if e.source is not e.dest}
"""An advisor that stays as it is has made no move."""

ALLOWED = {
    state: tuple(
        name
        for move in dict.fromkeys(move for move, source, _ in CONVERSATION.edges if source is state)
        for name in (CHANGES if move == "change" else (move,))
    )
    for state in State
}


def outcome_in_flight(*, is_consulting: bool) -> Outcome:
    """Choose the outcome of a move that leaves a request in flight."""
    return Outcome.ADVISOR_WORKS if is_consulting else Outcome.EXECUTOR_WORKS


def outcome_in_turn(*, owes_results: bool = False, is_paused: bool = False) -> Outcome:
    """Choose the outcome of a move after which the turn goes on, with no request in flight."""
    if owes_results:
        return Outcome.TOOLS_OWED
    return Outcome.PAUSE if is_paused else Outcome.ANSWER_DUE


def outcome_of_response(
    stop_reason: str | None, *, calls_host: bool, calls_advisor: bool, has_open_call: bool
) -> Outcome | None:
    """Choose the outcome of the executor's response. None means that it ends the turn."""
    if stop_reason == "tool_use" and (calls_host or calls_advisor):
        return Outcome.TOOLS_OWED if calls_host else Outcome.ADVISOR_CALLED
    is_paused = stop_reason in responses.PAUSES or (stop_reason == "tool_use" and has_open_call)
    return Outcome.PAUSE if is_paused else None


def outcome_of_ending(state: State, *, has_held: bool, is_spent: bool) -> Outcome:
    """Choose the outcome of a move that ends the turn."""
    if state in USERS_MOVE:
        return Outcome.NO_EFFECT
    if has_held:
        return Outcome.INPUT_HELD
    return Outcome.BUDGET_SPENT if is_spent else Outcome.TURN_OVER


def outcome_of_change(state: State, *, is_spent: bool) -> Outcome:
    """Choose the outcome of one of `CHANGES`."""
    if state not in USERS_MOVE:
        return Outcome.NO_EFFECT
    return Outcome.BUDGET_SPENT if is_spent else Outcome.TURN_OVER


def allowed(state: State, *, has_input: bool, has_reply: bool) -> tuple[str, ...]:
    """List the legal moves. Beyond its rows, `rewind` needs an input and `compact` a reply."""
    guards = {"rewind": has_input, "compact": has_reply}
    return tuple(name for name in ALLOWED[state] if guards.get(name, True))


@define
class Position:
    """Where one conversation stands in both machines. Only the tables give it a next state."""

    state: State = IDLE
    advisor_state: AdvisorState = ON
    is_past_turn: bool = False
    """Whether the turn ended with input held, so that without it the user would speak next."""
    path: list[Transition] = Factory(list)
    news: list[Transition] = Factory(list)
    """The edges of both machines that the listener has not heard of."""
    copy = values.copy_fields

    def move(self, move: str, outcome: Outcome) -> None:
        dest = CONVERSATION.next(self.state, outcome)
        edge, self.state = CONVERSATION.edges[move, self.state, dest], dest
        self.path.append(edge)
        self.news.append(edge)
        if move != "change":
            self.is_past_turn = outcome is Outcome.INPUT_HELD

    def move_advisor(self, outcome: Outcome) -> None:
        if (dest := ADVISOR.next(self.advisor_state, outcome)) is not self.advisor_state:
            self.news.append(ADVISOR_EDGES[self.advisor_state, dest])
            self.advisor_state = dest

    def begin(self, *, is_spent: bool) -> None:
        """At the user's move, take up the state that the budget calls for, with no transition."""
        if self.state in USERS_MOVE:
            outcome = outcome_of_change(self.state, is_spent=is_spent)
            self.state = CONVERSATION.next(self.state, outcome)

    def forget_path(self) -> None:
        """Keep only the last move, which `rewind` and `run` need to know."""
        self.path = [edge for edge in self.path if edge.move != "change"][-1:]

    @property
    def last_move(self) -> str | None:
        """The name of the last move that was not one of `CHANGES`."""
        return next((edge.move for edge in reversed(self.path) if edge.move != "change"), None)

    @property
    def stage(self) -> Stage:
        if self.is_past_turn or self.state in USERS_MOVE:
            return "over"
        if self.state in IN_FLIGHT:
            return "in flight"
        return "paused" if self.state is PAUSED else "open"

    def due(self, *, has_advisor_call: bool, has_open_call: bool, wants_summary: bool) -> Due:
        """Say what the next request is for. `has_advisor_call` is about a client-side one."""
        if has_advisor_call or wants_summary:
            return Due.ADVICE if has_advisor_call else Due.SUMMARY
        if self.state is PAUSED or has_open_call:
            return Due.RESUME
        return Due.NEW_TURN if self.is_past_turn else Due.ANSWER
