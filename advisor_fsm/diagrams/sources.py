"""Reading whatever a timeline is drawn from, into one form."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from attrs import Factory, define

from .. import prompts
from ..conversation import Conversation
from ..conversation.inputs import history_faults
from ..errors import InvalidInput, ProtocolError
from ..integrations import files
from ..integrations.files import TRANSCRIPT, foreign_format, kind_of
from ..machine import Consultation, events, exchange, tables
from ..rules import catalog, check
from ..wire import Message
from ..wire.blocks import advisor_in, blocks_of, field, starts_turn, without
from ..wire.responses import read_response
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
        found = events.consultations_in(blocks_of(entry), advisor)
        if entry.get("usage"):
            with suppress(ProtocolError):
                found = exchange.priced(found, read_response(entry, "unknown", streamed=True))
        data.consultations |= {each.id: each for each in events.ended(found)}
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
