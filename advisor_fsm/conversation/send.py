"""Building the next request: hold the budget, apply what was waiting, and fill in the rest."""

from functools import partial

from attrs import evolve

from .. import prompts
from ..errors import ConfigError
from ..history import Cursor, History, Messages, Note, cleanup, edits
from ..machine import Action, Consultation, Due, Edit, Offer, Outcome, exchange, tables
from ..machine import request as machine
from ..rules import steps
from ..rules.check import doubts_force, why_no_force
from ..spend import LOCK, Claim
from ..spend.budget import check_budget
from ..wire import Advisor, At, Block, Message, Request, blocks, values
from ..wire.blocks import text_block, user_message
from . import client_advisor, inputs
from .data import ConversationData, InFlight, LogKind, Plan
from .settings import Prefix

_Refusal = tuple[str, str]
_ONLY_FOR_SAMPLING = ("tool_choice", "stop_sequences", "context_management")


def within_budget(data: ConversationData, overrides: Request, claim: Claim | None) -> Request:
    """Build the next request unless a budget is spent, and reserve it in those that are shared."""
    if not (claim or data.accounts.is_shared):
        data.accounts.refuse_if_spent()
        return next_request(data, overrides)
    claim, settings = claim or Claim(), data.settings
    accounts = evolve(data.accounts, scopes=tuple(claim.accounts), is_shared=True)
    check_budget(accounts.limits, settings.advisor, settings.executor, settings.params | overrides)
    with LOCK:
        accounts.refuse_if_spent()
        data.accounts = accounts
        request = next_request(data, overrides)
        data.reserve(claim)
    return request


def next_request(data: ConversationData, overrides: Request) -> Request:
    """Bring the history up to date, and put the request that is due in flight.

    The executor's request lacks its messages, which are those of `history_to_send`.
    """
    due, refusal = data.due, None
    if due is Due.SUMMARY:
        return _ask_for_summary(data, overrides)
    if due is Due.ADVICE:
        offer, advisor = data.decide("over"), data.terms.advisor
        refusal = data.client_advisor.refusal(advisor, is_affordable=offer.state is tables.ON)
        if advisor and not refusal:
            return _ask_for_advice(data, advisor, overrides)
    return _ask_executor(data, refusal, overrides)


def _ask_executor(data: ConversationData, refusal: _Refusal | None, overrides: Request) -> Request:
    """Send the executor's request. With a `refusal`, that answers its calls of the advisor."""
    sent, is_paused = data.sent, data.position.state is tables.PAUSED
    _leave_container_if_asked(data, overrides)
    offer = data.decide(data.position.stage) if data.is_under_way else None
    goes_on = bool(offer and offer.action is not Action.END_TURN and not _has_failed_over(data))
    is_consulting = goes_on and bool(sent.history.cursor.open_calls.advisor_ids)

    data.move("next_request", tables.outcome_in_flight(is_consulting=is_consulting))
    if refusal:
        _refuse_consultations(data, *refusal)
    if offer:
        data.position.move_advisor(offer.outcome)
        goes_on = goes_on and _resume(data, offer)
        if not goes_on:
            data.leave_out_open_calls("The turn cannot go on within the budget or the tools.")
            data.end_reply()
    is_asked = data.pending.force and not goes_on
    forced = not goes_on and _catch_up(data, overrides)
    request = _params_with(data, overrides)
    if forced:
        request["tool_choice"] = {"type": "tool", "name": blocks.ADVISOR}
    elif is_asked and "tool_choice" not in overrides:
        request.pop("tool_choice", None)  # It could stand in the way of the reminder.
    flight = InFlight(request, data.prefix.advisor, sent.history.cursor, data.advisor_model)
    flight.resumes_pause, flight.forced = is_paused and goes_on, forced
    sent.take_off(flight)
    return request


def _ask_for_summary(data: ConversationData, overrides: Request) -> Request:
    """Send the history as it stands, under the last prefix. Nothing is sampled, or can consult."""
    data.move("next_request", Outcome.EXECUTOR_WORKS)
    _leave_container_if_asked(data, overrides)
    if _has_failed_over(data):
        _declare(data, data.decide("over"))
    _fit(data)
    request = blocks.without(_params_with(data, overrides), *_ONLY_FOR_SAMPLING)
    if "output_config" in request:
        request["output_config"] = blocks.without(request["output_config"], "format")
    cursor = data.sent.history.cursor
    request = cursor.with_betas(request | {"compaction": data.pending.compaction})
    data.sent.take_off(InFlight(request, None, cursor, data.advisor_model))
    return request


