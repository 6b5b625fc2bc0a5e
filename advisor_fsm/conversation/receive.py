"""How a request in flight ends: with a response, a failure or an interrupt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import evolve

from .. import errors, prompts
from ..history import History, cleanup, cursor, edits, messages
from ..history.content import repair_blocks, repaired_block, without_stray_fields
from ..machine import Edit, Outcome, exchange, tables
from ..machine.exchange import Settlement, abandoned, failed
from ..machine.request import repair
from ..rules import Rule
from ..wire import Block, FrozenDict, FrozenList, Message, Request, Response, blocks, responses
from ..wire.blocks import field, is_advisor_block
from . import client_advisor
from .data import ConversationData
from .settings import Prefix, Settings, read_params, read_tools

_OF_THE_ADVISOR = ("server_tool_use", blocks.ADVISOR_RESULT)
_ONE_REQUEST_ONLY = dict.fromkeys(("compaction", "fallback_credit_token"))


class _Kept(NamedTuple):
    """What goes into the history for a response."""

    earlier: list[Message]
    """The messages at the end of the history whose place `run` takes."""
    run: list[Message]
    is_edited: bool = False


def feed(data: ConversationData, event: Block) -> None:
    flight, kind = data.flight, field(event, "content_block", "type")
    starts = kind in _OF_THE_ADVISOR or field(event, "message", "content")
    if (starts or event.get("incomplete")) and not flight.consults:
        # A stray result is refused now, because it would count even if the stream then broke.
        flight.calls.after_response(filter(is_advisor_block, flight.stream.started_by(event)))
        is_consulting = bool(flight.calls_after(event).advisor_ids)
        if is_consulting != (data.position.state is tables.AWAITING_ADVISOR):
            data.move("feed", tables.outcome_in_flight(is_consulting=is_consulting))
    data.journal.report(flight.add(event))
    if event["type"] == "message_stop":
        take_response(data, flight.stream.response(), streamed=True)


def take_response(data: ConversationData, raw: Any, *, streamed: bool = False) -> None:
    flight = data.flight
    response = responses.read_response(raw, flight.model, streamed=streamed)
    content, stop = response.content, response.stop_reason
    if data.journal.has(response):
        raise errors.ProtocolError(f"The response {response.id!r} has been received before.")
    open_calls = flight.cursor.calls_after_response(content)
    settlement = exchange.settle(flight, response, data.request_size)
    if flight.consults:
        data.move("receive", Outcome.ADVISOR_ANSWERED)
        _land(data, response, settlement)
        data.add_results(client_advisor.result_of(settlement.ended[0]))
        data.move_advisor()
        return
    kept = _as_sent_back(data, content, runs_tools=stop == "tool_use")
    going_back = blocks.all_blocks(kept.run) if kept.is_edited else content
    to_advisor = [data.client_advisor.owns(b) for b in going_back if b["type"] == "tool_use"]
    outcome = tables.outcome_of_response(
        None if data.pending.compaction else stop,
        calls_host=False in to_advisor,
        calls_advisor=True in to_advisor,
        has_open_call=bool(open_calls),
    )

    data.move("receive", outcome or data.ending(settlement.spent))
    _land(data, response, settlement)
    data.sent.note_stop(stop, response.container)
    if not data.settings.params.keys().isdisjoint(_ONE_REQUEST_ONLY):
        data.amend(lambda settings: settings.with_params(_ONE_REQUEST_ONLY))
    if stop in responses.DISCARDED:
        data.journal.log(f"Left out the response, which stopped with {stop}.")
    elif stop == "compaction" and _is_signed_summary(content) and not flight.cursor.open_calls:
        before, summary = data.sent.history.messages, {"role": "assistant", "content": content}
        data.pending.set_cut(None)
        data.rewrite([summary], "Replaced the history with its signed summary.")
        data.sent.scale_context(before)
    elif data.pending.compaction:
        data.journal.log(f"No summary came, so the history stays. The stop reason was {stop}.")
    else:
        _keep(data, kept)
    if not outcome:
        data.pending.set_compaction(None)
        data.leave_out_open_calls("The turn ended before their results.")
    # Within a turn, an advisor that is on stays on for as long as it is not consulted.
    is_settled = outcome is Outcome.TOOLS_OWED and data.position.advisor_state is tables.ON
    if not is_settled or settlement.spent.advisor_calls:
        data.move_advisor()


def fail(data: ConversationData, error: Any) -> bool:
    """Settle a request that failed, and repair its cause if that is known. Returns if it was."""
    flight, sent = data.flight, data.sent
    if flight.consults:
        return _fail_consultation(data, flight.consults, error)
    request = {"container": sent.container} | flight.request | {"messages": sent.history.messages}
    verdict = exchange.diagnose(flight, error, request, sent.changes_refused)
    response = _so_far(data, error)
    settlement = exchange.settle(flight, response, data.request_size, lost=verdict.lost)
    rule = None if verdict.refuses_changes else verdict.rule
    edit = repair(request, flight.cursor, sent.bound, rule) if rule else Edit(request)
    is_reply_gone = rule and cursor.ending_of(edit.request["messages"]).role != flight.cursor.role
    is_paused = flight.resumes_pause and not (edit.appended or is_reply_gone)

    data.move("fail", tables.outcome_in_turn(is_paused=is_paused))
    _land(data, response, settlement)
    data.pending.set_force(data.pending.force or flight.forced)
    data.journal.log("Left out a broken stream." if response else "The request failed.")
    is_repaired = verdict.refuses_changes
    if verdict.refuses_changes:
        _stop_appending(data, "The API refused the way in which a tool was switched.")
    elif rule:
        is_repaired = bool(edit.appended) or edit.request["messages"] != request["messages"]
        data.commit(edit)
        is_repaired |= _repair_settings(data, rule)
    data.move_advisor()
    return is_repaired


def _fail_consultation(data: ConversationData, call_id: str, error: Any) -> bool:
    """Give the executor an error result, unless the fault is the host's and nothing was sent."""
    flight = data.flight
    lost = flight.stream.has_begun or exchange.may_have_run(error)
    settlement = exchange.settle(flight, None, data.request_size, lost=lost)
    is_answered = lost or not exchange.was_not_sent(error)

    data.move("fail", Outcome.ANSWER_DUE)
    _land(data, None, settlement)
    data.journal.log("The advisor's request failed.")
    if is_answered:
        ending = failed(call_id, exchange.advisor_error_code(error), flight.advisor_model)
        ending = evolve(ending, tokens=None, cost=None) if lost else ending
        data.journal.report([ending], [ending])
        data.add_results(client_advisor.result_of(ending))
    data.move_advisor()
    return is_answered


