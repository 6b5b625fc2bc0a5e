"""Building the next request: hold the budget, apply what was waiting, and fill in the rest."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from .. import prompts
from ..errors import ConfigError
from ..history import attachments, edits, voiding
from ..history.edits import Messages
from ..machine import tables
from ..machine.events import SWITCHES
from ..machine.offer import Action, Offer
from ..machine.tables import Outcome
from ..rules import steps
from ..rules.params import doubts_force, why_no_force
from ..wire import blocks
from ..wire.blocks import ADVISOR, Block, Message, Request, field, text_block, user_message
from ..wire.frozen import freeze, given
from . import consulting, turns
from .facts import Facts, Flight, Plan
from .head import Head, by_appending, by_editing, system_with_instructions, wanted_tools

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
    _settle_history(facts, facts.head)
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
    head, could_resume = facts.head, facts.history.cursor.ends_in_pause
    assert head
    facts.move_advisor(offer.state)
    if offer.action is Action.END_TURN:
        facts.leave_out_open_calls("The turn cannot go on within the budget or the tools.")
        facts.end_pause()
        return False
    if offer.action is Action.OFFER:
        lowered = freeze({**(head.advisor or {}), "max_uses": offer.max_uses})
        tools = tuple(lowered if tool is head.advisor else tool for tool in head.tools)
        facts.head, facts.plan = evolve(head, tools=tools), None
    if not facts.plan or facts.plan.revision != facts.history.cursor.revision:
        _settle_history(facts, head)
        facts.plan = None
    cursor = facts.history.cursor
    if cursor.open_calls:
        return True
    is_refused = _is_refused_prefill(facts, head.settings.executor.prefill and not could_resume)
    if cursor.role != "assistant" or is_refused or _changes_have_lapsed(facts):
        facts.end_pause()
        return False
    return True


def _changes_have_lapsed(facts: Facts) -> bool:
    """A compaction may undo tool changes, and only a user message can come before new ones."""
    compacted = facts.stop_reason == "compaction" or None in facts.history.cursor.offered.values()
    return compacted and facts.terms.appends and bool(_next_head(facts, facts.offer_at("open"))[1])


def _catch_up(facts: Facts, overrides: Mapping[str, Any]) -> bool:
    """Apply all that was waiting. True if the request is to force a consultation."""
    turns.apply_cut(facts)
    if facts.held:
        facts.release()
    executor = facts.settings.executor
    # An unknown model is trusted with the host's own prefill. `fail` cures it if that is wrong.
    if _is_refused_prefill(facts, executor.prefill or not executor.known) and facts.stage != "over":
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


def _is_refused_prefill(facts: Facts, takes_prefill: bool) -> bool:
    cursor = facts.history.cursor
    if cursor.role != "assistant" or cursor.resumes:
        return False
    last = list(blocks.all_blocks(facts.history.last_run()))
    return not takes_prefill or any(block.get("text", "")[-1:].isspace() for block in last[-1:])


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
    head, changes, appended = _next_head(facts, offer)
    if changes and facts.history.cursor.used:
        offer = facts.offer_at("over")  # The system message may start a new turn.
        head, changes, appended = _next_head(facts, offer)
    if not appended and facts.history.cursor.has_system:
        edit = edits.leave_out_tool_changes if facts.terms.appends else partial(_fold_system, facts)
        facts.edit(edit, "Rewrote the system messages, to fit the model and the declared tools.")
    old, ended_with_results = facts.head, facts.history.cursor.role == "user"
    if old and (model := head.settings.params["model"]) != old.settings.params["model"]:
        facts.record(f"The executor is now {model}.")
    if old and not appended and _has_advisor(old) != _has_advisor(head):
        facts.record(SWITCHES[_has_advisor(head)])
    if old and voiding.voids_all_thinking(old.request(), head.request()):
        if facts.bound:
            facts.edit(edits.leave_out_thinking, "Left out the thinking bound to the old tools.")
        facts.bound = False
    if old and head.advisor and not old.advisor:
        facts.edit(edits.leave_out_client_advisor, "Turned the client-side advice into text.")
        if ended_with_results and facts.history.cursor.role != "user" and facts.stage != "over":
            facts.end_pause()
    before, now = (each.settings.executor.text_after_calls for each in (old or head, head))
    if now == "no" and before != now:
        facts.edit(edits.text_before_calls, "Moved text before the tool calls, for this model.")
    facts.bound |= head.settings.executor.binds
    facts.head = head
    _settle_history(facts, head)
    if changes and facts.stage != "over":
        facts.end_pause()
        facts.say({"role": "system", "content": changes})
    facts.plan = Plan(head.settings, offer, facts.history.cursor.revision, _params(facts, head))
    return offer


def _has_advisor(head: Head) -> bool:
    return bool(head.advisor or head.settings.is_client_side)


def _next_head(facts: Facts, offer: Offer) -> tuple[Head, list[Block], bool]:
    """The head, the blocks to append as a system message, and whether the tools needed no edit."""
    settings, cursor = facts.settings, facts.history.cursor
    wanted = wanted_tools(settings, offer)
    if not facts.terms.appends:
        system = system_with_instructions(settings)
        return by_editing(settings, wanted, facts.head, system), [], False
    given = iter(cursor.instructions)  # `in` consumes it, so each is looked for after the last.
    due = [text_block(text) for text in settings.instructions if text not in given]
    if facts.head and (found := by_appending(settings, wanted, facts.head, cursor)):
        return found[0], [*found[1], *due], True
    return by_editing(settings, wanted, facts.head, settings.params.get("system")), due, False


def _fold_system(facts: Facts, messages: Messages) -> list[Message]:
    """The host's instructions have moved to the system prompt. Other text stays in its place."""

    def change(block: Block, at: blocks.At) -> Block | None:
        ours = block["type"] == "text" and block["text"] in facts.settings.instructions
        return None if ours and messages[at[0]]["role"] == "system" else block

    return edits.system_as_user_text(edits.map_blocks(messages, change))


def _settle_history(facts: Facts, head: Head) -> None:
    """Leave out what this head cannot carry: what points at other tools, and too many images."""
    has_advice = facts.history.cursor.has_advisor_blocks
    will_be_back = facts.can_consult and not head.settings.is_client_side
    if has_advice and facts.strands_advice(head) and not will_be_back:
        facts.edit(edits.leave_out_advisor, "Left out the advisor's blocks, since it is off.")
    request = head.request() | {"messages": facts.history.messages}
    kept = voiding.without_void_references(request, facts.history.cursor)
    facts.edit(lambda _: kept, "Left out references to tools that are gone.")
    limits, cursor = head.settings.limits, facts.history.cursor
    if cursor.may_exceed(limits):
        fitted = attachments.fit(request | {"messages": facts.history.messages}, limits)
        facts.edit(lambda _: fitted, "Left out attachments, to keep the API's limits on them.")


def _params(facts: Facts, head: Head) -> Request:
    params, cursor = head.request(), facts.history.cursor
    if head.settings.is_client_side:
        betas = [beta for beta in params.get("betas", ()) if beta != blocks.ADVISOR_BETA]
        params = given(params | {"betas": betas or None})
    elif head.settings.advisor:
        params["betas"] = list(dict.fromkeys([*params.get("betas", ()), blocks.ADVISOR_BETA]))
    forces = field(params, "tool_choice", "type") in ("any", "tool")
    if forces or head.settings.advisor or head.tools:
        params = voiding.without_void_choice(params, cursor)
    return cursor.with_betas(cursor.with_compact_edit(params))
