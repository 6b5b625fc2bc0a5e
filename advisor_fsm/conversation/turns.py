"""What the host's input does to a conversation's facts."""

from .. import prompts
from ..history import trimming
from ..history.messages import Note
from ..machine import tables
from ..machine.tables import Outcome
from ..wire.blocks import Block, Message, blocks_of, error_result, user_message
from ..wire.frozen import FrozenDict, FrozenList, freeze
from .facts import Facts


def add_input(facts: Facts, move: str, message: Message) -> None:
    """Take user input, and pass it on at once if a request may carry it."""
    facts.move(move, Outcome.INPUT)
    facts.transcript.append(message)
    facts.held.append(message)
    must_wait = facts.is_under_way or facts.compaction or facts.history.cursor.owed
    if facts.state is tables.READY and not must_wait:
        facts.release()
        facts.move_advisor()


def add_result(facts: Facts, result: Block) -> None:
    owed_by_host = len(facts.history.cursor.owed) - len(facts.results)
    if facts.is_client_side:
        owed_by_host -= len(facts.consultations_due())
    facts.move("add_tool_result", Outcome.ANSWER_DUE if owed_by_host == 1 else Outcome.TOOLS_OWED)
    keep_result(facts, result)


def keep_result(facts: Facts, result: Block) -> None:
    facts.results[result["tool_use_id"]] = freeze(result)
    if len(facts.results) == len(facts.history.cursor.owed):
        _append_results(facts, is_hosts=not facts.is_client_side or bool(facts.hosts_results()))


def results_in_order(facts: Facts) -> list[Block]:
    """In the order of their calls, but the advisor's last, where its next prompt expects them."""
    owed, results = facts.history.cursor.owed, facts.results
    ids = sorted(owed, key=lambda id: facts.is_advisors(owed[id])) if facts.is_client_side else owed
    return [results[id] for id in ids if id in results]


def close_round(facts: Facts) -> None:
    """Append the results, with an error for each that is missing."""
    is_hosts = bool(facts.hosts_results())
    for call_id in facts.history.cursor.owed.keys() - facts.results.keys():
        facts.results[call_id] = _interrupted(call_id)
    _append_results(facts, is_hosts=is_hosts)


def _append_results(facts: Facts, *, is_hosts: bool) -> None:
    message = (FrozenDict if is_hosts else Note)(
        role="user", content=FrozenList(results_in_order(facts))
    )
    facts.transcript.append(message)
    facts.history.append(message)
    facts.results.clear()


def _interrupted(call_id: str) -> Block:
    return FrozenDict(error_result(call_id, prompts.INTERRUPTED))


def apply_cut(facts: Facts) -> None:
    cut, facts.cut = facts.cut, None
    if cut is None:
        return
    messages, summary = facts.history.messages, None
    points = trimming.cut_points(messages)
    if cut.summary is not None:
        summary = Note(user_message(prompts.SUMMARY_LABEL + cut.summary))
        facts.transcript.append(summary)
        if facts.stage == "over" and facts.history.cursor.role == "assistant":
            points.append(len(messages))
    start = max((point for point in points if point <= cut.start), default=0)
    reason = f"{'Summarised' if summary else 'Trimmed'} the history before message {start}."
    kept = trimming.cut(messages, start)
    if summary:
        kept = [
            summary,
            *(message for message in kept if not _is_replaced(message, messages[start:])),
        ]
    facts.edit(lambda _: kept, reason)
    facts.scale_context(messages)


def _is_replaced(message: Message, rest: list[Message]) -> bool:
    """Whether this is an earlier summary, or a compaction block that was only carried over."""
    if message["role"] == "assistant":
        return [b["type"] for b in blocks_of(message)] == ["compaction"] and message not in rest
    return trimming.is_summary(message) and isinstance(message, Note)


def text_of(facts: Facts) -> str:
    pieces: list[str] = []
    for message in () if facts.hosts_results() else reversed(facts.history.messages):
        if message["role"] == "assistant":
            texts = [block["text"] for block in blocks_of(message) if block["type"] == "text"]
            pieces += [text for text in texts[::-1] if not text.startswith(prompts.ADVICE_LABEL)]
        elif message["role"] == "user" and not isinstance(message, Note):
            break
    return "".join(reversed(pieces))
