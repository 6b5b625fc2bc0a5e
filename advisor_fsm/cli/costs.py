"""The commands `usage` and `models`. In files, one response may stand many times, and in pieces."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

from attrs import asdict, astuple, evolve

from ..conversation import snapshot
from ..errors import ProtocolError
from ..integrations.files import TRANSCRIPT, Document, Unreadable, read
from ..spend import Ledger
from ..wire import Block, Response, Stream, Tokens, blocks
from ..wire.models import MODELS, advisors_for, dollars, lookup
from ..wire.responses import is_ignored, read_response
from .output import CLEAN, PROBLEMS, InputErrors, complain, say, say_json, say_table

_TOKEN_KEYS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_MAX_FAULTS = 20


class Spending:
    """Collects responses, snapshots and Claude Code runs from files, and counts each only once.

    `is_understood` says whether anything was found that can have a cost. If not, a total of zero
    would mislead.
    """

    def __init__(self, report: Callable[[object], None]) -> None:
        self.is_understood, self._report = False, report
        self._responses: dict[object, Response] = {}
        self._ledgers: list[Ledger] = []
        self._runs: dict[object, tuple[Block, list[object]]] = {}
        """The last result and the response ids of each run in Claude Code's `stream-json`."""

    def add_file(self, path: str) -> None:
        """Collect all that a file holds, and report each value that cannot be used."""
        self._stream, self._awaiting_result = Stream(), list[object]()
        self._is_transcript, faults = False, 0
        self._file = object()  # Names a run that has no session id.
        for document in read(path, self._report):
            try:
                self._add(document)
            except (Unreadable, ProtocolError, ValueError) as error:
                self._report(f"{document.source}: {error}")
                if (faults := faults + 1) > _MAX_FAULTS:
                    self._report(f"{path}: the rest of the file is not read")
                    break
        self._end_stream(path)
        if self._awaiting_result:
            self._report(f"{path}: it ends before its result, so most output is missing")

    def _add(self, document: Document) -> None:
        """Collect one JSON value, according to its kind."""
        kind, value = document.kind, document.value
        if kind == "messages" and not any(isinstance(each, list) for each in value):
            for item in document.items():
                self._add(item)
        elif kind == "snapshot":
            self._ledgers.append(snapshot.load(value).accounts.own.ledger)
            self.is_understood = True
        elif kind == "response":
            self._add_response(value)
        elif kind == "batch result" and blocks.field(value, "result", "type") == "succeeded":
            self._add_response(value["result"].get("message"))
        elif kind in ("batch result", "error"):
            self.is_understood = True
        elif kind == "stream event":
            self._add_event(value, document.source)
        elif kind == TRANSCRIPT:
            self._add_line(value)
        elif kind == "message" and value["role"] == "assistant":
            raise Unreadable("the assistant's message has no usage")
        elif kind != "message" and not (self._is_transcript and blocks.field(value, "type")):
            raise Unreadable(f"expected responses, a transcript or a snapshot; found: {kind}")

    def _add_response(self, value: Any) -> object:
        """Store a response in place of any earlier copy, and return its key.

        The last copy has the right usage. Each copy may hold other blocks, so the advisor's results
        are kept from all of them.
        """
        usage = blocks.field(value, "usage")
        if not isinstance(usage, dict) or not usage.keys() & {"input_tokens", "iterations"}:
            raise Unreadable("the response has no usage in tokens")
        response = read_response({"content": [], **value}, "unknown", streamed=True)
        key = response.id or object()
        earlier = self._responses[key].content if key in self._responses else ()
        results = (b for b in (*earlier, *response.content) if b["type"] == blocks.ADVISOR_RESULT)
        content = list({block["tool_use_id"]: block for block in results}.values())
        self._responses[key], self.is_understood = evolve(response, content=content), True
        return key

    def _add_event(self, event: Block, source: str) -> None:
        """Add an event to the current stream. One file may hold several streams in a row."""
        if event["type"] == "message_start":
            self._end_stream(source)
        if not (self._stream.add_piece(event) or is_ignored(event)):
            self._stream.add(event)
        if event["type"] == "message_stop":
            self._end_stream(source)

    def _end_stream(self, source: str) -> None:
        """Store the current stream's response, report it if it broke off, and start a new one."""
        stream, self._stream = self._stream, Stream()
        if blocks.field(stream.message, "usage"):
            self._add_response(stream.response())
        if stream.has_begun and not blocks.field(stream.message, "stop_reason"):
            self._report(f"{source}: a stream breaks off, so most of its cost is missing")

    def _add_line(self, line: Block) -> None:
        """Collect a line of a Claude Code transcript, or of its `stream-json` output.

        In `stream-json`, a run's responses are followed by a `result` line with their totals.
        """
        self._is_transcript, message = True, line.get("message")
        # Claude Code writes its own notices as responses of this model.
        if line["type"] == "assistant" and blocks.field(message, "model") != "<synthetic>":
            key = self._add_response(message)
            if "session_id" in line or "parent_tool_use_id" in line:
                self._awaiting_result.append(key)
        elif line["type"] == "result":
            # A run that takes several prompts has a result for each, with the totals so far.
            run = str(line["session_id"]) if line.get("session_id") else self._file
            earlier, ids = self._runs.get(run, (line, []))
            if _cost_of(earlier) > _cost_of(line):
                self._runs[object()], ids = self._runs[run], []  # It was resumed by a new process.
            self._runs[run], self._awaiting_result = (line, [*ids, *self._awaiting_result]), []
            self.is_understood = True

    def total(self) -> Ledger:
        """Add up all that was collected into one ledger.

        A response that did not consult does not name its advisor, so the first advisor found is
        assumed for all.
        """
        ledger, responses = Ledger(), dict(self._responses)
        advisor = next(iter(_models_in(responses.values(), "advisor_message")), None)
        for result, ids in self._runs.values():
            own = [responses.pop(each) for each in ids if each in responses]
            ledger.add(_ledger_of_run(result, own))
        for each in self._ledgers:
            ledger.add(each)
        for response in responses.values():
            ledger.record(response, advisor)
        return ledger


