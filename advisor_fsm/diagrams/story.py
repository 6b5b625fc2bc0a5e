"""What happened in a conversation: read from any source, told as steps, and folded if long."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, groupby
from typing import Any, Literal

from attrs import Factory, define, frozen

from .. import prompts
from ..conversation import Conversation
from ..conversation.inputs import history_faults
from ..errors import InvalidInput, ProtocolError
from ..integrations import files
from ..integrations.files import TRANSCRIPT, foreign_format, kind_of
from ..machine import Consultation, exchange, tables
from ..rules import catalog, check
from ..wire import Block, Message, blocks
from ..wire.blocks import advisor_in, blocks_of, field, starts_turn, without
from ..wire.responses import CUT_OFF, DISCARDED, PAUSES, read_response
from ..wire.values import as_data, decode

_MESSAGE_PATH = re.compile(r"messages\.(\d+)(?:\.content\.(\d+))?")
_NOTES = (prompts.CONTINUE, prompts.CONSULT_NOW)


@define
class TimelineData:
    """A conversation in the one form from which a timeline is drawn, whatever its source."""

    entries: list[Message]
    """Messages, responses and log entries, as in a conversation's transcript."""
    models: dict[str, str] = Factory(dict)
    """The model ids of the executor and the advisor, where they are known."""
    consultations: dict[str, Consultation] = Factory(dict)
    faults: dict[int, dict[int | None, list[str]]] = Factory(dict)
    """The faults' descriptions, by the index of their entry, and of their block or else None."""
    typed_in: dict[int, tables.State] = Factory(dict)
    """The state in which each input of the user came, by the index of its entry."""
    is_advisor_off: bool = False
    has_stop_reasons: bool = False
    """Whether the source records stop reasons, so that a response without one broke off."""


def read_source(source: Any) -> TimelineData:
    """Read any source that `timeline` accepts, or raise an `AdvisorError`."""
    if isinstance(source, str | os.PathLike):
        documents = list(files.read(os.fspath(source)))
        first = documents[0]
        if first.kind == "snapshot":
            return _of_conversation(first.conversation())
        is_whole = len(documents) == 1 and first.kind not in ("message", "response", TRANSCRIPT)
        source = first.value if is_whole else [each.value for each in documents]
    if isinstance(source, Conversation):
        return _of_conversation(source)
    if hasattr(source, "script") and hasattr(source, "request"):
        return _of_counterexample(source)
    if isinstance(source, list | tuple):
        not_blank = (each for each in source if not (isinstance(each, str) and each.isspace()))
        source = [_parsed(each) for each in not_blank]
    elif kind_of(as_data(source)) == "response":
        source = [as_data(source)]
    if kind_of(source) == "snapshot":
        return _of_conversation(files.Document("", source).conversation())
    if isinstance(source, list) and TRANSCRIPT in map(kind_of, source):
        return _of_claude_code(source)
    if maker := foreign_format(source):
        raise InvalidInput(f"This is in the format of {maker}. Give Anthropic's messages.")
    messages = source.get("messages") if isinstance(source, Mapping) else source
    roles = [field(as_data(m), "role") for m in messages] if isinstance(messages, list) else []
    if not isinstance(messages, list) or (roles and not any(roles)):
        raise InvalidInput("Expected a conversation, a snapshot, a request or a list of messages.")
    return _of_request({"messages": _join_responses(messages)} if messages is source else source)


def _parsed(line: Any) -> Any:
    """Parse a line if it is text, giving None if it is not JSON. Other values stay as they are."""
    with suppress(ValueError, RecursionError):
        return decode(line) if isinstance(line, str | bytes) else line


def _of_conversation(chat: Conversation) -> TimelineData:
    """Read a `Conversation`, whose path also tells in which state each input came."""
    models = {"executor": chat.model} | ({"advisor": chat.advisor.model} if chat.advisor else {})
    data = TimelineData(chat.transcript, models, {each.id: each for each in chat.consultations})
    data.is_advisor_off = bool(chat.advisor) and chat.advisor_state is tables.OFF
    data.has_stop_reasons = True
    # The path may have been forgotten, or the history adopted, so they are matched from the end.
    states = [edge.source for edge in chat.path if edge.move in ("add_user", "queue_user")]
    inputs = [index for index, entry in enumerate(data.entries) if is_input(entry)]
    data.typed_in = dict(zip(reversed(inputs), map(tables.State, reversed(states)), strict=False))
    return data


