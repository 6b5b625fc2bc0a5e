"""How a request in flight ends: with a response, a failure or an interrupt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import evolve

from ..errors import ProtocolError
from ..history import edits, voiding
from ..history.content import correct_blocks, corrected, without_stray_fields
from ..history.cursor import ending_of
from ..history.messages import frozen_message
from ..machine import tables
from ..machine.events import abandoned
from ..machine.exchange import Settlement, settle
from ..machine.failure import advisor_error_code, diagnose, may_have_run, was_not_sent
from ..machine.request import Edit, repair
from ..machine.tables import Outcome
from ..rules.catalog import Rule
from ..wire import blocks
from ..wire.blocks import ADVISOR, Block, Message, Request, field, is_advisor_block, is_blank
from ..wire.frozen import FrozenDict, FrozenList, freeze
from ..wire.responses import DISCARDED, PAUSES, Response, read_response
from . import consulting, turns
from .facts import Facts, Flight
from .head import Head
from .settings import Settings, read_params, read_tools

Content = Sequence[Block]
_ONE_REQUEST_ONLY = ("compaction", "fallback_credit_token")


def _in_flight(facts: Facts) -> tuple[Flight, Head]:
    assert facts.flight
    assert facts.head
    return facts.flight, facts.head


def feed(facts: Facts, event: Block) -> None:
    flight, _ = _in_flight(facts)
    if not flight.consults and _may_concern_the_advisor(event):
        # A stray result is refused now, because it would count even if the stream then broke.
        flight.calls.after_response(filter(is_advisor_block, flight.stream.started_by(event)))
        is_consulting = bool(flight.calls_after(event).advisor_ids)
        if is_consulting != (facts.state is tables.AWAITING_ADVISOR):
            facts.move("feed", Outcome.ADVISOR_WORKS if is_consulting else Outcome.EXECUTOR_WORKS)
    facts.events += flight.add(event)
    if event["type"] == "message_stop":
        receive(facts, flight.stream.response(), streamed=True)


def _may_concern_the_advisor(event: Block) -> bool:
    kind = field(event, "content_block", "type")
    is_start = kind in ("server_tool_use", blocks.ADVISOR_RESULT) or field(
        event, "message", "content"
    )
    return bool(is_start or event.get("incomplete"))


def receive(facts: Facts, raw: Any, *, streamed: bool = False) -> None:
    flight, head = _in_flight(facts)
    response = read_response(raw, flight.model, streamed=streamed)
    content, stop = response.content, response.stop_reason
    if _is_repeat(facts, response):
        raise ProtocolError(f"The response {response.id!r} has been received before.")
    open_calls = flight.cursor.calls_after_response(content)
    settlement = settle(flight, response, facts.request_size)
    if flight.consults:
        facts.move("receive", Outcome.ADVISOR_ANSWERED)
        _land(facts, response, settlement)
        consulting.answer(facts, settlement.ended[0])
        facts.move_advisor()
        return
    kept = _as_sent_back(facts, content, runs_tools=stop == "tool_use")
    going_back = blocks.all_blocks(kept.run) if kept else content
    compaction = facts.compaction
    if compaction:
        outcome = facts.ending(settlement.spent)
    elif stop == "tool_use" and (calls := [b for b in going_back if b["type"] == "tool_use"]):
        is_for_advisor = head.settings.is_client_side and all(map(facts.is_advisors, calls))
        outcome = Outcome.ADVISOR_CALLED if is_for_advisor else Outcome.TOOLS_OWED
    elif stop in PAUSES or (stop == "tool_use" and open_calls):
        outcome = Outcome.PAUSE
    else:
        outcome = facts.ending(settlement.spent)

    facts.move("receive", outcome)
    _land(facts, response, settlement)
    facts.stop_reason, facts.container = stop, response.container or facts.container
    facts.compaction = None
    if not facts.settings.params.keys().isdisjoint(_ONE_REQUEST_ONLY):
        unset = dict.fromkeys(_ONE_REQUEST_ONLY)
        facts.settings, facts.plan = facts.settings.with_params(unset), None
        facts.head = Head(head.settings.with_params(unset), head.tools, head.system)
    if stop in DISCARDED:
        facts.record(f"Left out the response, which stopped with {stop}.")
    elif stop == "compaction" and _is_signed_summary(content) and not flight.cursor.open_calls:
        facts.cut = None
        summary = {"role": "assistant", "content": content}
        before = facts.history.messages
        facts.rewrite([summary], "Replaced the history with its signed summary.")
        facts.scale_context(before)
    elif compaction:
        facts.record(f"No summary came, so the history stays. The response stopped with {stop}.")
    else:
        _keep(facts, content, kept)
    if facts.stage == "over":
        facts.leave_out_open_calls("The turn ended before their results.")
    # Within a turn, an advisor that is on stays on for as long as it is not consulted.
    is_settled = outcome is Outcome.TOOLS_OWED and facts.advisor_state is tables.ON
    if not is_settled or settlement.spent.advisor_calls:
        facts.move_advisor()


def fail(facts: Facts, error: Any) -> bool:
    flight, _ = _in_flight(facts)
    if flight.consults:
        return _fail_consultation(facts, flight, error)
    before = facts.history.messages
    request = {"container": facts.container} | flight.request | {"messages": before}
    verdict = diagnose(error, request, distrust=facts.distrust, began=flight.stream.has_begun)
    response = _so_far(facts, flight, error)
    settlement = settle(flight, response, facts.request_size, lost=verdict.lost)
    rule = None if verdict.distrusts else verdict.cure
    edit = repair(request, flight.cursor, facts.bound, rule) if rule else Edit(request)
    messages = edit.request["messages"]
    ends_pause = edit.appended or (rule and ending_of(messages).role != flight.cursor.role)

    facts.move(
        "fail", Outcome.PAUSE if flight.resumes_pause and not ends_pause else Outcome.ANSWER_DUE
    )
    _land(facts, response, settlement)
    facts.force |= flight.forced
    facts.record("Left out a broken stream." if response else "The request failed.")
    is_cured = verdict.distrusts or bool(edit.appended) or (rule is not None and messages != before)
    facts.commit(edit)
    if verdict.distrusts:
        _distrust(facts, "The API refused the way in which a tool was switched.")
    elif rule:
        is_cured |= _cure_settings(facts, rule)
    facts.move_advisor()
    return is_cured


def _fail_consultation(facts: Facts, flight: Flight, error: Any) -> bool:
    """The executor gets an error result, unless the fault is the host's and nothing was sent."""
    lost = flight.stream.has_begun or may_have_run(error)
    settlement = settle(flight, None, facts.request_size, lost=lost)
    is_still_due = not lost and was_not_sent(error)

    facts.move("fail", Outcome.ANSWER_DUE)
    _land(facts, None, settlement)
    facts.record("The advisor's request failed.")
    if not is_still_due:
        consulting.answer_with_error(facts, flight, advisor_error_code(error), lost=lost)
    facts.move_advisor()
    return not is_still_due


