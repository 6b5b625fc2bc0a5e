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
from ..wire.blocks import Block, field, is_advisor_tool
from ..wire.models import traits_of
from .outgoing import Outgoing, ReplayNeeded

_REMOVAL = {"role": "system", "content": [blocks.tool_change("tool_removal", blocks.ADVISOR)]}


def hold_budget(out: Outgoing) -> None:
    memory, tool, budget = out.memory, out.advisor, out.policy.budget
    if any(map(is_advisor_tool, out.cursor.inline_tools.values())):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    if tool is None or out.cursor.advisor_removed:
        return
    terms = Terms(Advisor.from_tool(tool), budget, traits_of(out.request), memory.distrust)
    check_budget(budget, Advisor.from_tool(tool), terms.executor, out.request)
    while (decided := _decide(out, terms, tool)).action is Action.END_TURN:
        memory.left_out |= set(out.cursor.open_calls)
        out.edit(steps.end_pause(out.request))
    if not out.is_thread:
        _declare(out, tool, decided, terms)


def _decide(out: Outgoing, terms: Terms, tool: Block) -> Offer:
    """Decide, and reserve what the request may bring, in one step. `KEEP` is spelled out."""
    memory, cursor, budget = out.memory, out.cursor, terms.budget
    with LOCK:
        spends = out.scopes or (memory.spend,)
        lefts = (budget.left(spend.ledger, reserved=spend.reserved) for spend in spends)
        left = min((each for each in lefts if each is not None), default=None)
        last = memory.offer or Offer(
            tables.ON, Action.OFFER, budget.max_uses(Advisor.from_tool(tool))
        )
        declared = {**tool, "max_uses": last.max_uses} if last.action is Action.OFFER else None
        is_paused = cursor.ends_in_pause
        is_fixed = terms.executor.binds or terms.distrust or (is_paused and bool(memory.offer))
        # Offering it again would take away the `tool_removal`, which is an edit.
        stays_off = last.state is tables.OFF and (terms.executor.binds or terms.distrust)
        turn = Turn("paused" if is_paused else "open", cursor, declared, is_fixed)
        decided = offer.decide(
            last.state, terms._replace(advisor=None) if stays_off else terms, turn, left
        )
        if decided.action is Action.KEEP:
            decided = last._replace(state=decided.state)
        if out.is_thread and decided[1:] != last[1:]:
            raise ReplayNeeded("the budget needs a change to the thread's advisor")
        if decided.action is not Action.OFFER and field(out.request, "resumption", "token"):
            raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
        if decided.action is Action.OFFER:
            memory.max_uses, memory.removal_at = decided.max_uses, None
            out.reserved = max(0, (decided.max_uses or 0) - cursor.used)
            for spend in out.charged:
                spend.reserved += out.reserved
        if decided.action is not Action.END_TURN:
            memory.offer = decided
    if declared and decided.state is tables.OFF:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    return decided


def _declare(out: Outgoing, tool: Block, decided: Offer, terms: Terms) -> None:
    memory, action = out.memory, decided.action
    max_uses = memory.max_uses or terms.budget.max_uses(Advisor.from_tool(tool))
    if max_uses != tool.get("max_uses"):
        out.advisor = {**tool, "max_uses": max_uses}
        tools = [out.advisor if is_advisor_tool(each) else each for each in out.request["tools"]]
        out.request = {**out.request, "tools": tools}
    if action is Action.REMOVE and (places := _removal_places(out, terms)):
        memory.removal_at, messages = places[0], list(out.request["messages"])
        for place in reversed(places):
            messages.insert(place, _REMOVAL)
        out.cursor.see(_REMOVAL)
        out.cursor.role = messages[-1]["role"]
        request = out.cursor.with_betas({**out.request, "messages": messages})
        out.request = without_void_choice(request, out.cursor)
    elif action is not Action.OFFER:
        memory.distrust |= action is Action.REMOVE
        keeps_blocks = action is Action.UNDECLARE
        out.edit((steps.undeclare_advisor if keeps_blocks else steps.drop_advisor)(out.request))
        out.advisor = None


def _removal_places(out: Outgoing, terms: Terms) -> list[int]:
    """Where the `tool_removal` goes, and again after each compaction. Empty if none can hold.

    Unless it is remembered, the place is where this history alone first ran out of budget, so a
    restarted process finds the same one.
    """
    messages, remembered, limit = (
        out.request["messages"],
        out.memory.removal_at,
        terms.budget.max_calls,
    )
    left = None if limit is None else limit - len(out.cursor.advice_ids)
    cursor, after_user, is_removed = Cursor(), False, False
    places: list[int] = []
    for i, message in enumerate((*messages, None)):
        is_place = after_user and not cursor.open_calls
        if is_place and not is_removed and (message is None or message["role"] == "assistant"):
            is_spent = not offer.is_affordable(terms, left, cursor.used)
            if places or message is None or (is_spent if remembered is None else i >= remembered):
                places.append(i)
                is_removed = True
        if message is None:
            break
        cursor.see(message)
        after_user = message["role"] == "user" or (after_user and message["role"] == "system")
        for block in blocks.blocks_of(message) if places and message["role"] == "assistant" else ():
            if blocks.is_advisor_call(block):
                places, is_removed = [], False
            is_removed &= block["type"] != "compaction"
    return places if is_removed else []
