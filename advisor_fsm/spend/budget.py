"""The budget, what is left of it, and estimates of the spend that no response has reported.

An estimate has the most that this can have cost, which budgets go by, and what it probably did.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from attrs import converters, evolve, field, frozen

from ..errors import ConfigError
from ..wire import Advisor, Block, Model, Params, Request, Tokens, blocks, storage, stored
from ..wire.models import dollars, executors_of, lookup
from .ledger import ZERO, Ledger, billed, price

_USES_UNDER_MAX_COST = 3
"""The default `max_uses` under a limit in dollars, which one request might else far exceed."""
_ADVISORS_PROMPT, _USUAL_ADVICE, _USUAL_REPLY = 1_400, 1_600, 500
"""In tokens: what the server adds to the advisor's input, and the size of an unseen output."""
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset")
_SERVER_USES, _SERVER_RESULT = 5, 10_000
"""The uses, and the tokens of each result, that are assumed for a server tool with no limit."""
_LARGEST_WINDOW = 1_000_000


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
        """Return how many consultations may still start after the spend in these `ledgers`.

        None is any number, and a negative one means that the budget is overspent.
        """
        calls = self.max_calls
        if calls is not None:
            for ledger in ledgers:
                calls -= ledger.budgeted_calls
        return min(calls or 0, 0) if self.cost_left(*ledgers) == 0 else calls

    def cost_left(self, *ledgers: Ledger) -> Decimal | None:
        """Return what these `ledgers` leave of `max_cost`. An unknown cost leaves nothing."""
        if (left := self.max_cost) is None:
            return None
        for ledger in ledgers:
            left -= left if ledger.advisor_cost is None else min(left, ledger.budgeted_cost)
        return left

    def max_uses(self, advisor: Advisor) -> int | None:
        """Return the most consultations of this `advisor` that one turn may ever have."""
        max_uses = advisor.max_uses or (_USES_UNDER_MAX_COST if self.limits_cost else None)
        if max_uses and self.max_calls:
            return min(max_uses, self.max_calls)
        return max_uses or self.max_calls or None


def tightest(budget: Budget, *others: Budget | None) -> Budget:
    """Return the budget with each limit lowered to the lowest that any of the others sets."""
    for other in filter(None, others):
        lowest: dict[str, Any] = {}
        for name in ("max_calls", "max_cost", "max_total_cost"):
            limits = getattr(budget, name), getattr(other, name)
            lowest[name] = min((each for each in limits if each is not None), default=None)
        budget = evolve(budget, **lowest)
    return budget


def share_of(budget: Budget, whole: Ledger, own: Ledger) -> Budget:
    """Return a budget for one part of the `whole`: its `own` spend, plus all that is left."""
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
    """Raise `ConfigError` if the advisor or the budget is of the wrong type."""
    if not isinstance(advisor, Advisor | None) or not isinstance(budget, Budget):
        raise ConfigError("Pass the advisor as Advisor(model) and the budget as Budget(...).")


def _check_prices(budget: Budget, advisor: str | None, params: Params) -> None:
    """Raise `ConfigError` if a limit in dollars covers a model whose price is not known."""
    models = [(advisor, False)] if advisor and budget.limits_cost else []
    if budget.max_total_cost is not None:
        models += [(each.id, params.get("speed") == "fast") for each in executors_of(params)]
    for model, is_fast in models:
        if price(model, Tokens(), fast=is_fast) is None:
            limit = "max_cost" if budget.max_total_cost is None else "max_total_cost"
            fault = f"{limit} cannot be held, because no {'fast ' * is_fast}price is known for"
            raise ConfigError(f"{fault} {model!r}. Use max_calls, or register_model() with rates.")


def check_budget(budget: Budget, advisor: Advisor | None, executor: Model, params: Params) -> None:
    """Raise `ConfigError` if the budget cannot be held with these models and parameters."""
    _check_prices(budget, advisor.model if advisor else None, params)
    if not advisor or advisor.client_side:
        return
    several = (budget.max_calls or 0) > 1 and not budget.limits_cost
    if several and advisor.max_uses is None and needs_fixed_uses(executor, params):
        harm = f"void the thinking of {executor.id}" if executor.binds else "miss the prompt cache"
        fault = f"max_calls={budget.max_calls} needs an explicit max_uses, because counting it down"
        raise ConfigError(f"{fault} would {harm}. Try Advisor({advisor.model!r}, max_uses=1).")


