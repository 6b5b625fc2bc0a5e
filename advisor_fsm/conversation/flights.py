"""How a request in flight ends: with a response, a failure or an interrupt."""

from collections.abc import Sequence
from typing import Any

from ..errors import ProtocolError
from ..history import edits
from ..history.messages import frozen_message
from ..machine.events import Consultation, finished_in, follow
from ..rules import cures
from ..wire.blocks import (
    ADVISOR,
    ADVISOR_RESULT,
    THINKING,
    Block,
    Message,
    is_advisor_call,
    is_blank,
)
from ..wire.frozen import FrozenDict
from ..wire.responses import DISCARDED, PAUSES, Response, check_pairs, read_response
from ..wire.stream import Stream
from . import turns
from .facts import Facts, Flight, Head

_ONE_REQUEST_ONLY = ("compaction", "fallback_credit_token")
_PLAIN = frozenset({"text", "tool_use", "thinking"})


def _in_flight(facts: Facts) -> tuple[Flight, Head]:
    assert facts.flight
    assert facts.head
    return facts.flight, facts.head


def take_off(facts: Facts, *, forced: bool) -> None:
    cursor = facts.history.cursor
    open_calls = cursor.advisor_calls if cursor.open_calls else []
    facts.flight = Flight("paused" if facts.turn == "paused" else "open", forced, open_calls)
    facts.requests += 1
    facts.failed = False


def feed(facts: Facts, event: Block) -> None:
    flight, _ = _in_flight(facts)
    stream = flight.stream or Stream()
    before = len(stream.content)
    last = stream.content[-1] if before else None
    if event["type"] in ("message_start", "content_block_start"):
        _check_start(facts, flight, stream, event)
    stream.add(event)
    if event["type"] == "message_stop":
        land(facts, stream.response(), streamed=True)
        return
    flight.stream = stream
    if last and len(stream.content) < before and last.get("id") in flight.open_calls:
        flight.open_calls.remove(last["id"])
        facts.events.append(Consultation(last["id"], "abandoned"))
    facts.events += follow(stream.content[before:], flight.open_calls)


def _check_start(facts: Facts, flight: Flight, stream: Stream, event: Block) -> None:
    """Refuse a stray advisor result now, because it counts even if the stream then breaks."""
    probe = Stream(stream.message)
    probe.add({**event, "index": 0})
    waiting = set(flight.open_calls)
    for block in probe.content:
        if is_advisor_call(block):
            waiting.add(block["id"])
        elif block["type"] == ADVISOR_RESULT and block["tool_use_id"] not in waiting:
            raise ProtocolError(f"The result for {block['tool_use_id']!r} has no open call.")


def land(facts: Facts, raw: Any, *, streamed: bool = False) -> None:
    flight, head = _in_flight(facts)
    response = read_response(raw, head.settings.params["model"], streamed=streamed)
    content, stop = response.content, response.stop_reason
    if _is_repeat(facts, response):
        raise ProtocolError(f"The response {response.id!r} has been received before.")
    _check_pairs(facts, content)
    plain = all(block["type"] in _PLAIN for block in content)
    if not plain and not streamed:
        shown = len(flight.stream.content) if flight.stream else 0
        facts.events += follow(content[shown:], flight.open_calls)
    _account(facts, response, head, plain=plain)
    facts.flight, facts.stop_reason = None, stop
    facts.container = response.container or facts.container
    if _ONE_REQUEST_ONLY & facts.settings.params.keys():
        done = facts.settings.with_params(dict.fromkeys(_ONE_REQUEST_ONLY))
        settled = head.settings.with_params(dict.fromkeys(_ONE_REQUEST_ONLY))
        facts.settings, facts.head, facts.plan = done, Head(settled, head.tools, head.system), None
    facts.turn = "open"
    if stop in DISCARDED:
        facts.record(f"Left out the response, which stopped with {stop}.")
    elif stop == "compaction" and _is_signed_summary(content) and not facts.mid_turn:
        facts.history.replace([{"role": "assistant", "content": content}])
        facts.cut = None
        facts.record("Replaced the history with its signed summary.")
    else:
        _keep(facts, content, head, runs_tools=stop == "tool_use")
    cursor = facts.history.cursor
    if cursor.owed:
        return
    if stop in PAUSES or (stop == "tool_use" and cursor.open_calls):
        facts.turn = "paused"
    else:
        _abandon(facts, flight)
        turns.end_turn(facts, "The turn ended before their results.")


def _is_repeat(facts: Facts, response: Response) -> bool:
    return facts.responses.get(response.id or "") == response.content


def _is_signed_summary(content: Sequence[Block]) -> bool:
    return any(block["type"] == "compaction" and block.get("signature") for block in content[:1])


def _check_pairs(facts: Facts, content: Sequence[Block]) -> None:
    cursor = facts.history.cursor
    check_pairs(content, cursor.open_calls, cursor.run_ids if cursor.role == "assistant" else set())


