"""Building the next request: hold the budget, apply what was waiting, and fill in the rest."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from .. import prompts
from ..errors import ConfigError
from ..history import edits
from ..history.edits import Messages
from ..rules.params import doubts_force, why_no_force
from ..spend.budget import OFF
from ..wire import blocks
from ..wire.blocks import ADVISOR, Block, Message, Request, field, text_block, user_message, without
from ..wire.frozen import freeze
from . import declaring, turns
from .facts import Facts, Head, Plan
from .offering import must_cut, offer, wanted_uses
from .settings import Settings

FORCE_ADVISOR = freeze({"type": "tool", "name": ADVISOR})


def prepare(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """Bring the history up to date, and return the request without its messages."""
    if facts.mid_turn:
        _carry_on(facts)
    asked = facts.force and not facts.mid_turn
    forced = not facts.mid_turn and _catch_up(facts, overrides)
    assert facts.head
    params = facts.plan.params if facts.plan else _params(facts, facts.head, facts.head.settings)
    if overrides:
        params = _params(facts, facts.head, facts.head.settings.overridden(overrides))
    request = _handed_out(params)
    if forced:
        request["tool_choice"] = FORCE_ADVISOR
    elif asked and "tool_choice" in request and "tool_choice" not in overrides:
        del request["tool_choice"]  # It could stand in the way of the reminder.
    if "betas" in overrides:
        # If this request pauses, its resume needs the same betas.
        settings = facts.head.settings.with_params({"betas": overrides["betas"]})
        facts.head, facts.plan = evolve(facts.head, settings=settings), None
    if facts.container and "container" not in overrides:
        given = request.get("container")
        with_id = {**given, "id": facts.container} if isinstance(given, dict) else facts.container
        request["container"] = with_id
    facts.history.fit_breakpoints(request)
    return request


def preview(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """The next request, built on a copy."""
    facts = facts.copy()
    facts.quiet = True
    return prepare(facts, overrides) | {"messages": facts.history.messages}


def check_overrides(facts: Facts, overrides: Mapping[str, Any]) -> None:
    settings = facts.head.settings if facts.head and facts.mid_turn else facts.settings
    changed = settings.overridden(overrides).checked().params
    if settings is not facts.settings:
        facts.settings.overridden(overrides).checked()
    drops = blocks.drops_invalid_thinking
    forces = field(overrides, "tool_choice", "type") in ("tool", "any")
    faults = {
        "mcp_servers cannot be overridden.": "mcp_servers" in overrides,
        "A turn cannot be compacted half-way.": facts.mid_turn and "compaction" in overrides,
        "A pause is resumed with the same betas.": facts.turn == "paused"
        and not {*changed.get("betas", ())} <= {*settings.params.get("betas", ()), *blocks.BETAS},
        "drop_block must stay on once it is sent, so set it with set_executor.": drops(changed)
        > drops(settings.params),
        "tool_choice asks for a tool that is not on offer.": forces
        and "tool_choice" not in preview(facts, overrides),
    }
    for fault, present in faults.items():
        if present:
            raise ConfigError(fault)


def _handed_out(params: Block) -> Request:
    request = dict(params)
    for name in ("tools", "betas", "extra_headers", "extra_query"):
        if name in request:
            request[name] = request[name].copy()
    return request


def _catch_up(facts: Facts, overrides: Mapping[str, Any]) -> bool:
    """Apply all that was waiting. True if the request is to force a consultation."""
    if facts.cut:
        turns.apply_cut(facts)
    if facts.held:
        facts.release()
    executor = facts.settings.executor
    # An unknown model is trusted with the host's own prefill. `fail` cures it if that is wrong.
    if facts.turn == "open" and _is_refused_prefill(facts, executor.prefill or not executor.known):
        facts.end_pause()
    forced = facts.force and _force(facts, overrides)
    cursor, plan = facts.history.cursor, facts.plan
    max_uses = wanted_uses(facts, cursor.used)
    if not (
        plan
        and plan.settings is facts.settings
        and (plan.revision, plan.max_uses) == (cursor.revision, max_uses)
    ):
        _declare(facts, max_uses)
    return forced


def _carry_on(facts: Facts) -> None:
    """A turn that is under way keeps its head, unless that would put the ceiling at risk."""
    head = facts.head
    assert head
    if must_cut(facts) and not _lower_max_uses(facts, head):
        turns.leave_out_open_calls(facts, "The turn cannot go on within the budget or the tools.")
        facts.end_pause()
    elif not facts.plan or facts.plan.revision != facts.history.cursor.revision:
        _settle_history(facts, head)
        facts.plan = None
    cursor = facts.history.cursor
    nothing_kept = cursor.role != "assistant" and not cursor.open_calls
    refused = _is_refused_prefill(facts, head.settings.executor.prefill)
    if nothing_kept or refused or _changes_have_lapsed(facts):
        facts.end_pause()


def _changes_have_lapsed(facts: Facts) -> bool:
    """A compaction may undo tool changes, and only a user message can come before new ones."""
    cursor = facts.history.cursor
    compacted = facts.stop_reason == "compaction" or None in cursor.offered.values()
    if not compacted or cursor.open_calls or not facts.appends:
        return False
    return bool(_next_head(facts, wanted_uses(facts, cursor.used))[1])


def _lower_max_uses(facts: Facts, head: Head) -> bool:
    # A pause is resumed with the same tools, but those of an adopted one were never seen.
    if facts.bound or facts.distrust or (facts.turn == "paused" and facts.requests):
        return False
    settings = evolve(head.settings, budget=facts.settings.budget)
    lowered = offer(facts, facts.history.cursor.used, settings)
    if OFF in (lowered, facts.declared_uses) or lowered == facts.declared_uses:
        return False
    tools = (freeze({**t, "max_uses": lowered}) if t is head.advisor else t for t in head.tools)
    facts.head, facts.plan = evolve(head, tools=tuple(tools)), None
    return True


def _is_refused_prefill(facts: Facts, takes_prefill: bool) -> bool:
    cursor = facts.history.cursor
    if cursor.role != "assistant" or cursor.resumes:
        return False
    last = list(blocks.all_blocks(facts.history.last_run()))
    return not takes_prefill or any(block.get("text", "")[-1:].isspace() for block in last[-1:])


def _force(facts: Facts, overrides: Mapping[str, Any]) -> bool:
    """Ask for a consultation. True if `tool_choice` can do that; otherwise a reminder is added."""
    settings, used = facts.settings, facts.history.cursor.used
    facts.force = False
    if not settings.advisor or wanted_uses(facts, 0) == OFF:
        facts.record("A forced consultation was skipped, because the advisor is off.")
        return False
    max_uses, params = wanted_uses(facts, used), {**settings.params, **overrides}
    if (
        settings.executor.forced_choice
        and not (why_no_force(params) or doubts_force(params))
        and "tool_choice" not in overrides
        and (max_uses is None or max_uses > used)
    ):
        return True
    facts.say(user_message(prompts.CONSULT_NOW))
    return False


def _declare(facts: Facts, max_uses: int | None) -> None:
    head, changes, appended = _next_head(facts, max_uses)
    if changes and facts.history.cursor.used:
        max_uses = wanted_uses(facts, 0)  # The system message may start a new turn.
        head, changes, appended = _next_head(facts, max_uses)
    if not appended and facts.history.cursor.has_system:
        edit = edits.leave_out_tool_changes if facts.appends else partial(_fold_system, facts)
        facts.edit(edit, "Rewrote the system messages, to fit the model and the declared tools.")
    old = facts.head
    if old and (old.system != head.system or (not appended and old.tools != head.tools)):
        if facts.bound:
            facts.edit(edits.leave_out_thinking, "Left out the thinking bound to the old tools.")
        facts.bound = False
    before, now = (each.settings.executor.text_after_calls for each in (old or head, head))
    if now == "no" and before != now:
        facts.edit(edits.text_before_calls, "Moved text before the tool calls, for this model.")
    facts.bound |= head.settings.executor.binds
    facts.head = head
    _settle_history(facts, head)
    if changes and facts.turn != "over":
        facts.end_pause()
        facts.say({"role": "system", "content": changes})
    params = _params(facts, head, head.settings)
    facts.plan = Plan(head.settings, max_uses, facts.history.cursor.revision, params)


def _next_head(facts: Facts, max_uses: int | None) -> tuple[Head, list[Block], bool]:
    """The head, the blocks to append as a system message, and whether the tools needed no edit."""
    settings, cursor = facts.settings, facts.history.cursor
    wanted = declaring.wanted_tools(settings, max_uses)
    if not facts.appends:
        system = declaring.system_with_instructions(settings)
        return declaring.by_editing(settings, wanted, facts.head, system), [], False
    given = iter(cursor.instructions)  # `in` consumes it, so each is looked for after the last.
    due = [text_block(text) for text in settings.instructions if text not in given]
    if facts.head and (found := declaring.by_appending(settings, wanted, facts.head, cursor)):
        return found[0], [*found[1], *due], True
    head = declaring.by_editing(settings, wanted, facts.head, settings.params.get("system"))
    return head, due, False


def _fold_system(facts: Facts, messages: Messages) -> list[Message]:
    """The host's instructions have moved to the system prompt. Other text stays in its place."""

    def change(block: Block, at: edits.At) -> Block | None:
        ours = block["type"] == "text" and block["text"] in facts.settings.instructions
        return None if ours and messages[at[0]]["role"] == "system" else block

    return edits.system_as_user_text(edits.map_blocks(messages, change))


