"""The library's errors. A caller's mistake and a misbehaving server raise different ones."""


class AdvisorError(Exception):
    """The base of every error here. One that refuses a move also says what is possible."""

    state: str | None = None
    allowed: tuple[str, ...] = ()

    def __str__(self) -> str:
        reason = super().__str__()
        if self.state is None:
            return reason
        return f"{reason} (state: {self.state}; allowed moves: {', '.join(self.allowed)})"


class ConfigError(AdvisorError, ValueError):
    """The settings cannot work."""


class InvalidInput(AdvisorError, ValueError):
    """The caller passed content that cannot be sent."""


class InvalidTransition(AdvisorError):
    """The move is not legal now."""


class StaleResponse(InvalidTransition):
    """The token belongs to a request that is no longer in flight."""


class ProtocolError(AdvisorError):
    """A response or stream event is malformed, repeated or out of order."""


class SnapshotError(AdvisorError, ValueError):
    """A snapshot is corrupt, or comes from a newer release."""


class RepairError(AdvisorError):
    """The request has a fault that was not mended."""


class StepLimitError(AdvisorError):
    """`run` stopped at one of its limits. The conversation can go on."""


class BudgetError(AdvisorError):
    """The budget cannot be enforced on this request."""


class StoreError(BudgetError):
    """The store failed, so the request was not sent. It may work later."""


class ReplayNeeded(AdvisorError):
    """A server-held thread cannot be changed as it must be. Send the whole history as a new one."""
