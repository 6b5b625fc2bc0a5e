"""The steps of a conversation's timeline, folded where there are too many to read."""

from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import chain, groupby
from typing import Literal

from attrs import Factory, define, frozen

from .. import prompts
from ..machine import tables
from ..wire import Block, Message, blocks
from ..wire.responses import CUT_OFF, DISCARDED, PAUSES
from .sources import TimelineData, is_input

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
