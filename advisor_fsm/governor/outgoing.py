"""A request on its way through the governor, and how it is edited."""

from typing import Any

from attrs import Factory, define, evolve, frozen

from ..errors import ConfigError, RepairError
from ..history.cursor import Cursor
from ..history.voiding import CONTINUE, finish_request
from ..machine.events import Listener, log
from ..rules import repair
from ..rules.catalog import Problem, Rule
from ..rules.check import survey
from ..spend.budget import Budget, check_types
from ..spend.ledger import Ledger
from ..spend.scope import ENTERED, Spend
from ..wire.advisor import Advisor
from ..wire.blocks import Block, Message, Request, field
from ..wire.models import platform_of, traits_of
from .memory import Memories, Memory
from .recurring import Recurring, at_the_end


class ReplayNeeded(Exception):
    """The server's thread cannot be changed as it must be, so the whole history is needed."""


@frozen
class Policy:
    advisor: Advisor | None
    budget: Budget
    repair: bool = True
    platform: str | None = None
    listener: Listener | None = None
    capacity: int = 50_000
    memories: Memories = Factory(lambda self: Memories(self.capacity), takes_self=True)
    total: Ledger = Factory(Ledger)

    def __attrs_post_init__(self) -> None:
        check_types(self.advisor, self.budget)
        platform_of({}, self.platform)

    @property
    def limited(self) -> bool:
        return self.budget.max_calls is not None or self.budget.max_cost is not None

    def examine(self, request: Request) -> tuple[list[Problem], Cursor]:
        """What needs a repair, and where the history stands. Raises if nothing can be done."""
        problems, scan = survey(request, self.platform)
        waived = "sticky-history" if self.budget.keep_history else None
        problems = [each for each in problems if each.severity == "error" and each.rule != waived]
        rules = {problem.rule: problem for problem in problems}
        if "advisor-pair" in rules and "platform" not in rules:
            raise ConfigError(str(rules["advisor-pair"]))
        repair.refuse_unmendable(problems)
        return problems, Cursor().see(*(scan.outline() if scan else ()))

    def refuse_unless_repairing(self, problems: list[Problem]) -> None:
        if problems and not self.repair:
            raise RepairError(f"The API would refuse this request. {problems[0]}")


@define
class Outgoing:
    policy: Policy
    memory: Memory
    request: Request
    cursor: Cursor
    edits: Recurring
    unedited: list[Message]
    """The host's history, with the blocks that it dropped."""
    advisor: Block | None = None
    """The advisor's definition, as the server will go by it."""
    is_added: bool = False
    """Whether the host may not know of the advisor."""
    cure: Rule | None = None
    """What the API's answer to this request calls for."""
    reserved: int = 0
    scopes: tuple[Spend, ...] = Factory(ENTERED.get)

    @property
    def charged(self) -> list[Spend]:
        return list({id(spend): spend for spend in (self.memory.spend, *self.scopes)}.values())

    @property
    def is_thread(self) -> bool:
        return bool(field(self.request, "thread", "type") == "continue")

    @property
    def can_drop_blocks(self) -> bool:
        """Whether the server can be asked to leave out the thinking that an edit has voided."""
        executor = traits_of(self.request)
        thinking_on = field(self.request, "thinking", "type") in ("adaptive", "enabled")
        return executor.known and executor.binds and thinking_on

    def note(self, **edits: Any) -> None:
        """Change the edits in force. They last once a response has come."""
        self.edits = evolve(self.edits, **edits)

    def edit(self, edited: Request) -> None:
        """Take an edited request, clear up after the edit, and repair what is left.

        The edit will recur. Leaving out all thinking after it each time would lose the newer
        thinking too, which is valid, so the server is asked to choose where it can be.
        """
        before, platform = self.request, self.policy.platform
        bound = traits_of(edited).binds and not self.can_drop_blocks
        if edited is not before:
            edited = finish_request(before, edited, bound=bound)
        if self.policy.examine(edited)[0]:
            mended = repair.mend(self.dropping_blocks(edited), None, platform, bound=bound)
            for change in mended.changes:
                log.warning("Repaired %s", change)
            edited = mended.request
        if any(edited.get(name) != before.get(name) for name in ("messages", "tools")):
            self.note(drop_block=True)
        if edited["messages"][-1] == CONTINUE != before["messages"][-1]:
            self.note(inserted=(*self.edits.inserted, at_the_end(self.unedited, CONTINUE)))
        self.request, self.cursor = edited, Cursor().see(*edited["messages"])

    def dropping_blocks(self, request: Request) -> Request:
        if not self.can_drop_blocks:
            return request
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return self.cursor.with_betas({**request, "thinking": request["thinking"] | binding})