def _repair_settings(data: ConversationData, rule: Rule) -> bool:
    """Repair a parameter or a tool for later requests too. False if the fault was in neither.

    It may have been in a keyword of `next_request`, which only the host can leave out.
    """

    def repaired(request: Request) -> Request:
        return blocks.without(rule.apply(request | {"messages": [cleanup.CONTINUE]}), "messages")

    def of(settings: Settings) -> Settings:
        if (request := repaired(settings.request())) == settings.request():
            return settings
        tools, advisor = read_tools(request.pop("tools", None))
        if settings.is_client_side:
            tools, advisor = tools[:-1], settings.advisor  # Its definition came last.
        return evolve(settings, params=read_params(request), tools=tools, advisor=advisor)

    before = data.prefix.request(), data.settings, data.sent.container
    data.declare(Prefix.of(data.prefix.settings, repaired(data.prefix.request())))
    data.amend(of)
    if data.sent.container in rule.subjects:
        data.sent.leave_container()
    return before != (data.prefix.request(), data.settings, data.sent.container)


def interrupt(data: ConversationData) -> None:
    """End the turn where it stands: keep the text that was shown, and close every call."""
    sent, was_over = data.sent, data.position.stage == "over"
    running = sent.history.cursor.open_calls.advisor_ids
    if flight := sent.flight:
        response = _so_far(data)
        settlement = exchange.settle(flight, response, data.request_size, lost=True)
        data.move("interrupt", data.ending(settlement.spent))
        _land(data, response, settlement)
        running = [id for id in running if id in flight.calls]
        running = [flight.consults] if flight.consults else running
        if response and response.content and not (data.pending.compaction or flight.consults):
            _keep_what_was_shown(data, response.content)
    else:
        data.move("interrupt", data.ending())
    data.journal.report(abandoned(running, flight.advisor_model if flight else data.advisor_model))
    data.pending.set_compaction(None)
    if not was_over:
        sent.note_stop(None)
    if missing := sent.history.cursor.owed.keys() - data.pending.results.keys():
        data.add_results(*(blocks.error_result(id, prompts.INTERRUPTED) for id in missing))
    data.leave_out_open_calls("The turn was interrupted.")
    data.move_advisor()


