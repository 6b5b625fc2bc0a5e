"""Pictures of both machines, drawn from the tables, and of what happened in one conversation."""

from functools import partial
from typing import Any, Literal

from ..conversation import Conversation
from ..errors import ConfigError
from ..rules import printable
from . import graphs, sequences, story
from .picture import Picture

SUBJECTS = ("conversation", "full", "advisor", "moves")
SUFFIXES = {"mermaid": "mmd", "dot": "dot", "svg": "svg"}


def diagram(
    subject: Literal["conversation", "full", "advisor", "moves"] | Conversation = "conversation",
    format: Literal["mermaid", "dot", "svg"] | None = None,
    *,
    title: str | None = None,
) -> str:
    """Draw a state machine.

    Args:
        subject: "conversation" for the moves of an ordinary turn, "full" for all of them, or
            "advisor". "moves" is a Markdown grid of what is legal where. A `Conversation` gives
            the first, with its own path numbered.
        format: "mermaid", which is the default, "dot" or "svg".
        title: Text to show with it.

    Returns:
        The diagram's source text, which a notebook shows as a picture.

    Raises:
        ConfigError: The subject or the format is unknown.
        AdvisorError: SVG was asked for, and Graphviz is missing or failed.
    """
    if subject == "moves":
        if format or title:
            raise ConfigError("The grid of moves is a Markdown table, with no format or title.")
        return Picture(graphs.grid()).shown_as(graphs.grid())
    if isinstance(subject, Conversation) or subject == "conversation":
        drawing = graphs.of_a_turn([] if isinstance(subject, str) else subject.path)
    elif subject in SUBJECTS:
        drawing = graphs.in_full() if subject == "full" else graphs.of_the_advisor()
    else:
        raise ConfigError(f"Draw a Conversation, or one of: {', '.join(SUBJECTS)}.")
    formats = {"mermaid": graphs.graph_mermaid, "dot": graphs.graph_dot, "svg": graphs.graph_svg}
    return _picture(drawing, format or "mermaid", title, formats)


def timeline(
    source: Any,
    format: Literal["mermaid", "svg"] = "mermaid",
    *,
    text: bool = False,
    title: str | None = None,
) -> str:
    """Draw what passed between the user, the executor, the advisor and the tools.

    Args:
        source: A `Conversation`, a snapshot, a request, a list of messages, the lines of a Claude
            Code transcript, a `CounterExample`, or the path of a file.
        format: "mermaid" or "svg". Neither needs Graphviz.
        text: Whether to show the start of each message.
        title: Text to show with it.

    Returns:
        The diagram's source text, which a notebook shows as a picture.

    Raises:
        ConfigError: The format is unknown.
        AdvisorError: The source is none of these, or cannot be read.
    """
    data = story.read_source(source)
    drawing = sequences.Timeline(data.models, story.folded(story.steps_of(data, text=text)))
    formats = {"mermaid": sequences.timeline_mermaid, "svg": sequences.timeline_svg}
    return _picture(drawing, format, title, formats)


def _picture(subject: Any, format: str, title: str | None, formats: dict[str, Any]) -> Picture:
    """Render `subject` with the function that `formats` has for `format`.

    The SVG for a notebook is made only when one asks for it, since that may run Graphviz.
    """
    if format not in formats:
        raise ConfigError(f"Unknown format {format!r}. Use one of: {', '.join(formats)}.")
    arguments = subject, title and printable(title)
    picture = Picture(formats[format](*arguments))
    markdown = f"```mermaid\n{picture}```\n" if format == "mermaid" else None
    return picture.shown_as(markdown, partial(formats["svg"], *arguments))