def is_input(message: Message) -> bool:
    """Return whether a message is the user's input, and not a tool result or the library's note."""
    said = message.get("content")
    is_note = isinstance(said, str) and (said in _NOTES or said.startswith(prompts.SUMMARY_LABEL))
    return starts_turn(message) and not is_note


def _of_request(request: Mapping[str, Any], rules: Iterable[str] | None = None) -> TimelineData:
    """Read a request, and find its faults. If `rules` are given, only faults against them count."""
    data = TimelineData(check.well_formed(request["messages"], catalog.Findings(strict=True)))
    tools = request.get("tools")
    advisor = field(advisor_in(tools if isinstance(tools, list) else ()), "model")
    executor = request.get("model")
    for entry in data.entries:
        found = exchange.consultations_in(blocks_of(entry), advisor)
        if entry.get("usage"):
            with suppress(ProtocolError):
                found = exchange.priced(found, read_response(entry, "unknown", streamed=True))
        data.consultations |= {each.id: each for each in exchange.ended(found)}
        executor = entry.get("model") or executor
    consulted = (each.model for each in data.consultations.values() if each.model)
    models = {"executor": executor, "advisor": advisor or next(consulted, None)}
    data.models = {role: model for role, model in models.items() if isinstance(model, str)}
    params = without(request, "messages")
    # A history that ends with its answer is no prefill, since nobody has sent it.
    # A bare list says nothing of tools, and may hold whole responses.
    ignored = ("prefill", "prefill-whitespace", *["unknown-reference"] * (not params))
    messages = [_as_sent(each) if not params else each for each in request["messages"]]
    for problem in history_faults(params, messages):
        if (problem.rule in rules) if rules else (problem.rule not in ignored):
            _add_fault(data, problem.path, f"{problem.message} [{problem.rule}]")
    return data


def _as_sent(message: Any) -> Any:
    """Cut a whole response down to the message that a host would send back. Keep any other."""
    is_response = kind_of(message) == "response"
    return {name: message.get(name) for name in ("role", "content")} if is_response else message


def _add_fault(data: TimelineData, path: str, words: str) -> None:
    """Record a fault at a path such as "messages.3.content.1", or at the end if it names none."""
    place = _MESSAGE_PATH.match(path)
    entry, block = place.groups() if place else (len(data.entries), None)
    by_block = data.faults.setdefault(min(int(entry), len(data.entries)), {})
    by_block.setdefault(None if block is None else int(block), []).append(words)


def _of_counterexample(found: Any) -> TimelineData:
    """Read a `CounterExample`: its request, then its response, with only its own fault marked."""
    messages = found.request.get("messages")
    messages = [*(messages if isinstance(messages, list) else ()), *filter(None, [found.response])]
    data = _of_request({**found.request, "messages": messages}, [found.rule])
    if not data.faults:
        # The words of a crash are the agent's, and may quote a message.
        words = found.error.partition(":")[0] if found.rule == "crash" else found.error
        _add_fault(data, found.error, f"{words} [{found.rule}]")
    return data


def _of_claude_code(lines: list[Any]) -> TimelineData:
    """Read the lines of a Claude Code transcript. Subagents' lines count only if all are theirs."""
    lines = [line for line in lines if field(line, "type") in ("user", "assistant")]
    main = [m for m in lines if not (m.get("isSidechain") or m.get("parent_tool_use_id"))]
    said = (line.get("message") for line in main or lines)
    messages = _join_responses([each for each in said if field(each, "model") != "<synthetic>"])
    # Claude Code builds each request anew, and leaves out by itself a call that was never answered.
    return _of_request({"messages": messages}, ["orphan-server-result"])


def _join_responses(parts: list[Any]) -> list[Any]:
    """Merge the parts that share a response id into one message.

    Claude Code spreads a response over several lines, with tool results among them. Parts with a
    user's input between them stay apart.
    """
    messages, responses = list[Any](), dict[str, Message]()
    for part, message in zip(parts, check.well_formed(parts, catalog.Findings(True)), strict=True):
        if starts_turn(message):
            responses.clear()
        if kind_of(message) != "response" or not isinstance(key := message.get("id"), str):
            messages.append(as_data(part))
        elif key in responses:
            responses[key]["content"] += blocks_of(message)
            responses[key] |= without(message, "content")
        else:
            responses[key] = message | {"content": list(blocks_of(message))}
            messages.append(responses[key])
    return messages


