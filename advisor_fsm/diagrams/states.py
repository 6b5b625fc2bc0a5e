"""What a diagram of a machine shows, worked out from the tables."""

from collections import defaultdict

from attrs import frozen

from ..machine import tables
from ..machine.tables import AdvisorState, Outcome, State, Transition
from . import picture

BOX = "in_flight"
"""The id of the box around the two states of a request in flight. Outside arrows end at it."""
FILLS: dict[str, str] = {
    State.IDLE: picture.GREEN,
    State.AWAITING_ADVISOR: picture.PURPLE,
    State.PAUSED: picture.YELLOW,
    State.TOOL_USE_PENDING: picture.BLUE,
    State.BUDGET_EXHAUSTED: picture.RED,
}
_OF_A_TURN = ("add_user", "next_request", "feed", "receive", "add_tool_result")
_MAX_STEPS_SHOWN = 6
_TableRows = list[tuple[Transition, Outcome]]
_StepNumbers = dict[Transition, list[int]]


@frozen
class Arrow:
    """All moves from one state to another. `is_taken` says whether the conversation made one."""

    source: str
    dest: str
    lines: list[str]
    is_taken: bool = False


@frozen
class Drawing:
    """What a state diagram shows, in any format. The `boxed` states get one box around them."""

    states: list[State] | list[AdvisorState]
    """The states to draw. The machine starts in the first."""
    arrows: list[Arrow]
    boxed: tuple[State, ...] = ()

    @property
    def between(self) -> list[Arrow]:
        """The arrows that lead from one state to a different one."""
        return [arrow for arrow in self.arrows if arrow.source != arrow.dest]

    def inside(self, state: State | AdvisorState) -> list[str]:
        """Return the lines of text in a state: its meaning, and the moves that stay in it.

        Drawn as loops, those moves would cross other labels.
        """
        stays = (line for a in self.arrows if a.source == a.dest == state for line in a.lines)
        return [tables.MEANINGS[state], *"\n".join(stays).replace("\n(", " (").splitlines()]


def of_the_advisor() -> Drawing:
    """Draw the advisor's machine, without the moves that leave its state as it is."""
    rows = [row for row in tables.ADVISOR.rows if row[0].source is not row[0].dest]
    return Drawing(list(AdvisorState), _arrows(rows, {}))


def in_full() -> Drawing:
    """Draw every move of the conversation's machine."""
    return Drawing(list(State), _arrows(tables.CONVERSATION.rows, {}))


def of_a_turn(path: list[Transition]) -> Drawing:
    """Draw the moves of an ordinary turn and any others on `path`, and number the path's steps."""
    steps = defaultdict(list)
    for number, edge in enumerate(path, 1):
        steps[edge].append(number)
    rows = [
        (edge, outcome)
        for edge, outcome in tables.CONVERSATION.rows
        if edge in steps or (edge.move in _OF_A_TURN and edge.source is not edge.dest)
    ]
    return Drawing(list(State), _arrows(rows, steps, tables.IN_FLIGHT), tables.IN_FLIGHT)


def _arrows(rows: _TableRows, steps: _StepNumbers, boxed: tuple[State, ...] = ()) -> list[Arrow]:
    """Make one arrow for each pair of ends in a table's rows. Outside arrows end at the box."""
    by_ends: dict[tuple[str, str], _TableRows] = defaultdict(list)
    for edge, outcome in rows:
        source = BOX if edge.source in boxed and edge.dest not in boxed else edge.source
        dest = BOX if edge.dest in boxed and edge.source not in boxed else edge.dest
        by_ends[source, dest].append((edge, outcome))
    arrows = []
    for (source, dest), own in by_ends.items():
        is_taken = any(edge in steps for edge, _ in own)
        arrows.append(Arrow(source, dest, _arrow_label(own, steps), is_taken))
    return arrows


def _arrow_label(rows: _TableRows, steps: _StepNumbers) -> list[str]:
    """Return an arrow's lines: each move, after the numbers of its steps, and then its outcomes."""
    lines = []
    for move in dict.fromkeys(edge.move for edge, _ in rows):
        numbers = sorted({n for edge, _ in rows if edge.move == move for n in steps.get(edge, ())})
        many = len(numbers) > _MAX_STEPS_SHOWN
        shown = f"{len(numbers)} times" if many else ", ".join(map(str, numbers))
        lines.append(f"{shown}: {move}" if shown else move)
        lines += dict.fromkeys(f"({outcome})" for edge, outcome in rows if edge.move == move)
    return lines


def grid() -> str:
    """Return a Markdown table of moves and states, with a tick where the move is legal."""
    legal = {(edge.move, edge.source) for edge, _ in tables.CONVERSATION.rows}
    rows = [["Move", *(state.replace("_", " ").capitalize() for state in State)]]
    rows.append(["---", *[":-:"] * len(State)])
    for move in dict.fromkeys(edge.move for edge, _ in tables.CONVERSATION.rows):
        rows.append([f"`{move}`", *("✓" * ((move, state) in legal) for state in State)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
