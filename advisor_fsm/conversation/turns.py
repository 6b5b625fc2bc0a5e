"""What the host's input does to a conversation's facts."""

from typing import Any

from attrs import evolve

from .. import prompts
from ..history import edits, trimming
from ..history.messages import Note
from ..wire.blocks import Block, Message, blocks_of, error_result, starts_turn, user_message
from ..wire.frozen import FrozenDict, FrozenList, freeze, thaw
from .facts import Facts


def hold(facts: Facts, message: Message) -> None:
    """Take user input, and pass it on at once if a request may carry it."""
    facts.transcript.append(message)
    facts.held.append(message)
    facts.failed = False
    if not (facts.flight or facts.mid_turn or facts.history.cursor.owed):
        facts.release()


def add_result(facts: Facts, result: Block) -> None:
    facts.results[result["tool_use_id"]] = result
    if len(facts.results) == len(facts.history.cursor.owed):
        close_round(facts)


def close_round(facts: Facts) -> None:
    """Append the results in the order of their calls, with an error for each that is missing."""
    results = facts.results
    content = FrozenList(
        [
            results.get(call_id) or FrozenDict(error_result(call_id, prompts.INTERRUPTED))
            for call_id in facts.history.cursor.owed
        ]
    )
    message = (FrozenDict if results else Note)(role="user", content=content)
    facts.transcript.append(message)
    facts.history.append(message)
    results.clear()


def leave_out_open_calls(facts: Facts, why: str) -> None:
    if calls := facts.history.cursor.open_calls:
        facts.edit(edits.leave_out_open_calls, f"Left out {len(calls)} open call(s). {why}")


def end_turn(facts: Facts, why: str) -> None:
    facts.turn = "over"
    leave_out_open_calls(facts, why)


def last_input(facts: Facts) -> int | None:
    """The index of the newest message that the host supplied."""
    messages = facts.history.messages
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user" and not isinstance(messages[index], Note):
            return index
    return None


def can_rewind(facts: Facts) -> bool:
    return bool(facts.held or facts.results) or last_input(facts) is not None


def rewind(facts: Facts) -> Any:
    failed, facts.failed = facts.failed, False
    if facts.held and not (failed and last_input(facts) is not None):
        facts.record("Took back input that was held.")
        return thaw(facts.held.pop()["content"])
    if facts.results:
        results, facts.results = list(facts.results.values()), {}
        facts.transcript.append(freeze(user_message(results)))
        facts.record("Took back the results of this round.")
        return thaw(results)
    index, messages = last_input(facts), facts.history.messages
    assert index is not None
    kept, taken = messages[:index], messages[index]["content"]
    results = [block for block in blocks_of(messages[index]) if block["type"] == "tool_result"]
    if results and starts_turn(messages[index]):
        # An adopted message may hold results and then text, which is the later input.
        kept.append(user_message(results))
        taken = taken[len(results) :]
    elif results:
        while kept and kept[-1]["role"] == "user":
            taken = [*kept.pop()["content"], *taken]
    facts.history.replace(kept)
    if facts.cut:
        facts.cut = evolve(facts.cut, start=min(facts.cut.start, len(kept)))
    facts.record(f"Took back the last input, and {len(messages) - index - 1} message(s) after it.")
    unanswered = last_input(facts) == len(kept) - 1
    cursor = facts.history.cursor
    facts.turn = "open" if unanswered or cursor.owed or cursor.open_calls else "over"
    facts.stop_reason = "tool_use" if cursor.owed else None
    return thaw(taken)


def apply_cut(facts: Facts) -> None:
    cut, facts.cut = facts.cut, None
    if cut is None:
        return
    messages, summary = facts.history.messages, None
    points = trimming.cut_points(messages)
    if cut.summary is not None:
        summary = Note(user_message(prompts.SUMMARY_LABEL + cut.summary))
        facts.transcript.append(summary)
        if facts.turn == "over" and facts.history.cursor.role == "assistant":
            points.append(len(messages))
    start = max((point for point in points if point <= cut.start), default=0)
    reason = f"{'Summarised' if summary else 'Trimmed'} the history before message {start}."
    kept = trimming.cut(messages, start)
    if summary:
        kept = [summary, *(message for message in kept if not _is_summary(message))]
    facts.edit(lambda _: kept, reason)


def _is_summary(message: Message) -> bool:
    return isinstance(message, Note) and str(message["content"]).startswith(prompts.SUMMARY_LABEL)


def text_of(facts: Facts) -> str:
    pieces: list[str] = []
    for message in () if facts.results else reversed(facts.history.messages):
        if message["role"] == "assistant":
            texts = [block["text"] for block in blocks_of(message) if block["type"] == "text"]
            pieces += [text for text in texts[::-1] if not text.startswith(prompts.ADVICE_LABEL)]
        elif message["role"] == "user" and not isinstance(message, Note):
            break
    return "".join(reversed(pieces))