def _account(facts: Facts, response: Response, head: Head, *, plain: bool) -> None:
    content, stop = response.content, response.stop_reason
    facts.ledger.record(response, head.advisor)
    entry = FrozenDict(role="assistant", content=content, id=response.id, stop_reason=stop)
    facts.transcript.append(entry)
    if response.id and stop:
        facts.responses[response.id] = content
    if plain:
        return
    facts.consultations += finished_in(content)
    removed = head.advisor and facts.history.cursor.advisor_removed
    if removed and not facts.distrust and any(map(is_advisor_call, content)):
        _distrust(facts, f"A consultation followed the {ADVISOR}'s tool_removal.")


def _distrust(facts: Facts, why: str) -> None:
    facts.distrust, facts.plan = True, None
    facts.record(f"{why} From now on, tools are switched off by leaving them out.")


def _keep(facts: Facts, content: Sequence[Block], head: Head, *, runs_tools: bool) -> None:
    """Append what the API will take back of a response."""
    message: Message = FrozenDict(role="assistant", content=content)
    if _goes_back_as_it_is(content, runs_tools):
        facts.history.append(message)
        return
    earlier = list(facts.history.last_run())
    signed = edits.as_the_server_kept_it([*earlier, message])
    after = edits.leave_out_empty_text(signed)
    if not runs_tools:
        after = edits.leave_out_client_calls(after)
    if head.settings.executor.text_after_calls == "no":
        after = edits.text_before_calls(after)
    after = edits.finish([*earlier, signed[-1]], after, bound=facts.bound)
    if after != [*earlier, message] and content:
        facts.record("Left out the parts of the response that the API does not take back.")
    if after[: len(earlier)] == earlier:
        for each in after[len(earlier) :]:
            facts.history.append(frozen_message(each))
    else:
        facts.history.replace([*facts.history.messages[: -len(earlier)], *after])


def _goes_back_as_it_is(content: Sequence[Block], runs_tools: bool) -> bool:
    called = False
    for block in content:
        kind = block["type"]
        if kind == "tool_use":
            called = True
        elif (
            kind == "fallback"
            or "parsed_output" in block
            or (kind == "text" and (called or is_blank(block)))
        ):
            return False
    return bool(content) and content[-1]["type"] not in THINKING and runs_tools >= called


def _abandon(facts: Facts, flight: Flight) -> None:
    facts.events += [Consultation(call_id, "abandoned") for call_id in flight.open_calls]


def _break_off(facts: Facts, *, billed: bool) -> Sequence[Block]:
    """End a flight that brought no whole response, and return what was streamed."""
    flight, head = _in_flight(facts)
    content: Sequence[Block] = ()
    if flight.stream:
        response = flight.stream.so_far(head.settings.params["model"], whole=False)
        if not _is_repeat(facts, response):
            content = response.content
            _account(facts, response, head, plain=False)
    if billed or flight.stream:
        facts.ledger.add_unconfirmed(len(flight.open_calls), head.advisor)
    facts.flight, facts.turn = None, flight.resend_as
    return content


def fail(facts: Facts, error: Any) -> bool:
    flight, _ = _in_flight(facts)
    failure = cures.Failure.of(error)
    has_status = (failure.status or 0) >= 400 or cures.is_history_fault(failure)
    _break_off(facts, billed=not has_status)
    carried = facts.history.cursor.open_calls
    facts.events += [Consultation(id, "abandoned") for id in flight.open_calls if id not in carried]
    facts.force |= flight.forced
    facts.failed = True
    facts.record("The request failed." if not flight.stream else "Left out a broken stream.")
    return bool(failure.text) and not flight.stream and _cure(facts, failure)


def _cure(facts: Facts, failure: cures.Failure) -> bool:
    cursor, head = facts.history.cursor, facts.head
    if cure := cures.cure_for(failure):
        return facts.edit(cure.edit, cure.description)
    if failure.says(cures.REFUSED_PREFILL) and cursor.role == "assistant":
        turns.leave_out_open_calls(facts, "The API took the resume for a prefill.")
        facts.end_pause()
        return True
    sticky = cursor.has_advisor_blocks and head and not head.advisor
    if not facts.distrust and (
        (cursor.has_system and failure.says(cures.REFUSED_SYSTEM))
        or (sticky and failure.says(cures.REFUSED_ADVISOR_BLOCKS))
    ):
        _distrust(facts, "The API refused the way in which a tool was switched.")
        return True
    return False


def interrupt(facts: Facts) -> None:
    if facts.turn != "over":
        facts.stop_reason = None
    if facts.flight:
        flight, head = _in_flight(facts)
        content = _break_off(facts, billed=True)
        _abandon(facts, flight)
        try:
            _check_pairs(facts, content)
        except ProtocolError:
            content = [block for block in content if block["type"] == "text"]
        facts.turn = "over"
        if content:
            _keep(facts, frozen_message({"content": content})["content"], head, runs_tools=False)
    else:
        calls = facts.history.cursor.advisor_calls
        facts.events += [Consultation(call_id, "abandoned") for call_id in calls]
    if facts.history.cursor.owed:
        turns.close_round(facts)
    turns.end_turn(facts, "The turn was interrupted.")
