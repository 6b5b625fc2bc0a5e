"""Server-held threads. A request that continues one carries only its new messages.

The server keeps the history, the tools and some parameters as the thread's first request had them.
So a later one is sent with those, or else the host is asked to start a new thread.
"""

from typing import Any

from attrs import evolve, frozen

from ..errors import ReplayNeeded
from ..history.cursor import Cursor
from ..rules.catalog import Problem, Tag, tagged
from ..rules.check import errors_in
from ..spend.accounts import Claim
from ..wire import blocks, values
from ..wire.blocks import Block, Message, Request, field, user_message
from ..wire.storage import stored
from .draft import Draft, Policy
from .identify import Lineage, Match, Retry
from .records import Record, Records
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

    @classmethod
    def after(cls, draft: Draft, record: Record, content: list[Block]) -> "Thread":
        cursor = draft.cursor.copy().see({"role": "assistant", "content": content})
        reply = {"role": "assistant", "content": [*draft.begun, *content]}
        betas = [beta for beta in draft.request["betas"] if beta in blocks.BETAS]
        edited = {name: (draft.asked.get(name), draft.request.get(name)) for name in _EDITED}
        return cls(record, reply, cursor, draft.advisor, betas, edited)


def thread_key(response_id: object) -> bytes:
    return digest("thread", str(response_id))


def key_continued_by(request: Request) -> bytes:
    return thread_key(field(request, "thread", "previous_message_id"))


def identify(
    asked: Request, policy: Policy, claim: Claim, records: Records, retry: Retry | None
) -> Draft:
    with records.store.reading():
        thread: Thread | None = records.store.get(key_continued_by(asked))
    if thread is None and policy.limits.is_limited:
        raise ReplayNeeded("the budget cannot be held on a thread whose history is unknown")
    problems = errors_in(asked, policy.platform)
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
        return Draft(policy, claim, lineage, asked, request, Cursor(), lineage.inherited.edits, [])
    rounds = Rounds([thread.reply, *asked["messages"]])
    with records.store.opened():
        lineage = Lineage.of(
            records, rounds, policy.name or thread.record.name, Match.certain(thread.record, 0)
        )
        lineage.take_up_retry(retry)
    same = {name: sent for name, (own, sent) in thread.edited.items() if asked.get(name) == own}
    request = blocks.with_betas(blocks.without(asked, *same) | values.given(same), *thread.betas)
    cursor, edits = thread.cursor.copy().see(*asked["messages"]), lineage.inherited.edits
    return Draft(
        policy, claim, lineage, asked, request, cursor, edits, rounds[-1].content, thread.advisor
    )


def _problems_after(thread: Thread, request: Request) -> list[Problem]:
    """Judge the last reply and the new messages, behind a stand-in for the rest of the thread."""
    reply = thread.reply["content"]
    earlier = [call for call, _ in thread.cursor.open_calls.values() if call not in reply]
    held = [user_message("…"), {"role": "assistant", "content": [*earlier, *reply]}]
    whole = {"model": request.get("model"), "messages": [*held, *request["messages"]]}
    return [problem for problem in errors_in(whole) if problem.rule not in tagged(Tag.WHOLE)]
