"""A diagram of a machine, worked out from its table, as Mermaid, DOT or SVG."""

from collections import defaultdict

from attrs import frozen

from ..errors import AdvisorError
from ..machine import AdvisorState, Outcome, State, Transition, tables
from .picture import BLUE, GREEN, INK, LINE, PAPER, PLAIN, PURPLE, RED, YELLOW, mermaid_escape

BOX = "in_flight"
"""The id of the box around the two states of a request in flight. Outside arrows end at it."""
FILLS: dict[str, str] = {
    State.IDLE: GREEN,
    State.AWAITING_ADVISOR: PURPLE,
    State.PAUSED: YELLOW,
    State.TOOL_USE_PENDING: BLUE,
    State.BUDGET_EXHAUSTED: RED,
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
    edges = tables.CONVERSATION.edges.values()
    shown = {*steps, *(e for e in edges if e.move in _OF_A_TURN and e.source is not e.dest)}
    rows = [row for row in tables.CONVERSATION.rows if row[0] in shown]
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


_TAKEN, _BOX_LABEL = "#ea580c", "in flight"


def graph_mermaid(drawing: Drawing, title: str | None) -> str:
    """Render a state diagram as a Mermaid flowchart."""

    def node(state: State | AdvisorState) -> str:
        said = "<br>".join(drawing.inside(state))
        return f'{state}("<b>{state}</b><br>{said}")'

    lines = ["---", "config: {flowchart: {wrappingWidth: 800}}", "---", "flowchart TB"]
    if title:
        lines.append(f'  heading["{mermaid_escape(title)}"]')
    lines.append("  start((start))")
    lines += [f"  {node(state)}" for state in drawing.states if state not in drawing.boxed]
    if drawing.boxed:
        lines += [f"  subgraph {BOX} [{_BOX_LABEL}]", "    direction LR"]
        lines += [*(f"    {node(state)}" for state in drawing.boxed), "  end"]
        lines.append(f"  style {BOX} fill:none,stroke:{LINE},stroke-dasharray:4 4")
    lines += [f'  {a.source} -->|"{"<br>".join(a.lines)}"| {a.dest}' for a in drawing.between]
    lines.append(f"  start --> {drawing.states[0]}")
    if taken := [str(index) for index, arrow in enumerate(drawing.between) if arrow.is_taken]:
        lines.append(f"  linkStyle {','.join(taken)} stroke:{_TAKEN},stroke-width:3px")
    for state in ("start", *drawing.states):
        lines.append(f"  style {state} fill:{FILLS.get(state, PLAIN)},stroke:{LINE},color:{INK}")
    return "\n".join(lines) + "\n"


def graph_dot(drawing: Drawing, title: str | None) -> str:
    """Render a state diagram in DOT, the language of Graphviz."""

    def text(label: str) -> str:
        """Quote a label, so that Graphviz shows it as it is."""
        escaped = label.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        return '"' + escaped.replace("\n", "\\n") + '"'

    def node(state: State | AdvisorState) -> str:
        said = "<br/>".join(drawing.inside(state))
        label = f'<b>{state}</b><br/><font point-size="11">{said}</font>'
        return f'{state} [label=<{label}>, fillcolor="{FILLS.get(state, PLAIN)}"]'

    def rank(end: str) -> int:
        """Return the row of an arrow's end. A turn goes down the page, then back to the top."""
        if end == BOX or end in drawing.boxed:
            return 2
        return 0 if end in tables.USERS_MOVE else 1 if end == State.READY else 3

    def arrow(each: Arrow) -> str:
        """Write one edge.

        An upward edge is written in reverse, so that it does not reorder the rows. An edge cannot
        end at a box, so it ends at a state inside and is clipped at the border.
        """
        options = [f"label={text(chr(10).join(f' {line} ' for line in each.lines))}"]
        ends = [each.source, each.dest]
        if drawing.boxed and rank(each.dest) < rank(each.source):
            ends.reverse()
            options.append("dir=back")
        for at, clip in enumerate(("ltail", "lhead")):
            if ends[at] == BOX:
                is_right = ends[1 - at] in (State.BUDGET_EXHAUSTED, State.TOOL_USE_PENDING)
                ends[at] = drawing.boxed[is_right]
                options.append(f"{clip}=cluster_{BOX}")
        if each.is_taken:
            options.append(f'color="{_TAKEN}", penwidth=2')
        return f"{ends[0]} -> {ends[1]} [{', '.join(options)}]"

    font = f'fontname=Arial, fontcolor="{INK}", color="{LINE}"'
    lines = [
        f'graph [compound=true, newrank=true, nodesep=0.5, pad=0.2, bgcolor="{PAPER}", {font}]',
        f'node [shape=box, style="rounded,filled", margin="0.2,0.1", {font}]',
        f"edge [fontsize=11, {font}]",
        *[f"graph [label={text(title or '')}, labelloc=t]"] * bool(title),
        f'start [shape=circle, fontsize=11, margin=0, fillcolor="{PLAIN}"]',
        f"start -> {drawing.states[0]}",
        f"{{ rank=same; start; {drawing.states[0]} }}",
        *(node(state) for state in drawing.states if state not in drawing.boxed),
    ]
    if drawing.boxed:
        head = f'label="{_BOX_LABEL}"; labeljust=c; margin=16; style="rounded,dashed"; rank=same'
        lines.append(f"subgraph cluster_{BOX} {{ {head}; {'; '.join(map(node, drawing.boxed))} }}")
        lines.append(f"{{ rank=same; {State.IDLE}; {State.BUDGET_EXHAUSTED} }}")
    lines += map(arrow, drawing.between)
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def graph_svg(drawing: Drawing, title: str | None) -> str:
    """Render a state diagram as SVG, by running Graphviz."""
    import subprocess

    source = graph_dot(drawing, title).encode()
    try:
        done = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, check=True)
    except FileNotFoundError:
        raise AdvisorError("A state diagram as SVG needs Graphviz's `dot` on the PATH.") from None
    except subprocess.CalledProcessError as error:
        raise AdvisorError(f"Graphviz failed: {error.stderr.decode(errors='replace')}") from None
    return done.stdout.decode()
