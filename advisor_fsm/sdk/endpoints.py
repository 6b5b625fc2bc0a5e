"""The governor's view of an HTTP request, for the middleware and the proxy. It needs no SDK."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ..errors import BudgetError, ConfigError
from ..governor import RequestOptions
from ..spend import Budget
from ..wire import Request, blocks, values

BETAS, NAME, USE = "anthropic-beta", "advisor-conversation", "advisor-use"
OURS = (NAME, USE)
"""The headers that are meant for this library, and are not sent on."""
_MESSAGES, _COUNT_TOKENS = "/v1/messages", "/v1/messages/count_tokens"
_BATCHES = "/v1/messages/batches"

Headers = Mapping[str, str]
"""A request's headers, by their names in lower case."""


def carries_a_history(method: str, path: str, limits: Callable[[], Budget]) -> bool:
    """Whether this is a request to govern. Raises for one that would spend unseen."""
    if method.lower() != "post":
        return False
    if path.endswith(_BATCHES) and limits().max_total_cost is not None:
        raise BudgetError("max_total_cost cannot be held on a batch, whose cost comes later.")
    return path.endswith((_MESSAGES, _COUNT_TOKENS))


def read_body(body: Any, headers: Headers, limits: Callable[[], Budget]) -> Request | None:
    """Return the request with its betas, from data or bytes.

    An unreadable body gives None, and is left for the API to refuse. Under a budget it raises.
    """
    if isinstance(body, bytes):
        with suppress(ValueError, RecursionError):
            body = values.decode(body)
    if isinstance(body, dict):
        return {**body, "betas": blocks.split_betas(headers.get(BETAS, ""))}
    if limits().is_limited:
        raise BudgetError("The budget cannot be held on a body that cannot be read.")
    return None


def options_of(path: str, headers: Headers) -> RequestOptions:
    """Read the governor's options for one request from its path and headers."""
    name, use = headers.get(NAME), headers.get(USE, "on").lower()
    if use not in ("on", "off") or name == "":
        raise ConfigError(f"The header {USE} must be on or off, and {NAME} must not be empty.")
    counts, drops = path.endswith(_COUNT_TOKENS), "pydantic-ai" in headers.get("user-agent", "")
    return {"name": name, "advise": use == "on", "counts_tokens": counts, "host_drops": drops}


def error_body(kind: str, message: str, **more: Any) -> dict[str, Any]:
    """Make an error body in the API's format."""
    return {"type": "error", "error": {"type": kind, "message": message, **more}}


def thread_not_found(reason: object) -> dict[str, Any]:
    """Make the error by which the API asks for the whole history. The SDK's threads act on it."""
    message = f"advisor_fsm did not send this: {reason}. Resend it as a new thread."
    return error_body("not_found_error", message, details={"error_code": "thread_not_found"})