def _keep_what_was_shown(data: ConversationData, content: Sequence[Block]) -> None:
    try:
        data.sent.history.cursor.calls_after_response(content)
    except errors.ProtocolError:
        content = FrozenList(block for block in content if block["type"] == "text")
    _keep(data, _as_sent_back(data, content, runs_tools=False))


def _so_far(data: ConversationData, error: Any = None) -> Response | None:
    response = data.flight.so_far(error)
    return response if response and not data.journal.has(response) else None


def _is_signed_summary(content: Sequence[Block]) -> bool:
    first = (block for block in content[:1] if block["type"] == "compaction")
    return any(block.get("signature") and block.get("content") for block in first)


def _land(data: ConversationData, response: Response | None, settlement: Settlement) -> None:
    """End the flight, and record what came of it."""
    role = "advisor" if data.flight.consults else "assistant"
    data.settle(settlement.spent)
    data.journal.report(settlement.events, settlement.ended)
    if response:
        content, stop = response.content, response.stop_reason
        data.journal.add(FrozenDict(role=role, content=content, id=response.id, stop_reason=stop))
    if settlement.removal_was_ignored and not data.sent.changes_refused:
        _stop_appending(data, "A consultation followed the advisor's tool_removal.")


def _stop_appending(data: ConversationData, why: str) -> None:
    data.sent.note_changes_refused()
    data.journal.log(f"{why} From now on, tools are switched off by leaving them out.")


def _as_sent_back(data: ConversationData, content: Sequence[Block], runs_tools: bool) -> _Kept:
    """Work out what the API will take back of a response's content."""
    message = FrozenDict(role="assistant", content=content)
    if _needs_no_edit(content, runs_tools):
        return _Kept([], [message])

    def after(earlier: list[Message]) -> _Kept:
        signed = edits.as_the_server_kept_it([*earlier, message])
        run = edits.leave_out_empty_text(repair_blocks(without_stray_fields(signed)))
        if not runs_tools:
            run = edits.leave_out_client_calls(run)
        if data.prefix.settings.executor.text_after_calls == "no":
            run = edits.text_before_calls(run)
        run = cleanup.finish_messages([*earlier, signed[-1]], run, bound=data.sent.bound)
        return _Kept(earlier, run, is_edited=bool(content) and run != [*earlier, message])

    # After pauses, the reply so far may be long. It is read only if the edit can concern it.
    alone, kinds = after([]), [block["type"] for block in content]
    while kinds and kinds[-1] in blocks.THINKING:
        kinds.pop()
    thinking = sum(block["type"] in blocks.THINKING for block in blocks.all_blocks(alone.run))
    has_lost_thinking = thinking < sum(kind in blocks.THINKING for kind in kinds)
    concerns_earlier = has_lost_thinking or "fallback" in kinds
    return after(list(data.sent.history.last_run())) if concerns_earlier else alone


def _needs_no_edit(content: Sequence[Block], runs_tools: bool) -> bool:
    """Whether a quick look shows that all of the content can go back, as is usual."""
    has_call = False
    for block in content:
        kind = block["type"]
        has_call = has_call or kind == "tool_use"
        is_late_or_blank = kind == "text" and (has_call or blocks.is_blank(block))
        is_odd = kind == "fallback" or "parsed_output" in block or "index" in block
        if is_late_or_blank or is_odd or (kind != "text" and repaired_block(block) is not block):
            return False
    ends_well = bool(content) and content[-1]["type"] not in blocks.THINKING
    return ends_well and (runs_tools or not has_call)


def _keep(data: ConversationData, kept: _Kept) -> None:
    history, (earlier, run, is_edited) = data.sent.history, kept
    if is_edited:
        data.journal.log("Left out the parts of the response that the API does not take back.")
    if run[: len(earlier)] == earlier:
        for each in run[len(earlier) :]:
            history.append(messages.frozen_message(each))
    else:
        data.sent.replace_history(History.of([*history.messages[: -len(earlier)], *run]))
