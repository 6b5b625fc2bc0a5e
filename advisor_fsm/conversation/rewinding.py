"""Taking back the host's last input: held text, this round's results, a compaction or a message."""

from typing import Any

from attrs import evolve

from ..history.messages import History, Note
from ..machine import tables
from ..machine.tables import Outcome
from ..wire.blocks import blocks_of, starts_turn, user_message
from ..wire.frozen import freeze, thaw
from .facts import Facts

_STAYS = {tables.READY: Outcome.ANSWER_DUE, tables.PAUSED: Outcome.PAUSE}


def can_rewind(facts: Facts) -> bool:
    is_waiting = bool(facts.held or facts.results or facts.compaction)
    return is_waiting or _last_input(facts.history) is not None


def rewind(facts: Facts) -> Any:
    index = _last_input(facts.history)
    taken: Any
    # Straight after a failure, the input to take back is the one that was sent.
    if facts.compaction and (facts.has_just_failed or not facts.held):
        facts.move("rewind", facts.ending())
        taken, facts.compaction = facts.compaction.get("instructions"), None
        facts.record("Took back the request for a summary.")
    elif facts.held and not (facts.has_just_failed and index is not None):
        outcome = _STAYS.get(facts.state, Outcome.TOOLS_OWED)
        is_over = facts.stage == "over" and not facts.compaction
        outcome = facts.ending(held=facts.held[1:]) if is_over else outcome
        facts.move("rewind", outcome)
        taken = facts.held.pop()["content"]
        facts.record("Took back input that was held.")
    elif facts.results:
        facts.move("rewind", Outcome.TOOLS_OWED)
        taken, facts.results = list(facts.results.values()), {}
        facts.transcript.append(freeze(user_message(taken)))
        facts.record("Took back the results of this round.")
    else:
        assert index is not None
        taken = _take_back_message(facts, index)
    # A turn that is opened again gets back the advisor that it had.
    if facts.advisor_state is tables.OFF and facts.decide(state=tables.ON).state is tables.DUE_OFF:
        facts.move_advisor(tables.ON)
    facts.move_advisor()
    return thaw(taken)


def _take_back_message(facts: Facts, index: int) -> Any:
    messages, history = facts.history.messages, History()
    kept, taken = messages[:index], messages[index]["content"]
    results = [block for block in blocks_of(messages[index]) if block["type"] == "tool_result"]
    if results and starts_turn(messages[index]):
        # An adopted message may hold results and then text, which is the later input.
        kept.append(user_message(results))
        taken = taken[len(results) :]
    elif results:
        while kept and kept[-1]["role"] == "user":
            taken = [*kept.pop()["content"], *taken]
    history.replace(kept)
    if history.cursor.owed:
        outcome = Outcome.TOOLS_OWED
    elif history.cursor.open_calls or _last_input(history) == len(kept) - 1:
        outcome = Outcome.ANSWER_DUE
    else:
        outcome = facts.ending()

    facts.move("rewind", outcome)
    facts.history, facts.plan = history, None
    facts.cut = facts.cut and evolve(facts.cut, start=min(facts.cut.start, len(kept)))
    facts.stop_reason = "tool_use" if history.cursor.owed else None
    facts.record(f"Took back the last input, and {len(messages) - index - 1} message(s) after it.")
    return taken


def _last_input(history: History) -> int | None:
    """The index of the newest message that the host supplied."""
    for index in reversed(range(len(history.messages))):
        message = history.messages[index]
        if message["role"] == "user" and not isinstance(message, Note):
            return index
    return None
