"""Repairs and cures that must recur on every request of a conversation."""

from .. import prompts
from ..errors import ConfigError
from ..history import edits
from ..history.messages import Cursor
from ..machine.events import log
from ..rules import cures
from ..rules import repair as repairs
from ..rules import steps as remedies
from ..rules.catalog import Problem
from ..rules.check import survey
from ..wire import blocks
from ..wire.blocks import Request, all_blocks, field, mark_of, user_message
from ..wire.models import traits_of
from .memory import Memory
from .outgoing import Outgoing, Policy, ReplayNeeded, with_betas


def examine(request: Request, policy: Policy) -> tuple[list[Problem], Cursor]:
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


def dropping_blocks(request: Request) -> Request:
    if not _can_drop_blocks(request):
        return request
    thinking = {**request["thinking"], "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return with_betas({**request, "thinking": thinking}, blocks.BINDING_BETA)


def mend(edited: Request, original: Request, policy: Policy, memory: Memory) -> Request:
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
        if remedies.is_prefill(messages) > remedies.is_prefill(original["messages"]):
            messages.append(user_message(prompts.CONTINUE))
        edited = {**edited, "messages": messages}
    if examine(edited, policy)[0]:
        mended = repairs.mend(dropping_blocks(edited), None, policy.platform, bound=bound)
        for change in mended.changes:
            log.warning("Repaired %s: %s [%s]", change.path, change.message, change.rule)
        edited = mended.request
    memory.drop_block |= any(
        edited.get(name) != original.get(name) for name in ("messages", "tools")
    )
    return edited


def with_cures(request: Request, memory: Memory) -> Request:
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
