"""A request on its way through the governor, and how it is edited."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attrs import Factory, define

from ..errors import ConfigError, RepairError
from ..history import Cursor, cleanup
from ..machine import Edit, Listener, UsageListener, exchange, log
from ..machine.request import edit_between
from ..rules import Problem, check, repair
from ..spend import Account, Accounts, Budget, Claim
from ..wire import Advisor, Block, Request, blocks, models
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
        if not (self.advisor and self.advise and models.can_advise(self.advisor.model, request)):
            return False
        others = (tool for tool in request.get("tools") or () if not blocks.is_advisor_tool(tool))
        is_name_free = all(blocks.field(tool, "name") != blocks.ADVISOR for tool in others)
        return is_name_free and models.PLATFORMS[models.platform_of(request, self.platform)]

    def accounts(self, own: Account) -> Accounts:
        return Accounts(own, scopes=self.scopes, default=self.budget)

    @property
    def limits(self) -> Budget:
        """The least that the conversation's budget and those of its scopes allow."""
        return self.accounts(_NOBODY).limits

    def examine(self, request: Request) -> tuple[list[Problem], Cursor]:
        """Return what needs a repair, and the history's cursor. Raises if nothing can be done."""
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
    """One request, from when its conversation is known until it has been settled."""

    policy: Policy
    lineage: Lineage
    asked: Request
    """The request as the host sent it."""
    request: Request
    cursor: Cursor
    problems: list[Problem] | None = Factory(list)
    """What `check` has found in `request`. None if that has been edited since."""
    advisor: Block | None = None
    """The advisor's definition, as the server will go by it."""
    advisor_model: str | None = None
    """Its model, even where the request goes without it."""
    edits: ReplayedEdits = Factory(lambda self: self.lineage.inherited.edits, takes_self=True)
    begun: list[Block] = Factory(lambda self: self.lineage.rounds[-1].content, takes_self=True)
    """The reply that the request resumes, with any blocks that the host dropped."""
    claim: Claim = Factory(Claim)

    @property
    def accounts(self) -> Accounts:
        """The accounts that limit it. In a scope, an unnamed conversation counts one branch."""
        inherited, is_guessed = self.lineage.inherited, self.policy.scopes and not self.lineage.name
        return self.policy.accounts(Account(inherited.branch) if is_guessed else inherited.account)

    def size(self) -> int:
        """Estimate the request's tokens, on the high side."""
        lineage, record = self.lineage, self.lineage.record
        is_known = record and not record.is_adopted and lineage.first_new >= len(lineage.rounds) - 1
        known = lineage.inherited.context_tokens if is_known else 0
        size = exchange.request_size(self.request, lineage.rounds.messages, known)
        if known and self.policy.limits.limits_cost:
            # The host may have made an earlier message larger, which only reading all can show.
            return max(size, exchange.request_size(self.request, lineage.rounds.messages, 0))
        return size

    @property
    def is_thread(self) -> bool:
        return blocks.continues_thread(self.request)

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
        return self.request, self.cursor, cleanup.is_bound(with_drop_block(self.request))

    def void_all_thinking(self) -> None:
        """Have all the thinking so far left out, from now on."""
        self.note(thinking_from=self.lineage.depth + bool(self.begun))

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
            self.problems = None
        self.request = {**edit.request, "messages": [*edit.request["messages"], *edit.appended]}
        self.cursor.see(*edit.appended)

    def repair(self) -> None:
        """Check the request if it has been edited, and repair any fault."""
        if self.problems is None:
            self.problems, self.cursor = self.policy.examine(self.request)
        if self.problems:
            before, cursor, bound = self.editing
            asking, platform = with_drop_block(before), self.policy.platform
            repaired, scan = repair.repair_and_scan(asking, None, platform, bound=bound)
            for change in repaired.changes:
                log.warning("Repaired %s", change)
            self.apply(edit_between(before, repaired.request, cursor))
            self.problems, self.cursor = [], scan.cursor() if scan else Cursor()


def with_drop_block(request: Request) -> Request:
    """Ask the server to leave out the thinking that an edit has voided, if it can be asked to."""
    executor, kind = models.traits_of(request), blocks.field(request, "thinking", "type")
    # On the models that bind thinking, no `thinking` means adaptive.
    if not kind and all(each.known and each.binds for each in models.executors_of(request)):
        kind = "adaptive"
    if not (executor.known and executor.binds and kind in ("adaptive", "enabled")):
        return request
    thinking = {"type": kind, **(request.get("thinking") or {})}
    thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    return blocks.with_betas({**request, "thinking": thinking}, blocks.BINDING_BETA)
