"""Carrying out `offer.decide` on a request that someone else built."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from attrs import evolve

from ..errors import BudgetError, ReplayNeeded
from ..history.attachments import Limits
from ..history.cursor import Cursor
from ..machine import offer, request, tables
from ..machine.events import log
from ..machine.exchange import calls_allowed
from ..machine.offer import Action, Offer, Terms, Turn
from ..spend import estimates
from ..spend.account import LOCK
from ..spend.budget import check_budget
from ..wire import blocks
from ..wire.advisor import Advisor
from ..wire.blocks import ADVISOR, Block
from ..wire.models import platform_of, traits_of
from .outgoing import Outgoing
from .recurring import Insertion, with_insertions
from .rounds import Rounds

_advisor = lru_cache(Advisor)
"""Checking a definition again for each request would take longer than the decision."""
_UNKNOWN_SPEND = (
    "An unknown history may have lost consultations, so it gets no new one. "
    "Name each conversation with the header `advisor-conversation`, or use a Scope."
)


def hold_budget(out: Outgoing, tool: Block) -> None:
    budget, executor = out.policy.limits, traits_of(out.request)
    advisor = _advisor(tool["model"], tool.get("max_uses"))
    check_budget(budget, advisor, executor, out.request)
    out.advisor_model = advisor.model
    terms = Terms(advisor, budget, executor, out.edits.distrust)
    is_new = out.edits.offer is None
    last = out.edits.offer or Offer(tables.ON, Action.OFFER, budget.max_uses(advisor))
    while (decided := _decide(out, terms, last, tool)).action is Action.END_TURN:
        out.apply(request.end_turn(*out.editing))
        out.repair()
    if decided.state is tables.OFF and last.state is not tables.OFF:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    is_offered = decided.action is Action.OFFER
    max_uses = decided.max_uses if is_offered else out.edits.max_uses or budget.max_uses(advisor)
    out.note(offer=decided, max_uses=max_uses)
    if out.is_thread:
        return
    if max_uses != tool.get("max_uses"):
        out.request = request.with_max_uses(out.request, max_uses)
    wanted = {ADVISOR: blocks.advisor_in(out.request["tools"]) if is_offered else None}
    is_declared = decided.action in (Action.OFFER, Action.REMOVE)
    if not is_declared or is_offered == out.cursor.advisor_removed:
        edit = request.switch_tools(*out.editing, wanted, appends=is_declared)
        if is_new and decided.action is Action.REMOVE and (places := _earlier_places(out, terms)):
            _insert(out, edit.appended[0], places)
        else:
            out.apply(edit)
        if decided.action is Action.DROP:
            limits = Limits.of(out.request, platform_of(out.request, out.policy.platform))
            out.apply(request.fit(*out.editing, limits, keeps_advice=False))
    out.request = request.fit_params(out.request, out.cursor)
    out.advisor = blocks.advisor_in(out.request.get("tools"))


def _decide(out: Outgoing, terms: Terms, last: Offer, tool: Block) -> Offer:
    """Decide, and reserve what the request may bring, in one step. For `KEEP`, this is `last`."""
    cursor, token = out.cursor, blocks.token_of(out.request)
    is_paused = cursor.role == "assistant" and bool(cursor.resumes or out.edits.has_paused or token)
    is_declared = last.action in (Action.OFFER, Action.REMOVE)
    declared = {"max_uses": last.max_uses or out.edits.max_uses} if is_declared else None
    stage: tables.Stage = "paused" if is_paused else "open"
    turn = Turn(stage, cursor, declared, terms.executor.binds, out.edits.offer is not None)
    with _numbers(out) as size:
        decided = offer.decide(last.state, terms, turn, _left(out))
        if decided.action is Action.KEEP:
            decided = evolve(last, state=decided.state)
        has_lapsed = decided.action is Action.REMOVE and not cursor.advisor_removed
        if has_lapsed or (decided.action, decided.max_uses) != (last.action, last.max_uses):
            _allow_a_change(out)
        if decided.action is not Action.END_TURN:
            is_offered = decided.action is Action.OFFER
            _reserve(out, tool, calls_allowed(decided.max_uses, cursor) * is_offered, size)
    return decided


def reserve(out: Outgoing) -> None:
    """For a request whose advisor the governor has no say in, if it has one."""
    if out.claim.reservation is None and not out.policy.counts_tokens:
        check_budget(out.policy.limits, None, traits_of(out.request), out.request)
        with _numbers(out) as size:
            _reserve(out, out.advisor, 0, size)


@contextmanager
def _numbers(out: Outgoing) -> Iterator[int]:
    """Make the accounts current, and keep others out. Gives the request's size, if that counts."""
    accounts = out.claim.accounts
    is_priced = out.policy.limits.limits_cost or any(account.store for account in accounts)
    size = out.size() if is_priced else out.lineage.standing.context_tokens
    with out.claim.current(), LOCK:
        yield size


def _reserve(out: Outgoing, tool: Block | None, calls: int, size: int) -> None:
    if not out.policy.counts_tokens:
        out.accounts.reserve(out.claim, estimates.of_request(out.request, tool, calls, size))


def _left(out: Outgoing) -> int | None:
    policy = out.policy
    is_unknown = out.lineage.standing.is_unknown and not (policy.scopes or out.lineage.name)
    if is_unknown and policy.budget.is_limited:
        policy.warn_once(_UNKNOWN_SPEND)
        return 0
    return out.accounts.left(reserved=True)


def _allow_a_change(out: Outgoing) -> None:
    """Some requests are good only while they are just like the one before."""
    if out.is_thread:
        raise ReplayNeeded("the budget needs a change to the thread's advisor")
    if blocks.field(out.request, "resumption", "token"):
        raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
    # Only the credit for the refused attempt is lost.
    out.request = blocks.without(out.request, "fallback_credit_token")


def _insert(out: Outgoing, message: blocks.Message, places: list[int]) -> None:
    """Put a message before the replies at these indexes, in this request and in later ones."""
    inserted = [Insertion(out.lineage.shift + place, 0, message) for place in places]
    out.note(inserted=(*out.edits.inserted, *inserted))
    messages = with_insertions(out.request["messages"], inserted, out.lineage.shift)
    out.request = {**out.request, "messages": messages}
    out.cursor.see(message)


def _earlier_places(out: Outgoing, terms: Terms) -> list[int]:
    """Where an earlier process put the removal, since the thinking after it is signed over it.

    That is where the budget ran out, and again after each compaction.
    """
    limit, cursor, is_removed = terms.budget.max_calls, Cursor(), False
    left, places = None if limit is None else limit - out.cursor.advice, list[int]()
    for index, shown in enumerate(Rounds(out.request["messages"])):
        cursor.see(*shown.question)
        is_place = cursor.role in ("user", "system") and not (is_removed or cursor.open_calls)
        if is_place and not offer.is_affordable(terms, left, cursor.used):
            places, is_removed = [*places, index], True
        cursor.see(*shown.reply)
        for block in shown.content:
            places = [] if blocks.is_advisor_call(block) else places
            is_removed = is_removed and bool(places) and block["type"] != "compaction"
    return places if is_removed else []
