"""A diagram of a machine as Mermaid, as DOT, or as SVG by way of Graphviz."""

from ..errors import AdvisorError
from ..machine.tables import USERS_MOVE, AdvisorState, State
from .picture import INK, LINE, PAPER, PLAIN, mermaid_escape
from .states import BOX, FILLS, Arrow, Drawing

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
        return 0 if end in USERS_MOVE else 1 if end == State.READY else 3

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