Lane = Literal["user", "executor", "advisor", "tools"]
StepKind = Literal["turn", "tools", "advice", "pause", "edit", "off", "fault", "fold"]
_MAX_TEXT = 60
_BUSY = (*tables.IN_FLIGHT, tables.PAUSED, tables.TOOL_USE_PENDING)
_BLOCK_NOTES = {"compaction": "compacted", "fallback": "falls back to another model"}
_STOP_LABELS = {**dict.fromkeys(CUT_OFF, "cut off"), **dict.fromkeys(DISCARDED, "discarded")}


@frozen
class TimelineStep:
    """An arrow from one lane to another, or a note over them and those between.

    `tools`, `cost` and `failures` are for the note that sums up folded steps.
    """

    shape: Literal["asks", "answers", "note"]
    lanes: tuple[Lane, Lane]
    label: str
    kind: StepKind
    tools: Sequence[str] = ()
    cost: Decimal | None = None
    failures: int = 0


def steps_of(data: TimelineData, *, text: bool) -> list[TimelineStep]:
    """List a conversation's steps in order. With `text`, labels quote the start of each message."""
    teller = _Teller(data, text)
    for index, entry in enumerate(data.entries):
        teller.see(index, entry)
        teller.mark_faults(index)
    teller.mark_faults(len(data.entries))
    if data.is_advisor_off and not teller.is_off:
        teller.switch(is_off=True)
    return teller.steps


def count_names(names: list[str]) -> str:
    """Sum up names as in "read x3, grep, edit, 2 more", with the most frequent first."""
    counts = Counter(names).most_common()
    shown = [name[:30] if count == 1 else f"{name[:30]} x{count}" for name, count in counts[:3]]
    return ", ".join(shown + [f"{len(counts) - 3} more"] * (len(counts) > 3))


