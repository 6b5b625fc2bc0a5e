"""A conversation to and from the stored schema, without its credentials."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ..history.content import without_surrogates
from ..history.cursor import Cursor
from ..history.messages import Note
from ..machine import tables
from ..machine.tables import Position
from ..rules import steps
from ..rules.check import check_settings
from ..wire.advisor import Advisor
from ..wire.blocks import Block, Message, is_directive, without
from ..wire.frozen import FrozenDict, freeze, given
from ..wire.shape import block_fault
from ..wire.storage import from_keys, keys_of
from .adoption import history_faults, take_in
from .client_advisor import ClientAdvisor, request_for
from .data import ConversationData, InFlight, Journal, Pending, Sent
from .schema import FORMAT, SavedSettings
from .secrets import public_params, without_tokens
from .settings import Prefix, Settings, read_params, read_tools

_EDGES = {f"{e.source} {e.move} {e.dest}": e for e in tables.CONVERSATION.edges.values()}


def save(data: ConversationData) -> dict[str, Any]:
    position, pending, sent, journal = data.position, data.pending, data.sent, data.journal
    # A message that stands in the transcript unchanged is stored as its index there.
    indexes = {id(entry.get("content")): index for index, entry in enumerate(journal.transcript)}

    def stored(message: Message) -> Any:
        index = indexes.get(id(message.get("content")))
        same = index is not None and journal.transcript[index]["role"] == message["role"]
        return index if same and len(message) == 2 and "content" in message else message

    snapshot = {
        "state": position.state,
        "advisor_state": position.advisor_state,
        "path": [f"{edge.source} {edge.move} {edge.dest}" for edge in position.path],
        "turn": _turn(data),
        "settings": _save_settings(data.settings),
        "head": sent.prefix and _save_prefix(sent.prefix),
        "flight": sent.flight and _save_flight(sent.flight),
        "used": data.client_advisor.used,
        "ledger": evolve(data.accounts.own.ledger, context_tokens=sent.context_tokens),
        "turn_ledger": data.accounts.own.turn,
        "messages": list(map(stored, sent.history.messages)),
        "notes": [i for i, each in enumerate(sent.history.messages) if isinstance(each, Note)],
    }
    return FORMAT.write(snapshot | keys_of(pending) | keys_of(sent) | keys_of(journal))


def _save_prefix(prefix: Prefix) -> Block:
    settings = _save_settings(prefix.settings)
    return {"settings": settings, "tools": prefix.tools, "system": prefix.system}


def _save_settings(settings: Settings) -> Block:
    fields = {name: getattr(settings, name) for name in SavedSettings.__annotations__}
    advisor = settings.advisor and settings.advisor._definition()
    return fields | {"params": public_params(settings.params), "advisor": advisor}


def _turn(data: ConversationData) -> str:
    if flight := data.sent.flight:
        return "paused" if flight.resumes_pause else "open"
    return data.position.stage


def _save_flight(flight: InFlight) -> Block:
    stream = evolve(flight.stream, message=without_tokens(flight.stream.message))
    return {
        "resend_as": "paused" if flight.resumes_pause else "open",
        "forced": flight.forced,
        "consults": flight.consults,
        "advisor": flight.advisor if flight.consults else None,
        "stream": stream if stream.has_begun else None,
    }


def load(saved: Mapping[str, Any]) -> ConversationData:
    with FORMAT.reading(saved) as stored:
        is_past_turn = stored["turn"] == "over" and bool(stored["held"])
        path = [_EDGES[step] for step in stored["path"]]
        data = ConversationData.of(
            _load_settings(stored["settings"]),
            stored["ledger"],
            stored["turn_ledger"],
            position=Position(stored["state"], stored["advisor_state"], is_past_turn, path),
            pending=from_keys(Pending, stored),
            sent=from_keys(Sent, stored, context_tokens=stored["ledger"].context_tokens),
            journal=Journal(consultations=stored["consultations"]),
            client_advisor=ClientAdvisor(used=stored["used"]),
        )
        if stored["head"]:
            data.declare(_load_prefix(stored["head"]))
        _load_history(data, stored["transcript"], stored["messages"], stored["notes"])
        if stored["flight"]:
            data.sent.flight = _load_flight(stored["flight"], data)
        _check_loose_ends(data, stored["turn"])
        # A model that has been registered since can change what the budget affords.
        data.position.begin(is_spent=data.is_spent())
        return data if data.position.state is stored["state"] else data.begin()


def _load_settings(stored: Block) -> Settings:
    # An earlier release let through what these two correct.
    stored = without_surrogates(stored)
    stored |= {"params": steps.mend_thinking(stored["params"]), "tools": freeze(stored["tools"])}
    stored |= {name: tuple(stored[name]) for name in ("tools", "instructions")}
    advisor, client_side = stored["advisor"], stored.pop("is_client_side")
    advisor = None if advisor is None else Advisor.from_tool(advisor, client_side=client_side)
    return Settings(
        **stored | {"params": read_params(stored["params"]), "advisor": advisor}
    ).checked()


def _load_prefix(stored: Block) -> Prefix:
    stored |= freeze(without_surrogates({name: stored[name] for name in ("tools", "system")}))
    read_tools(stored["tools"])
    for problem in check_settings(given(without(stored, "settings")), None):
        if problem.severity == "error":
            raise ValueError(problem)
    return Prefix(_load_settings(stored["settings"]), tuple(stored["tools"]), stored["system"])


def _load_flight(stored: Block, data: ConversationData) -> InFlight:
    if not (prefix := data.sent.prefix):
        raise ValueError("its turn has no request")
    flight = InFlight(
        prefix.request(), prefix.advisor, data.sent.history.cursor, data.advisor_model
    )
    if stored["consults"]:
        advisor = Advisor.from_tool(stored["advisor"], client_side=True)
        request, tool = request_for(advisor, data.settings.params)
        flight = InFlight(request, tool, Cursor(), advisor.model, consults=stored["consults"])
    if stream := stored["stream"]:
        content = stream.content
        if any(map(block_fault, content)) or not set(stream.open) <= set(range(len(content))):
            raise ValueError("its stream is malformed")
        flight.stream = stream
        flight.calls = flight.calls.after(content)
    flight.resumes_pause, flight.forced = stored["resend_as"] == "paused", stored["forced"]
    return flight


def _load_history(
    data: ConversationData, transcript: list[Message], messages: list[Any], notes: list[int]
) -> None:
    for entry in transcript:
        if not (is_directive(entry) or "content" in entry):
            raise ValueError("an entry of its transcript is empty")
        data.journal.add(entry)
    for index, message in enumerate(messages):
        if type(message) is int and message >= 0:
            entry = transcript[message]
            messages[index] = FrozenDict(role=entry["role"], content=entry["content"])
    for index in notes:
        messages[index] = Note(messages[index])
    problems = history_faults({}, messages, data.settings.platform)
    # An earlier release let through some content that is now repaired.
    take_in(data, messages, [*problems, *history_faults({}, data.pending.held)])
    if not all(each.get("content") or is_directive(each) for each in messages):
        raise ValueError("a message is empty")


def _check_loose_ends(data: ConversationData, turn: str) -> None:
    """Raise `ValueError` if the parts contradict each other."""
    sent, pending, state = data.sent, data.pending, data.position.state
    cursor, flight, due = sent.history.cursor, sent.flight, data.consultations_due()
    is_owed = any(map(data.is_owed_by_host, cursor.owed))
    consults = flight and flight.consults
    is_consulting = bool(consults or (flight and flight.calls.advisor_ids))
    faults = {
        f"it cannot be in {state}": turn != _turn(data)
        or (state in tables.IN_FLIGHT) != bool(flight)
        or (state is tables.AWAITING_ADVISOR) != is_consulting
        or (state is tables.TOOL_USE_PENDING) != is_owed
        or (due and not (is_owed or consults or (state is tables.READY and turn == "open")))
        or (consults and consults not in due)
        or (data.position.is_past_turn and state is not tables.READY),
        "a result is malformed": any(map(block_fault, pending.results.values())),
        "a result answers no call": pending.results
        and not pending.results.keys() < cursor.owed.keys(),
        "its turn has no request": (data.is_under_way or cursor.owed) and not sent.prefix,
        "its turn has no messages": turn != "over" and not cursor.role,
        "a call is open after the turn": turn == "over" and cursor.open_calls,
        "it has nothing to compact": pending.compaction and not sent.prefix,
        "a cut is out of range": pending.cut and pending.cut.start > len(sent.history.messages),
    }
    for fault, present in faults.items():
        if present:
            raise ValueError(fault)
