"""The true cost of responses, from `usage.iterations`."""

from collections.abc import Iterable, Mapping
from decimal import Decimal

from attrs import Factory, define, evolve, frozen

from ..wire.blocks import ADVISOR_RESULT, Block, field, is_advice
from ..wire.models import lookup
from ..wire.responses import Response, Tokens
from .prices import BATCH_FACTOR, US_FACTOR, WEB_SEARCH, price

_ZERO = Decimal(0)


@frozen
class ModelUsage:
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: Decimal | None


@frozen
class Usage:
    """What the API has reported so far. A cost is in US dollars, or None if a price is unknown."""

    by_model: Mapping[str, ModelUsage]
    cost: Decimal | None
    advisor_cost: Decimal | None
    advisor_calls: int
    """Consultations that gave advice."""
    unconfirmed_calls: int
    """Calls that may have been billed, in requests that were lost or broke off."""
    unpriced_calls: int
    """Calls of either kind whose tokens were never reported, so that no cost includes them."""
    context_tokens: int


@define
class _Row:
    """One model's totals, in one role."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: Decimal | None = _ZERO

    def add(self, tokens: "Tokens | _Row", cost: Decimal | None) -> None:
        self.input += tokens.input
        self.output += tokens.output
        self.cache_read += tokens.cache_read
        self.cache_write += tokens.cache_write
        self.cost = None if cost is None or self.cost is None else self.cost + cost


@define
class Ledger:
    """Running totals, whose size does not depend on the number of responses."""

    executors: dict[str, _Row] = Factory(dict)
    advisors: dict[str, _Row] = Factory(dict)
    advisor_calls: int = 0
    unconfirmed_calls: int = 0
    unpriced_calls: int = 0
    assumed_cost: Decimal = _ZERO
    """The most that the unpriced calls can have cost, for `max_cost` to go by."""
    context_tokens: int = 0

    @classmethod
    def from_stored(cls, stored: Block) -> "Ledger":
        for role in ("executors", "advisors"):
            stored[role] = {model: _Row(**row) for model, row in stored[role].items()}
        return cls(**stored)

    def record(
        self, response: Response, tool: Block | None = None, context_tokens: int = 0
    ) -> None:
        """Add one response. The other two are its request's, to price unreported advice by."""
        entries, usage, content = response.entries, response.usage, response.content
        refused = response.stop_reason == "refusal"
        priced = 0
        served_by = entries[-1][1] if entries and entries[-1][0] == "fallback_message" else None
        for kind, model, tokens in entries:
            advising = kind == "advisor_message"
            priced += advising
            if kind in ("message", "fallback_message"):
                self.context_tokens = tokens.prompt
                if not tokens.output and (refused or served_by not in (None, model)):
                    continue
            rows = self.advisors if advising else self.executors
            row = rows.get(model) or rows.setdefault(model, _Row())
            row.add(tokens, _billed(model, tokens, usage, advising))
        searches = field(usage, "server_tool_use", "web_search_requests")
        if searches and type(searches) is int:
            payer = next((m for k, m, _ in entries[::-1] if k != "advisor_message"), "unknown")
            self.executors.setdefault(payer, _Row()).add(Tokens(), searches * WEB_SEARCH)
        results = [block for block in content if block["type"] == ADVISOR_RESULT]
        if results or priced:
            # A discarded output may lack the results of consultations that its usage shows.
            advice = sum(map(is_advice, results)) + max(0, priced - len(results))
            self.advisor_calls += advice
            self.add_unpriced(advice - priced, tool, context_tokens)

    def add_earlier(self, calls: int, tool: Block | None, context_tokens: int) -> None:
        """Count consultations that were found in a history."""
        self.advisor_calls += calls
        self.add_unpriced(calls, tool, context_tokens)

    def add_unpriced(self, calls: int, tool: Block | None, context_tokens: int = 0) -> None:
        if calls <= 0:
            return
        self.unpriced_calls += calls
        if tool:
            output = tool.get("max_tokens") or lookup(tool["model"]).max_output
            most = price(tool["model"], Tokens(max(context_tokens, self.context_tokens), output))
            self.assumed_cost += calls * (most or _ZERO)

    def add(self, other: "Ledger") -> None:
        for own, theirs in ((self.executors, other.executors), (self.advisors, other.advisors)):
            for model, row in theirs.items():
                (own.get(model) or own.setdefault(model, _Row())).add(row, row.cost)
        self.advisor_calls += other.advisor_calls
        self.unconfirmed_calls += other.unconfirmed_calls
        self.unpriced_calls += other.unpriced_calls
        self.assumed_cost += other.assumed_cost
        self.context_tokens = other.context_tokens or self.context_tokens

    @property
    def advisor_cost(self) -> Decimal | None:
        return _total(self.advisors.values())

    @property
    def budgeted_calls(self) -> int:
        """What counts against `max_calls`."""
        return self.advisor_calls + self.unconfirmed_calls

    @property
    def budgeted_cost(self) -> Decimal:
        """What counts against `max_cost`, where `advisor_cost` is known."""
        return (self.advisor_cost or _ZERO) + self.assumed_cost

    def summary(self) -> Usage:
        by_model = {}
        for model in self.executors | self.advisors:
            rows = [each[model] for each in (self.executors, self.advisors) if model in each]
            counts = [(row.input, row.output, row.cache_read, row.cache_write) for row in rows]
            fresh, output, read, written = map(sum, zip(*counts, strict=True))
            by_model[model] = ModelUsage(fresh, output, read, written, _total(rows))
        cost = _total([*self.executors.values(), *self.advisors.values()])
        calls = self.advisor_calls, self.unconfirmed_calls, self.unpriced_calls
        return Usage(by_model, cost, self.advisor_cost, *calls, self.context_tokens)

    def plus(self, other: "Ledger") -> "Ledger":
        total = self.copy()
        total.add(other)
        return total

    def of_the_advisor(self) -> "Ledger":
        """All that a budget goes by, which for most responses is `NOTHING`."""
        is_some = self.advisors or self.advisor_calls or self.unconfirmed_calls
        return evolve(self, executors={}, context_tokens=0) if is_some else NOTHING

    def copy(self) -> "Ledger":
        twin = Ledger()
        twin.add(self)
        return twin


NOTHING = Ledger()


def _billed(model: str, tokens: Tokens, usage: Block, advising: bool) -> Decimal | None:
    # Whether the batch discount reaches the advisor is not established, so it is not assumed.
    cost = price(model, tokens, fast=not advising and usage.get("speed") == "fast")
    if cost and not advising and usage.get("service_tier") == "batch":
        cost *= BATCH_FACTOR
    return cost * US_FACTOR if cost and usage.get("inference_geo") == "us" else cost


def _total(rows: Iterable[_Row]) -> Decimal | None:
    costs = [row.cost for row in rows]
    return None if None in costs else sum(filter(None, costs), _ZERO)
