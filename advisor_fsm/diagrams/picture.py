"""What the pictures share: their colours, text that stays text, and showing in a notebook."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from ..errors import AdvisorError

INK, LINE, PAPER, PLAIN = "#0f172a", "#64748b", "#ffffff", "#f1f5f9"
GREEN, PURPLE, YELLOW, BLUE, RED = "#bbf7d0", "#ddd6fe", "#fde68a", "#bae6fd", "#fecaca"
"""Each is light, and has `INK` on it whatever the colour of the page."""


class Picture(str):
    """A picture's source text, which a notebook shows as the picture."""

    _markdown: str | None = None
    _svg: Callable[[], str] | None = None

    def shown_as(self, markdown: str | None, svg: Callable[[], str] | None = None) -> Self:
        self._markdown, self._svg = markdown, svg
        return self

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        with suppress(AdvisorError):  # Graphviz is missing.
            if self._svg:
                return {"image/svg+xml": self._svg()}
        return {"text/markdown": self._markdown} if self._markdown else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def mermaid_escape(text: str, safe: str = " ") -> str:
    """Mermaid reads even quoted text as Markdown, HTML and icons, so only letters stay as is."""
    return "".join(char if char.isalnum() or char in safe else f"#{ord(char)};" for char in text)
