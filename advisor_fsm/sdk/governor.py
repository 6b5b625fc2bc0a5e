"""Making someone else's request safe and within budget, the same way for the same history."""

from attrs import Factory, define, frozen

from .. import blocks, budget, cures, edits, prompts, repairs, trimming
from ..advisor import Advisor
from ..blocks import (
    ADVISOR,
    Block,
    Request,
    all_blocks,
    field,
    is_advisor_tool,
    mark_of,
    user_message,
)
from ..budget import OFF, Budget
from ..consultations import log
from ..errors import BudgetError, ConfigError, RepairError
from ..history import Cursor
from ..models import Model, traits_of
from ..rules import Problem, errors_in, survey
from .memory import Memories, Memory, Thread
from .scope import ENTERED, Spend

_REMOVAL = {"role": "system", "content": [blocks.tool_change("tool_removal", ADVISOR)]}


class ReplayNeeded(Exception):
    """The server's thread cannot be changed as it must be, so the whole history is needed."""


@frozen
class Policy:
    advisor: Advisor | None
    budget: Budget
    repair: bool
    platform: str | None

    @property
    def limited(self) -> bool:
        return self.budget.max_calls is not None or self.budget.max_cost is not None


@define
class Outgoing:
    request: Request
    memory: Memory
    cursor: Cursor
    advisor: Block | None
    unedited: list[blocks.Message] | None = None
    """The history before any repair, where the framework may not know of the advisor."""

    scopes: tuple[Spend, ...] = Factory(ENTERED.get)

    @property
    def charged(self) -> list[Spend]:
        return list({id(spend): spend for spend in (self.memory.spend, *self.scopes)}.values())

    @property
    def allowance(self) -> int:
        """The consultations that this request may bring."""
        live = self.advisor if not self.cursor.advisor_removed else None
        return max(0, (field(live, "max_uses") or 0) - self.cursor.used)


def govern(request: Request, policy: Policy, memories: Memories, memory: Memory | None) -> Outgoing:
    if field(request, "thread", "type") == "continue":
        return _continue_thread(request, policy, memories)
    declares = isinstance(request.get("tools"), list) and _advisor_of(request) is not None
    request = _with_advisor(request, policy.advisor)
    problems, cursor = _examine(request, policy)
    advice = cursor.advice_ids
    memory = memory or memories.recall(request, shows_advisor=cursor.has_advisor_blocks)
    if memory.hidden and not cursor.has_advisor_blocks:
        request = {**request, "messages": memory.hidden.restore(request["messages"])}
        problems, cursor = _examine(request, policy)
    if problems and not policy.repair:
        raise RepairError(f"The API would refuse this request. {problems[0]}")
    original = request
    if policy.repair and (problems or memory.left_out or memory.text_first):
        request = _mend(_cured(request, memory), original, policy, memory)
        cursor = Cursor.after(request["messages"])
    out = Outgoing(request, memory, cursor, _advisor_of(request))
    out.unedited = original["messages"] if policy.advisor and not declares else None
    for spend in out.charged:
        if unseen := set(advice) - spend.advice_ids:
            by_cost = policy.budget.max_cost is not None
            size = sum(map(trimming.rough_tokens, original["messages"])) if by_cost else 0
            spend.ledger.add_earlier(len(unseen), out.advisor, size)
            spend.advice_ids |= unseen
    if policy.limited:
        _hold_budget(out, policy)
    if memory.drop_block:
        out.request = _dropping_blocks(out.request)
    return out


def _advisor_of(request: Request) -> Block | None:
    return next(filter(is_advisor_tool, request.get("tools") or ()), None)


def _with_betas(request: Request, *betas: str) -> Request:
    return {**request, "betas": list(dict.fromkeys([*request["betas"], *betas]))}


def _with_advisor(request: Request, advisor: Advisor | None) -> Request:
    tools = request.get("tools") or []
    if advisor and isinstance(tools, list):
        others = [tool for tool in tools if not is_advisor_tool(tool)]
        request = {**request, "tools": [*others, advisor.to_tool()]}
    declared = isinstance(tools, list) and _advisor_of(request)
    return _with_betas(request, blocks.ADVISOR_BETA) if declared else request