@define
class _Teller:
    """Reads a conversation's entries in order, and adds the steps for each."""

    data: TimelineData
    shows_text: bool
    steps: list[TimelineStep] = Factory(list)
    open_calls: dict[str, str] = Factory(dict)
    """The tool's name, by call id, for each server call or advisor call that has no result yet."""
    is_paused: bool = False
    is_off: bool = False
    has_held_input: bool = False
    is_answering: bool = False
    """Whether the next response is to a request that was built before input was held."""

    def see(self, index: int, entry: Message) -> None:
        """Add the steps for one entry, according to its role."""
        if entry["role"] == "assistant":
            self._response(index, entry)
        elif entry["role"] == "user":
            self._results([b for b in blocks.blocks_of(entry) if b["type"] == "tool_result"])
            if blocks.starts_turn(entry):
                self._input(entry, self.data.typed_in.get(index))
        elif entry["role"] == "system":
            self._system(entry)
        elif entry["role"] == "log":
            self._log(str(entry["content"]), entry.get("kind"))

    def mark_faults(self, index: int, block: int | None = None) -> None:
        """Add a note for each fault of one block, or else for all that are left in the entry.

        They are taken out of `data`, so that none is shown twice.
        """
        faults = self.data.faults.get(index, {})
        for at in list(faults) if block is None else [block]:
            for words in faults.pop(at, ()):
                self._note(f"Fault: {words}", "fault", "user", "tools")

    def switch(self, *, is_off: bool) -> None:
        """Add a note that the advisor is switched on or off."""
        self.is_off = is_off
        label = "the advisor is switched off" if is_off else "the advisor is switched on"
        self._note(label, "off", "executor", "advisor")

    def _note(self, label: str, kind: StepKind, *lanes: Lane) -> None:
        """Add a note over one lane or across two. By default it is over the executor."""
        lanes = lanes or ("executor",)
        self.steps.append(TimelineStep("note", (lanes[0], lanes[-1]), label, kind))

    def _with_text(self, label: str, texts: list[str]) -> str:
        """Return the label, followed by the start of the texts if text is to be shown."""
        said = " ".join(" ".join(texts)[: 10 * _MAX_TEXT].split()) if self.shows_text else ""
        ellipsis = "…" if len(said) > _MAX_TEXT else ""
        return f"{label}: {said[:_MAX_TEXT]}{ellipsis}" if said else label

    def _input(self, entry: Message, state: tables.State | None) -> None:
        """Add a prompt, a note that input is held, or a note for a message by the library.

        Input is held if it came in the middle of a turn, which `state` tells where it is known.
        """
        texts = [block["text"] for block in blocks.blocks_of(entry) if block["type"] == "text"]
        if not is_input(entry):
            is_summary = texts[0].startswith(prompts.SUMMARY_LABEL)
            asked = "to continue" if texts == [prompts.CONTINUE] else "to consult"
            self._note("a summary is added" if is_summary else f"asked {asked}", "edit")
        elif state in _BUSY or (state and self.open_calls):
            self.has_held_input = True
            self.is_answering |= state in tables.IN_FLIGHT
            self._note(self._with_text("input is held", texts), "pause", "user")
            return
        else:
            self._release_input()
            label = self._with_text("prompt", texts)
            self.steps.append(TimelineStep("asks", ("user", "executor"), label, "turn"))
        self.is_paused = False
        self._abandon()

    def _release_input(self) -> None:
        """Add the arrow by which held input reaches the executor, if any is held."""
        if self.has_held_input:
            self.steps.append(TimelineStep("asks", ("user", "executor"), "the held input", "pause"))
        self.has_held_input = False

    def _abandon(self) -> None:
        """Add a note for each open call that it has no result, and forget those calls."""
        for name in self.open_calls.values():
            self._note("no result", "pause", "advisor" if name == blocks.ADVISOR else "tools")
        self.open_calls.clear()

    def _response(self, index: int, entry: Message) -> None:
        """Add the steps of an assistant message: its calls and results, then how it ended."""
        following = self.data.entries[index + 1 : index + 2]
        goes_on = [each["role"] for each in following] == ["assistant"]
        if not (self.is_answering or self.is_paused or self.open_calls):
            self._release_input()
        self.is_answering, calls, texts = False, list[str](), list[str]()
        for at, block in enumerate(blocks.blocks_of(entry)):
            kind, name = block["type"], str(block.get("name"))
            if kind == "text":
                texts.append(block["text"])
            elif kind == "tool_use" and name != blocks.ADVISOR:
                calls.append(name)
            elif kind == "tool_use" or kind in blocks.SERVER_CALLS:
                self.open_calls[block["id"]] = name
                self._call([name])
            elif blocks.is_server_result(block):
                self._results([block])
            elif kind in _BLOCK_NOTES:
                self._note(_BLOCK_NOTES[kind], "edit")
            self.mark_faults(index, at)
        self._call(calls)
        has_calls = any(block["type"] == "tool_use" for block in blocks.blocks_of(entry))
        stop = str(entry.get("stop_reason"))
        broke_off = self.data.has_stop_reasons and entry.get("stop_reason", "") is None
        seems_paused = stop == "None" and bool(self.open_calls) and not has_calls
        self.is_paused = not broke_off and (stop in PAUSES or seems_paused)
        if broke_off:
            self._note("broke off", "pause")
        elif stop in _STOP_LABELS:
            self._note(f"{_STOP_LABELS[stop]} ({stop})", "pause")
        elif self.is_paused:
            self._note("paused", "pause")
        elif not has_calls and not (goes_on and stop == "None"):
            label = self._with_text("answer", texts)
            self.steps.append(TimelineStep("answers", ("executor", "user"), label, "turn"))

    def _call(self, names: list[str]) -> None:
        """Add one arrow for a consultation, or for a round of calls to these tools."""
        if names == [blocks.ADVISOR]:
            self.is_off = False
            self.steps.append(TimelineStep("asks", ("executor", "advisor"), "consults", "advice"))
        elif names:
            step = TimelineStep("asks", ("executor", "tools"), count_names(names), "tools", names)
            self.steps.append(step)

    def _results(self, results: list[Block]) -> None:
        """Close the calls. Add one arrow for all tool results, and one for each consultation."""
        own, advice = list[Block](), list[Block]()
        for result in results:
            name = self.open_calls.pop(result["tool_use_id"], None)
            is_advice = name == blocks.ADVISOR or result["type"] == blocks.ADVISOR_RESULT
            (advice if is_advice else own).append(result)
        if own:
            errors = sum(bool(each.get("is_error")) for each in own)
            label = "result" if len(own) == 1 else f"{len(own)} results"
            label += f", {errors} failed" * bool(errors)
            step = TimelineStep("answers", ("tools", "executor"), label, "tools", failures=errors)
            self.steps.append(step)
        for result in advice:
            self._advice(result)

    def _advice(self, result: Block) -> None:
        """Add the arrow back from the advisor, with the outcome and the cost if they are known."""
        label, cost, said = "failed" if result.get("is_error") else "advised", None, None
        if known := self.data.consultations.get(result["tool_use_id"]):
            cost, said = known.cost, known.advice
            details = (known.error_code, known.encrypted and "encrypted", cost and f"${cost:.4f}")
            label = ", ".join([known.status, *map(str, filter(None, details))])
        label = self._with_text(label, [said or ""])
        step = TimelineStep("answers", ("advisor", "executor"), label, "advice", cost=cost)
        self.steps.append(step)

    def _system(self, entry: Message) -> None:
        """Add a note for each tool change and instruction in a system message."""
        self._release_input()
        for block in blocks.blocks_of(entry):
            name, is_removal = blocks.changed_tool(block)[0], block["type"] == "tool_removal"
            if name == blocks.ADVISOR:
                self.switch(is_off=is_removal)
            elif name:
                self._note(f"{name} is {'removed' if is_removal else 'added'}", "edit", "tools")
            elif not str(blocks.field(block, "text")).startswith(prompts.SWITCH_LABEL):
                self._note(self._with_text("an instruction", [block.get("text", "")]), "edit")

    def _log(self, words: str, kind: object) -> None:
        self.is_answering = False
        if kind in ("advisor_on", "advisor_off"):
            self.switch(is_off=kind == "advisor_off")
            return
        if kind == "abandoned":
            self.is_paused = False
            self._abandon()
        self._note(words, "edit", "user", "advisor")


