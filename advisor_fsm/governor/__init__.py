"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and that is what the governor remembers of a conversation.
"""

from ..errors import ConfigError
from ..machine.events import Listener
from ..spend.budget import Budget
from ..spend.ledger import Ledger, Usage
from ..spend.scope import LOCK
from ..wire.advisor import Advisor
from ..wire.blocks import Request
from ..wire.models import platform_of
from .attempt import Attempt
from .building import build
from .memory import Memories
from .outgoing import Policy, ReplayNeeded

__all__ = ["Attempt", "Governor", "ReplayNeeded"]


class Governor:
    """Makes each request safe and within budget. `AdvisorMiddleware` documents the arguments."""

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        *,
        repair: bool = True,
        listener: Listener | None = None,
        platform: str | None = None,
        memory: int = 50_000,
    ) -> None:
        if not isinstance(advisor, Advisor | None) or not isinstance(budget, Budget | None):
            raise ConfigError("Pass the advisor as Advisor(model) and the budget as Budget(...).")
        platform_of({}, platform)
        self.policy = Policy(advisor, budget or Budget(), repair, platform, listener)
        self._memories, self._total = Memories(memory), Ledger()

    @property
    def usage(self) -> Usage:
        with LOCK:
            return self._total.summary()

    def start(self, request: Request, after: Attempt | None = None) -> Attempt:
        """Govern a request with its `betas`. `after` is an attempt at it that `fail` has cured."""
        out = build(request, self.policy, self._memories, after.out if after else None)
        return Attempt(out, request, self._memories, self._total)