def _models_in(responses: Iterable[Response], entry_type: str) -> list[str]:
    """List the model of each entry of this type in the responses' usage."""
    return [model for each in responses for kind, model, _ in each.entries if kind == entry_type]


def _model_totals(result: Block) -> list[tuple[str, Tokens, Decimal]]:
    """Read each model's name, tokens and cost from a `result` line of Claude Code."""
    if not isinstance(totals := result.get("modelUsage"), dict):
        raise Unreadable("the result has no modelUsage")
    counts = [[blocks.field(row, name) or 0 for name in _TOKEN_KEYS] for row in totals.values()]
    if any(type(count) is not int for row in counts for count in row):
        raise Unreadable("the result's modelUsage holds a count that is not one")
    costs = [dollars(blocks.field(row, "costUSD")) for row in totals.values()]
    return list(zip(totals, (Tokens(*row) for row in counts), costs, strict=True))


def _cost_of(result: Block) -> Decimal:
    """Return the total cost that a `result` line reports."""
    return sum((cost for *_, cost in _model_totals(result)), Decimal(0))


def _ledger_of_run(result: Block, responses: list[Response]) -> Ledger:
    """Build the ledger of one Claude Code run from the totals in its `result` line.

    The run's responses have only placeholders for their output tokens. They serve to count the
    consultations, and to tell the advisor's model from the executor's.
    """
    last = read_response({"content": [], "usage": result.get("usage")}, "unknown", streamed=True)
    executors = set(_models_in(responses, "message"))
    advisors = set(_models_in([*responses, last], "advisor_message")) - executors
    shown = sum(blocks.is_advice(block) for each in responses for block in each.content)
    billed = len(_models_in([last], "advisor_message"))
    ledger = Ledger(advisor_calls=max(shown, billed), advisor_only_cost=None)
    rows = _model_totals(result)
    if shown and not advisors:
        advisors = {model for model, *_ in rows} - executors
    for model, tokens, cost in rows:
        rounded = cost.quantize(Decimal("1e-10"))
        ledger.charge(model, tokens, rounded, None, advising=model in advisors)
    ledger.context_tokens = last.entries[-1][2].prompt if last.entries else 0
    return ledger


def usage(args: Namespace) -> int:
    """Run `usage`: add up the cost of the responses in files and folders, and print it."""
    errors = InputErrors()
    spending = Spending(errors.report)
    for path in args.files:
        inside = sorted(Path(path).rglob("*.jsonl")) if os.path.isdir(path) else [path]
        if not inside:
            errors.report(f"{path}: the folder has no .jsonl file")
        for each in inside:
            spending.add_file(str(each))
    if not (spending.is_understood or errors.status):
        errors.report("Nothing here is a response, so there is no cost to report.")
    status, total = errors.status, spending.total().summary()
    if status and not total.by_model:
        return status
    if args.json:
        say_json(asdict(total))
        return status
    rows = [["model", "input", "output", "cache read", "cache write", "cost"]]
    for name, each in total.by_model.items():
        *tokens, cost = astuple(each)
        rows.append([name, *(f"{count:,}" for count in tokens), _money(cost)])
    say_table(rows)
    share = f" ({total.advisor_cost / total.cost:.0%})" if total.cost and total.advisor_cost else ""
    say(f"Total: {_money(total.cost)}")
    say(f"Advisor: {_money(total.advisor_cost)}{share} in {total.advisor_calls} consultation(s)")
    if total.unpriced_calls:
        say(f"Not included: {total.unpriced_calls} call(s) of unknown cost")
    if total.estimated_cost != total.cost:
        say(f"Estimated total, with stopped and lost requests: {_money(total.estimated_cost)}")
    if total.advisor_cost and total.estimated_advisor_only_cost:
        say(f"Estimated on the advisor's model alone: {_money(total.estimated_advisor_only_cost)}")
    say(f"Context of the last response: {total.context_tokens:,} tokens")
    return status


def _money(amount: Decimal | None) -> str:
    """Format an amount of dollars, without rounding it."""
    return "unknown" if amount is None else f"${amount.normalize():f}"


def models(args: Namespace) -> int:
    """Run `models`: list the advisors that an executor accepts, or else print the model table."""
    if args.executor:
        accepted = advisors_for(args.executor)
        if not lookup(args.executor).known:
            complain(f"{args.executor} is not in the model table, so no advisor can be ruled out.")
        if not accepted:
            complain(f"{args.executor} cannot use the advisor tool.")
        if args.json:
            say_json(accepted)
        else:
            for name in accepted:
                say(name)
        return CLEAN if accepted else PROBLEMS
    if args.json:
        say_json([asdict(each) | {"advisors": advisors_for(each.id)} for each in MODELS.values()])
    else:
        say_table(model_table())
    return CLEAN


def model_table() -> list[list[str]]:
    """Return the model table as rows of text, with the headings first."""

    word = {True: "yes", False: "no"}
    rows = [["model", "rank", "its advice", "forced choice", "binds thinking", "system messages"]]
    for model in MODELS.values():
        advice = "none" if model.rank == 1 else "encrypted" if model.encrypts_advice else "plain"
        traits = [word[model.forced_choice], model.binds_thinking, word[model.system_messages]]
        rows.append([model.id, str(model.rank), advice, *traits])
    return rows
