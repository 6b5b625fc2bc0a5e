"""From the host's request to the one that is sent."""

from ..errors import BudgetError
from ..history import trimming
from ..history.cursor import Cursor
from ..history.voiding import without_void_choice
from ..rules.catalog import Problem
from ..rules.check import errors_in
from ..spend.scope import LOCK
from ..wire import blocks
from ..wire.blocks import Request, advisor_in, field, is_advisor_tool, user_message
from .memory import Memory, Thread
from .offering import hold_budget
from .outgoing import Outgoing, Policy, ReplayNeeded
from .recurring import with_insertions


def build(request: Request, policy: Policy, failed: Outgoing | None) -> Outgoing:
    is_thread = field(request, "thread", "type") == "continue"
    out = _continue_thread(request, policy) if is_thread else _with_history(request, policy, failed)
    if policy.limited and out.advisor:
        hold_budget(out, out.advisor)
    if out.edits.drop_block:
        out.request = out.dropping_blocks(out.request)
    return out


def _with_history(request: Request, policy: Policy, failed: Outgoing | None) -> Outgoing:
    tools, is_added = request.get("tools") or [], False
    if isinstance(tools, list):
        if policy.advisor:
            others = [tool for tool in tools if not is_advisor_tool(tool)]
            is_added = others == tools
            request = {**request, "tools": [*others, policy.advisor.to_tool()]}
        request = Cursor().with_betas(request)
    problems, cursor = policy.examine(request)
    if policy.limited and advisor_in(cursor.inline_tools.values()):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    advice, is_off = set(cursor.advice_ids), cursor.advisor_removed
    shows_advisor, memories = cursor.has_advisor_blocks, policy.memories
    with LOCK:
        memory = failed.memory if failed else memories.recall(request, shows_advisor=shows_advisor)
    edits, messages = (failed or memory).edits, request["messages"]
    hides = memory.hidden.by_message and not shows_advisor
    unedited = memory.hidden.restore(messages) if hides else messages
    inserted = [i for i in edits.inserted if i.message["role"] == "user" or not edits.distrust]
    if inserted or unedited is not messages:
        request = {**request, "messages": with_insertions(unedited, inserted)}
        request = Cursor().see(*(each.message for each in inserted)).with_betas(request)
        problems, cursor = policy.examine(request)
    policy.refuse_unless_repairing(problems)
    out = Outgoing(policy, memory, request, cursor, edits, unedited, is_added=is_added)
    if policy.repair and (problems or edits.left_out or edits.cures):
        out.edit(edits.cured(request))
    if failed and failed.cure:
        out.edit(failed.cure.mend(out.request))
    # Where the host has removed the advisor itself, there is nothing to hold.
    out.advisor = None if is_off else advisor_in(out.request.get("tools"))
    _count_earlier(out, advice)
    return out


def _count_earlier(out: Outgoing, advice: set[str]) -> None:
    """Charge the consultations that the history shows, and that were not seen to happen."""
    for spend in out.charged:
        if advice - spend.advice_ids:
            size = trimming.rough_size(out.request["messages"]) if out.policy.budget.max_cost else 0
            with LOCK:
                spend.ledger.add_earlier(len(advice - spend.advice_ids), out.advisor, size)
                spend.advice_ids |= advice


def _continue_thread(request: Request, policy: Policy) -> Outgoing:
    """The server holds the history and the tools, so this is sent as it is, or not at all."""
    previous = str(field(request, "thread", "previous_message_id"))
    memory = policy.memories.get(previous) or Memory()
    thread, problems = memory.thread, errors_in(request, policy.platform)
    if thread is None or thread.response_id != previous:
        if policy.limited:
            raise ReplayNeeded("the budget cannot be held on a thread whose history is unknown")
        thread = Thread(previous, Cursor(), policy.advisor.to_tool() if policy.advisor else None)
    elif not problems and request["messages"]:
        problems = _problems_after(thread.cursor, request)
    if problems := [problem for problem in problems if problem.rule != "missing-beta"]:
        policy.refuse_unless_repairing(problems)
        raise ReplayNeeded(f"the history needs a repair ({problems[0]})")
    cursor = thread.cursor.copy().see(*request["messages"])
    # A toolset has no name, and so stands for the thread's other tools.
    whole = cursor.with_betas({**request, "tools": [{}, *filter(None, [thread.advisor])]})
    request = blocks.without(without_void_choice(whole, cursor), "tools")
    return Outgoing(policy, memory, request, cursor, memory.edits, [], thread.advisor)


def _problems_after(cursor: Cursor, request: Request) -> list[Problem]:
    """Judge the new messages behind a stand-in for the calls that the thread has left open."""
    calls = [*(call.block for call in cursor.open_calls.values()), *cursor.owed.values()]
    held = [user_message("…"), {"role": "assistant", "content": calls or "…"}]
    waived = ("unknown-reference", "system-placement")
    return [p for p in errors_in([*held, *request["messages"]]) if p.rule not in waived]