@stored("calls advisor_cost total_cost likely_cost")
class Estimate(NamedTuple):
    """Spend that no response has confirmed. A request in flight reserves one.

    An account's reservations are added and taken off again, so rounding can leave less than zero.
    """

    calls: int = 0
    advisor_cost: storage.Signed[Decimal] = ZERO
    """The most that those calls can cost."""
    total_cost: storage.Signed[Decimal] = ZERO
    """The most that they and the executor can."""
    likely_cost: storage.Signed[Decimal] = ZERO

    def plus(self, other: "Estimate", times: int = 1) -> "Estimate":
        """Return the sum with `other`, or with `times=-1` the difference."""
        pairs: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Estimate._make([own + times * more for own, more in pairs])

    def as_spent(self, *, is_advice_shown: bool = False) -> Ledger:
        """Return a ledger that counts this estimate as spent.

        Its calls count as unconfirmed, unless their advice is shown in a history.
        """
        return Ledger(
            advisor_calls=self.calls if is_advice_shown else 0,
            unconfirmed_calls=0 if is_advice_shown else self.calls,
            unpriced_calls=self.calls,
            assumed_cost=self.advisor_cost,
            budgeted_total=self.total_cost,
            unreported_cost=self.likely_cost,
        )


def estimate_request(request: Request, advisor: Block | None, calls: int, size: int) -> Estimate:
    """Estimate all that a request of `size` tokens can cost, with `calls` consultations."""
    output, uses = _count(request.get("max_tokens")), _server_uses(request)
    added = output + (calls * _advice_limit(advisor) if advisor else 0) + uses * _SERVER_RESULT
    longest = min(size + added, _LARGEST_WINDOW)
    # The executor reads the context again after each server call. Only once is it a cache write.
    rereads, most = calls + uses + bool(request.get("context_management")), ZERO
    for model in executors_of(request):
        most += _cost(model.id, Tokens(0, output, 0, longest, longest), request)
        most += rereads * _cost(model.id, Tokens(longest), request)
    usual = Tokens(size, min(output, _USUAL_REPLY))
    likely = _cost(str(request.get("model")), usual, request)
    likely += calls * _cost(str(request.get("model")), Tokens(size), request)
    executor = Estimate(total_cost=most, likely_cost=likely)
    return executor.plus(estimate_calls(request, advisor, calls, size, longest))


def estimate_calls(
    request: Request, advisor: Block | None, calls: int, size: int, longest: int = 0
) -> Estimate:
    """Estimate consultations that read about `size` tokens, and at most that or `longest`."""
    if not (advisor and calls):
        return Estimate(calls)
    model, limit = advisor["model"], _advice_limit(advisor)
    read = max(size, longest) + _ADVISORS_PROMPT
    largest = Tokens(0, limit, 0, read, read) if advisor.get("caching") else Tokens(read, limit)
    usual = Tokens(size + _ADVISORS_PROMPT, min(limit, _USUAL_ADVICE))
    most = calls * _cost(model, largest, request, advising=True)
    likely = calls * _cost(model, usual, request, advising=True)
    return Estimate(calls, most, most, likely)


def estimate_executor(request: Request, readings: Sequence[Tokens]) -> Estimate:
    """Estimate the executor's work that a response shows but its usage does not report."""
    cost = sum((_cost(str(request.get("model")), each, request) for each in readings), ZERO)
    return Estimate(total_cost=cost, likely_cost=cost)


def estimate_history(advisor: Block | None, calls: int, size: int) -> Ledger:
    """Return a ledger for advice that was found in a history.

    It counts against a budget, but adds no likely cost, because it was billed elsewhere.
    """
    estimate = estimate_calls({}, advisor, calls, size)._replace(likely_cost=ZERO)
    return estimate.as_spent(is_advice_shown=True)


def _advice_limit(advisor: Block) -> int:
    """Return the most tokens that one consultation can write."""
    return _count(advisor.get("max_tokens")) or lookup(advisor["model"]).max_output


def _server_uses(request: Request) -> int:
    """Return how many calls of server tools, other than the advisor, to allow for."""
    tools = blocks.as_list(request.get("tools"))
    own = (tool for tool in tools if str(blocks.field(tool, "type")).startswith(_SERVER_TOOLS))
    return sum(_count(tool.get("max_uses")) or _SERVER_USES for tool in own)


def _count(value: Any) -> int:
    """Return a whole number that is not negative as it is, and 0 for anything else."""
    return max(value, 0) if type(value) is int else 0


def _cost(model: str, tokens: Tokens, request: Request, *, advising: bool = False) -> Decimal:
    """Return what these tokens would be billed, or zero if the model has no price.

    A limit in dollars refuses such a model, so nothing depends on that zero.
    """
    return billed(model, tokens, request, advising=advising) or ZERO
