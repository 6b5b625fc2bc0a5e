"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and that is what the governor remembers of a conversation.
"""

from ..spend.ledger import Usage
from ..spend.scope import LOCK
from ..wire.blocks import Request
from .attempt import Attempt
from .building import build
from .outgoing import Policy


class Governor(Policy):
    """Makes each request safe and within budget. `AdvisorMiddleware` documents the arguments."""

    @property
    def usage(self) -> Usage:
        with LOCK:
            return self.total.summary()

    def start(self, request: Request, after: Attempt | None = None) -> Attempt:
        """Govern a request with its `betas`. `after` is an attempt at it that `fail` has cured."""
        return Attempt(build(request, self, after.out if after else None), request)