def _cure_settings(facts: Facts, cure: Rule) -> bool:
    """Cure a parameter or a tool for later requests too. False if the fault was in neither.

    It may have been in a keyword of `next_request`, which only the host can leave out.
    """

    def cured(request: Request) -> Request:
        return blocks.without(cure.apply(request | {"messages": [voiding.CONTINUE]}), "messages")

    def of(settings: Settings) -> Settings:
        if (request := cured(settings.request())) == settings.request():
            return settings
        tools, advisor = read_tools(request.pop("tools", None))
        if settings.is_client_side:
            tools, advisor = tuple(t for t in tools if t.get("name") != ADVISOR), settings.advisor
        return evolve(settings, params=read_params(request), tools=tools, advisor=advisor)

    assert facts.head
    before = facts.head.request(), facts.settings, facts.container
    head = freeze(cured({"tools": list(facts.head.tools), "system": facts.head.system}))
    facts.head = Head(of(facts.head.settings), tuple(head.get("tools", ())), head["system"])
    facts.settings, facts.plan = of(facts.settings), None
    facts.container = None if facts.container in cure.subjects else facts.container
    return before != (facts.head.request(), facts.settings, facts.container)


def interrupt(facts: Facts) -> None:
    flight, was_over = facts.flight, facts.stage == "over"
    if flight:
        response = _so_far(facts, flight)
        settlement = settle(flight, response, facts.request_size, lost=True)
        facts.move("interrupt", facts.ending(settlement.spent))
        _land(facts, response, settlement)
        carried = flight.cursor.open_calls
        running = [each for each in flight.calls.advisor_ids if each in carried]
        running = [flight.consults] if flight.consults else running
        facts.events += abandoned(running, flight.advisor_model)
        if response and response.content and not (facts.compaction or flight.consults):
            _keep_what_was_shown(facts, response.content)
    else:
        facts.move("interrupt", facts.ending())
        facts.events += abandoned(facts.history.cursor.open_calls.advisor_ids, facts.advisor_model)
    facts.compaction = None
    if not was_over:
        facts.stop_reason = None
    if facts.history.cursor.owed:
        turns.close_round(facts)
    facts.leave_out_open_calls("The turn was interrupted.")
    facts.move_advisor()


