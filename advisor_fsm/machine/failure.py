"""What a failed request means: whether it may have been billed, and what would cure it."""

from typing import Any, NamedTuple

from ..rules.catalog import Rule
from ..rules.refusal import Refusal
from ..wire.blocks import Request


class Verdict(NamedTuple):
    lost: bool
    """Whether the server may have worked on the request, and billed it."""
    is_history_fault: bool = False
    cure: Rule | None = None
    """The rule whose repair would let the request through."""

    @property
    def distrusts(self) -> bool:
        """Whether the cure is to switch tools off by leaving them out, from now on."""
        return self.cure is not None and self.cure.is_about_switching

    @property
    def ends_pause(self) -> bool:
        """Whether the cure ends with a user message, which asks the executor to continue."""
        return self.cure is not None and self.cure.name == "prefill"


def diagnose(error: Any, request: Request, *, distrust: bool, began: bool = False) -> Verdict:
    """`error` is an exception, an error body or a message. `began` is whether a stream had."""
    refusal = Refusal.of(error)
    is_history_fault = bool(refusal.rules_named())
    if began or not (is_history_fault or (refusal.status or 0) >= 400):
        return Verdict(lost=True)
    cure = refusal.rule_behind(request)
    was_tried = cure is not None and cure.is_about_switching and distrust
    return Verdict(False, is_history_fault, None if was_tried else cure)