def _settle_history(facts: Facts, head: Head) -> None:
    """Leave out whatever points at a tool that this head does not declare."""
    cursor = facts.history.cursor
    tools = [*head.tools, *cursor.inline_tools.values()]
    keep = facts.settings.budget.keep_history and not facts.distrust
    if cursor.has_advisor_blocks and not keep and not any(map(blocks.is_advisor_tool, tools)):
        facts.edit(edits.leave_out_advisor, "Left out the advisor's blocks, since it is off.")
    names = None if "mcp_servers" in head.settings.params else blocks.tool_names(tools)
    if names is not None and not cursor.referenced <= names:
        edit = partial(edits.leave_out_references, declared=names)
        facts.edit(edit, "Left out references to tools that are gone.")


def _params(facts: Facts, head: Head, settings: Settings) -> Block:
    cursor = facts.history.cursor
    params = without(settings.params, "system")
    betas = list(params.pop("betas", ()))
    if head.system is not None:
        params["system"] = head.system
    if head.tools:
        params["tools"] = list(head.tools)
    if settings.advisor or head.advisor or cursor.has_advisor_blocks:
        betas.append(blocks.ADVISOR_BETA)
    if cursor.inline_tools:
        betas.append(blocks.INLINE_TOOLS_BETA)
    if cursor.offered and blocks.INLINE_TOOLS_BETA not in betas:
        betas.append(blocks.TOOL_CHANGES_BETA)
    if betas:
        params["betas"] = list(dict.fromkeys(betas))
    if "tool_choice" in params and not _can_be_chosen(facts, head, params["tool_choice"]):
        del params["tool_choice"]
    return params


def _can_be_chosen(facts: Facts, head: Head, choice: Block) -> bool:
    cursor = facts.history.cursor
    names = (tool.get("name") for tool in (*head.tools, *cursor.inline_tools.values()))
    offered = [name for name in names if cursor.offered.get(name or "") is not False]
    if None in offered or "mcp_servers" in head.settings.params:
        return field(choice, "name") != ADVISOR or ADVISOR in offered
    if choice.get("type") == "tool":
        return choice.get("name") in offered
    return bool(offered) or not (head.settings.advisor or head.tools or choice.get("type") == "any")
