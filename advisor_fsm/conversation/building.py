"""Building the next request: hold the budget, apply what was waiting, and fill in the rest."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from .. import prompts
from ..errors import ConfigError
from ..history import edits, voiding
from ..history.edits import Messages
from ..machine import request as machine
from ..machine import tables
from ..machine.events import SWITCHES
from ..machine.offer import Action, Offer
from ..machine.request import Edit
from ..machine.tables import Outcome
from ..rules import steps
from ..rules.params import doubts_force, why_no_force
from ..wire import blocks
from ..wire.blocks import ADVISOR, Block, Message, Request, field, text_block, user_message
from ..wire.frozen import given
from . import consulting, turns
from .facts import Facts, Flight, Plan
from .head import Head

_ONLY_FOR_SAMPLING = ("tool_choice", "stop_sequences", "context_management")


def send(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """Bring the history up to date, and put the request in flight.

    The executor's request lacks its messages, which are those of `facts.outgoing()`.
    """
    is_advisor_called = bool(facts.history.cursor.owed) and facts.is_client_side
    refusal = consulting.why_not(facts) if is_advisor_called else None
    if is_advisor_called and not refusal:
        return consulting.send(facts, overrides)
    if facts.compaction:
        return _send_for_a_summary(facts, overrides)
    is_paused = facts.state is tables.PAUSED
    if overrides.get("container", "") is None:
        _leave_the_container(facts)
    offer = facts.offer_at(facts.stage) if facts.is_under_way else None
    if offer and _has_failed_over(facts):
        offer = Offer(offer.state, Action.END_TURN)
    goes_on = offer is not None and offer.action is not Action.END_TURN
    is_consulting = goes_on and facts.history.cursor.open_calls.advisor_ids

    facts.move("next_request", Outcome.ADVISOR_WORKS if is_consulting else Outcome.EXECUTOR_WORKS)
    if refusal:
        consulting.refuse_all(facts, *refusal)
    goes_on = offer is not None and _carry_on(facts, offer)
    asked = facts.force and not goes_on
    forced = not goes_on and _catch_up(facts, overrides)
    assert facts.head
    request = _request(facts, facts.head, overrides)
    if forced:
        request["tool_choice"] = {"type": "tool", "name": ADVISOR}
    elif asked and "tool_choice" not in overrides:
        request.pop("tool_choice", None)  # It could stand in the way of the reminder.
    flight = Flight(request, facts.head.advisor, facts.history.cursor, facts.advisor_model)
    flight.resumes_pause, flight.forced = is_paused and goes_on, forced
    facts.take_off(flight)
    return request


def _leave_the_container(facts: Facts) -> None:
    facts.container = None
    facts.edit(
        lambda messages: steps.end_running_code({"messages": messages})["messages"],
        "Left out the code that was running.",
    )


def _has_failed_over(facts: Facts) -> bool:
    """Whether the next request may go where the last one's model or advisor does not exist."""
    head, settings = facts.head, facts.settings
    assert head
    return head.settings.where != settings.where or bool(head.advisor and settings.is_client_side)


