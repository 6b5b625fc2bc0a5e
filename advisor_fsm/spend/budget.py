"""The budget, and what is left of it."""

from decimal import Decimal
from typing import Any

from attrs import converters, evolve, field, frozen

from ..errors import ConfigError
from ..wire.advisor import Advisor
from ..wire.blocks import Params
from ..wire.models import Model, dollars, executors_of
from ..wire.responses import Tokens
from ..wire.storage import stored
from .ledger import Ledger
from .prices import ZERO, price

_USES_UNDER_MAX_COST = 3
"""With no `max_uses`, one request could pass a limit in dollars by any amount."""


@stored("max_calls max_cost keep_history max_total_cost")
@frozen
class Budget:
    """Limits on spend. Once either of the first two is reached, the executor goes on alone.

    Args:
        max_calls: A ceiling on the number of consultations.
        max_cost: A threshold on the advisor's spend, in US dollars. It is checked between requests,
            because a price is known only afterwards. Under it, `max_uses` defaults to 3.
        keep_history: Whether the advisor's blocks stay in the history once the tool has been left
            out. The API's documentation has both refused and allowed that.
        max_total_cost: A threshold on all spend, in US dollars. Once that and the reservations of
            requests in flight reach it, a request is refused with `BudgetError`. Under it too,
            `max_uses` defaults to 3.

    Raises:
        ConfigError: A limit is negative or not a number.
    """

    max_calls: int | None = None
    max_cost: Decimal | None = field(default=None, converter=converters.optional(dollars))
    keep_history: bool = False
    max_total_cost: Decimal | None = field(default=None, converter=converters.optional(dollars))

    def __attrs_post_init__(self) -> None:
        if self.max_calls is not None and (type(self.max_calls) is not int or self.max_calls < 0):
            raise ConfigError(f"max_calls must be a whole number of 0 or more: {self.max_calls!r}.")
        if type(self.keep_history) is not bool:
            raise ConfigError("keep_history must be True or False.")

    @property
    def is_limited(self) -> bool:
        """Whether it sets any limit."""
        return self.max_calls is not None or self.limits_cost

    @property
    def limits_cost(self) -> bool:
        """Whether it sets a limit in dollars."""
        return self.max_cost is not None or self.max_total_cost is not None

    def left(self, *ledgers: Ledger) -> int | None:
        """The consultations that may still start after the spend in these `ledgers`.

        None is any number, and a negative one means that the budget is overspent.
        """
        calls = self.max_calls
        if calls is not None:
            for ledger in ledgers:
                calls -= ledger.budgeted_calls
        return min(calls or 0, 0) if self.cost_left(*ledgers) == 0 else calls

    def cost_left(self, *ledgers: Ledger) -> Decimal | None:
        """What these `ledgers` leave of `max_cost`. A cost that is not known leaves nothing."""
        if (left := self.max_cost) is None:
            return None
        for ledger in ledgers:
            left -= left if ledger.advisor_cost is None else min(left, ledger.budgeted_cost)
        return left

    def max_uses(self, advisor: Advisor) -> int | None:
        """The most that one turn may ever use of this `advisor`."""
        max_uses = advisor.max_uses or (_USES_UNDER_MAX_COST if self.limits_cost else None)
        if max_uses and self.max_calls:
            return min(max_uses, self.max_calls)
        return max_uses or self.max_calls or None


def tightest(budget: Budget, *others: Budget | None) -> Budget:
    """The budget, with each limit lowered to the lowest that any of the others sets."""
    for other in filter(None, others):
        lowest: dict[str, Any] = {}
        for name in ("max_calls", "max_cost", "max_total_cost"):
            limits = getattr(budget, name), getattr(other, name)
            lowest[name] = min((each for each in limits if each is not None), default=None)
        budget = evolve(budget, **lowest)
    return budget


def share_of(budget: Budget, whole: Ledger, own: Ledger) -> Budget:
    """The limits that give one part of the `whole` its `own` spend, and all that is left."""
    calls, cost, total = budget.max_calls, budget.cost_left(whole), budget.max_total_cost
    return Budget(
        None if calls is None else max(calls - whole.budgeted_calls, 0) + own.budgeted_calls,
        None if cost is None else cost + own.budgeted_cost,
        max_total_cost=total and max(total - whole.budgeted_total, ZERO) + own.budgeted_total,
    )


def needs_fixed_uses(executor: Model, params: Params) -> bool:
    """Whether a change to `max_uses` would void thinking, or the whole prompt cache."""
    return executor.binds or bool(params.get("cache_control"))


def check_types(advisor: object, budget: object) -> None:
    if not isinstance(advisor, Advisor | None) or not isinstance(budget, Budget):
        raise ConfigError("Pass the advisor as Advisor(model) and the budget as Budget(...).")


def _check_prices(budget: Budget, advisor: str | None, params: Params) -> None:
    """A limit in dollars needs the price of each model that it covers."""
    models = [(advisor, False)] if advisor and budget.limits_cost else []
    if budget.max_total_cost is not None:
        models += [(each.id, params.get("speed") == "fast") for each in executors_of(params)]
    for model, is_fast in models:
        if price(model, Tokens(), fast=is_fast) is None:
            limit = "max_cost" if budget.max_total_cost is None else "max_total_cost"
            raise ConfigError(
                f"{limit} cannot be held, because no {'fast ' * is_fast}price is known for "
                f"{model!r}. Use max_calls, or give its rates to register_model()."
            )


def check_budget(budget: Budget, advisor: Advisor | None, executor: Model, params: Params) -> None:
    _check_prices(budget, advisor.model if advisor else None, params)
    if not advisor or advisor.client_side:
        return
    several = (budget.max_calls or 0) > 1 and not budget.limits_cost
    if several and advisor.max_uses is None and needs_fixed_uses(executor, params):
        harm = f"void the thinking of {executor.id}" if executor.binds else "miss the prompt cache"
        raise ConfigError(
            f"max_calls={budget.max_calls} needs an explicit max_uses, because counting it down "
            f"would {harm}. Use, for example, Advisor({advisor.model!r}, max_uses=1)."
        )
