"""What the host passes: taking in its input, results and histories, and taking them back.

Each is copied. What the API would refuse in it is repaired or refused.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from .. import errors, prompts
from ..errors import InvalidInput
from ..history import Cursor, History, Messages, Note, attachments, content, cuts, edits, pairs
from ..history.messages import frozen_message
from ..machine import Due, Outcome, Position, State, exchange, tables
from ..rules import RULES, Problem, Tag, tagged
from ..rules.check import check, errors_in
from ..spend import Budget, Ledger
from ..spend.budget import estimate_history
from ..wire import Block, FrozenDict, Message, blocks, values
from ..wire.blocks import blocks_of, starts_turn, user_message
from ..wire.values import MAX_DEPTH, freeze
from .data import ConversationData, Cut, Journal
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
    earlier = exchange.consultations_in(blocks.all_blocks(messages), data.advisor_model)
    data.journal.report([], exchange.ended(earlier))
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
        raise InvalidInput(f"The history is broken; repair() may help. {problems[0]}")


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


def has_input(data: ConversationData) -> bool:
    """Whether there is anything of the host's to take back."""
    is_waiting = bool(data.pending.held or data.hosts_results() or data.pending.compaction)
    return is_waiting or _last_input(data.sent.history) is not None


def take_back(data: ConversationData, turns: int | None) -> Any:
    """Take back so many whole `turns`, or else the last input, and return it."""
    taken = _take_back_last(data) if turns is None else _take_back_turns(data, turns)
    # A turn that is opened again gets back the advisor that it had.
    is_needed = data.decide(data.position.stage, reserved=False).outcome is Outcome.NEEDED
    if is_needed and data.position.advisor_state is tables.OFF:
        data.position.move_advisor(Outcome.WANTED)
    data.move_advisor()
    return values.thaw(taken)


def _take_back_last(data: ConversationData) -> Any:
    pending, index = data.pending, _last_input(data.sent.history)
    # Straight after a failure, the input to take back is the one that was sent.
    has_failed = data.position.last_move == "fail"
    if (compaction := pending.compaction) and (has_failed or not pending.held):
        data.move("rewind", data.ending())
        pending.set_compaction(None)
        data.journal.log("Took back the request for a summary.")
        return compaction.get("instructions")
    if pending.held and not (has_failed and index is not None):
        return _take_back_held(data, 1)
    if results := data.hosts_results():
        data.move("rewind", Outcome.TOOLS_OWED)
        _take_back_results(data)
        data.journal.log("Took back the results of this round.")
        return results
    assert index is not None
    return _take_back_message(data, index, 0)


def _take_back_turns(data: ConversationData, turns: int) -> Any:
    """Take back whole turns. Each user input begins one, and those that are held are the newest."""
    if type(turns) is not int or turns < 1:
        raise errors.InvalidInput("turns must be a whole number of 1 or more.")
    if turns <= (held := len(data.pending.held)):
        return _take_back_held(data, turns)
    messages = data.sent.history.messages
    starts = list(islice((i for i in _inputs(messages) if starts_turn(messages[i])), turns - held))
    if len(starts) + held < turns:
        raise errors.InvalidInput(f"The history has only {len(starts) + held} turn(s).")
    return _take_back_message(data, starts[-1], held)


def _take_back_held(data: ConversationData, count: int) -> Any:
    owes, is_paused = (data.position.state is s for s in (tables.TOOL_USE_PENDING, tables.PAUSED))
    outcome = tables.outcome_in_turn(owes_results=owes, is_paused=is_paused)
    data.move("rewind", data.ending(taken_back=count) if data.due is Due.NEW_TURN else outcome)
    data.journal.log("Took back input that was held.")
    return data.pending.take_held(-count)[0]["content"]


def _take_back_results(data: ConversationData) -> None:
    if results := data.pending.take_results():
        data.journal.add(values.freeze(user_message(list(results.values()))))


def _take_back_message(data: ConversationData, index: int, held: int) -> Any:
    """Take back the message at `index` with all after it, and so many `held` inputs."""
    messages = data.sent.history.messages
    kept, taken = messages[:index], messages[index]["content"]
    results = [block for block in blocks_of(messages[index]) if block["type"] == "tool_result"]
    if results and starts_turn(messages[index]):
        # An adopted message may hold results and then text, which is the later input.
        kept.append(user_message(results))
        taken = taken[len(results) :]
    elif results:
        while kept and kept[-1]["role"] == "user":
            taken = [*kept.pop()["content"], *taken]
    history = History.of(kept)
    if owed := history.cursor.owed:
        # The advisor is asked again, since its advice went by the results that are taken back.
        taken = [each for each in taken if not data.client_advisor.owns(owed[each["tool_use_id"]])]
    goes_on = owed or history.cursor.open_calls or _last_input(history) == len(kept) - 1
    outcome = tables.outcome_in_turn(owes_results=bool(owed and taken))

    data.move("rewind", outcome if goes_on else data.ending(taken_back=held))
    _take_back_results(data)
    if held:
        data.pending.take_held()
    data.pending.set_compaction(None)
    data.pending.follow_edit(messages, kept)
    data.sent.replace_history(history)
    data.sent.note_stop("tool_use" if owed else None)
    data.sent.scale_context(messages)
    later = len(messages) - index - 1
    data.journal.log(f"Took back an input, and {later} message(s) after it.", "abandoned")
    return taken


def _inputs(messages: list[Message]) -> Iterator[int]:
    """Yield the indexes of the messages that the host supplied, newest first."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user" and not isinstance(messages[index], Note):
            yield index


def _last_input(history: History) -> int | None:
    return next(_inputs(history.messages), None)


def cut_when_possible(data: ConversationData, cut: Cut | None) -> None:
    """Make the move of a trim or a summary. The `cut` waits while a turn needs the history."""
    data.change()
    if cut and (data.position.stage == "in flight" or data.is_under_way):
        data.pending.set_cut(cut)
    elif cut:
        apply_cut(data, cut)
        data.move_advisor()


def apply_cut(data: ConversationData, cut: Cut) -> None:
    """Cut the history at the last place before `cut.start` from which it stands on its own."""
    data.pending.set_cut(None)
    messages = data.sent.history.messages
    points = cuts.cut_points(messages)
    is_answered = data.position.stage == "over" and data.sent.history.cursor.role == "assistant"
    if cut.summary and is_answered:
        points.append(len(messages))
    start = max((point for point in points if point <= cut.start), default=0)
    kept = cuts.cut(messages, start)
    if cut.summary:
        data.journal.add(summary := Note(user_message(prompts.SUMMARY_LABEL + cut.summary)))
        kept = [summary, *(each for each in kept if not _is_replaced(each, messages[start:]))]
    done = "Summarised" if cut.summary else "Trimmed"
    data.edit(lambda _: kept, f"{done} the history before message {start}.")
    data.sent.scale_context(messages)


def _is_replaced(message: Message, rest: list[Message]) -> bool:
    """Whether this is an earlier summary, or a compaction block that was only carried over."""
    if message["role"] == "assistant":
        return [b["type"] for b in blocks_of(message)] == ["compaction"] and message not in rest
    return cuts.is_summary(message) and isinstance(message, Note)
