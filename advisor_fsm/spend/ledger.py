"""The true cost of responses, from `usage.iterations` and the rates of `genai-prices`."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache
from time import time
from typing import Any

from attrs import Factory, astuple, define, evolve, frozen

from ..wire import Block, Response, Tokens, blocks, stored
from ..wire.models import Rates, lookup

ZERO, WEB_SEARCH = Decimal(0), Decimal("0.01")
_BATCH_FACTOR, _US_FACTOR = Decimal("0.5"), Decimal("1.1")
_MILLION, _DAY = Decimal(1_000_000), 86_400
_UNITS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
Cost = Decimal | None
"""In US dollars. None if a price is not known."""


def billed(model: str, tokens: Tokens, terms: Block, *, advising: bool = False) -> Decimal | None:
    """Return `price`, adjusted for fast mode, batches and US inference.

    `terms` is a response's usage, or a request, which has the same keys.
    """
    # Whether the batch discount reaches the advisor is not established, so it is not assumed.
    cost = price(model, tokens, fast=not advising and terms.get("speed") == "fast")
    if cost and not advising and terms.get("service_tier") == "batch":
        cost *= _BATCH_FACTOR
    return cost * _US_FACTOR if cost and terms.get("inference_geo") == "us" else cost


def price(name: str, tokens: Tokens, *, fast: bool = False) -> Decimal | None:
    """Return the list price of these tokens in US dollars, or None if it is not known."""
    model = lookup(name)
    rates = None if fast else model.rates
    if rates is None:
        starts, tiers = _tiers(model.priced_as or model.id, fast, time() // _DAY)
        if not tiers:
            return None
        rates = tiers[bisect_left(starts, tokens.prompt) if starts else 0]
    total = rates.input * tokens.input + rates.output * tokens.output
    if tokens.cache_read:
        total += rates.cache_read * tokens.cache_read
    if tokens.cache_write:
        total += rates.cache_write_1h * tokens.cache_write_1h
        total += rates.cache_write * (tokens.cache_write - tokens.cache_write_1h)
    return total / _MILLION


@lru_cache(maxsize=256)
def _tiers(name: str, fast: bool, _today: float) -> tuple[list[int], list[Rates]]:
    """Look up the prompt sizes above which a model's rates change, and the rates of each band.

    `calc_price` takes 190 µs, more than a whole step may, so it is asked once a day per model.
    """
    import genai_prices

    def units(context: dict[str, str]) -> list[Any]:
        usage = genai_prices.Usage(input_tokens=1)
        found = genai_prices.calc_price(usage, name, provider_id="anthropic", price_context=context)
        return [getattr(found.model_price, unit, None) for unit in _UNITS]

    try:
        prices = units({"speed": "fast"} if fast else {})
        if None in prices or (fast and prices == units({})):
            return [], []
    except LookupError:
        return [], []
    starts = sorted({tier.start for each in prices for tier in getattr(each, "tiers", ())})
    return starts, [Rates(*(_rate(each, above) for each in prices)) for above in (-1, *starts)]


def _rate(price: Any, above: int) -> Any:
    """Return the rate that a price of `genai-prices` has for prompts over `above` tokens."""
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= above]
    return reached[-1] if reached else getattr(price, "base", price)


@frozen
class ModelUsage:
    """One model's tokens, and their cost."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: Cost


@frozen
class Usage:
    """What the API has reported so far. A cost is in US dollars, or None if a price is unknown."""

    by_model: Mapping[str, ModelUsage]
    cost: Cost
    advisor_cost: Cost
    advisor_calls: int
    """Consultations that were billed: those that gave advice, and those that declined to."""
    unconfirmed_calls: int
    """Calls that may have been billed, in requests that were lost or broke off."""
    unpriced_calls: int
    """Calls of either kind whose tokens were never reported, so that `cost` lacks them."""
    context_tokens: int
    estimated_cost: Cost
    """`cost`, and an estimate for what stopped and lost requests never reported."""
    unconfirmed_cost: Cost
    """What `max_total_cost` counts besides `cost`: the most that is assumed for the unreported."""
    estimated_advisor_only_cost: Cost
    """The executor's reported work at the advisor's prices, with no consultations."""


