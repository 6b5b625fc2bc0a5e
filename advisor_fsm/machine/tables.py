"""The two machines, as tables. Nothing outside this file assigns a state.

A move does its work on the conversation's facts, and then reports the situation that it left.
The tables say which move may start in which state, and where it may end. `chat.allowed`, the
error messages and the diagrams are all read from them.

The second machine tracks the advisor, because a budget can run out in any state of the first.
"""

from enum import StrEnum
from typing import Any

import transitions
from attrs import define, frozen


class State(StrEnum):
    IDLE = "IDLE"
    READY = "READY"
    AWAITING_RESPONSE = "AWAITING_RESPONSE"
    AWAITING_ADVISOR = "AWAITING_ADVISOR"
    PAUSED = "PAUSED"
    TOOL_USE_PENDING = "TOOL_USE_PENDING"
    BUDGET_EXHAUSTED = "BUDGET_EXHAUSTED"


class AdvisorState(StrEnum):
    ON = "ON"
    DUE_OFF = "DUE_OFF"
    OFF = "OFF"


@frozen
class Transition:
    """One edge of either machine."""

    move: str
    source: State | AdvisorState
    dest: State | AdvisorState


IDLE, READY, RESPONSE, CONSULTING, PAUSED, TOOLS, EXHAUSTED = State
ON, DUE_OFF, OFF = AdvisorState

MEANINGS: dict[State | AdvisorState, str] = {
    IDLE: "it is the user's move",
    READY: "a request can be built",
    RESPONSE: "a request is in flight",
    CONSULTING: "the advisor is thinking",
    PAUSED: "the turn waits to be resumed",
    TOOLS: "tool results are owed",
    EXHAUSTED: "the user goes on without advice",
    ON: "the executor may consult",
    DUE_OFF: "goes off once that is safe",
    OFF: "the executor works alone",
}

CAUSES: dict[tuple[str, str], str] = {
    ("receive", IDLE): "turn over",
    ("receive", EXHAUSTED): "turn over",
    ("receive", READY): "text was held",
    ("receive", PAUSED): "pause_turn",
    ("receive", TOOLS): "tool_use",
    ("feed", CONSULTING): "call",
    ("feed", RESPONSE): "result",
    ("change", IDLE): "budget up",
    ("change", EXHAUSTED): "budget down",
}
"""Why a move that can end in several states ends in this one."""

USERS_MOVE = (IDLE, EXHAUSTED)
SENDABLE = (READY, PAUSED)
IN_FLIGHT = (RESPONSE, CONSULTING)
MID_TURN = (READY, *IN_FLIGHT, PAUSED, TOOLS)
TURN_OVER = (*USERS_MOVE, READY)  # READY where text was held

CHANGES = (
    "set_executor",
    "set_advisor",
    "set_budget",
    "disable_advisor",
    "enable_advisor",
    "force_consultation",
    "add_tools",
    "remove_tools",
    "add_instruction",
    "trim",
    "replace_history",
)
"""The moves that share the rows named "change"."""

STAY = ()
_Rows = tuple[tuple[str, tuple[Any, ...], tuple[Any, ...]], ...]

_CONVERSATION: _Rows = (
    # move, from, to
    ("add_user", (*USERS_MOVE, READY), (READY,)),
    ("queue_user", USERS_MOVE, (READY,)),
    ("queue_user", MID_TURN, STAY),
    ("next_request", SENDABLE, IN_FLIGHT),
    ("receive", IN_FLIGHT, (*TURN_OVER, PAUSED, TOOLS)),
    # The last event of a stream is a `receive`, and most others are no transition.
    ("feed", (RESPONSE,), (CONSULTING,)),
    ("feed", (CONSULTING,), (RESPONSE,)),
    ("add_tool_result", (TOOLS,), (TOOLS, READY)),
    ("fail", IN_FLIGHT, SENDABLE),
    ("interrupt", MID_TURN, TURN_OVER),
    ("interrupt", USERS_MOVE, STAY),
    ("rewind", (IDLE,), (IDLE, READY, TOOLS)),
    ("rewind", (EXHAUSTED,), (EXHAUSTED, READY, TOOLS)),
    ("rewind", (*SENDABLE, TOOLS), (*TURN_OVER, TOOLS)),
    ("rewind", (PAUSED,), STAY),  # where it takes back held text
    ("change", USERS_MOVE, USERS_MOVE),
    ("change", MID_TURN, STAY),
)

_ADVISOR: _Rows = (
    ("wind_down", (ON,), (DUE_OFF,)),
    ("switch_off", (ON, DUE_OFF), (OFF,)),
    ("switch_on", (DUE_OFF, OFF), (ON,)),
)


class _Step(transitions.Transition):
    """No edge has callbacks. Looking for them is slow, and logs enough to flood a host at INFO."""

    def execute(self, event_data: transitions.EventData) -> bool:
        setattr(event_data.model, event_data.machine.model_attribute, self.dest)
        return True


class _Machine(transitions.Machine):
    def get_model_state(self, model: object) -> transitions.State:
        return self.states[getattr(model, self.model_attribute)]


class Table:
    """One shared machine. It has no models of its own, so it keeps no conversation alive."""

    def __init__(self, states: type[StrEnum], attribute: str, rows: _Rows) -> None:
        self.edges = tuple(
            Transition(move, source, dest)
            for move, sources, dests in rows
            for source in sources
            for dest in dests or (source,)
        )
        self._attribute = attribute
        machine = _Machine(
            model=None,
            states=list(map(str, states)),
            initial=None,
            auto_transitions=False,
            model_attribute=attribute,
        )
        self._triggers = {}
        for edge in self.edges:
            name = f"{edge.move}:{edge.dest}"
            event = machine.events.setdefault(name, transitions.Event(name, machine))
            event.add_transition(_Step(edge.source, edge.dest))
            self._triggers[edge.move, edge.source, edge.dest] = edge, event.trigger

    def run(self, position: "Position", move: str, dest: Any) -> Transition:
        edge, trigger = self._triggers[move, getattr(position, self._attribute), dest]
        trigger(position)
        return edge


CONVERSATION = Table(State, "state", _CONVERSATION)
ADVISOR = Table(AdvisorState, "advisor", _ADVISOR)

ALLOWED = {
    state: tuple(
        name
        for move in dict.fromkeys(edge.move for edge in CONVERSATION.edges if edge.source is state)
        for name in (CHANGES if move == "change" else (move,))
    )
    for state in State
}
_ADVISOR_MOVES = {(edge.source, edge.dest): edge.move for edge in ADVISOR.edges}


@define
class Position:
    """Where one conversation stands on both machines."""

    state: State
    advisor: AdvisorState

    def move(self, move: str, dest: State) -> Transition:
        return CONVERSATION.run(self, move, dest)

    def move_advisor(self, dest: AdvisorState) -> Transition | None:
        """An advisor that is off has nothing to wind down, so not every report is a move."""
        move = _ADVISOR_MOVES.get((self.advisor, dest))
        return ADVISOR.run(self, move, dest) if move else None
