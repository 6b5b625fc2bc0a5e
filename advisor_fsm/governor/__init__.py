"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and the spend must carry over. `lineage.py` says how a request is traced
to its conversation, and `building.py` what is then done to it.
"""

from functools import cache
from typing import Any

from ..errors import ConfigError
from ..machine.events import log
from ..rules.catalog import Problem
from ..spend.account import LOCK, Claim, check_store, claim_on
from ..spend.budget import Budget, check_types
from ..spend.ledger import Ledger, Usage
from ..wire.advisor import Advisor
from ..wire.blocks import Request, continues_thread
from ..wire.models import platform_of
from . import building, threads
from .attempt import Attempt
from .offering import hold_budget, reserve
from .outgoing import Policy
from .records import Records
from .shelf import MemoryShelf, Shelver

MEMORY, MEMORY_BYTES = 50_000, 64 * 1024 * 1024


class Governor:
    """Makes each request safe and within budget. `AdvisorMiddleware` documents the arguments."""

    def __init__(
        self,
        advisor: Advisor | None,
        budget: Budget,
        memory: int = MEMORY,
        memory_bytes: int = MEMORY_BYTES,
        store: Shelver | None = None,
        **policy: Any,
    ) -> None:
        check_types(advisor, budget)
        check_store(store)
        if any(type(limit) is not int or limit < 1 for limit in (memory, memory_bytes)):
            raise ConfigError("memory and memory_bytes must be whole numbers of 1 or more.")
        self.policy = Policy(
            advisor, budget, warn_once=cache(lambda text: log.warning(text)), **policy
        )
        platform_of({}, self.policy.platform)
        self.store, self.memory, self._total = store, MemoryShelf(memory, memory_bytes), Ledger()

    @property
    def usage(self) -> Usage:
        with LOCK:
            return self._total.summary()

    def start(self, request: Request, after: Attempt | None = None, **policy: Any) -> Attempt:
        """Govern a request with its `betas`, under the policy with these fields replaced.

        `after` is an attempt at the same request that `fail` has cured.
        """
        own = self.policy._replace(**policy)
        return self._start(request, after, own, claim_on(own.scopes, self.store))

    async def astart(
        self, request: Request, after: Attempt | None = None, **policy: Any
    ) -> Attempt:
        """`start`, without blocking the event loop on a store."""
        own, started = self.policy._replace(**policy), list[Attempt]()
        claim = claim_on(own.scopes, self.store)
        try:
            await claim.wait_for(lambda: started.append(self._start(request, after, own, claim)))
        except BaseException:
            for attempt in started:
                await claim.wait_for(attempt.cancel)
            raise
        started[0].is_async = True
        return started[0]

    def _start(
        self, request: Request, after: Attempt | None, policy: Policy, claim: Claim
    ) -> Attempt:
        records = Records(self.store._shelf(claim) if self.store else self.memory)
        arguments = request, policy, claim, records, after.retry if after else None
        if continues_thread(request):
            out, problems = threads.identify(*arguments), list[Problem]()
        else:
            out, problems = building.identify(*arguments)
        claim.accounts.insert(0, out.lineage.standing.account)
        try:
            if not out.is_thread:
                building.govern(out, problems)
            elif out.advisor and (out.edits.offer or not out.cursor.advisor_removed):
                hold_budget(out, out.advisor)
            reserve(out)
        except BaseException:
            Attempt(out, self._total).cancel()
            raise
        return Attempt(out, self._total)
