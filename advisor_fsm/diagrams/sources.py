"""Reading whatever a timeline is drawn from, into one form."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from attrs import Factory, define

from .. import prompts
from ..conversation import Conversation
from ..conversation.adoption import history_faults
from ..errors import InvalidInput, ProtocolError
from ..integrations import files
from ..integrations.files.formats import TRANSCRIPT, foreign_format, kind_of
from ..machine import tables
from ..machine.events import Consultation, consultations_in, ended
from ..machine.exchange import priced
from ..rules.catalog import Findings
from ..rules.malformed import well_formed
from ..wire.blocks import Message, advisor_in, blocks_of, field, starts_turn
from ..wire.frozen import as_data
from ..wire.responses import read_response

_PLACE = re.compile(r"messages\.(\d+)(?:\.content\.(\d+))?")
_NOTES = (prompts.CONTINUE, prompts.CONSULT_NOW)


@define
class Record:
    entries: list[Message]
    """Messages, responses and log entries, as in a conversation's transcript."""
    models: dict[str, str] = Factory(dict)
    """For the executor and the advisor, where they are known."""
    consultations: dict[str, Consultation] = Factory(dict)
    faults: list[tuple[int, int | None, str]] = Factory(list)
    """Each with the index of its entry, and of its block if it has one."""
    typed_in: dict[int, tables.State] = Factory(dict)
    """For the index of a user's input, the state in which it came."""
    is_advisor_off: bool = False


def read(source: Any) -> Record:
    if isinstance(source, str | os.PathLike):
        documents = list(files.read(os.fspath(source)))
        if documents[0].kind == "snapshot":
            return _of_conversation(documents[0].conversation())
        is_whole = len(documents) == 1 and documents[0].kind not in (
            "message",
            "response",
            TRANSCRIPT,
        )
        source = documents[0].value if is_whole else [each.value for each in documents]
    if isinstance(source, Conversation):
        return _of_conversation(source)
    if hasattr(source, "script") and hasattr(source, "request"):
        return _of_counterexample(source)
    source = list(source) if isinstance(source, tuple) else source
    if kind_of(source) == "snapshot":
        return _of_conversation(files.Document("", source).conversation())
    if isinstance(source, list) and TRANSCRIPT in map(kind_of, source):
        return _of_claude_code(source)
    if maker := foreign_format(source):
        raise InvalidInput(f"This is in the format of {maker}. Give Anthropic's messages.")
    request = {"messages": source} if isinstance(source, list) else source
    messages = request.get("messages") if isinstance(request, Mapping) else None
    if not isinstance(messages, list) or (
        messages and not any(field(as_data(m), "role") for m in messages)
    ):
        raise InvalidInput("Expected a conversation, a snapshot, a request or a list of messages.")
    return _of_request(request)


def _of_conversation(chat: Conversation) -> Record:
    models = {"executor": chat.model} | ({"advisor": chat.advisor.model} if chat.advisor else {})
    record = Record(chat.transcript, models, {each.id: each for each in chat.consultations})
    record.is_advisor_off = bool(chat.advisor) and chat.advisor_state is tables.OFF
    # The path may have been forgotten, or the history adopted, so they are matched from the end.
    states = (
        edge.source for edge in reversed(chat.path) if edge.move in ("add_user", "queue_user")
    )
    inputs = (i for i in reversed(range(len(record.entries))) if is_input(record.entries[i]))
    record.typed_in = dict(zip(inputs, map(tables.State, states), strict=False))
    return record


def is_input(message: Message) -> bool:
    """Whether it is the user's, and not a note that the library wrote."""
    said = message.get("content")
    is_note = isinstance(said, str) and (said in _NOTES or said.startswith(prompts.SUMMARY_LABEL))
    return starts_turn(message) and not is_note


def _of_request(request: Mapping[str, Any], rules: Iterable[str] | None = None) -> Record:
    """Only faults against these `rules` are marked, if they are given."""
    record = Record(well_formed(request["messages"], Findings(strict=True)))
    tools = request.get("tools")
    advisor = field(advisor_in(tools if isinstance(tools, list) else ()), "model")
    models = {"executor": request.get("model"), "advisor": advisor}
    for entry in record.entries:
        found = consultations_in(blocks_of(entry), advisor)
        with suppress(ProtocolError):
            found = (
                priced(found, read_response(entry, "unknown", streamed=True))
                if entry.get("usage")
                else found
            )
        record.consultations |= {each.id: each for each in ended(found)}
        models["executor"] = entry.get("model") or models["executor"]
    models["advisor"] = advisor or next(
        (c.model for c in record.consultations.values() if c.model), None
    )
    record.models = {role: model for role, model in models.items() if isinstance(model, str)}
    params = {name: value for name, value in request.items() if name != "messages"}
    # A history that ends with its answer is no prefill, since nobody has sent it.
    for problem in history_faults(params, request["messages"]):
        if problem.rule in rules if rules else not problem.rule.startswith("prefill"):
            _mark(record, problem.path, f"{problem.message} [{problem.rule}]")
    return record


def _mark(record: Record, path: str, words: str) -> None:
    entry, block = place.groups() if (place := _PLACE.match(path)) else (len(record.entries), None)
    record.faults.append(
        (min(int(entry), len(record.entries)), None if block is None else int(block), words)
    )


def _of_counterexample(found: Any) -> Record:
    messages = found.request.get("messages")
    messages = [*(messages if isinstance(messages, list) else ()), *filter(None, [found.response])]
    record = _of_request({**found.request, "messages": messages}, [found.rule])
    if not record.faults:
        # The words of a crash are the agent's, and may quote a message.
        words = found.error.partition(":")[0] if found.rule == "crash" else found.error
        _mark(record, found.error, f"{words} [{found.rule}]")
    return record


def _of_claude_code(lines: list[Any]) -> Record:
    """A response is spread over lines, with tool results among them. User text does part it."""
    spoken = [line for line in lines if field(line, "type") in ("user", "assistant")]
    main = [
        line for line in spoken if not (line.get("isSidechain") or line.get("parent_tool_use_id"))
    ]
    messages, responses = list[Message](), dict[str, Message]()
    for message in well_formed([line.get("message") for line in main or spoken], Findings(True)):
        if message.get("model") == "<synthetic>":
            continue
        if starts_turn(message):
            responses.clear()
        if (key := str(message.get("id") or id(message))) in responses:
            responses[key] |= message | {
                "content": [*blocks_of(responses[key]), *blocks_of(message)]
            }
        else:
            messages.append(responses.setdefault(key, message))
    # Claude Code builds each request anew, and leaves out by itself a call that was never answered.
    return _of_request({"messages": messages}, ["orphan-server-result"])
