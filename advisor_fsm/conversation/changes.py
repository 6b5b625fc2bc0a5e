"""The changes of mind. Each checks the new settings whole, and leaves the rest to `building`."""

from collections.abc import Iterable
from typing import Any

from attrs import evolve

from ..errors import ConfigError, InvalidTransition
from ..history import trimming
from ..machine import tables
from ..machine.tables import Outcome
from ..spend.account import Accounts, Claim
from ..spend.budget import Budget, needs_fixed_uses
from ..wire.advisor import Advisor
from . import turns
from .facts import Cut, Facts
from .settings import ROUTING, read_tools


def change(facts: Facts, *, warn: bool = False, **fields: Any) -> None:
    """Make a move that changes these fields of the settings, if any."""
    settings = evolve(facts.settings, **fields).checked(warn=warn) if fields else facts.settings
    outcome = Outcome.NO_EFFECT
    if facts.state in tables.USERS_MOVE:
        outcome = Outcome.BUDGET_SPENT if facts.is_spent(settings=settings) else Outcome.TURN_OVER
    facts.move("change", outcome)
    facts.settings, facts.accounts.own.budget = settings, settings.budget
    facts.move_advisor()


def set_budget(facts: Facts, budget: Budget) -> None:
    settings, advisor = facts.settings, facts.settings.advisor
    would_be_raised = (facts.head and facts.head.advisor) or not (advisor and advisor.max_uses)
    is_fixed = needs_fixed_uses(settings.executor, settings.params) and not settings.is_client_side
    if advisor and would_be_raised and is_fixed:
        # A larger budget must not raise `max_uses`, which would be an edit to the tools.
        advisor = evolve(advisor, max_uses=settings.budget.max_uses(advisor))
    change(facts, advisor=advisor, budget=budget)


def force_consultation(facts: Facts) -> None:
    need_advisor(facts)
    if not facts.settings.enabled:
        raise InvalidTransition("The advisor is switched off. Call enable_advisor first.")
    if facts.settings.advisor and facts.settings.advisor.defer_loading:
        raise ConfigError("An advisor with defer_loading cannot be forced, since it is not loaded.")
    change(facts)
    facts.force = True


def add_instruction(facts: Facts, text: str) -> None:
    """One that is given again moves to the end, where it overrules those in between."""
    earlier = (each for each in facts.settings.instructions if each != text)
    change(facts, instructions=(*earlier, text))


def need_advisor(facts: Facts) -> None:
    if not facts.settings.advisor:
        raise ConfigError("This conversation has no advisor. Call set_advisor first.")
    if facts.is_spent():
        raise InvalidTransition("The budget allows no more consultations. Call set_budget first.")


def add_tools(facts: Facts, tools: Iterable[Any]) -> None:
    added, advisor = read_tools(tools)
    if advisor:
        raise ConfigError("The advisor is not added as a tool. Call set_advisor.")
    change(facts, tools=(*facts.settings.tools, *added))


def remove_tools(facts: Facts, names: tuple[str, ...]) -> None:
    tools = facts.settings.tools
    known = [tool.get("name") for tool in tools]
    for name in names:
        if name is None or name not in known:
            raise ConfigError(f"There is no tool named {name!r}. The tools are {known}.")
    change(facts, tools=tuple(tool for tool in tools if tool.get("name") not in names))


def trim(facts: Facts, start: int) -> None:
    waiting = facts.cut or Cut(0)
    _cut(facts, Cut(start, waiting.summary) if start > waiting.start else None)


def replace_history(facts: Facts, summary: str) -> None:
    messages = facts.history.messages
    last_exchange = max(trimming.cut_points(messages), default=0)
    _cut(facts, Cut(len(messages) if facts.stage == "over" else last_exchange, summary))


def _cut(facts: Facts, cut: Cut | None) -> None:
    change(facts)
    facts.cut = cut or facts.cut
    if cut and facts.stage != "in flight" and not facts.is_under_way:
        turns.apply_cut(facts)
        facts.move_advisor()


def inherited(facts: Facts, advisor: Advisor | bool | None) -> dict[str, Any]:
    return {
        **{name: facts.settings.params.get(name) for name in ("max_tokens", *ROUTING)},
        "platform": facts.settings.platform,
        "advisor": (facts.terms.advisor if advisor is True else advisor) or None,
        "budget": facts.accounts.without_scopes(facts.settings.budget).limits,
    }


def share_budget(parent: Facts, child: Facts, own: Budget | None) -> None:
    """Make a new conversation a subagent, which has no limits but `own` and its parents'."""
    own = own or Budget(keep_history=parent.settings.budget.keep_history)
    child.settings = evolve(child.settings, budget=own)
    child.accounts = Accounts(child.accounts.own, (parent.accounts.own, *parent.accounts.parents))
    parent.accounts.is_shared = True
    child.begin(tables.IDLE)
    if parent.flight and not parent.claim:
        claim = Claim()
        claim.reserve(parent.reservation(claim))
