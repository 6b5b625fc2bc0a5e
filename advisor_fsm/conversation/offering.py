"""Whether a conversation's next request may offer the advisor, and with what `max_uses`."""

from ..machine.tables import AdvisorState
from ..spend import budget
from ..spend.budget import OFF
from .facts import Facts
from .settings import Settings


def offer(facts: Facts, used: int, settings: Settings | None = None) -> int | None:
    """The `max_uses` to declare after `used` consultations in the turn, or `OFF`."""
    settings = settings or facts.settings
    if not settings.advisor:
        return OFF
    limits = settings.budget
    max_uses, left = limits.max_uses(settings.advisor), limits.left(facts.ledger)
    if left is None or (max_uses and max_uses <= left):
        return max_uses
    declared = facts.declared_uses
    if declared == OFF:
        used = 0  # Offering it anew takes a system message, which may start a new turn.
    return budget.offer(
        max_uses,
        used,
        left,
        may_lower=not settings.executor.binds,
        may_wait=used > 0 and budget.may_wait(limits, declared, used, appends=facts.appends),
    )


def wanted_uses(facts: Facts, used: int) -> int | None:
    return offer(facts, used) if facts.settings.enabled else OFF


def exhausted(facts: Facts) -> bool:
    return facts.settings.advisor is not None and offer(facts, 0) == OFF


def advisor_state(facts: Facts) -> AdvisorState:
    cursor, limits = facts.history.cursor, facts.settings.budget
    wanted = wanted_uses(facts, 0 if facts.turn == "over" else cursor.used) != OFF
    if wanted and limits.left(facts.ledger) != 0:
        return AdvisorState.ON
    busy = wanted or facts.flight or (facts.mid_turn and not must_cut(facts))
    return AdvisorState.DUE_OFF if busy and facts.declared_uses != OFF else AdvisorState.OFF


def must_cut(facts: Facts) -> bool:
    """Whether the turn cannot be carried on as it began."""
    cursor, declared = facts.history.cursor, facts.declared_uses
    if facts.distrust and cursor.has_system:
        return True
    if declared == OFF:
        return bool(cursor.advisor_calls)
    return not budget.fits(declared, cursor.used, facts.settings.budget.calls_left(facts.ledger))