@stored("input output cache_read cache_write cost")
@define
class _Row:
    """One model's totals, in one role."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: Cost = ZERO

    def add(self, tokens: "Tokens | _Row", cost: Cost) -> None:
        self.input += tokens.input
        self.output += tokens.output
        self.cache_read += tokens.cache_read
        self.cache_write += tokens.cache_write
        self.cost = None if cost is None or self.cost is None else self.cost + cost


@stored(
    "executors advisors advisor_calls unconfirmed_calls unpriced_calls assumed_cost "
    "budgeted_total unreported_cost advisor_only_cost context_tokens"
)
@define
class Ledger:
    """Running totals, whose size does not depend on the number of responses."""

    executors: dict[str, _Row] = Factory(dict)
    advisors: dict[str, _Row] = Factory(dict)
    advisor_calls: int = 0
    unconfirmed_calls: int = 0
    unpriced_calls: int = 0
    assumed_cost: Decimal = ZERO
    """The most that the unpriced calls can have cost, for `max_cost` to go by."""
    budgeted_total: Decimal = ZERO
    """What counts against `max_total_cost`: all known costs, and the most for the others."""
    unreported_cost: Decimal = ZERO
    """What the tokens that were never reported have probably cost."""
    advisor_only_cost: Cost = ZERO
    context_tokens: int = 0
    """The prompt size of the last response, for `Usage`. No driver sizes a request by it."""

    def record(self, response: Response, advisor: str | None = None) -> None:
        """Add what one response reports. `advisor` is the model to compare the cost with."""
        entries, usage, content = response.entries, response.usage, response.content
        refused = response.stop_reason == "refusal"
        priced, is_reread = 0, False
        served_by = entries[-1][1] if entries and entries[-1][0] == "fallback_message" else None
        for kind, model, tokens in entries:
            if kind == "advisor_message":
                priced, is_reread = priced + 1, True
                cost = billed(model, tokens, usage, advising=True)
                self.charge(model, tokens, cost, ZERO, advising=True)
                continue
            if kind in ("message", "fallback_message"):
                self.context_tokens = tokens.prompt
                is_declined = not tokens.output and (refused or served_by not in (None, model))
                if is_declined and model not in response.billed_anyway:
                    continue
            # On its own, the advisor would not read the context again after a consultation.
            work, is_reread = Tokens(output=tokens.output) if is_reread else tokens, False
            cost = billed(model, tokens, usage)
            alone = billed(advisor, work, usage) if advisor else cost
            self.charge(model, tokens, cost, alone)
        searches = blocks.field(usage, "server_tool_use", "web_search_requests")
        if searches and type(searches) is int:
            payer = next((m for k, m, _ in entries[::-1] if k != "advisor_message"), "unknown")
            fee = searches * WEB_SEARCH
            self.charge(payer, Tokens(), fee, fee)
        results = [block for block in content if block["type"] == blocks.ADVISOR_RESULT]
        if results or priced:
            # A discarded output may lack the results of consultations that its usage shows.
            advice = sum(map(blocks.is_advice, results)) + max(0, priced - len(results))
            self.advisor_calls += advice
            self.unpriced_calls += max(0, advice - priced)

    def charge(
        self, model: str, tokens: Tokens, cost: Cost, alone: Cost, *, advising: bool = False
    ) -> None:
        """Add tokens and their cost to a model's row.

        `alone` is what the advisor's model would have cost for the same work.
        """
        rows = self.advisors if advising else self.executors
        (rows.get(model) or rows.setdefault(model, _Row())).add(tokens, cost)
        self.budgeted_total += cost or ZERO
        self.advisor_only_cost = _sum(self.advisor_only_cost, alone)

    def add(self, other: "Ledger") -> None:
        """Add the totals of another ledger to this one."""
        for own, theirs in ((self.executors, other.executors), (self.advisors, other.advisors)):
            for model, row in theirs.items():
                (own.get(model) or own.setdefault(model, _Row())).add(row, row.cost)
        if other.unpriced_calls or other.unconfirmed_calls or other.unreported_cost:
            self.unconfirmed_calls += other.unconfirmed_calls
            self.unpriced_calls += other.unpriced_calls
            self.assumed_cost += other.assumed_cost
            self.unreported_cost += other.unreported_cost
        self.advisor_calls += other.advisor_calls
        self.budgeted_total += other.budgeted_total
        self.advisor_only_cost = _sum(self.advisor_only_cost, other.advisor_only_cost)
        self.context_tokens = other.context_tokens or self.context_tokens

    @property
    def cost(self) -> Cost:
        return _total([*self.executors.values(), *self.advisors.values()])

    @property
    def estimated_cost(self) -> Cost:
        return _sum(self.cost, self.unreported_cost)

    @property
    def advisor_cost(self) -> Cost:
        return _total(self.advisors.values())

    @property
    def budgeted_calls(self) -> int:
        """What counts against `max_calls`."""
        return self.advisor_calls + self.unconfirmed_calls

    @property
    def budgeted_cost(self) -> Decimal:
        """What counts against `max_cost`, where `advisor_cost` is known."""
        return (self.advisor_cost or ZERO) + self.assumed_cost

    def summary(self) -> Usage:
        """Return the totals as the public `Usage`, with one row for each model."""
        rows: dict[str, _Row] = {}
        for model, row in (*self.executors.items(), *self.advisors.items()):
            rows.setdefault(model, _Row()).add(row, row.cost)
        by_model = {model: ModelUsage(*astuple(row, recurse=False)) for model, row in rows.items()}
        cost = self.cost
        unconfirmed_cost = None if cost is None else self.budgeted_total - cost
        calls = (self.advisor_calls, self.unconfirmed_calls, self.unpriced_calls)
        estimates = (self.estimated_cost, unconfirmed_cost, self.advisor_only_cost)
        return Usage(by_model, cost, self.advisor_cost, *calls, self.context_tokens, *estimates)

    def plus(self, other: "Ledger") -> "Ledger":
        """Return a new ledger with the totals of both."""
        total = self.copy()
        total.add(other)
        return total

    def of_the_advisor(self) -> "Ledger":
        """Return the part that `max_calls` and `max_cost` go by. It is usually `NOTHING`."""
        is_some = self.advisors or self.advisor_calls or self.unconfirmed_calls
        return evolve(self, executors={}, context_tokens=0) if is_some else NOTHING

    def copy(self) -> "Ledger":
        twin = Ledger()
        twin.add(self)
        return twin


NOTHING = Ledger()


def _sum(one: Cost, other: Cost) -> Cost:
    """Add two costs. If either is unknown, so is the sum."""
    return None if one is None or other is None else one + other


def _total(rows: Iterable[_Row]) -> Cost:
    total: Cost = ZERO
    for row in rows:
        total = _sum(total, row.cost)
    return total


def ledger_with_totals(ledger: Block) -> Block:
    """Migrate a stored ledger from before it kept totals, by adding them.

    What the advisor alone would have cost is not known of earlier spend.
    """
    rows = [*ledger["executors"].values(), *ledger["advisors"].values()]
    total = sum(Decimal(row["cost"] or 0) for row in rows) + Decimal(ledger["assumed_cost"])
    alone = None if rows else "0"
    totals = {"budgeted_total": str(total), "unreported_cost": "0", "advisor_only_cost": alone}
    return ledger | totals


def budget_with_a_total(holder: Block) -> Block:
    """Migrate a stored budget from before `max_total_cost`, by leaving that unset."""
    return holder | {"budget": holder["budget"] and {"max_total_cost": None, **holder["budget"]}}
