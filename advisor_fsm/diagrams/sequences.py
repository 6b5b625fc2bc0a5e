"""A timeline as Mermaid or as SVG."""

from html import escape
from textwrap import wrap
from typing import NamedTuple

from ..rules import printable
from .picture import BLUE, GREEN, INK, LINE, PAPER, PLAIN, PURPLE, RED, YELLOW, mermaid_escape
from .story import Lane, TimelineStep

_LANES: dict[Lane, str] = {"user": GREEN, "executor": PLAIN, "advisor": PURPLE, "tools": BLUE}
_NOTE_FILLS = {"pause": YELLOW, "off": RED, "fault": RED, "tools": BLUE}
_ALARM = "#dc2626"
_LANE, _LINE, _LETTER = 220, 16, 7
"""In pixels: the width of a lane, the height of a line of text, and the width of a letter."""
_MIDDLES = {lane: _LANE * at + _LANE // 2 for at, lane in enumerate(_LANES)}


class Timeline(NamedTuple):
    """What a timeline shows: the model of each lane that has one, and the steps in order."""

    models: dict[str, str]
    steps: list[TimelineStep]


def _heading(timeline: Timeline, lane: Lane) -> list[str]:
    """Return the lines at the top of a lane: its name, then its model."""
    model = timeline.models.get(lane)
    return [lane.capitalize(), *wrap(printable(model or ""), 28, max_lines=2)]


def _step_label(step: TimelineStep) -> list[str]:
    """Wrap a step's label to the width of its arrow or note, in four lines at most."""
    start, end = (_MIDDLES[lane] for lane in step.lanes)
    room = abs(end - start) + (0.9 * _LANE if step.shape == "note" else 0) - 20
    return wrap(printable(step.label), int(room // _LETTER), max_lines=4, placeholder="…")


def timeline_mermaid(timeline: Timeline, title: str | None) -> str:
    """Render a timeline as a Mermaid sequence diagram."""

    def text(lines: list[str]) -> str:
        return "<br>".join(mermaid_escape(line, " .,()_-") for line in lines)

    lines = ["---", "config: {sequence: {mirrorActors: false}}", "---", "sequenceDiagram"]
    lines += [f"  participant {lane} as {text(_heading(timeline, lane))}" for lane in _LANES]
    if title:
        lines.append(f"  Note over user,tools: {text([title])}")
    for step in timeline.steps:
        if step.shape == "note":
            place = f"Note over {','.join(dict.fromkeys(step.lanes))}"
        else:
            place = ("->>" if step.shape == "asks" else "-->>").join(step.lanes)
        line = f"  {place}: {text(_step_label(step))}"
        if step.kind == "fault":
            line = f"  rect rgba(220, 38, 38, 0.5)\n{line}\n  end"
        lines.append(line)
    return "\n".join(lines) + "\n"


def timeline_svg(timeline: Timeline, title: str | None) -> str:
    """Render a timeline as SVG. The layout is done here, so it needs no Graphviz."""
    width = _LANE * len(_LANES)
    heading = wrap(title or "", width // _LETTER - 10)
    parts = _svg_text(heading, width / 2, 10, bold=True)
    top = 14 + _LINE * len(heading)
    tallest = max(len(_heading(timeline, lane)) for lane in _LANES)
    for lane, x in _MIDDLES.items():
        lines = _heading(timeline, lane)
        parts.append(_svg_box(x, _LANE - 16, top, tallest, _LANES[lane], LINE))
        top_of_text = top + 4 + _LINE * (tallest - len(lines)) / 2
        parts += _svg_text(lines[:1], x, top_of_text, bold=True)
        parts += _svg_text(lines[1:], x, top_of_text + _LINE)
    top += _LINE * tallest + 10
    y = top + 10
    for step in timeline.steps:
        lines = _step_label(step)
        start, end = (_MIDDLES[lane] for lane in step.lanes)
        middle = (start + end) / 2
        if step.shape == "note":
            size = max(abs(end - start) + 40, _LETTER * max(map(len, lines), default=0) + 20)
            fill = _NOTE_FILLS.get(step.kind, PLAIN)
            stroke = _ALARM if step.kind == "fault" else LINE
            parts.append(_svg_box(middle, size, y + 2, len(lines), fill, stroke))
            parts += _svg_text(lines, middle, y + 6)
            y += _LINE * len(lines) + 20
        else:
            parts += _svg_text(lines, middle, y)
            y += _LINE * len(lines) + 4
            parts.append(_svg_arrow(step, start, end, y))
            y += 10
    lifelines = [f'<path d="M{x} {top}V{y}" stroke="#cbd5e1"/>' for x in _MIDDLES.values()]
    extent = f'width="{width}" height="{y + 10}"'
    root = f'xmlns="http://www.w3.org/2000/svg" {extent} viewBox="0 0 {width} {y + 10}"'
    font = f'font-family="Arial, sans-serif" font-size="13" text-anchor="middle" fill="{INK}"'
    paper = f'<rect {extent} rx="6" fill="{PAPER}"/>'
    return "\n".join([f"<svg {root} {font}>", paper, *lifelines, *parts, "</svg>\n"])


def _svg_text(lines: list[str], x: float, top: float, *, bold: bool = False) -> list[str]:
    """Draw lines of text, centred on `x`."""
    weight = ' font-weight="bold"' * bold
    return [
        f'<text x="{x:g}" y="{top + _LINE * at + 13:g}"{weight}>{escape(line)}</text>'
        for at, line in enumerate(lines)
    ]


def _svg_box(middle: float, width: float, top: float, lines: int, fill: str, stroke: str) -> str:
    """Draw a rounded box that is high enough for this many lines of text."""
    height = _LINE * lines + 10
    place = f'x="{middle - width / 2:g}" y="{top:g}" width="{width:g}" height="{height}"'
    return f'<rect {place} rx="5" fill="{fill}" stroke="{stroke}"/>'


def _svg_arrow(step: TimelineStep, start: int, end: int, y: float) -> str:
    """Draw a step's arrow from `start` to `end`. An answer is dashed."""
    back, colour = -9 if end > start else 9, "#7c3aed" if step.kind == "advice" else LINE
    dashes = ' stroke-dasharray="5 3"' * (step.shape == "answers")
    return (
        f'<path d="M{start} {y:g}H{end}" stroke="{colour}" stroke-width="1.5"{dashes}/>'
        f'<path d="M{end} {y:g}l{back} -4v8z" fill="{colour}"/>'
    )
