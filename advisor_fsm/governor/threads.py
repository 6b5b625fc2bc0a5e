"""Server-held threads. A request that continues one carries only its new messages.

The server keeps the history, the tools and some parameters as the thread's first request had them.
So a later one is sent with those, or else the host is asked to start a new thread.
"""

from typing import Any

from attrs import evolve, frozen

from ..errors import ReplayNeeded
from ..history import Cursor
from ..rules import Problem, Tag, check, tagged
from ..wire import Block, Message, Request, Response, blocks, stored, values
from .identify import Lineage, Match, Retry
from .prepare import Draft, Policy
from .records import ENTRY_BYTES, Record, Records, bytes_of
from .rounds import Rounds, digest

_EDITED = ("tool_choice", "thinking")


@stored("record reply cursor advisor betas edited")
@frozen
class Thread:
    """A conversation that the server holds, as of one response."""

    record: Record
    reply: Message
    cursor: Cursor
    advisor: Block | None
    betas: list[str]
    edited: dict[str, tuple[Any, Any]]
    """For each parameter that the governor may edit, what the host asked for and what was sent."""


def remember(draft: Draft, record: Record, response: Response) -> None:
    """Move a thread on to this response, if the request is part of one."""
    if not (response.id and draft.request.get("thread")):
        return
    store = draft.lineage.records.store
    store.forget(_key_continued_by(draft.request))
    if draft.lineage.record or not draft.is_thread:
        cursor = draft.cursor.copy().see({"role": "assistant", "content": response.content})
        reply = {"role": "assistant", "content": [*draft.begun, *response.content]}
        betas = [beta for beta in draft.request["betas"] if beta in blocks.BETAS]
        edited = {name: (draft.asked.get(name), draft.request.get(name)) for name in _EDITED}
        thread = Thread(record, reply, cursor, draft.advisor, betas, edited)
        size = 2 * ENTRY_BYTES + bytes_of(reply)
        store.put(digest("thread", response.id), thread, record.inherited.account, size, ())


def _key_continued_by(request: Request) -> bytes:
    return digest("thread", str(blocks.field(request, "thread", "previous_message_id")))


def identify(asked: Request, policy: Policy, records: Records, retry: Retry | None) -> Draft:
    """Check a request that continues a thread, and find its conversation."""
    with records.store.reading():
        thread: Thread | None = records.store.get(_key_continued_by(asked))
    if thread is None and policy.limits.is_limited:
        raise ReplayNeeded("the budget cannot be held on a thread whose history is unknown")
    problems = check.errors_in(asked, policy.platform)
    if thread and not problems:
        problems = _problems_after(thread, asked)
    if problems := [problem for problem in problems if problem.rule != "missing-beta"]:
        policy.refuse_unless_repairing(problems)
        raise ReplayNeeded(f"the history needs a repair ({problems[0]})")
    if thread is None:
        with records.store.opened():
            lineage = Lineage.of(records, Rounds(asked["messages"]), policy.name, None)
        lineage.inherited = evolve(lineage.inherited, is_unknown=True)
        is_added = policy.advisor and policy.advise
        request = blocks.with_betas(asked, blocks.ADVISOR_BETA) if is_added else asked
        return Draft(policy, lineage, asked, request, Cursor(), begun=[])
    rounds = Rounds([thread.reply, *asked["messages"]])
    name = policy.name or thread.record.name
    with records.store.opened():
        lineage = Lineage.of(records, rounds, name, Match(thread.record, 0))
        lineage.take_up_retry(retry)
    same = {name: sent for name, (own, sent) in thread.edited.items() if asked.get(name) == own}
    request = blocks.with_betas(blocks.without(asked, *same) | values.given(same), *thread.betas)
    cursor = thread.cursor.copy().see(*asked["messages"])
    return Draft(policy, lineage, asked, request, cursor, advisor=thread.advisor)


def _problems_after(thread: Thread, request: Request) -> list[Problem]:
    """Judge the last reply and the new messages, behind a stand-in for the rest of the thread."""
    reply = thread.reply["content"]
    earlier = [call for call, _ in thread.cursor.open_calls.values() if call not in reply]
    held = [blocks.user_message("…"), {"role": "assistant", "content": [*earlier, *reply]}]
    whole = {"model": request.get("model"), "messages": [*held, *request["messages"]]}
    return [problem for problem in check.errors_in(whole) if problem.rule not in tagged(Tag.WHOLE)]
