"""Shortening the history: taking back the host's input at its end, or cutting its beginning."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from .. import errors, prompts
from ..history import History, Note, cuts
from ..machine import Due, Outcome, tables
from ..wire import Message, values
from ..wire.blocks import blocks_of, starts_turn, user_message
from .data import ConversationData, Cut


def has_input(data: ConversationData) -> bool:
    """Whether there is anything of the host's to take back."""
    is_waiting = bool(data.pending.held or data.hosts_results() or data.pending.compaction)
    return is_waiting or _last_input(data.sent.history) is not None


def take_back(data: ConversationData, turns: int | None) -> Any:
    """Take back so many whole `turns`, or else the last input, and return it."""
    taken = _take_back_last(data) if turns is None else _take_back_turns(data, turns)
    # A turn that is opened again gets back the advisor that it had.
    is_needed = data.decide(data.position.stage, reserved=False).outcome is Outcome.NEEDED
    if is_needed and data.position.advisor_state is tables.OFF:
        data.position.move_advisor(Outcome.WANTED)
    data.move_advisor()
    return values.thaw(taken)


def _take_back_last(data: ConversationData) -> Any:
    pending, index = data.pending, _last_input(data.sent.history)
    # Straight after a failure, the input to take back is the one that was sent.
    has_failed = data.position.last_move == "fail"
    if (compaction := pending.compaction) and (has_failed or not pending.held):
        data.move("rewind", data.ending())
        pending.set_compaction(None)
        data.journal.log("Took back the request for a summary.")
        return compaction.get("instructions")
    if pending.held and not (has_failed and index is not None):
        return _take_back_held(data, 1)
    if results := data.hosts_results():
        data.move("rewind", Outcome.TOOLS_OWED)
        _take_back_results(data)
        data.journal.log("Took back the results of this round.")
        return results
    assert index is not None
    return _take_back_message(data, index, 0)


def _take_back_turns(data: ConversationData, turns: int) -> Any:
    """Take back whole turns. Each user input begins one, and those that are held are the newest."""
    if type(turns) is not int or turns < 1:
        raise errors.InvalidInput("turns must be a whole number of 1 or more.")
    if turns <= (held := len(data.pending.held)):
        return _take_back_held(data, turns)
    messages = data.sent.history.messages
    starts = list(islice((i for i in _inputs(messages) if starts_turn(messages[i])), turns - held))
    if len(starts) + held < turns:
        raise errors.InvalidInput(f"The history has only {len(starts) + held} turn(s).")
    return _take_back_message(data, starts[-1], held)


def _take_back_held(data: ConversationData, count: int) -> Any:
    owes, is_paused = (data.position.state is s for s in (tables.TOOL_USE_PENDING, tables.PAUSED))
    outcome = tables.outcome_in_turn(owes_results=owes, is_paused=is_paused)
    data.move("rewind", data.ending(taken_back=count) if data.due is Due.NEW_TURN else outcome)
    data.journal.log("Took back input that was held.")
    return data.pending.take_held(-count)[0]["content"]


def _take_back_results(data: ConversationData) -> None:
    if results := data.pending.take_results():
        data.journal.add(values.freeze(user_message(list(results.values()))))


def _take_back_message(data: ConversationData, index: int, held: int) -> Any:
    """Take back the message at `index` with all after it, and so many `held` inputs."""
    messages = data.sent.history.messages
    kept, taken = messages[:index], messages[index]["content"]
    results = [block for block in blocks_of(messages[index]) if block["type"] == "tool_result"]
    if results and starts_turn(messages[index]):
        # An adopted message may hold results and then text, which is the later input.
        kept.append(user_message(results))
        taken = taken[len(results) :]
    elif results:
        while kept and kept[-1]["role"] == "user":
            taken = [*kept.pop()["content"], *taken]
    history = History.of(kept)
    if owed := history.cursor.owed:
        # The advisor is asked again, since its advice went by the results that are taken back.
        taken = [each for each in taken if not data.client_advisor.owns(owed[each["tool_use_id"]])]
    goes_on = owed or history.cursor.open_calls or _last_input(history) == len(kept) - 1
    outcome = tables.outcome_in_turn(owes_results=bool(owed and taken))

    data.move("rewind", outcome if goes_on else data.ending(taken_back=held))
    _take_back_results(data)
    if held:
        data.pending.take_held()
    data.pending.set_compaction(None)
    data.pending.follow_edit(messages, kept)
    data.sent.replace_history(history)
    data.sent.note_stop("tool_use" if owed else None)
    data.sent.scale_context(messages)
    later = len(messages) - index - 1
    data.journal.log(f"Took back an input, and {later} message(s) after it.", "abandoned")
    return taken


def _inputs(messages: list[Message]) -> Iterator[int]:
    """Yield the indexes of the messages that the host supplied, newest first."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user" and not isinstance(messages[index], Note):
            yield index


def _last_input(history: History) -> int | None:
    return next(_inputs(history.messages), None)


def cut_when_possible(data: ConversationData, cut: Cut | None) -> None:
    """Make the move of a trim or a summary. The `cut` waits while a turn needs the history."""
    data.change()
    if cut and (data.position.stage == "in flight" or data.is_under_way):
        data.pending.set_cut(cut)
    elif cut:
        apply_cut(data, cut)
        data.move_advisor()


def apply_cut(data: ConversationData, cut: Cut) -> None:
    """Cut the history at the last place before `cut.start` from which it stands on its own."""
    data.pending.set_cut(None)
    messages = data.sent.history.messages
    points = cuts.cut_points(messages)
    is_answered = data.position.stage == "over" and data.sent.history.cursor.role == "assistant"
    if cut.summary and is_answered:
        points.append(len(messages))
    start = max((point for point in points if point <= cut.start), default=0)
    kept = cuts.cut(messages, start)
    if cut.summary:
        data.journal.add(summary := Note(user_message(prompts.SUMMARY_LABEL + cut.summary)))
        kept = [summary, *(each for each in kept if not _is_replaced(each, messages[start:]))]
    done = "Summarised" if cut.summary else "Trimmed"
    data.edit(lambda _: kept, f"{done} the history before message {start}.")
    data.sent.scale_context(messages)


def _is_replaced(message: Message, rest: list[Message]) -> bool:
    """Whether this is an earlier summary, or a compaction block that was only carried over."""
    if message["role"] == "assistant":
        return [b["type"] for b in blocks_of(message)] == ["compaction"] and message not in rest
    return cuts.is_summary(message) and isinstance(message, Note)