def _ask_for_advice(data: ConversationData, advisor: Advisor, overrides: Request) -> Request:
    """Send a client-side advisor's request. Unlike the executor's, it has its messages."""
    call_id, history = data.consultations_due()[0], data.sent.history
    data.move("next_request", Outcome.ADVISOR_WORKS)
    data.position.move_advisor(Outcome.WANTED)
    request, tool = client_advisor.request_for(advisor, data.settings.overridden(overrides).params)
    data.sent.take_off(InFlight(request, tool, Cursor(), advisor.model, consults=call_id))
    data.journal.report([Consultation(call_id, "started", model=advisor.model)])
    results = user_message(data.client_advisor.in_order(history.cursor.owed, data.pending.results))
    entries = client_advisor.quote(data.prefix, history, results, request, data.settings.where)
    message = client_advisor.cached(entries, advisor, data.journal.consultations)
    return request | {"messages": [message]}


def _refuse_consultations(data: ConversationData, code: str, words: str) -> None:
    for call_id in data.consultations_due():
        ending = exchange.failed(call_id, code, data.advisor_model)
        started = Consultation(call_id, "started", model=ending.model)
        data.journal.report([started, ending], [ending])
        data.add_results(blocks.error_result(call_id, words))


def _leave_container_if_asked(data: ConversationData, overrides: Request) -> None:
    if overrides.get("container", "") is None:
        data.sent.leave_container()
        data.edit(steps.without_running_code, "Left out the code that was running.")


def _has_failed_over(data: ConversationData) -> bool:
    """Whether the next request may go where the last one's model or advisor does not exist."""
    old, new = data.prefix, data.settings
    return old.settings.where != new.where or bool(old.advisor and new.is_client_side)


def history_to_send(data: ConversationData) -> History:
    """Return the history of the executor's request, without the advice that it cannot carry."""
    history = data.sent.history
    if history.cursor.has_advisor_blocks and not _can_carry_advice(data):
        edit = machine.fit(*data.editing, data.prefix.settings.limits, keeps_advice=False)
        if edit.request["messages"] is not history.messages:
            return History.of(edit.request["messages"])
    return history


def _can_carry_advice(data: ConversationData) -> bool:
    is_tolerated = data.terms.keeps_blocks and not data.client_advisor.is_declared
    return bool(data.prefix.advisor) or is_tolerated


def preview(data: ConversationData, overrides: Request) -> Request:
    """Build the next request on a copy. At the user's move, give only its messages."""
    data = data.copy()
    if data.position.state in tables.SENDABLE:
        request = next_request(data, overrides)
        return {"messages": history_to_send(data).messages, **request}
    data.position.move_advisor(Outcome.WANTED)  # Until new input, the last turn keeps its advice.
    _catch_up(data, overrides)
    return {"messages": data.sent.history.messages}


def check_overrides(data: ConversationData, overrides: Request) -> None:
    """Raise `ConfigError` if the next request could not have these parameters."""
    settings = data.prefix.settings if data.is_under_way else data.settings
    changed = settings.overridden(overrides).checked().params
    if settings is not data.settings:
        data.settings.overridden(overrides).checked()
    if "mcp_servers" in overrides:
        raise ConfigError("mcp_servers cannot be overridden.")
    if data.is_under_way and "compaction" in overrides:
        raise ConfigError("A turn cannot be compacted half-way.")
    new_betas = {*changed.get("betas", ())} - {*settings.params.get("betas", ()), *blocks.BETAS}
    if data.position.state is tables.PAUSED and new_betas:
        raise ConfigError("A pause is resumed with the same betas.")
    had_drop_block = blocks.drops_invalid_thinking(settings.params)
    if blocks.drops_invalid_thinking(changed) and not had_drop_block:
        raise ConfigError("drop_block must stay on once it is sent, so set it with set_executor.")
    forces = blocks.field(overrides, "tool_choice", "type") in ("tool", "any")
    if forces and data.due is not Due.ADVICE and "tool_choice" not in preview(data, overrides):
        raise ConfigError("tool_choice asks for a tool that is not on offer.")


