"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and the spend must carry over. `lineage.py` says how a request is traced
to its conversation, and `building.py` what is then done to it.
"""

from typing import Any

from ..errors import ConfigError
from ..history.trimming import rough_size
from ..rules.catalog import Problem
from ..spend.account import LOCK
from ..spend.budget import Budget, check_types
from ..spend.ledger import Ledger, Usage
from ..wire.advisor import Advisor
from ..wire.blocks import Request, continues_thread
from ..wire.models import platform_of
from . import building, threads
from .attempt import Attempt
from .offering import hold_budget
from .outgoing import Policy
from .records import Records

MEMORY, MEMORY_BYTES = 50_000, 64 * 1024 * 1024


class Governor:
    """Makes each request safe and within budget. `AdvisorMiddleware` documents the arguments."""

    def __init__(
        self,
        advisor: Advisor | None,
        budget: Budget,
        memory: int = MEMORY,
        memory_bytes: int = MEMORY_BYTES,
        **policy: Any,
    ) -> None:
        check_types(advisor, budget)
        if any(type(limit) is not int or limit < 1 for limit in (memory, memory_bytes)):
            raise ConfigError("memory and memory_bytes must be whole numbers of 1 or more.")
        self.policy = Policy(advisor, budget, **policy)
        platform_of({}, self.policy.platform)
        self.records, self._total = Records(memory, memory_bytes), Ledger()

    @property
    def usage(self) -> Usage:
        with LOCK:
            return self._total.summary()

    def start(self, request: Request, after: Attempt | None = None, **policy: Any) -> Attempt:
        """Govern a request with its `betas`, under the policy with these fields replaced.

        `after` is an attempt at the same request that `fail` has cured.
        """
        own, retried = self.policy._replace(**policy), after.standing if after else None
        if continues_thread(request):
            out, problems = threads.identify(request, own, self.records, retried), list[Problem]()
        else:
            out, problems = building.identify(request, own, self.records, retried)
        try:
            if own.limits.max_cost:
                is_known = out.lineage.standing.context_tokens
                out.new_tokens = rough_size(
                    out.lineage.rounds[-1].question if is_known else [request]
                )
            if not out.is_thread:
                building.govern(out, problems)
            elif out.advisor and (out.edits.offer or not out.cursor.advisor_removed):
                hold_budget(out, out.advisor)
        except BaseException:
            Attempt(out, self._total).cancel()
            raise
        return Attempt(out, self._total)
