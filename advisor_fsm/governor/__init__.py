"""Making someone else's request safe and within budget, the same way for the same history."""

from ..errors import RepairError
from ..history import trimming
from ..history.messages import Cursor
from ..rules.catalog import Problem
from ..rules.check import errors_in
from ..wire import blocks
from ..wire.advisor import Advisor
from ..wire.blocks import Request, advisor_in, field, is_advisor_tool, user_message
from .ceiling import hold_budget, not_choosing_advisor, offer
from .memory import Memories, Memory, Thread
from .mending import dropping_blocks, examine, mend, with_cures
from .outgoing import Outgoing, Policy, ReplayNeeded, with_betas


def govern(request: Request, policy: Policy, memories: Memories, memory: Memory | None) -> Outgoing:
    if field(request, "thread", "type") == "continue":
        return _continue_thread(request, policy, memories)
    declares = (
        isinstance(request.get("tools"), list) and advisor_in(request.get("tools")) is not None
    )
    request = _with_advisor(request, policy.advisor)
    problems, cursor = examine(request, policy)
    advice = cursor.advice_ids
    memory = memory or memories.recall(request, shows_advisor=cursor.has_advisor_blocks)
    if memory.hidden and not cursor.has_advisor_blocks:
        request = {**request, "messages": memory.hidden.restore(request["messages"])}
        problems, cursor = examine(request, policy)
    _refuse_unless_repairing(problems, policy)
    original = request
    if policy.repair and (problems or memory.left_out or memory.text_first):
        request = mend(with_cures(request, memory), original, policy, memory)
        cursor = Cursor.after(request["messages"])
    out = Outgoing(request, memory, cursor, advisor_in(request.get("tools")))
    out.unedited = original["messages"] if policy.advisor and not declares else None
    for spend in out.charged:
        if unseen := set(advice) - spend.advice_ids:
            by_cost = policy.budget.max_cost is not None
            size = sum(map(trimming.rough_tokens, original["messages"])) if by_cost else 0
            spend.ledger.add_earlier(len(unseen), out.advisor, size)
            spend.advice_ids |= unseen
    if policy.limited:
        hold_budget(out, policy)
    if memory.drop_block:
        out.request = dropping_blocks(out.request)
    return out


def _refuse_unless_repairing(problems: list[Problem], policy: Policy) -> None:
    if problems and not policy.repair:
        raise RepairError(f"The API would refuse this request. {problems[0]}")


def _with_advisor(request: Request, advisor: Advisor | None) -> Request:
    tools = request.get("tools") or []
    if advisor and isinstance(tools, list):
        others = [tool for tool in tools if not is_advisor_tool(tool)]
        request = {**request, "tools": [*others, advisor.to_tool()]}
    declared = isinstance(tools, list) and advisor_in(request.get("tools"))
    return with_betas(request, blocks.ADVISOR_BETA) if declared else request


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
        _refuse_unless_repairing(problems, policy)
        raise ReplayNeeded(f"the history needs a repair ({problems[0]})")
    cursor = thread.cursor.copy()
    for message in request["messages"]:
        cursor.see(message)
    request = with_betas(request, *thread.betas)
    out = Outgoing(request, memory, cursor, thread.advisor)
    if memory.is_off:
        out.request = not_choosing_advisor(out.request, alone=False)
    if policy.limited and thread.advisor and not cursor.advisor_removed:
        declared = thread.advisor.get("max_uses")
        if memory.is_off or offer(out, policy, declared, may_lower=False) != declared:
            raise ReplayNeeded("the budget needs a change to the thread's advisor")
    if memory.drop_block:
        out.request = dropping_blocks(out.request)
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