def _params_with(data: ConversationData, overrides: Request) -> Request:
    """Return the request's parameters, in lists and dicts that its sender may change."""
    sent, prefix = data.sent, data.prefix
    if (plan := sent.current_plan) and not overrides:
        request = dict(plan.params)
    else:
        settings = prefix.settings.overridden(overrides) if overrides else prefix.settings
        request = _params(evolve(prefix, settings=settings), sent.history.cursor)
    for name in ("tools", "betas", "extra_headers", "extra_query"):
        if name in request:
            request[name] = request[name].copy()
    if "betas" in overrides:
        # If this request pauses, its resume needs the same betas.
        settings = prefix.settings.with_params({"betas": overrides["betas"]})
        data.declare(evolve(prefix, settings=settings))
    if sent.container and "container" not in overrides:
        old, id = request.get("container"), sent.container
        request["container"] = old | {"id": id} if isinstance(old, dict) else id
    sent.history.fit_breakpoints(request)
    return request


def _params(prefix: Prefix, cursor: Cursor) -> Request:
    params = prefix.request()
    if prefix.settings.is_client_side:
        params = blocks.without_beta(params, blocks.ADVISOR_BETA)
    elif prefix.settings.advisor:
        params = blocks.with_betas(params, blocks.ADVISOR_BETA)
    params = machine.fit_params(params, cursor)
    return params if params.get("betas") else blocks.without(params, "betas")


def _resume(data: ConversationData, offer: Offer) -> bool:
    """Go on with a turn that is under way. False if it has to start again from a user message."""
    sent = data.sent
    if offer.action is Action.OFFER:
        lowered = machine.with_max_uses(data.prefix.request(), offer.max_uses)
        data.declare(Prefix.of(data.prefix.settings, lowered))
    if not sent.current_plan:
        _fit(data)
    request, cursor, _ = data.editing
    if cursor.open_calls:
        return True
    if cursor.role != "assistant" or machine.has_refused_prefill(request, cursor, is_pause=True):
        return False
    # A compaction may undo tool changes, and only a user message can come before new ones.
    is_compacted = sent.stop_reason == "compaction" or None in cursor.offered.values()
    return not (is_compacted and _switch(data, data.decide("open")).appended)


def _catch_up(data: ConversationData, overrides: Request) -> bool:
    """Apply all that was waiting. True if `tool_choice` is to force a consultation."""
    sent, pending = data.sent, data.pending
    if pending.cut:
        inputs.apply_cut(data, pending.cut)
    if pending.held:
        data.release()
    if sent.history.cursor.ends_in_prefill and data.position.stage != "over":
        request = data.settings.params | {"messages": sent.history.messages}
        if machine.has_refused_prefill(request, sent.history.cursor, is_pause=False):
            data.end_reply()
    forced = pending.force and _force(data, overrides)
    plan, grounds = sent.current_plan, data.grounds
    if not (plan and data.prefix.settings is data.settings):
        offer = _declare(data, data.decide("open"))
    elif grounds and plan.grounds == grounds:
        return forced
    elif (offer := data.decide("open")) != plan.offer:
        offer = _declare(data, offer)
    elif offer.state is data.position.advisor_state:
        sent.keep_plan(evolve(plan, grounds=grounds))
    data.position.move_advisor(offer.outcome)
    return forced


def _force(data: ConversationData, overrides: Request) -> bool:
    """Ask for a consultation. True if `tool_choice` can do that; otherwise a reminder is added."""
    settings, used = data.settings, data.sent.history.cursor.used
    if data.decide("over").action is not Action.OFFER:
        data.pending.set_force(data.can_consult)  # It waits for what others have reserved.
        data.journal.log("No consultation was forced in this request, because the advisor is off.")
        return False
    data.pending.set_force(False)
    data.client_advisor.start_turn()  # As the reminder does on the server.
    offer, params = data.decide("open"), {**settings.params, **overrides}
    is_refused = why_no_force(params) or doubts_force(params) or not settings.executor.forced_choice
    has_room = offer.action is Action.OFFER and (offer.max_uses is None or offer.max_uses > used)
    if has_room and not is_refused and "tool_choice" not in overrides:
        return True
    data.append(Note(user_message(prompts.CONSULT_NOW)))
    return False


