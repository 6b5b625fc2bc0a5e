"""What a failed request means: whether it may have been billed, and what would cure it."""

from typing import Any, NamedTuple

from ..rules.catalog import Rule, Tag
from ..rules.refusal import Refusal, class_names
from ..wire.blocks import Request, field

MAX_STEPS, MAX_PAUSES = 50, 10
"""The most requests that a driver sends by itself for one answer, and the most pauses in a row."""
_TIMEOUTS = (408, 504, 524)
_TRANSIENT: dict[Any, int | None] = {
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_STATUS_OF = _TRANSIENT | {
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
"""By the type of an error. A bare body has no status, and in a stream it comes with 200."""
_CODES: dict[int | None, str] = {
    **dict.fromkeys((400, 401, 422), "invalid_request"),
    **dict.fromkeys((403, 404), "model_not_found"),
    **dict.fromkeys(_TIMEOUTS, "execution_time_exceeded"),
    **dict.fromkeys((503, 529), "overloaded"),
    413: "prompt_too_long",
    429: "too_many_requests",
}
_NEVER_CONNECTED = {"ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"}
_NEVER_CONNECTED |= {"ConnectionRefusedError", "gaierror"}
_NOT_SENT = {
    "TypeError",
    "ValueError",
    "AnthropicError",
    "ConfigError",
    "BudgetError",
    "StoreError",
    "RepairError",
    "UnicodeEncodeError",
}
"""What the SDK or the middleware raises before sending. A subclass may come from a response."""


class Verdict(NamedTuple):
    lost: bool
    """Whether the server may have worked on the request, and billed it."""
    is_history_fault: bool = False
    cure: Rule | None = None
    """The rule whose repair would let the request through."""
    distrusts: bool = False
    """Whether the cure is to switch tools off by leaving them out, from now on."""


def diagnose(error: Any, request: Request, *, distrust: bool, began: bool = False) -> Verdict:
    """`error` is an exception, an error body or a message. `began` is whether a stream had."""
    refusal = Refusal.of(error)
    cure = None if began else refusal.rule_behind(request)
    is_history_fault = any(rule.repaired for rule in refusal.rules_named())
    if began or (cure is None and may_have_run(error)):
        return Verdict(lost=True)
    if cure is None or (Tag.SWITCHING in cure.tags and distrust):
        return Verdict(False, is_history_fault)
    return Verdict(False, True, cure, Tag.SWITCHING in cure.tags)


def was_not_sent(error: Any) -> bool:
    return type(error).__name__ in _NOT_SENT


def advisor_error_code(error: Any) -> str:
    """What the server's advisor tool would have called this failure of a client-side advisor."""
    refusal = Refusal.of(error)
    if refusal.status == 400 and "too long" in refusal.text:
        return "prompt_too_long"
    if any("Timeout" in name for name in class_names(error)):
        return "execution_time_exceeded"
    kind = field(getattr(error, "body", error), "error", "type")
    return _CODES.get(_STATUS_OF.get(kind, refusal.status), "unavailable")


def is_transient(error: Any) -> bool:
    """Whether a stream that ended with this `error` event may work if it is sent again."""
    return field(getattr(error, "body", None), "error", "type") in (None, *_TRANSIENT)


def may_have_run(error: Any) -> bool:
    """Unless the error shows that the server did no work, it may have."""
    refusal = Refusal.of(error)
    if refusal.status:
        return refusal.status < 400 or refusal.status in _TIMEOUTS
    is_400 = any(Tag.SWITCHING not in rule.tags for rule in refusal.rules_named())
    if is_400 or was_not_sent(error):
        return False
    causes: list[Any] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = getattr(error, "__cause__", None)
    return not any(_NEVER_CONNECTED & class_names(cause) for cause in causes)
