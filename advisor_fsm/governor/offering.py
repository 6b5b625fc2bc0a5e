"""Carrying out `offer.decide` on a request that someone else built."""

from ..errors import BudgetError
from ..history.cursor import Cursor
from ..history.voiding import without_void_choice
from ..machine import offer, tables
from ..machine.events import log
from ..machine.offer import Action, Offer, Terms, Turn
from ..rules import steps
from ..spend.budget import check_budget
from ..spend.scope import LOCK
from ..wire import blocks
from ..wire.advisor import Advisor
from ..wire.blocks import Block, is_advisor_tool
from ..wire.models import traits_of
from .outgoing import Outgoing, ReplayNeeded
from .recurring import Insertion, at_the_end, rounds, with_insertions


def hold_budget(out: Outgoing, tool: Block) -> None:
    budget, advisor, executor = out.policy.budget, Advisor.from_tool(tool), traits_of(out.request)
    check_budget(budget, advisor, executor, out.request)
    terms = Terms(advisor, budget, executor, out.edits.distrust)
    last = out.edits.offer or Offer(tables.ON, Action.OFFER, budget.max_uses(advisor))
    if last.state is tables.OFF and executor.binds and not terms.appends:
        terms.advisor = None  # Declaring it again would void the thinking.
    while (decided := _decide(out, terms, last)).action is Action.END_TURN:
        out.note(left_out=out.edits.left_out | set(out.cursor.open_calls))
        out.edit(steps.end_pause(out.request))
    if decided.state is tables.OFF and last.state is not tables.OFF:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    is_offered, is_new = decided.action is Action.OFFER, not out.edits.offer
    max_uses = decided.max_uses if is_offered else out.edits.max_uses or last.max_uses
    out.note(offer=decided, max_uses=max_uses)
    if out.is_thread:
        return
    if max_uses != tool.get("max_uses"):
        out.advisor = {**tool, "max_uses": max_uses}
        tools = [out.advisor if is_advisor_tool(each) else each for each in out.request["tools"]]
        out.request = {**out.request, "tools": tools}
    if decided.action in (Action.DROP, Action.UNDECLARE):
        step = steps.drop_advisor if decided.action is Action.DROP else steps.undeclare_advisor
        out.edit(step(out.request))
        out.advisor = None
    elif is_offered == out.cursor.advisor_removed:
        _switch(out, "tool_addition" if is_offered else "tool_removal", terms if is_new else None)
    out.request = without_void_choice(out.request, out.cursor)


def _decide(out: Outgoing, terms: Terms, last: Offer) -> Offer:
    """Decide, and reserve what the request may bring, in one step. `KEEP` is spelled out."""
    cursor = out.cursor
    is_paused = cursor.role == "assistant" and (cursor.resumes or out.edits.has_paused)
    is_declared = last.action in (Action.OFFER, Action.REMOVE)
    declared = {"max_uses": out.edits.max_uses or last.max_uses} if is_declared else None
    is_fixed = terms.executor.binds or terms.distrust or (is_paused and bool(out.edits.offer))
    turn = Turn("paused" if is_paused else "open", cursor, declared, is_fixed)
    with LOCK:
        spends = out.scopes or (out.memory.spend,)
        lefts = (terms.budget.left(spend.ledger, reserved=spend.reserved) for spend in spends)
        left = min((each for each in lefts if each is not None), default=None)
        decided = offer.decide(last.state, terms, turn, left)
        if decided.action is Action.KEEP:
            decided = last._replace(state=decided.state)
        is_changed = (decided.action, decided.max_uses) != (last.action, last.max_uses)
        has_lapsed = decided.action is Action.REMOVE and not cursor.advisor_removed
        if out.is_thread and (is_changed or has_lapsed):
            raise ReplayNeeded("the budget needs a change to the thread's advisor")
        if is_changed and blocks.field(out.request, "resumption", "token"):
            raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
        out.reserved = max(0, (decided.max_uses or 0) - cursor.used)
        for spend in out.charged:
            spend.reserved += out.reserved
    return decided


def _switch(out: Outgoing, kind: str, unknown: Terms | None) -> None:
    """Append a tool change. `unknown` is given where an earlier process may have done so."""
    message = {"role": "system", "content": [blocks.tool_change(kind, blocks.ADVISOR)]}
    messages = out.request["messages"]
    if unknown and (places := _earlier_places(out, unknown)):
        inserted = [Insertion(place, 0, message) for place in places]
        messages = with_insertions(messages, inserted)
    else:
        inserted, messages = [at_the_end(out.unedited, message)], [*messages, message]
    out.note(inserted=(*out.edits.inserted, *inserted))
    out.cursor.see(message)
    out.request = out.cursor.with_betas({**out.request, "messages": messages})


def _earlier_places(out: Outgoing, terms: Terms) -> list[int]:
    """Before which replies the removal stood: where the budget ran out, and after compactions."""
    limit, cursor, is_removed = terms.budget.max_calls, Cursor(), False
    left, places = None if limit is None else limit - len(out.cursor.advice_ids), list[int]()
    for number, (asked, reply) in enumerate(rounds(out.request["messages"])):
        cursor.see(*asked)
        if not (is_removed or cursor.open_calls or offer.is_affordable(terms, left, cursor.used)):
            places, is_removed = [*places, number], True
        cursor.see(*reply)
        for block in blocks.all_blocks(reply):
            places = [] if blocks.is_advisor_call(block) else places
            is_removed = is_removed and bool(places) and block["type"] != "compaction"
    return places if is_removed else []
