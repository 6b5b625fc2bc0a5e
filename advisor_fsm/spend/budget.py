"""The budget, and the one rule that holds it."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from attrs import field, frozen

from ..errors import ConfigError
from ..wire.advisor import Advisor
from ..wire.models import Model, dollars
from ..wire.responses import Tokens
from .ledger import Ledger
from .prices import price

OFF = 0
"""The `max_uses` that stands for "do not offer the advisor". None stands for no limit."""


def _optional_dollars(amount: Decimal | float | str | None) -> Decimal | None:
    return None if amount is None else dollars(amount)


@frozen
class Budget:
    """Limits on one conversation's consultations.

    `max_calls` is a ceiling. `max_cost`, the advisor's spend in US dollars, is a threshold that is
    checked between requests, because a price is known only afterwards.
    """

    max_calls: int | None = None
    max_cost: Decimal | None = field(default=None, converter=_optional_dollars)
    keep_history: bool = False

    def __attrs_post_init__(self) -> None:
        if self.max_calls is not None and (type(self.max_calls) is not int or self.max_calls < 0):
            raise ConfigError(f"max_calls must be a whole number of 0 or more: {self.max_calls!r}.")
        if type(self.keep_history) is not bool:
            raise ConfigError("keep_history must be True or False.")

    def calls_left(self, ledger: Ledger) -> int | None:
        if self.max_calls is None:
            return None
        return self.max_calls - ledger.advisor_calls - ledger.unconfirmed_calls

    def cost_left(self, ledger: Ledger) -> Decimal | None:
        if self.max_cost is None:
            return None
        spent = ledger.advisor_cost
        return Decimal(0) if spent is None else self.max_cost - spent - ledger.assumed_cost

    def left(self, ledger: Ledger) -> int | None:
        """The consultations that may still start: None for any number, negative if overspent."""
        calls, cost = self.calls_left(ledger), self.cost_left(ledger)
        return min(calls or 0, 0) if cost is not None and cost <= 0 else calls

    def max_uses(self, advisor: Advisor) -> int | None:
        if self.max_calls is None or advisor.max_uses is None:
            return advisor.max_uses or self.max_calls
        return min(advisor.max_uses, self.max_calls)


def fits(max_uses: int | None, used: int, left: int | None) -> bool:
    """The rule: what `max_uses` still allows in this turn must fit in what is left."""
    return left is None or (max_uses is not None and max(0, max_uses - used) <= left)


def offer(
    max_uses: int | None, used: int, left: int | None, *, may_lower: bool, may_wait: bool
) -> int | None:
    """The `max_uses` for the next request, or `OFF`.

    `may_wait` keeps a spent advisor declared to the turn's end, so that its advice gets used.
    """
    if left is None:
        return max_uses
    if left < 0 or (left == 0 and not (may_wait and used)):
        return OFF
    if fits(max_uses, used, left):
        return max_uses
    return left + used if may_lower else OFF


def may_wait(budget: Budget, declared_uses: int | None, used: int, *, appends: bool) -> bool:
    """Waiting pays only where switching off loses advice, and only if the server counts by turn."""
    return not appends and not budget.keep_history and used <= (declared_uses or used)


def needs_fixed_uses(executor: Model, params: Mapping[str, Any]) -> bool:
    """Whether a change to `max_uses` would void thinking, or the whole prompt cache."""
    return executor.binds or bool(params.get("cache_control"))


def check_budget(
    budget: Budget, advisor: Advisor, executor: Model, params: Mapping[str, Any]
) -> None:
    if budget.max_cost is not None and price(advisor.model, Tokens()) is None:
        raise ConfigError(
            f"max_cost cannot be held, because no price is known for {advisor.model!r}. "
            "Use max_calls, or give its rates to register_model()."
        )
    several = (budget.max_calls or 0) > 1
    if several and advisor.max_uses is None and needs_fixed_uses(executor, params):
        harm = f"void the thinking of {executor.id}" if executor.binds else "miss the prompt cache"
        raise ConfigError(
            f"max_calls={budget.max_calls} needs an explicit max_uses, because counting it down "
            f"would {harm}. Use, for example, Advisor({advisor.model!r}, max_uses=1)."
        )
