"""What the API did not report: the most that it can have cost, and what it probably did.

Budgets go by the first, and `usage.estimated_cost` by the second.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from ..wire.blocks import Block, Request, field
from ..wire.models import executors_of, lookup
from ..wire.responses import Tokens
from ..wire.storage import Signed, stored
from .ledger import Ledger
from .prices import ZERO, billed

_ADVISORS_PROMPT, _USUAL_ADVICE, _USUAL_REPLY = 1_400, 1_600, 500
"""In tokens: what the server adds to the advisor's input, and the size of an unseen output."""
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset")
_SERVER_USES, _SERVER_RESULT = 5, 10_000
"""Nothing limits such a tool's result, nor always its uses, so these are allowed for."""
_LARGEST_WINDOW = 1_000_000


@stored("calls advisor_cost total_cost likely_cost")
class Estimate(NamedTuple):
    """Spend that no response has confirmed. A request in flight reserves one.

    An account's reservations are added and taken off again, so rounding can leave less than zero.
    """

    calls: int = 0
    advisor_cost: Signed[Decimal] = ZERO
    """The most that those calls can cost."""
    total_cost: Signed[Decimal] = ZERO
    """The most that they and the executor can."""
    likely_cost: Signed[Decimal] = ZERO

    def plus(self, other: "Estimate", times: int = 1) -> "Estimate":
        pairs: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return Estimate._make([own + times * more for own, more in pairs])

    def as_spent(self, *, is_advice_shown: bool = False) -> Ledger:
        return Ledger(
            advisor_calls=self.calls if is_advice_shown else 0,
            unconfirmed_calls=0 if is_advice_shown else self.calls,
            unpriced_calls=self.calls,
            assumed_cost=self.advisor_cost,
            budgeted_total=self.total_cost,
            unreported_cost=self.likely_cost,
        )


def of_request(request: Request, advisor: Block | None, calls: int, size: int) -> Estimate:
    """All that a request of `size` tokens lets the server do, with so many consultations."""
    output, uses = _count(request.get("max_tokens")), _server_uses(request.get("tools"))
    added = output + calls * _advice_limit(advisor) + uses * _SERVER_RESULT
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
    return executor.plus(of_calls(request, advisor, calls, size, longest))


def of_calls(
    request: Request, advisor: Block | None, calls: int, size: int, longest: int = 0
) -> Estimate:
    """Consultations that read about `size` tokens, and no more than that or `longest`."""
    if not (advisor and calls):
        return Estimate(calls)
    model, limit = advisor["model"], _advice_limit(advisor)
    read = max(size, longest) + _ADVISORS_PROMPT
    dearest = Tokens(0, limit, 0, read, read) if advisor.get("caching") else Tokens(read, limit)
    usual = Tokens(size + _ADVISORS_PROMPT, min(limit, _USUAL_ADVICE))
    most, likely = (calls * _cost(model, each, request, advising=True) for each in (dearest, usual))
    return Estimate(calls, most, most, likely)


def of_executor(request: Request, readings: Sequence[Tokens]) -> Estimate:
    """The executor's work that a response shows and its usage lacks."""
    cost = sum((_cost(str(request.get("model")), each, request) for each in readings), ZERO)
    return Estimate(total_cost=cost, likely_cost=cost)


def of_history(advisor: Block | None, calls: int, size: int) -> Ledger:
    """Advice that was found in a history. It counts against a budget, and was billed elsewhere."""
    estimate = of_calls({}, advisor, calls, size)._replace(likely_cost=ZERO)
    return estimate.as_spent(is_advice_shown=True)


def _advice_limit(advisor: Block | None) -> int:
    return (
        _count(advisor.get("max_tokens")) or lookup(advisor["model"]).max_output if advisor else 0
    )


def _server_uses(tools: Any) -> int:
    tools = tools if isinstance(tools, list | tuple) else ()
    own = (tool for tool in tools if str(field(tool, "type")).startswith(_SERVER_TOOLS))
    return sum(_count(tool.get("max_uses")) or _SERVER_USES for tool in own)


def _count(value: Any) -> int:
    return max(value, 0) if type(value) is int else 0


def _cost(model: str, tokens: Tokens, request: Request, *, advising: bool = False) -> Decimal:
    """A limit in dollars refuses a model with no price, so nothing depends on that case."""
    return billed(model, tokens, request, advising=advising) or ZERO
