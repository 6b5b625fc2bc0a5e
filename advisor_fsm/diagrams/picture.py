"""What all pictures share: their colours, the escaping of text, and display in a notebook."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from ..errors import AdvisorError

INK, LINE, PAPER, PLAIN = "#0f172a", "#64748b", "#ffffff", "#f1f5f9"
GREEN, PURPLE, YELLOW, BLUE, RED = "#bbf7d0", "#ddd6fe", "#fde68a", "#bae6fd", "#fecaca"
"""Fill colours. All are light, so that `INK` is legible on them on a dark page too."""


class Picture(str):
    """A picture's source text, which a notebook shows as the picture."""

    _markdown: str | None = None
    _svg: Callable[[], str] | None = None

    def shown_as(self, markdown: str | None, svg: Callable[[], str] | None = None) -> Self:
        """Set what a notebook shows: the result of `svg` if that works, else `markdown`."""
        self._markdown, self._svg = markdown, svg
        return self

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        with suppress(AdvisorError):  # Graphviz is missing.
            if self._svg:
                return {"image/svg+xml": self._svg()}
        return {"text/markdown": self._markdown} if self._markdown else {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain string, without the function that draws the SVG."""
        return str, (str(self),)


def mermaid_escape(text: str, safe: str = " ") -> str:
    """Write each character as a Mermaid entity code, except letters, digits and those in `safe`.

    Mermaid reads even quoted text as Markdown, HTML and icons.
    """
    return "".join(char if char.isalnum() or char in safe else f"#{ord(char)};" for char in text)
