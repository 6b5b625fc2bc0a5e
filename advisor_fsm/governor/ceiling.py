"""Holding a budget on a history that someone else owns."""

from ..errors import BudgetError
from ..history.messages import Cursor
from ..machine.events import log
from ..rules import steps as remedies
from ..spend import budget
from ..spend.budget import OFF, Budget
from ..wire import blocks
from ..wire.advisor import Advisor
from ..wire.blocks import ADVISOR, Request, field, is_advisor_tool
from ..wire.models import Model, traits_of
from .mending import mend
from .outgoing import Outgoing, Policy, with_betas

_REMOVAL = {"role": "system", "content": [blocks.tool_change("tool_removal", ADVISOR)]}


def _left(out: Outgoing, limits: Budget) -> tuple[int | None, int | None]:
    """What is left by count, and by count and cost, in the tightest scope."""
    calls: list[int] = []
    either: list[int] = []
    for spend in out.scopes or (out.memory.spend,):
        if (by_count := limits.calls_left(spend.ledger)) is not None:
            calls.append(by_count - spend.reserved)
        if (left := limits.left(spend.ledger)) is not None:
            either.append(left)
    return min(calls, default=None), min(calls + either, default=None)


def _is_mid_turn(cursor: Cursor) -> bool:
    return bool(cursor.open_calls) or cursor.ends_in_pause


def offer(out: Outgoing, policy: Policy, max_uses: int | None, *, may_lower: bool) -> int | None:
    cursor, memory, executor = out.cursor, out.memory, traits_of(out.request)
    calls_left, left = _left(out, policy.budget)
    declared = memory.declared_uses or max_uses
    if _is_mid_turn(cursor) and budget.fits(declared, cursor.used, calls_left):
        return declared
    waits = budget.may_wait(policy.budget, declared, cursor.used, appends=executor.system_messages)
    pinned = cursor.ends_in_pause and memory.declared_uses is not None
    may_lower = may_lower and not executor.binds and not pinned
    return budget.offer(max_uses, cursor.used, left, may_lower=may_lower, may_wait=waits)


def hold_budget(out: Outgoing, policy: Policy) -> None:
    memory, cursor, tool = out.memory, out.cursor, out.advisor
    if any(map(is_advisor_tool, cursor.inline_tools.values())):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    if tool is None or cursor.advisor_removed:
        return
    executor, advisor = traits_of(out.request), Advisor.from_tool(tool)
    budget.check_budget(policy.budget, advisor, executor, out.request)
    stays_off = memory.is_off and (executor.binds or memory.distrust or _is_mid_turn(cursor))
    full = policy.budget.max_uses(advisor)
    uses = OFF if stays_off else offer(out, policy, full, may_lower=True)
    if uses == OFF and field(out.request, "resumption", "token"):
        raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
    if uses == OFF and not memory.is_off:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    memory.is_off = uses == OFF
    memory.declared_uses = declared = (memory.declared_uses or full) if memory.is_off else uses
    if declared and declared != tool.get("max_uses"):
        out.advisor = {**tool, "max_uses": declared}
        tools = [out.advisor if each is tool else each for each in out.request["tools"]]
        out.request = {**out.request, "tools": tools}
    if memory.is_off:
        _switch_off(out, policy, executor, full)
    else:
        memory.removal_at = None


def _switch_off(out: Outgoing, policy: Policy, executor: Model, max_uses: int | None) -> None:
    request, memory = out.request, out.memory
    if executor.system_messages and not memory.distrust:
        if places := _removal_places(out, policy.budget, max_uses, executor):
            memory.removal_at = places[0]
            messages = list(request["messages"])
            for place in reversed(places):
                messages.insert(place, _REMOVAL)
            out.request = with_betas({**request, "messages": messages}, blocks.TOOL_CHANGES_BETA)
            out.request = not_choosing_advisor(out.request, alone=len(request["tools"]) == 1)
            out.cursor.see(_REMOVAL)
            out.cursor.role = messages[-1]["role"]
            return
        memory.distrust = True
    memory.distrust |= bool(out.cursor.advisor_calls)
    if policy.budget.keep_history and not memory.distrust:
        tools = [tool for tool in request["tools"] if not is_advisor_tool(tool)]
        dropped = remedies.with_tools(request, tools)
    else:
        dropped = remedies.drop_advisor(request)
    out.request, out.advisor = mend(dropped, request, policy, memory), None
    out.cursor = Cursor.after(out.request["messages"])


def not_choosing_advisor(request: Request, *, alone: bool) -> Request:
    points_at_it = alone or field(request, "tool_choice", "name") == ADVISOR
    return blocks.without(request, "tool_choice") if points_at_it else request


def _removal_places(
    out: Outgoing, limits: Budget, max_uses: int | None, executor: Model
) -> list[int]:
    """Where the `tool_removal` goes, and again after each compaction. Empty if none can hold.

    Unless it is remembered, the place is where this history alone first ran out of budget, so a
    restarted process finds the same one.
    """
    messages, remembered = out.request["messages"], out.memory.removal_at
    left = None if limits.max_calls is None else limits.max_calls - len(out.cursor.advice_ids)
    cursor, after_user, is_removed = Cursor(), False, False
    places: list[int] = []
    for i, message in enumerate((*messages, None)):
        is_place = after_user and not cursor.open_calls
        if is_place and not is_removed and (message is None or message["role"] == "assistant"):
            if remembered is not None:
                due = i >= remembered
            else:
                lower = not executor.binds
                due = (
                    budget.offer(max_uses, cursor.used, left, may_lower=lower, may_wait=False)
                    == OFF
                )
            if due or places or message is None:
                places.append(i)
                is_removed = True
        if message is None:
            break
        cursor.see(message)
        after_user = message["role"] == "user" or (after_user and message["role"] == "system")
        for block in blocks.blocks_of(message) if places and message["role"] == "assistant" else ():
            if blocks.is_advisor_call(block) and remembered is not None:
                return []
            if blocks.is_advisor_call(block):
                places, is_removed = [], False
            is_removed &= block["type"] != "compaction"
    return places if is_removed else []
