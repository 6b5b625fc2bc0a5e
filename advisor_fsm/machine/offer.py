"""What to do about the advisor in the next request.

The API limits consultations only per turn, by the tool's `max_uses`. A budget for the whole
conversation holds by one rule, `fits`: the advisor is offered only if what `max_uses` still allows
in this turn fits in what is left. A client-side advisor needs only one call to be left, since the
library sees each call before it runs.
"""

from enum import StrEnum

from attrs import define, field, frozen

from ..history import Cursor
from ..spend import Budget
from ..wire import Advisor, Block, Model, stored
from .tables import ADVISOR, OFF, AdvisorState, Outcome, Stage


@define
class Terms:
    """What the host asks for, and what the executor and the server allow."""

    advisor: Advisor | None
    """None if the host has none, or has switched it off."""
    budget: Budget
    executor: Model
    changes_refused: bool
    """Whether the server has refused or ignored a cheaper way of switching a tool off."""

    @property
    def appends(self) -> bool:
        """Whether a tool can be switched by a system message, which is no edit to the history."""
        return self.executor.system_messages and not self.changes_refused

    @property
    def keeps_blocks(self) -> bool:
        """Whether the advisor's blocks may stay in a request that does not declare the tool."""
        return self.budget.keep_history and not self.changes_refused


@define
class Turn:
    """The turn so far."""

    stage: Stage
    cursor: Cursor
    declared: Block | None
    """The advisor's entry in the `tools` of the last request."""
    is_bound: bool
    """Whether the history may hold thinking that is signed over the tools."""
    knows_tools: bool
    """Whether the last request is known, and with it the tools that a pause must keep."""


class Action(StrEnum):
    OFFER = "OFFER"
    """Declare it with `max_uses`: as before, lower, or again after it was off."""
    REMOVE = "REMOVE"
    """Leave it in `tools`, and switch it off by a system message."""
    UNDECLARE = "UNDECLARE"
    """Leave it out of `tools`, and keep its blocks."""
    DROP = "DROP"
    """Leave it out of `tools`, and its blocks out of the history."""
    KEEP = "KEEP"
    """The turn is under way, and goes on exactly as it began."""
    END_TURN = "END_TURN"
    """The turn is under way and cannot go on. Leave out its open calls, and decide again."""


@stored("state action max_uses")
@frozen
class Offer:
    state: AdvisorState
    action: Action
    max_uses: int | None = None
    """For `OFFER`. None is no limit."""
    outcome: Outcome = field(default=Outcome.UNWANTED, eq=False, kw_only=True)
    """What led the advisor's machine to `state`."""


def decide(state: AdvisorState, terms: Terms, turn: Turn, left: int | None) -> Offer:
    """Decide the advisor's next state, and what the next request does about it.

    `left` is how many consultations may still start: None for any number, negative if overspent.
    """
    cursor = turn.cursor
    offered = None if cursor.advisor_removed else turn.declared
    # Offering it anew takes a system message, which may start the server's count again.
    used = cursor.used if offered and turn.stage != "over" else 0
    is_under_way = turn.stage == "paused" or bool(cursor.open_calls)
    can_go_on = is_under_way and _can_go_on(terms, cursor, offered, left)
    is_busy = can_go_on or turn.stage == "in flight"
    if is_affordable(terms, left, used):
        outcome = Outcome.WANTED
    elif offered and (is_busy or _is_worth_keeping(terms, offered, used, left)):
        outcome = Outcome.NEEDED
    else:
        outcome = Outcome.UNWANTED
    state = ADVISOR.next(state, outcome)

    # A turn that is under way goes on as it is, or with a lower `max_uses`, or not at all.
    keeps_tools = turn.stage == "paused" and turn.knows_tools
    is_fixed = turn.is_bound or terms.changes_refused or keeps_tools
    if can_go_on and not (offered and state is OFF):
        return Offer(state, Action.KEEP, outcome=outcome)
    if is_under_way and (state is OFF or is_fixed or not offered):
        return Offer(state, Action.END_TURN, outcome=outcome)
    # Otherwise the state says it all.
    if state is OFF or not terms.advisor:
        by_edit = Action.UNDECLARE if terms.keeps_blocks else Action.DROP
        return Offer(state, Action.REMOVE if terms.appends else by_edit, outcome=outcome)
    max_uses = terms.budget.max_uses(terms.advisor)
    if left is not None and not fits(max_uses, used, left):
        max_uses = used + left
    return Offer(state, Action.OFFER, max_uses, outcome=outcome)


def fits(max_uses: int | None, used: int, left: int | None) -> bool:
    """Whether all that `max_uses` still allows in this turn is within what is `left`."""
    return left is None or (max_uses is not None and max(0, max_uses - used) <= left)


def is_affordable(terms: Terms, left: int | None, used: int = 0) -> bool:
    """Whether there is an advisor, and the budget lets a turn that has had `used` consult again."""
    return (left is None or left > 0) and _can_be_declared(terms, used, left)


def _can_be_declared(terms: Terms, used: int, left: int | None) -> bool:
    """Whether the advisor has a `max_uses` that fits, or one that can be lowered until it does.

    It cannot be lowered where the executor's thinking is signed over the tools.
    """
    if not terms.advisor:
        return False
    is_fixed = terms.executor.binds and not terms.advisor.client_side
    return not is_fixed or fits(terms.budget.max_uses(terms.advisor), used, left)


def _can_go_on(terms: Terms, cursor: Cursor, offered: Block | None, left: int | None) -> bool:
    """Whether a turn that is under way may be sent on without any change."""
    if terms.changes_refused and cursor.has_system:
        return False
    if not offered:
        return not cursor.open_calls.advisor_ids
    max_uses = offered.get("max_uses")
    return fits(max_uses, cursor.used, left) and bool(max_uses or not terms.budget.is_limited)


def _is_worth_keeping(terms: Terms, offered: Block, used: int, left: int | None) -> bool:
    """Whether a spent advisor stays to the end of the turn, since dropping it loses its advice.

    That is safe only while the server is seen to count `max_uses` by turn.
    """
    if left != 0 or terms.appends or terms.budget.keep_history:
        return False
    return 0 < used <= (offered.get("max_uses") or used) and _can_be_declared(terms, used, left)