def _keep_what_was_shown(facts: Facts, content: Content) -> None:
    try:
        facts.history.cursor.calls_after_response(content)
    except ProtocolError:
        content = FrozenList(block for block in content if block["type"] == "text")
    _keep(facts, content, _as_sent_back(facts, content, runs_tools=False))


def _so_far(facts: Facts, flight: Flight, error: Any = None) -> Response | None:
    response = flight.so_far(error)
    return None if not response or _is_repeat(facts, response) else response


def _is_repeat(facts: Facts, response: Response) -> bool:
    return facts.responses.get(response.id or "") == response.content


def _is_signed_summary(content: Content) -> bool:
    first = (block for block in content[:1] if block["type"] == "compaction")
    return any(block.get("signature") and block.get("content") for block in first)


def _land(facts: Facts, response: Response | None, settlement: Settlement) -> None:
    """End the flight, and record what came of it."""
    role = "advisor" if facts.flight and facts.flight.consults else "assistant"
    facts.settle(settlement.spent)
    facts.events += settlement.events
    if response:
        content, stop = response.content, response.stop_reason
        entry = FrozenDict(role=role, content=content, id=response.id, stop_reason=stop)
        facts.transcript.append(entry)
        facts.consultations += settlement.ended
        if response.id and stop:
            facts.responses[response.id] = content
    if settlement.removal_was_ignored and not facts.distrust:
        _distrust(facts, "A consultation followed the advisor's tool_removal.")


def _distrust(facts: Facts, why: str) -> None:
    facts.distrust, facts.plan = True, None
    facts.record(f"{why} From now on, tools are switched off by leaving them out.")


class _Kept(NamedTuple):
    earlier: list[Message]
    """The messages at the end of the history whose place `run` takes."""
    run: list[Message]


def _as_sent_back(facts: Facts, content: Content, *, runs_tools: bool) -> _Kept | None:
    """What the API will take back of this content. None means all of it, as is usual."""
    if _needs_no_edit(content, runs_tools):
        return None

    def after(earlier: list[Message]) -> _Kept:
        signed = edits.as_the_server_kept_it([*earlier, {"role": "assistant", "content": content}])
        run = edits.leave_out_empty_text(correct_blocks(without_stray_fields(signed)))
        if not runs_tools:
            run = edits.leave_out_client_calls(run)
        if facts.head and facts.head.settings.executor.text_after_calls == "no":
            run = edits.text_before_calls(run)
        return _Kept(
            earlier, voiding.finish_messages([*earlier, signed[-1]], run, bound=facts.bound)
        )

    # After pauses, the reply so far may be long. It is read only if the edit can concern it.
    alone, kinds = after([]), [block["type"] for block in content]
    while kinds and kinds[-1] in blocks.THINKING:
        kinds.pop()
    thinking = sum(block["type"] in blocks.THINKING for block in blocks.all_blocks(alone.run))
    has_lost_thinking = thinking < sum(kind in blocks.THINKING for kind in kinds)
    if has_lost_thinking or "fallback" in kinds:
        return after(list(facts.history.last_run()))
    return alone


def _needs_no_edit(content: Content, runs_tools: bool) -> bool:
    has_call = False
    for block in content:
        kind = block["type"]
        has_call = has_call or kind == "tool_use"
        is_late_or_blank = kind == "text" and (has_call or is_blank(block))
        is_odd = kind == "fallback" or "parsed_output" in block or "index" in block
        if is_late_or_blank or is_odd or (kind != "text" and corrected(block) is not block):
            return False
    return (
        bool(content)
        and content[-1]["type"] not in blocks.THINKING
        and (runs_tools or not has_call)
    )


def _keep(facts: Facts, content: Content, kept: _Kept | None) -> None:
    history, message = facts.history, FrozenDict(role="assistant", content=content)
    if kept is None:
        history.append(message)
        return
    earlier, run = kept
    if content and run != [*earlier, message]:
        facts.record("Left out the parts of the response that the API does not take back.")
    if run[: len(earlier)] == earlier:
        for each in run[len(earlier) :]:
            history.append(frozen_message(each))
    else:
        history.replace([*history.messages[: -len(earlier)], *run])