def _examine(request: Request, policy: Policy) -> tuple[list[Problem], Cursor]:
    problems, scan = survey(request, policy.platform)
    if policy.budget.keep_history:
        problems = [problem for problem in problems if problem.rule != "sticky-history"]
    rules = {problem.rule: problem for problem in problems}
    if "advisor-pair" in rules and "platform" not in rules:
        raise ConfigError(str(rules["advisor-pair"]))
    repairs.refuse_unmendable(problems)
    return problems, Cursor.after(scan.outline() if scan else ())


def _can_drop_blocks(request: Request) -> bool:
    executor = traits_of(request)
    thinking_on = field(request, "thinking", "type") in ("adaptive", "enabled")
    return executor.known and executor.binds and thinking_on


def _dropping_blocks(request: Request) -> Request:
    if not _can_drop_blocks(request):
        return request
    thinking = {**request["thinking"], "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return _with_betas({**request, "thinking": thinking}, blocks.BINDING_BETA)


def _mend(edited: Request, original: Request, policy: Policy, memory: Memory) -> Request:
    """Finish the edits and repair what is left.

    The same edits will recur on every request. Leaving out all thinking after them each time would
    lose the newer thinking too, which is valid, so the server is asked to choose where it can be.
    """
    bound = traits_of(edited).binds and not _can_drop_blocks(edited)
    if edited is not original:
        messages = edited["messages"]
        if bound and edited.get("tools") != original.get("tools"):
            messages = edits.leave_out_thinking(messages)
        messages = edits.finish(original["messages"], messages, bound=bound, merged=True)
        if repairs.is_prefill(messages) > repairs.is_prefill(original["messages"]):
            messages.append(user_message(prompts.CONTINUE))
        edited = {**edited, "messages": messages}
    if _examine(edited, policy)[0]:
        mended = repairs.mend(_dropping_blocks(edited), None, policy.platform, bound=bound)
        for change in mended.changes:
            log.warning("Repaired %s: %s [%s]", change.path, change.message, change.rule)
        edited = mended.request
    memory.drop_block |= any(
        edited.get(name) != original.get(name) for name in ("messages", "tools")
    )
    return edited


def _cured(request: Request, memory: Memory) -> Request:
    messages = request["messages"]
    if gone := memory.left_out:
        messages = edits.leave_out_advisor(messages, gone)
        messages = edits.map_blocks(messages, lambda b, _: None if mark_of(b) in gone else b)
    if memory.text_first:
        messages = edits.text_before_calls(messages)
    return request if messages is request["messages"] else {**request, "messages": messages}


def learn(out: Outgoing, failure: cures.Failure) -> bool:
    """Remember the cure for a 400, and say whether there is one that has not been tried."""
    memory, messages = out.memory, out.request["messages"]
    cure = cures.cure_for(failure)
    if cure and field(out.request, "thread", "type") == "continue":
        raise ReplayNeeded("the thread's history needs a repair")
    if cure is cures.BOUND_THINKING and _can_drop_blocks(out.request) and not memory.drop_block:
        memory.drop_block = True
    elif cure:
        cured = cure.edit(messages)
        if cured == messages:
            return False
        before, after = (set(map(mark_of, all_blocks(each))) for each in (messages, cured))
        memory.left_out |= {mark for mark in before - after if mark}
        memory.text_first |= cure is cures.TEXT_AFTER_CALL
    elif memory.is_off and not memory.distrust and failure.says(f"{cures.REFUSED_SYSTEM}|advisor"):
        memory.distrust = True
    else:
        return False
    log.warning("Retrying after a 400: %s", cure.description if cure else "Dropping the advisor.")
    return True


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
    return bool(cursor.open_calls) or (cursor.role == "assistant" and cursor.resumes)


def _offer(out: Outgoing, policy: Policy, max_uses: int | None, *, may_lower: bool) -> int | None:
    cursor, memory, executor = out.cursor, out.memory, traits_of(out.request)
    calls_left, left = _left(out, policy.budget)
    declared = memory.declared_uses or max_uses
    if _is_mid_turn(cursor) and budget.fits(declared, cursor.used, calls_left):
        return declared
    waits = budget.may_wait(policy.budget, declared, cursor.used, appends=executor.system_messages)
    pinned = cursor.role == "assistant" and cursor.resumes and memory.declared_uses is not None
    may_lower = may_lower and not executor.binds and not pinned
    return budget.offer(max_uses, cursor.used, left, may_lower=may_lower, may_wait=waits)


def _hold_budget(out: Outgoing, policy: Policy) -> None:
    memory, cursor, tool = out.memory, out.cursor, out.advisor
    if any(map(is_advisor_tool, cursor.inline_tools.values())):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    if tool is None or cursor.advisor_removed:
        return
    executor, advisor = traits_of(out.request), Advisor.from_tool(tool)
    budget.check_budget(policy.budget, advisor, executor, out.request)
    stays_off = memory.is_off and (executor.binds or memory.distrust or _is_mid_turn(cursor))
    full = policy.budget.max_uses(advisor)
    uses = OFF if stays_off else _offer(out, policy, full, may_lower=True)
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
            out.request = _with_betas({**request, "messages": messages}, blocks.TOOL_CHANGES_BETA)
            out.request = _not_choosing_advisor(out.request, alone=len(request["tools"]) == 1)
            out.cursor.see(_REMOVAL)
            out.cursor.role = messages[-1]["role"]
            return
        memory.distrust = True
    memory.distrust |= bool(out.cursor.advisor_calls)
    if policy.budget.keep_history and not memory.distrust:
        tools = [tool for tool in request["tools"] if not is_advisor_tool(tool)]
        dropped = repairs.with_tools(request, tools)
    else:
        dropped = repairs.drop_advisor(request)
    out.request, out.advisor = _mend(dropped, request, policy, memory), None
    out.cursor = Cursor.after(out.request["messages"])


def _not_choosing_advisor(request: Request, *, alone: bool) -> Request:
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


def _continue_thread(request: Request, policy: Policy, memories: Memories) -> Outgoing:
    previous = str(field(request, "thread", "previous_message_id"))
    memory = memories.get(previous) or Memory()
    thread = memory.thread
    if thread is None or thread.response_id != previous:
        if policy.limited:
            raise ReplayNeeded("the budget cannot be held on a thread whose history is unknown")
        thread = Thread(previous, Cursor(), None, [blocks.ADVISOR_BETA] if policy.advisor else [])
        problems = errors_in(request, policy.platform)
    else:
        problems = _problems_after(thread.cursor, request, policy)
    if problems := [problem for problem in problems if problem.rule != "missing-beta"]:
        if not policy.repair:
            raise RepairError(f"The API would refuse this request. {problems[0]}")
        raise ReplayNeeded(f"the history needs a repair ({problems[0]})")
    cursor = thread.cursor.copy()
    for message in request["messages"]:
        cursor.see(message)
    request = _with_betas(request, *thread.betas)
    out = Outgoing(request, memory, cursor, thread.advisor)
    if memory.is_off:
        out.request = _not_choosing_advisor(out.request, alone=False)
    if policy.limited and thread.advisor and not cursor.advisor_removed:
        declared = thread.advisor.get("max_uses")
        if memory.is_off or _offer(out, policy, declared, may_lower=False) != declared:
            raise ReplayNeeded("the budget needs a change to the thread's advisor")
    if memory.drop_block:
        out.request = _dropping_blocks(out.request)
    return out


def _problems_after(cursor: Cursor, request: Request, policy: Policy) -> list[Problem]:
    """Judge the new messages behind a stand-in for the calls that the thread has left open."""
    problems = errors_in(request, policy.platform)
    if problems or not request["messages"]:
        return problems
    calls = [*cursor.open_calls.values(), *cursor.owed.values()] or [blocks.text_block("…")]
    held = [user_message("…"), {"role": "assistant", "content": calls}]
    waived = ("unknown-reference", "system-placement")
    return [p for p in errors_in([*held, *request["messages"]]) if p.rule not in waived]
