"""A request on its way through the governor, and how it is edited."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attrs import define

from ..errors import ConfigError, RepairError
from ..history import cleanup
from ..history.cursor import Cursor
from ..machine.events import Listener, UsageListener, log
from ..machine.exchange import request_size
from ..machine.request import Edit, edit_between
from ..rules import check, repair
from ..rules.catalog import Problem
from ..spend.accounts import Account, Accounts, Claim
from ..spend.budget import Budget
from ..wire import blocks, models
from ..wire.blocks import Block, Request
from ..wire.models import Advisor, traits_of
from .identify import Lineage
from .records import Insertion, ReplayedEdits
from .state import ConversationState

_NOBODY = Account()


class Policy(NamedTuple):
    """What the host asks for, for one request. `Governor` and its `start` document it."""

    advisor: Advisor | None
    budget: Budget
    repair: bool
    platform: str | None
    listener: Listener | None
    warn_once: Callable[[str], object]
    on_usage: UsageListener | None
    name: str | None = None
    state: ConversationState | None = None
    caller: str | None = None
    scopes: tuple[Account, ...] = ()
    advise: bool = True
    counts_tokens: bool = False
    host_drops: bool = False

    def __repr__(self) -> str:
        return "<Policy>"  # `caller` may be a credential.

    def adds_to(self, request: Request) -> bool:
        """Whether the host's advisor can advise this request."""
        tools = (tool for tool in request.get("tools") or () if not blocks.is_advisor_tool(tool))
        return bool(
            self.advisor
            and self.advise
            and models.PLATFORMS[models.platform_of(request, self.platform)]
            and models.can_advise(self.advisor.model, request)
            and not any(blocks.field(tool, "name") == blocks.ADVISOR for tool in tools)
        )

    def accounts(self, own: Account) -> Accounts:
        return Accounts(own, scopes=self.scopes, default=self.budget)

    @property
    def limits(self) -> Budget:
        """The least that the conversation's budget and those of its scopes allow."""
        return self.accounts(_NOBODY).limits

    def examine(self, request: Request) -> tuple[list[Problem], Cursor]:
        """What needs a repair, and where the history stands. Raises if nothing can be done."""
        problems, scan = check.survey(request, self.platform)
        waived = "sticky-history" if self.budget.keep_history else None
        problems = [each for each in problems if each.severity == "error" and each.rule != waived]
        rules = {problem.rule: problem for problem in problems}
        if "advisor-pair" in rules and "platform" not in rules:
            raise ConfigError(str(rules["advisor-pair"]))
        repair.refuse_beyond_repair(problems)
        if scan and scan.messages is not request["messages"]:
            request["messages"] = scan.messages  # With SDK objects as data.
        return problems, scan.cursor() if scan else Cursor()

    def refuse_unless_repairing(self, problems: list[Problem]) -> None:
        if problems and not self.repair:
            raise RepairError(f"The API would refuse this request. {problems[0]}")


@define(eq=False, repr=False)
class Draft:
    policy: Policy
    claim: Claim
    lineage: Lineage
    asked: Request
    """The request as the host sent it."""
    request: Request
    cursor: Cursor
    edits: ReplayedEdits
    begun: list[Block]
    """The reply that the request resumes, with any blocks that the host dropped."""
    advisor: Block | None = None
    """The advisor's definition, as the server will go by it."""
    advisor_model: str | None = None
    """Its model, even where the request goes without it."""
    is_checked: bool = True
    """Whether `check` has seen the request, and given `cursor`, since it was last edited."""

    @property
    def accounts(self) -> Accounts:
        """Those that limit it. Inside a scope, a guessed conversation counts this branch alone."""
        inherited, is_guessed = self.lineage.inherited, self.policy.scopes and not self.lineage.name
        return self.policy.accounts(Account(inherited.branch) if is_guessed else inherited.account)

    def size(self) -> int:
        lineage, record = self.lineage, self.lineage.record
        is_known = record and not record.is_adopted and lineage.first_new >= len(lineage.rounds) - 1
        known = lineage.inherited.context_tokens if is_known else 0
        size = request_size(self.request, lineage.rounds.messages, known)
        if known and self.policy.limits.limits_cost:
            # The host may have made an earlier message larger, which only reading all can show.
            return max(size, request_size(self.request, lineage.rounds.messages, 0))
        return size

    @property
    def is_thread(self) -> bool:
        return blocks.continues_thread(self.request)

    @property
    def can_drop_blocks(self) -> bool:
        """Whether the server can be asked to leave out the thinking that an edit has voided."""
        executor, thinking = traits_of(self.request), blocks.field(self.request, "thinking", "type")
        # On the models that bind thinking, no `thinking` means adaptive.
        is_default = not thinking and all(
            each.known and each.binds for each in models.executors_of(self.request)
        )
        return (
            executor.known
            and executor.binds
            and (is_default or thinking in ("adaptive", "enabled"))
        )

    def note(self, **edits: Any) -> None:
        """Change the edits in force."""
        for name, value in edits.items():
            if getattr(self.edits, name) != value:
                self.edits = self.edits._replace(**{name: value})

    @property
    def editing(self) -> tuple[Request, Cursor, bool]:
        """The first arguments of the functions in `machine/request.py`.

        An edit will recur. Leaving out all thinking after it each time would lose the newer
        thinking too, which is valid, so the server is asked to choose where it can be.
        """
        return self.request, self.cursor, cleanup.is_bound(self.dropping_blocks(self.request))

    def remember(self, edit: Edit) -> None:
        """Note what later requests would not get again by themselves."""
        offset = sum(not blocks.is_blank(block) for block in self.begun)
        inserted = (Insertion(self.lineage.depth, offset, each) for each in edit.appended)
        self.note(inserted=(*self.edits.inserted, *inserted))
        self.note(left_out=self.edits.left_out | edit.left_out)

    def apply(self, edit: Edit) -> None:
        """Make an edit to this request, and remember it."""
        self.remember(edit)
        if any(edit.request.get(name) != self.request.get(name) for name in ("messages", "tools")):
            self.note(drop_block=True)
            self.is_checked = False
        self.request = {**edit.request, "messages": [*edit.request["messages"], *edit.appended]}
        self.cursor.see(*edit.appended)

    def repair(self, problems: list[Problem] | None = None) -> None:
        """Repair the request, which has these `problems` unless it has been edited since."""
        if not self.is_checked:
            problems, self.cursor = self.policy.examine(self.request)
        if problems:
            before, cursor, bound = self.editing
            repaired, scan = repair.repair_and_scan(
                self.dropping_blocks(before), None, self.policy.platform, bound=bound
            )
            for change in repaired.changes:
                log.warning("Repaired %s", change)
            self.apply(edit_between(before, repaired.request, cursor))
            self.cursor = scan.cursor() if scan else Cursor()
        self.is_checked = True

    def dropping_blocks(self, request: Request) -> Request:
        if not self.can_drop_blocks:
            return request
        binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        return self.cursor.with_betas(
            {**request, "thinking": (request.get("thinking") or {"type": "adaptive"}) | binding}
        )
