"""The library's errors. A caller's mistake and a misbehaving server raise different ones."""

from collections.abc import Sequence
from typing import Any


class AdvisorError(Exception):
    """The base of every error here. One that refuses a move has the `state` and `allowed` moves."""

    state: str | None = None
    allowed: tuple[str, ...] = ()


class ConfigError(AdvisorError, ValueError):
    """The settings cannot work."""


class InvalidInput(AdvisorError, ValueError):
    """The caller passed content that cannot be sent."""


class InvalidTransition(AdvisorError):
    """The move is not legal now."""

    def __str__(self) -> str:
        reason = super().__str__()
        if self.state is None:
            return reason
        return f"{reason} (state: {self.state}; allowed moves: {', '.join(self.allowed)})"


class StaleResponse(InvalidTransition):
    """The token belongs to a request that is no longer in flight."""


class ProtocolError(AdvisorError):
    """A response or stream event is malformed, repeated or out of order."""

    _response: Any = None
    """A response that lacks only its stop reason, so that `fail` can count what it shows."""


class SnapshotError(AdvisorError, ValueError):
    """A snapshot is corrupt, or comes from a newer release."""


class RepairError(AdvisorError):
    """The request has a fault that was not repaired."""


class StepLimitError(AdvisorError):
    """A turn is not over after the most requests or pauses that are allowed. It can go on."""


class IncompleteTurn(AdvisorError):
    """`run` has no whole answer: the model refused or was cut off, or the turn was interrupted.

    Attributes:
        stop_reason: The last response's, or None after `interrupt`.
        text: As much of the answer as the conversation has kept.
    """

    stop_reason: str | None = None
    text: str = ""


class Suspended(AdvisorError):
    """`run` waits for a decision on its `calls`, a list of `ToolCall`. It can be run again."""

    calls: Sequence[Any] = ()


class BudgetError(AdvisorError):
    """The budget cannot be enforced on this request."""


class StoreError(BudgetError):
    """The store failed, so the request was not sent. It may work later."""


class ReplayNeeded(AdvisorError):
    """A server-held thread cannot be changed as it must be. Send the whole history as a new one."""
