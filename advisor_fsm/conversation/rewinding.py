"""Taking back the host's input: held text, this round's results, a compaction, or whole turns."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from attrs import evolve

from ..errors import InvalidInput
from ..history.messages import History, Note
from ..machine import tables
from ..machine.events import TAKEN_BACK
from ..machine.tables import Outcome
from ..wire.blocks import Message, blocks_of, starts_turn, user_message
from ..wire.frozen import freeze, thaw
from .facts import Facts

_STAYS = {tables.READY: Outcome.ANSWER_DUE, tables.PAUSED: Outcome.PAUSE}


def can_rewind(facts: Facts) -> bool:
    is_waiting = bool(facts.held or facts.hosts_results() or facts.compaction)
    return is_waiting or _last_input(facts.history) is not None


def rewind(facts: Facts, turns: int | None) -> Any:
    taken = _take_back_last(facts) if turns is None else _take_back_turns(facts, turns)
    # A turn that is opened again gets back the advisor that it had.
    if facts.advisor_state is tables.OFF and facts.decide(state=tables.ON).state is tables.DUE_OFF:
        facts.move_advisor(tables.ON)
    facts.move_advisor()
    return thaw(taken)


def _take_back_last(facts: Facts) -> Any:
    index = _last_input(facts.history)
    # Straight after a failure, the input to take back is the one that was sent.
    if facts.compaction and (facts.has_just_failed or not facts.held):
        facts.move("rewind", facts.ending())
        instructions, facts.compaction = facts.compaction.get("instructions"), None
        facts.record("Took back the request for a summary.")
        return instructions
    if facts.held and not (facts.has_just_failed and index is not None):
        return _take_back_held(facts, 1)
    if results := facts.hosts_results():
        facts.move("rewind", Outcome.TOOLS_OWED)
        facts.transcript.append(freeze(user_message(list(facts.results.values()))))
        facts.results = {}
        facts.record("Took back the results of this round.")
        return results
    assert index is not None
    return _take_back_message(facts, index, facts.held)


def _take_back_turns(facts: Facts, turns: int) -> Any:
    """Each user input begins a turn, and those that are held are the newest."""
    if type(turns) is not int or turns < 1:
        raise InvalidInput("turns must be a whole number of 1 or more.")
    if (sent := turns - len(facts.held)) <= 0:
        return _take_back_held(facts, turns)
    messages = facts.history.messages
    starts = list(islice((i for i in _inputs(messages) if starts_turn(messages[i])), sent))
    if len(starts) < sent:
        raise InvalidInput(f"The history has only {len(starts) + len(facts.held)} turn(s).")
    return _take_back_message(facts, starts[-1], [])


def _take_back_held(facts: Facts, count: int) -> Any:
    rest, taken = facts.held[:-count], facts.held[-count]["content"]
    is_over = facts.stage == "over" and not facts.compaction
    stays = _STAYS.get(facts.state, Outcome.TOOLS_OWED)
    facts.move("rewind", facts.ending(held=rest) if is_over else stays)
    facts.held = rest
    facts.record("Took back input that was held.")
    return taken


def _take_back_message(facts: Facts, index: int, held: list[Message]) -> Any:
    """`held` is the input that stays held."""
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
    if owed := history.cursor.owed:
        # The advisor is asked again, since its advice went by the results that are taken back.
        taken = [each for each in taken if not facts.is_advisors(owed[each["tool_use_id"]])]
        outcome = Outcome.TOOLS_OWED if taken else Outcome.ANSWER_DUE
    elif history.cursor.open_calls or _last_input(history) == len(kept) - 1:
        outcome = Outcome.ANSWER_DUE
    else:
        outcome = facts.ending(held=held)

    facts.move("rewind", outcome)
    if facts.results:
        facts.transcript.append(freeze(user_message(list(facts.results.values()))))
    facts.history, facts.plan, facts.held, facts.results = history, None, held, {}
    facts.cut = facts.cut and evolve(facts.cut, start=min(facts.cut.start, len(kept)))
    facts.stop_reason, facts.compaction = "tool_use" if owed else None, None
    facts.scale_context(messages)
    facts.record(f"{TAKEN_BACK}, and {len(messages) - index - 1} message(s) after it.")
    return taken


def _inputs(messages: list[Message]) -> Iterator[int]:
    """The indexes of the messages that the host supplied, newest first."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user" and not isinstance(messages[index], Note):
            yield index


def _last_input(history: History) -> int | None:
    return next(_inputs(history.messages), None)
