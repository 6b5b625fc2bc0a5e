"""Diagrams of both machines, and of one conversation's path, drawn from the tables."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from attrs import frozen

from ..conversation import Conversation
from ..errors import AdvisorError, ConfigError
from ..machine import tables
from ..machine.tables import AdvisorState, State, Transition
from ..rules.catalog import printable

Format = Literal["mermaid", "dot", "svg"]
Machine = Literal["conversation", "advisor"]
SUFFIXES: dict[Format, str] = {"mermaid": "mmd", "dot": "dot", "svg": "svg"}

_BOXES = {"your_move": tables.USERS_MOVE, "in_flight": tables.IN_FLIGHT}
_BOX_OF: dict[str, str] = {state: box for box, members in _BOXES.items() for state in members}
_ORDER = list(dict.fromkeys(_BOX_OF.get(state, state) for state in (*State, *AdvisorState)))
_FOLDED = ("fail", "interrupt", "rewind", "queue_user")
"""The moves that go from many states to many, which a legend tells better than arrows."""
_BY_OUTCOME = ("receive", "feed", "change")
_MAX_STEPS_SHOWN = 6
_HIGHLIGHT, _FILL = "#c2410c", "#ffedd5"


@frozen
class _Arrow:
    source: str
    dest: str
    label: str
    taken: bool

    @property
    def goes_back(self) -> bool:
        source, dest = (_ORDER.index(_BOX_OF.get(end, end)) for end in (self.source, self.dest))
        return dest < source


@frozen
class _Drawing:
    title: str | None
    nodes: list[State] | list[AdvisorState]
    arrows: list[_Arrow]
    legend: list[str]
    visited: dict[str, list[str]]
    """The states on a path, each with notes on the steps that no arrow shows."""


def diagram(
    subject: Machine | Conversation = "conversation",
    format: Format = "mermaid",
    *,
    title: str | None = None,
) -> str:
    """Draw a state machine, or one conversation's numbered path.

    Args:
        subject: "conversation", "advisor" or a `Conversation`.
        format: "mermaid", "dot" or "svg".
        title: Text to show with it.

    Returns:
        The diagram's source text.

    Raises:
        ConfigError: The subject or the format is unknown.
        AdvisorError: SVG was asked for, and Graphviz is missing or failed.
    """
    if format not in SUFFIXES:
        raise ConfigError(f"Unknown format {format!r}. Use one of: {', '.join(SUFFIXES)}.")
    title = title and printable(title)
    if isinstance(subject, Conversation):
        drawing = _conversation(subject.path, title, {subject.state: []})
    elif subject == "conversation":
        drawing = _conversation([], title, {})
    elif subject == "advisor":
        arrows = [_Arrow(e.source, e.dest, e.move, False) for e in tables.ADVISOR_EDGES.values()]
        drawing = _Drawing(title, list(AdvisorState), arrows, [], {})
    else:
        raise ConfigError("Draw 'conversation', 'advisor' or a Conversation.")
    if format == "mermaid":
        return _mermaid(drawing)
    return _dot(drawing) if format == "dot" else _svg(_dot(drawing))


def _ends(edge: Transition) -> tuple[str, str]:
    """An arrow between boxes stands for the edges between all their states."""
    source, dest = (_BOX_OF.get(end, end) for end in (edge.source, edge.dest))
    return (edge.source, edge.dest) if source == dest else (source, dest)


def _caption(edge: Transition) -> str:
    outcome = dict(tables.CONVERSATION.rows)[edge]
    return f"{edge.move} ({outcome})" if edge.move in _BY_OUTCOME else edge.move


def _conversation(
    path: list[Transition], title: str | None, visited: dict[str, list[str]]
) -> _Drawing:
    steps: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(dict)
    for edge in tables.CONVERSATION.edges.values():
        if edge.move not in _FOLDED and edge.source is not edge.dest:
            steps[_ends(edge)][_caption(edge)] = []
    for number, edge in enumerate(path, 1):
        stays = edge.source is edge.dest
        steps[_ends(edge)].setdefault(edge.move if stays else _caption(edge), []).append(number)
        if _ends(edge)[1] in _BOXES:
            steps[edge.dest, edge.dest].setdefault("arrives here", []).append(number)
        visited |= {edge.source: [], edge.dest: []}
    arrows = []
    for (source, dest), moves in steps.items():
        labels = list(map(_label, moves, moves.values()))
        if source == dest:
            visited[source] = labels
        else:
            arrows.append(_Arrow(source, dest, "\n".join(labels), any(moves.values())))
    return _Drawing(title, list(State), arrows, [_legend(move) for move in _FOLDED], visited)


def _label(move: str, steps: list[int]) -> str:
    shown = [str(step) for step in steps]
    if len(shown) > _MAX_STEPS_SHOWN:
        shown[3:-2] = ["..."]
    return f"{', '.join(shown)}: {move}" if shown else move


def _legend(move: str) -> str:
    edges = [e for e, _ in tables.CONVERSATION.rows if e.move == move and e.source is not e.dest]
    sources, dests = _names(edge.source for edge in edges), _names(edge.dest for edge in edges)
    everywhere = all(move in allowed for allowed in tables.ALLOWED.values())
    return f"{move}{' (always legal)' if everywhere else ''}: from {sources} to {dests}"


def _names(members: Iterable[str]) -> str:
    found = {_BOX_OF.get(member, member) for member in members}
    names = [name.replace("_", " ") if name in _BOXES else name for name in _ORDER if name in found]
    return " / ".join(names)


def _members(drawing: _Drawing, box: str | None) -> list[State | AdvisorState]:
    return [node for node in drawing.nodes if _BOX_OF.get(node) == box]


def _mermaid(drawing: _Drawing) -> str:
    def text(label: str) -> str:
        safe = (c if c.isalnum() or c in " _.,:;/'()" else f"#{ord(c)};" for c in label)
        return '"' + "".join(safe).replace("#10;", "<br>") + '"'

    def node(state: State | AdvisorState) -> str:
        label = "\n".join([state, tables.MEANINGS[state], *drawing.visited.get(state, ())])
        return f"{state}({text(label)})"

    lines = ["---", "config: {flowchart: {wrappingWidth: 800}}", "---", "flowchart TB"]
    if drawing.title:
        # Mermaid reads even quoted text as Markdown and as icons, so only letters stay as they are.
        coded = "".join(c if c.isalnum() or c == " " else f"#{ord(c)};" for c in drawing.title)
        lines.append(f'  heading["{coded}"]')
    for box in _BOXES:
        if members := _members(drawing, box):
            lines += [f"  subgraph {box} [{box.replace('_', ' ')}]", "    direction LR"]
            lines += [*(f"    {node(member)}" for member in members), "  end"]
    lines += [f"  {node(member)}" for member in _members(drawing, None)]
    lines += [f"  {a.source} -->|{text(a.label)}| {a.dest}" for a in drawing.arrows]
    if drawing.legend:
        lines += [f"  legend[{text(chr(10).join(drawing.legend))}]", f"  {State.PAUSED} ~~~ legend"]
        lines.append("  style legend fill:none,stroke-dasharray:3 3,text-align:left")
    if taken := [str(index) for index, arrow in enumerate(drawing.arrows) if arrow.taken]:
        lines.append(f"  linkStyle {','.join(taken)} stroke:{_HIGHLIGHT},stroke-width:3px")
    style = f"fill:{_FILL},stroke:{_HIGHLIGHT},color:#000"
    lines += [f"  style {state} {style}" for state in drawing.nodes if state in drawing.visited]
    return "\n".join(lines) + "\n"


def _dot(drawing: _Drawing) -> str:
    def text(label: str, newline: str = "\\n") -> str:
        escaped = label.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        return '"' + escaped.replace("\n", newline) + '"'

    def node(state: State | AdvisorState) -> str:
        style = f', fillcolor="{_FILL}", color="{_HIGHLIGHT}"' if state in drawing.visited else ""
        notes = "<br/>".join([tables.MEANINGS[state], *drawing.visited.get(state, ())])
        label = f'<b>{state}</b><br/><font point-size="10">{notes}</font>'
        return f"{state} [label=<{label}>{style}]"

    def arrow(each: _Arrow) -> str:
        options = [f"label={text(' ' + each.label + ' ')}"]
        ends = []
        # Drawing a back edge from the top keeps the states in the order of a turn.
        top, bottom = (each.dest, each.source) if each.goes_back else (each.source, each.dest)
        options += ["dir=back"] if each.goes_back else []
        for end, clip in ((top, "ltail"), (bottom, "lhead")):
            ends.append(_BOXES[end][0] if end in _BOXES else end)
            options += [f"{clip}=cluster_{end}"] if end in _BOXES else []
        if each.taken:
            options.append(f'color="{_HIGHLIGHT}", fontcolor="{_HIGHLIGHT}", penwidth=2')
        return f"{ends[0]} -> {ends[1]} [{', '.join(options)}]"

    lines = [
        "graph [compound=true, newrank=true, nodesep=0.5, ranksep=0.7, fontname=Helvetica]",
        'node [shape=box, style="rounded,filled", fillcolor="#f1f5f9", fontname=Helvetica]',
        'edge [fontname=Helvetica, fontsize=11, color="#475569"]',
    ]
    caption = [*filter(None, [drawing.title]), *drawing.legend]
    if caption:
        label = text("\n" + "\n".join(caption) + "\n", "\\l")
        lines.append(f"graph [label={label}, labeljust=l, fontsize=12]")
    for box in _BOXES:
        if members := _members(drawing, box):
            head = f'label={text(box.replace("_", " "))}; style=rounded; color="#94a3b8"; rank=same'
            lines.append(f"subgraph cluster_{box} {{ {head}; {'; '.join(map(node, members))} }}")
    lines += [*map(node, _members(drawing, None)), *map(arrow, drawing.arrows)]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _svg(dot: str) -> str:
    import subprocess

    try:
        done = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True)
    except FileNotFoundError:
        raise AdvisorError("SVG, and only SVG, needs Graphviz's `dot` on the PATH.") from None
    except subprocess.CalledProcessError as error:
        raise AdvisorError(f"Graphviz failed: {error.stderr.decode(errors='replace')}") from None
    return done.stdout.decode()
