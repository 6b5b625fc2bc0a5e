"""A request on its way through the middleware."""

from attrs import Factory, define, frozen

from ..history.messages import Cursor
from ..spend.budget import Budget
from ..spend.scope import ENTERED, Spend
from ..wire import blocks
from ..wire.advisor import Advisor
from ..wire.blocks import Block, Request, field
from .memory import Memory


class ReplayNeeded(Exception):
    """The server's thread cannot be changed as it must be, so the whole history is needed."""


@frozen
class Policy:
    advisor: Advisor | None
    budget: Budget
    repair: bool
    platform: str | None

    @property
    def limited(self) -> bool:
        return self.budget.max_calls is not None or self.budget.max_cost is not None


@define
class Outgoing:
    request: Request
    memory: Memory
    cursor: Cursor
    advisor: Block | None
    unedited: list[blocks.Message] | None = None
    """The history before any repair, where the framework may not know of the advisor."""

    scopes: tuple[Spend, ...] = Factory(ENTERED.get)

    @property
    def charged(self) -> list[Spend]:
        return list({id(spend): spend for spend in (self.memory.spend, *self.scopes)}.values())

    @property
    def allowance(self) -> int:
        """The consultations that this request may bring."""
        live = self.advisor if not self.cursor.advisor_removed else None
        return max(0, (field(live, "max_uses") or 0) - self.cursor.used)


def with_betas(request: Request, *betas: str) -> Request:
    return {**request, "betas": list(dict.fromkeys([*request["betas"], *betas]))}