_MAX_ROUNDS, _MAX_TURNS, _MAX_STEPS = 2, 4, 300
_AROUND_A_FAULT = 6
_Steps = list[TimelineStep]


def folded(steps: _Steps) -> _Steps:
    """Shorten a timeline: fold tool rounds, then plain turns, then the middle if still too long."""
    steps = _fold(steps, lambda step: step.kind == "tools", _fold_rounds)
    steps = _fold(steps, lambda step: step.kind in ("tools", "turn"), _fold_turns)
    if len(steps) <= _MAX_STEPS:
        return steps
    # The start, the end and the first faults stay. Mermaid takes 50,000 characters at most.
    share = _MAX_STEPS // 3
    faults = [at for at, step in enumerate(steps) if step.kind == "fault"]
    kept = faults[: share // _AROUND_A_FAULT]
    near = {at for fault in kept for at in range(fault - _AROUND_A_FAULT, fault + 1)}
    middle = {id(step) for at, step in enumerate(steps[:-share]) if at >= share and at not in near}
    return _fold(steps, lambda step: id(step) in middle, _fold_all)


def _fold(
    steps: _Steps, may_fold: Callable[[TimelineStep], bool], fold: Callable[[_Steps], _Steps]
) -> _Steps:
    """Replace each run of steps that `may_fold` accepts with what `fold` makes of it."""
    runs = (fold(list(run)) if folds else run for folds, run in groupby(steps, may_fold))
    return list(chain.from_iterable(runs))


def _fold_rounds(run: _Steps) -> _Steps:
    """Replace a run of tool calls and results with one note, if it has too many rounds."""
    asks = [at for at, step in enumerate(run) if step.shape == "asks" and at + 1 < len(run)]
    if len(asks) <= _MAX_ROUNDS:
        return run
    # A result whose call came earlier stays, and so does a call whose result comes later.
    end = len(run) - (run[-1].shape == "asks")
    names = [name for at in asks for name in run[at].tools]
    failures = sum(step.failures for step in run[asks[0] : end])
    failed = f", {failures} failed" if failures else ""
    label = f"{len(asks)} tool rounds: {count_names(names)}{failed}"
    note = TimelineStep("note", ("executor", "tools"), label, "tools", names)
    return [*run[: asks[0]], note, *run[end:]]


def _fold_turns(run: _Steps) -> _Steps:
    """Replace all but the first and the last of a run of turns with one note, if it is too long."""
    prompts = [at for at, step in enumerate(run) if step.lanes[0] == "user"]
    if len(prompts) <= _MAX_TURNS:
        return run
    label = f"{len(prompts) - 2} turns with no consultation"
    note = TimelineStep("note", ("user", "tools"), label, "fold")
    return [*run[: prompts[1]], note, *run[prompts[-1] :]]


def _fold_all(run: _Steps) -> _Steps:
    """Replace any steps with one note that counts their consultations, cost and faults."""
    advice = [step for step in run if step.kind == "advice" and step.shape == "answers"]
    cost = sum((step.cost or 0 for step in advice), Decimal(0))
    faults = sum(step.kind == "fault" for step in run)
    label = f"{len(run):,} more steps, with {len(advice):,} consultations"
    label += f" for ${cost:.4f}" * bool(cost) + f" and {faults:,} faults" * bool(faults)
    return [TimelineStep("note", ("user", "tools"), label, "fold")]