def _send_for_a_summary(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """The history as it stands, under the last head. Nothing is sampled, so nothing can consult."""
    facts.move("next_request", Outcome.EXECUTOR_WORKS)
    if overrides.get("container", "") is None:
        _leave_the_container(facts)
    if _has_failed_over(facts):
        _declare(facts, facts.offer_at("over"))
    assert facts.head
    _fit(facts)
    facts.plan = None
    request = blocks.without(_request(facts, facts.head, overrides), *_ONLY_FOR_SAMPLING)
    if "output_config" in request:
        request["output_config"] = blocks.without(request["output_config"], "format")
    request = facts.history.cursor.with_betas(request | {"compaction": facts.compaction})
    facts.take_off(Flight(request, None, facts.history.cursor, facts.advisor_model))
    return request


def preview(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """The next request, built on a copy."""
    facts = facts.copy()
    if facts.state in tables.SENDABLE:
        request = send(facts, overrides)
        return {"messages": facts.outgoing().messages, **request}
    facts.advisor_state = tables.ON  # Until there is new input, the last turn keeps its advice.
    _catch_up(facts, overrides)
    return {"messages": facts.history.messages}


def check_overrides(facts: Facts, overrides: Mapping[str, Any]) -> None:
    settings = facts.head.settings if facts.head and facts.is_under_way else facts.settings
    changed = settings.overridden(overrides).checked().params
    if settings is not facts.settings:
        facts.settings.overridden(overrides).checked()
    drops = blocks.drops_invalid_thinking
    forces = field(overrides, "tool_choice", "type") in ("tool", "any")
    faults = {
        "mcp_servers cannot be overridden.": "mcp_servers" in overrides,
        "A turn cannot be compacted half-way.": facts.is_under_way and "compaction" in overrides,
        "A pause is resumed with the same betas.": facts.state is tables.PAUSED
        and not {*changed.get("betas", ())} <= {*settings.params.get("betas", ()), *blocks.BETAS},
        "drop_block must stay on once it is sent, so set it with set_executor.": drops(changed)
        and not drops(settings.params),
        "tool_choice asks for a tool that is not on offer.": forces
        and not facts.history.cursor.owed
        and "tool_choice" not in preview(facts, overrides),
    }
    for fault, present in faults.items():
        if present:
            raise ConfigError(fault)


def _request(facts: Facts, head: Head, overrides: Mapping[str, Any]) -> Request:
    own = evolve(head, settings=head.settings.overridden(overrides)) if overrides else head
    request = dict(facts.plan.params) if facts.plan and not overrides else _params(facts, own)
    for name in ("tools", "betas", "extra_headers", "extra_query"):
        if name in request:
            request[name] = request[name].copy()
    if "betas" in overrides:
        # If this request pauses, its resume needs the same betas.
        settings = head.settings.with_params({"betas": overrides["betas"]})
        facts.head, facts.plan = evolve(head, settings=settings), None
    if facts.container and "container" not in overrides:
        given = request.get("container")
        with_id = {**given, "id": facts.container} if isinstance(given, dict) else facts.container
        request["container"] = with_id
    facts.history.fit_breakpoints(request)
    return request


def _carry_on(facts: Facts, offer: Offer) -> bool:
    """Go on with a turn that is under way. False if it has to start again from a user message."""
    facts.move_advisor(offer.state)
    if offer.action is Action.END_TURN:
        facts.leave_out_open_calls("The turn cannot go on within the budget or the tools.")
        facts.end_pause()
        return False
    assert facts.head
    if offer.action is Action.OFFER:
        lowered = machine.with_max_uses(facts.head.request(), offer.max_uses)
        facts.head, facts.plan = Head.of(facts.head.settings, lowered), None
    if not facts.plan or facts.plan.revision != facts.history.cursor.revision:
        _fit(facts)
        facts.plan = None
    cursor = facts.history.cursor
    if cursor.open_calls:
        return True
    is_refused = machine.has_refused_prefill(facts.editing[0], cursor, is_pause=True)
    if cursor.role != "assistant" or is_refused or _changes_have_lapsed(facts):
        facts.end_pause()
        return False
    return True


def _changes_have_lapsed(facts: Facts) -> bool:
    """A compaction may undo tool changes, and only a user message can come before new ones."""
    compacted = facts.stop_reason == "compaction" or None in facts.history.cursor.offered.values()
    return (
        compacted and facts.terms.appends and bool(_switch(facts, facts.offer_at("open")).appended)
    )


def _catch_up(facts: Facts, overrides: Mapping[str, Any]) -> bool:
    """Apply all that was waiting. True if the request is to force a consultation."""
    turns.apply_cut(facts)
    if facts.held:
        facts.release()
    cursor, params = facts.history.cursor, facts.settings.params
    if cursor.ends_in_prefill and facts.stage != "over":
        request = params | {"messages": facts.history.messages}
        if machine.has_refused_prefill(request, cursor, is_pause=False):
            facts.end_pause()
    forced = facts.force and _force(facts, overrides)
    plan, grounds = facts.plan, facts.grounds
    if plan and not (
        plan.settings is facts.settings and plan.revision == facts.history.cursor.revision
    ):
        plan = None
    if plan and grounds and plan.grounds == grounds:
        return forced
    offer = facts.offer_at("open")
    if plan and plan.offer == offer:
        if grounds and offer.state is facts.advisor_state:
            facts.plan = evolve(plan, grounds=grounds)
    else:
        offer = _declare(facts, offer)
    facts.move_advisor(offer.state)
    return forced


def _force(facts: Facts, overrides: Mapping[str, Any]) -> bool:
    """Ask for a consultation. True if `tool_choice` can do that; otherwise a reminder is added."""
    settings, used = facts.settings, facts.history.cursor.used
    if facts.offer_at("over").action is not Action.OFFER:
        facts.force = facts.can_consult  # It waits for what others have reserved.
        facts.record("No consultation was forced in this request, because the advisor is off.")
        return False
    facts.force, facts.used = False, 0  # It starts a new turn, as the reminder does on the server.
    offer, params = facts.offer_at("open"), {**settings.params, **overrides}
    is_refused = why_no_force(params) or doubts_force(params) or not settings.executor.forced_choice
    has_room = offer.action is Action.OFFER and (offer.max_uses is None or offer.max_uses > used)
    if has_room and not is_refused and "tool_choice" not in overrides:
        return True
    facts.say(user_message(prompts.CONSULT_NOW))
    return False


def _declare(facts: Facts, offer: Offer) -> Offer:
    """Give the request a new head, and make the history fit it."""
    edit = _switch(facts, offer)
    if edit.appended and facts.history.cursor.used:
        offer = facts.offer_at("over")  # The system message may start a new turn.
        edit = _switch(facts, offer)
    old, head = facts.head, Head.of(facts.settings, edit.request)
    ended_with_user = facts.history.cursor.role == "user"
    facts.commit(edit._replace(appended=()))
    if facts.history.cursor.has_system and not facts.terms.appends:
        facts.edit(partial(_fold_system, facts), "Rewrote the system messages, for this model.")
    if old:
        _leave(facts, old, head, edit)
    facts.bound |= voiding.is_bound(head.settings.params)
    facts.head = head
    _fit(facts)
    if facts.stage != "over":
        if ended_with_user:
            facts.end_pause()
        _append(facts, edit)
    facts.plan = Plan(head.settings, offer, facts.history.cursor.revision, _params(facts, head))
    return offer


def _append(facts: Facts, edit: Edit) -> None:
    """Append an edit's tool changes and the instructions that are due, as one system message."""
    content = list(blocks.all_blocks(each for each in edit.appended if each["role"] == "system"))
    if facts.terms.appends:
        # `in` consumes the iterator, so each is looked for after the last.
        said = iter(facts.history.cursor.instructions)
        content += [text_block(text) for text in facts.settings.instructions if text not in said]
    if content:
        facts.end_pause()
        facts.say({"role": "system", "content": content})


def _leave(facts: Facts, old: Head, head: Head, edit: Edit) -> None:
    """Log how the new head differs from the old, and edit what only the old one could carry."""
    if (model := head.settings.params["model"]) != old.settings.params["model"]:
        facts.record(f"The executor is now {model}.")
    if _has_advisor(old) != _has_advisor(head) and not edit.appended:
        facts.record(SWITCHES[_has_advisor(head)])
    if voiding.voids_all_thinking(old.request(), head.request()):
        if facts.bound:
            facts.edit(edits.leave_out_thinking, "Left out the thinking bound to the old prompt.")
        facts.bound = False
    if head.advisor and not old.advisor:
        facts.edit(edits.leave_out_client_advisor, "Turned the client-side advice into text.")
    if head.settings.executor.text_after_calls == "no" != old.settings.executor.text_after_calls:
        facts.edit(edits.text_before_calls, "Moved text before the tool calls, for this model.")


def _has_advisor(head: Head) -> bool:
    return bool(head.advisor or head.settings.is_client_side)


def _switch(facts: Facts, offer: Offer) -> Edit:
    """Work out the edit from the last request's tools to those that are wanted now."""
    settings, cursor, appends = facts.settings, facts.history.cursor, facts.terms.appends
    tools, declared = list(settings.tools), facts.head.tools if facts.head else ()
    if settings.advisor and settings.is_client_side:
        # It stays whatever the budget, because the library answers the calls that cannot run.
        tools.append(settings.advisor.to_tool())
    elif settings.advisor and offer.action is Action.OFFER:
        tools.append(given(settings.advisor.to_tool() | {"max_uses": offer.max_uses}))
    wanted: dict[str, Block | None] = {machine.key_of(tool): tool for tool in tools}
    known = (*map(machine.key_of, declared), *cursor.offered)
    wanted |= {key: None for key in known if key not in wanted}
    request = settings.params | {"tools": list(declared), "messages": facts.history.messages}
    if settings.instructions and not appends:
        system = blocks.as_blocks(request.get("system"))
        request["system"] = [*system, *map(text_block, settings.instructions)]
    return machine.switch_tools(
        request, cursor, facts.bound, wanted, appends=appends and bool(facts.head)
    )


def _fold_system(facts: Facts, messages: Messages) -> list[Message]:
    """The host's instructions have moved to the system prompt. Other text stays in its place."""

    def change(block: Block, at: blocks.At) -> Block | None:
        ours = block["type"] == "text" and block["text"] in facts.settings.instructions
        return None if ours and messages[at[0]]["role"] == "system" else block

    return edits.system_as_user_text(edits.map_blocks(messages, change))


def _fit(facts: Facts) -> None:
    """Leave out what the head cannot carry. An advisor that will be back keeps its blocks."""
    assert facts.head
    keeps_advice = facts.keeps_blocks or (facts.can_consult and not facts.is_client_side)
    edit = machine.fit(*facts.editing, facts.head.settings.limits, keeps_advice=keeps_advice)
    facts.commit(edit._replace(appended=()) if facts.stage == "over" else edit)


def _params(facts: Facts, head: Head) -> Request:
    params = head.request()
    if head.settings.is_client_side:
        params = blocks.without_beta(params, blocks.ADVISOR_BETA)
    elif head.settings.advisor:
        params = blocks.with_betas(params, blocks.ADVISOR_BETA)
    params = machine.fit_params(params, facts.history.cursor)
    return params if params.get("betas") else blocks.without(params, "betas")