def _declare(data: ConversationData, offer: Offer) -> Offer:
    """Give the request a new prefix, and make the history fit it. Returns the offer made."""
    sent, edit = data.sent, _switch(data, offer)
    if edit.appended and sent.history.cursor.used:
        offer = data.decide("over")  # The system message may start a new turn.
        edit = _switch(data, offer)
    old, new = sent.prefix, Prefix.of(data.settings, edit.request)
    ended_with_user = sent.history.cursor.role == "user"
    data.rewrite(edit.request["messages"], edit.reason)
    if sent.history.cursor.has_system and not data.terms.appends:
        data.edit(partial(_fold_system, data), "Rewrote the system messages, for this model.")
    is_void = bool(old and cleanup.voids_all_thinking(old.request(), new.request()))
    if is_void and sent.bound:
        data.edit(edits.leave_out_thinking, "Left out the thinking bound to the old prompt.")
    if old:
        _leave_behind(data, old, new, edit)
    data.declare(new, has_lost_thinking=is_void)
    _fit(data)
    if ended_with_user and data.position.stage != "over":
        data.end_reply()
    # `in` consumes the iterator, so each instruction is looked for after the last.
    said, instructions = iter(sent.history.cursor.instructions), data.settings.instructions
    due = [text_block(text) for text in instructions if data.terms.appends and text not in said]
    changes = blocks.all_blocks(each for each in edit.appended if each["role"] == "system")
    if (content := [*changes, *due]) and data.position.stage != "over":
        data.end_reply()
        data.append(values.freeze({"role": "system", "content": content}))
    sent.keep_plan(Plan(offer, sent.history.cursor.revision, _params(new, sent.history.cursor)))
    return offer


def _switch(data: ConversationData, offer: Offer) -> Edit:
    """Work out the edit from the last request's tools to those that are wanted now."""
    settings, history, appends = data.settings, data.sent.history, data.terms.appends
    tools, declared = list(settings.tools), data.prefix.tools if data.sent.prefix else ()
    if settings.advisor and settings.is_client_side:
        # It stays whatever the budget, because the library answers the calls that cannot run.
        tools.append(settings.advisor.to_tool())
    elif settings.advisor and offer.action is Action.OFFER:
        tools.append(values.given(settings.advisor.to_tool() | {"max_uses": offer.max_uses}))
    wanted: dict[str, Block | None] = {machine.key_of(tool): tool for tool in tools}
    known = (*map(machine.key_of, declared), *history.cursor.offered)
    wanted |= {key: None for key in known if key not in wanted}
    request = settings.params | {"tools": list(declared), "messages": history.messages}
    if settings.instructions and not appends:
        system = blocks.as_blocks(request.get("system"))
        request["system"] = [*system, *map(text_block, settings.instructions)]
    appends = appends and data.sent.prefix is not None
    return machine.switch_tools(request, history.cursor, data.sent.bound, wanted, appends=appends)


def _leave_behind(data: ConversationData, old: Prefix, new: Prefix, edit: Edit) -> None:
    """Log how the new prefix differs from the old, and edit what only the old one could carry."""
    if (model := new.settings.params["model"]) != old.settings.params["model"]:
        data.journal.log(f"The executor is now {model}.")
    had, has = (bool(each.advisor or each.settings.is_client_side) for each in (old, new))
    if had != has and not edit.appended:
        kind: LogKind = "advisor_on" if has else "advisor_off"
        data.journal.log(f"The advisor is switched {'on' if has else 'off'}.", kind)
    if new.advisor and not old.advisor:
        data.edit(edits.leave_out_client_advisor, "Turned the client-side advice into text.")
    if new.settings.executor.text_after_calls == "no" != old.settings.executor.text_after_calls:
        data.edit(edits.text_before_calls, "Moved text before the tool calls, for this model.")


def _fold_system(data: ConversationData, messages: Messages) -> list[Message]:
    """Turn system messages into user text, apart from the instructions now in the system prompt."""

    def change(block: Block, at: At) -> Block | None:
        ours = block["type"] == "text" and block["text"] in data.settings.instructions
        return None if ours and messages[at[0]]["role"] == "system" else block

    return edits.system_as_user_text(edits.map_blocks(messages, change))


def _fit(data: ConversationData) -> None:
    """Leave out what the prefix cannot carry. An advisor that will be back keeps its blocks."""
    will_be_back = data.can_consult and not data.client_advisor.is_declared
    keeps_advice = will_be_back or _can_carry_advice(data)
    edit = machine.fit(*data.editing, data.prefix.settings.limits, keeps_advice=keeps_advice)
    data.commit(edit._replace(appended=()) if data.pending.compaction else edit)
