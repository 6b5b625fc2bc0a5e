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
    distrusts: bool = False
    """Whether the cure is to switch tools off by leaving them out, from now on."""
    ends_pause: bool = False
    """Whether the cure ends with a user message, which asks the executor to continue."""


def diagnose(error: Any, request: Request, *, distrust: bool, began: bool = False) -> Verdict:
    """`error` is an exception, an error body or a message. `began` is whether a stream had."""
    refusal = Refusal.of(error)
    is_history_fault = bool(refusal.rules_named())
    if began or not (is_history_fault or (refusal.status or 0) >= 400):
        return Verdict(lost=True)
    cure = refusal.rule_behind(request)
    if cure is None or (cure.is_about_switching and distrust):
        return Verdict(False, is_history_fault)
    return Verdict(False, True, cure, cure.is_about_switching, cure.name == "prefill")
