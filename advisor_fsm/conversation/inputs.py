"""Taking in what the host passes: input, results and whole histories.

Each is copied. What the API would refuse in it is repaired or refused.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InvalidInput
from ..history import Cursor, History, Messages, attachments, content, cuts, edits, pairs
from ..history.messages import frozen_message
from ..machine import Position, State, events
from ..rules import RULES, Problem, Tag, tagged
from ..rules.check import check, errors_in
from ..spend import Budget, Ledger
from ..spend.budget import estimate_history
from ..wire import Block, FrozenDict, Message, blocks
from ..wire.values import MAX_DEPTH, freeze
from .data import ConversationData, Journal
from .settings import Prefix, Settings, frozen_tools, read_params, read_tools


def _content(said: Any, what: str, settings: Settings) -> Any:
    """Return a read-only copy of text or blocks, as the API takes them. `what` is for errors."""
    if isinstance(said, str):
        return said if said.isascii() else _whole(said, what)
    if not isinstance(said, list | tuple):
        found = type(said).__name__
        raise InvalidInput(f"{what} must be a string or a list of blocks, not {found}.")
    parts = _whole(freeze(said, MAX_DEPTH - 2), what)
    for index, block in enumerate(parts):
        if fault := blocks.block_fault(block):
            raise InvalidInput(f"{what} is malformed: at {index}{fault[0]}, expected {fault[1]}.")
        if pairs.owner_of(block) or "parsed_output" in block:
            kind = "parsed_output" if "parsed_output" in block else block["type"]
            raise InvalidInput(f"{what} cannot hold {kind!r}. Results go to add_tool_result.")
    message = blocks.user_message(list(map(content.without_citations, parts)))
    messages = content.without_stray_fields([message])
    parts = attachments.map_attachments(messages, attachments.relabelled)[0]["content"]
    for block in attachments.attachments_in(parts):
        if block["type"] == "image" and (why := settings.limits.why_never(block)):
            raise InvalidInput(f"{what} cannot be sent: an image {why}.")
        if len(attachments.data_of(block) or "") > settings.limits.request_bytes:
            raise InvalidInput(f"{what} cannot be sent: a document is larger than a request.")
    return freeze(list(filter(edits.without_empty_text, parts)))


def _whole(value: Any, what: str) -> Any:
    """Return the value, unless it holds half of a character."""
    for path in content.paths_to_surrogates(value):
        raise InvalidInput(f"{what} is not text: it has a lone surrogate{path and ' at '}{path}.")
    return value


def user_input(said: Any, settings: Settings) -> Message:
    said = _content(said, "User input", settings)
    if all(map(blocks.is_blank, blocks.as_blocks(said))):
        raise InvalidInput("User input is empty or only whitespace, which the API refuses.")
    return FrozenDict(role="user", content=said)


def tool_result(call: Block, said: Any, is_error: bool, settings: Settings) -> Block:
    said = _content(said, "A tool result", settings) or ""
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": said}
    if type(said) is not str and blocks.is_programmatic(call) and not blocks.is_all_text(result):
        raise InvalidInput(f"Code made the call {call['id']!r}: its result must be text.")
    if type(said) is not str and content.mixes_references(result):
        raise InvalidInput("A tool result that holds a tool_reference can hold nothing else.")
    if is_error:
        result = dict(freeze(content.repaired_block(result | {"is_error": True})))
    if call.get("toolset_name"):
        result["toolset_name"] = call["toolset_name"]
    return FrozenDict(result)


def nonblank(text: Any, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidInput(f"{what} must be text that is not blank.")
    return str(_whole(text, what))


def take_in(data: ConversationData, messages: Iterable[Message], problems: list[Problem]) -> None:
    """Start from a history with these `problems`, and repair what its blocks hold."""
    _refuse([each for each in problems if each.rule not in tagged(Tag.CONTENT | Tag.FITTED)])
    data.sent.replace_history(History.of(messages))
    for name in sorted(tagged(Tag.CONTENT).intersection(problem.rule for problem in problems)):
        request = data.settings.request() | {"messages": data.sent.history.messages}
        repaired = RULES[name].repair_on(data.settings.platform, request)["messages"]
        data.edit(lambda _: repaired, f"{RULES[name].repaired} [{name}]")  # noqa: B023


def adopt(request: Any, budget: Budget, platform: str | None) -> ConversationData:
    """Derive a conversation from a request that someone else built."""
    if not isinstance(request, Mapping) or not isinstance(request.get("messages"), list | tuple):
        raise InvalidInput("Expected a request: a mapping with a list of messages.")
    params = read_params(blocks.without(request, "messages", "tools", "stream"))
    declared = frozen_tools(request.get("tools"))
    problems = check(request["messages"]) if request["messages"] else []
    _refuse([each for each in problems if each.rule in tagged(Tag.UNADOPTABLE)])
    messages = [frozen_message(blocks.as_message(freeze(each))) for each in request["messages"]]
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
        messages.pop()

    tools, advisor = read_tools(edits.tools_in_effect(declared, messages))
    removed = None if advisor else read_tools(declared)[1]
    settings = Settings(params, tools, advisor or removed, budget, not removed, (), platform)
    settings.checked(warn=True)
    problems = history_faults({**params, "tools": declared}, messages, platform)
    _refuse([each for each in problems if each.rule in tagged(Tag.UNADOPTABLE)])
    data = ConversationData.of(settings, Ledger(), Ledger(), journal=Journal(list(messages)))
    if messages:
        data.declare(Prefix(settings, tuple(declared), params.get("system")))
    take_in(data, edits.as_the_server_kept_it(messages), problems)
    if any(problem.rule.startswith("bound-thinking") for problem in problems):
        data.edit(edits.leave_out_thinking, "Left out the thinking bound to the old tools.")
    earlier = events.consultations_in(blocks.all_blocks(messages), data.advisor_model)
    data.journal.report([], events.ended(earlier))
    if calls := data.sent.history.cursor.advice:
        size = cuts.rough_size(messages) if budget.limits_cost else 0
        tool = settings.advisor.to_tool() if settings.advisor else None
        data.accounts.own.ledger.add(estimate_history(tool, calls, size))
    data.position = Position(_first_state(data))
    return data.begin()


def history_faults(params: Block, messages: Messages, platform: str | None = None) -> list[Problem]:
    """List the errors of a history whose last results may still be on their way."""
    if not messages:
        return []
    problems = errors_in({**params, "messages": messages}, platform)
    rules = {problem.rule for problem in problems}
    if "unanswered-call" not in rules or "shape" in rules:
        return problems
    results = [blocks.error_result(call_id, "Pending.") for call_id in Cursor().see(*messages).owed]
    whole = [*messages, blocks.user_message(results)]
    answered = errors_in({**params, "messages": whole}, platform)
    return problems if len(answered) >= len(problems) else answered


def _refuse(problems: list[Problem]) -> None:
    if problems:
        raise InvalidInput(f"The history is broken; repair() may mend it. {problems[0]}")


def _first_state(data: ConversationData) -> State:
    """Read the state from the end of the history. Results of a round that is not whole wait."""
    messages, cursor = data.sent.history.messages, data.sent.history.cursor
    if cursor.owed:
        start = max(i for i, each in enumerate(messages) if each["role"] == "assistant") + 1
        if later := messages[start:]:
            kept = [*messages[:start], *filter(blocks.is_directive, later)]
            data.sent.replace_history(History.of(kept))
            data.add_results(*blocks.all_blocks(later))
        data.sent.note_stop("tool_use")
        return State.TOOL_USE_PENDING
    executor = data.settings.executor
    if cursor.ends_in_pause:
        return State.PAUSED
    # On a model without prefill, a final assistant message can only be a finished turn.
    is_finished = cursor.ends_in_prefill and executor.known and not executor.prefill
    return State.IDLE if is_finished or not cursor.role else State.READY
