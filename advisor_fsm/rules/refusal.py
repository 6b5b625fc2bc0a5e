"""What an error says about a failed request, and which rule the API enforced."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..wire.blocks import Request, field
from .catalog import RULES, Rule

# No recording shows how a switch is refused, so those patterns are loose, and come last.
_RECOGNISED = sorted(RULES.values(), key=lambda rule: rule.is_about_switching)
_CONNECTION_ERRORS = {"OSError", "TransportError", "APIConnectionError"}


class Refusal(NamedTuple):
    status: int | None
    text: str

    @classmethod
    def of(cls, error: Any) -> "Refusal":
        """Read an exception, an error body or a message."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, Mapping):
            # The API's own body comes with an error status. A gateway's says nothing of that.
            kind = field(error, "error", "type")
            status: Any = 504 if kind == "timeout_error" else 400 if kind else None
            return cls(status, str(field(error, "error", "message") or error.get("message")))
        response = getattr(error, "response", None)
        status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
        text = field(getattr(error, "body", None), "error", "message") or error or ""
        if isinstance(status, int):
            return cls(status, str(text))
        # The words of a connection error are not the API's.
        return cls(None, "" if _CONNECTION_ERRORS & class_names(error) else str(text))

    def rules_named(self) -> list[Rule]:
        rules = _RECOGNISED if self.text and self.status in (None, 400) else ()
        return [rule for rule in rules if rule.pattern and re.search(rule.pattern, self.text)]

    def rule_behind(self, request: Request) -> Rule | None:
        """The first rule that the words point to, and whose repair would change this request."""
        return next((rule for rule in self.rules_named() if rule.mend(request) != request), None)


def class_names(error: object) -> set[str]:
    """Errors are told apart by name, so that no HTTP client has to be imported."""
    return {kind.__name__ for kind in type(error).__mro__}
