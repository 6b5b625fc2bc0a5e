"""A conversation as stored data: its keys, its older formats, and saving and loading it.

A snapshot holds no credentials. What may hold one stays only if it plainly does not.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from attrs import evolve

from ..history import Cursor, Note
from ..history.content import without_surrogates
from ..machine import AdvisorState, Position, State, tables
from ..rules import check, steps
from ..spend import Budget, Ledger
from ..spend.ledger import budget_with_a_total, ledger_with_totals
from ..wire import Advisor, Block, Format, FrozenDict, Message, Stream
from ..wire.blocks import TRANSPORT, block_fault, is_directive, without
from ..wire.storage import from_keys, keys_of, types_of
from ..wire.values import freeze, given
from . import client_advisor, inputs
from .data import ConversationData, InFlight, Journal, Pending, Sent
from .settings import ROUTING, Prefix, Settings, read_params, read_tools


class SavedSettings(TypedDict):
    params: Block
    tools: tuple[Block, ...]
    advisor: Block | None
    is_client_side: bool
    budget: Budget
    enabled: bool
    instructions: tuple[str, ...]
    platform: str | None


class SavedPrefix(TypedDict):
    settings: SavedSettings
    tools: list[Block]
    system: Any


class SavedFlight(TypedDict):
    resend_as: Literal["open", "paused"]
    forced: bool
    stream: Stream | None
    consults: str | None
    advisor: Block | None
    """With `consults`, the call and the definition of a client-side advisor that is asked."""


_Parts = TypedDict("_Parts", types_of(Pending, Sent, Journal))  # type: ignore[misc]


class Snapshot(_Parts):
    """The keys of the parts that store themselves, and these. See docs/reference.md."""

    state: State
    advisor_state: AdvisorState
    settings: SavedSettings
    head: SavedPrefix | None
    turn: Literal["over", "open", "paused"]
    flight: SavedFlight | None
    used: int
    ledger: Ledger
    turn_ledger: Ledger
    messages: list[Any]
    notes: list[int]
    path: list[str]


def _to_format_2(data: Block) -> Block:
    head, unpriced = data["head"], dict.fromkeys(("model", "tokens", "cost"))
    counts = dict.fromkeys(("advisor_calls", "unconfirmed_calls", "unpriced_calls"), 0)
    empty = {"executors": {}, "advisors": {}, "assumed_cost": "0", "context_tokens": 0, **counts}
    return data | {
        "settings": budget_with_a_total(data["settings"]),
        "head": head and head | {"settings": budget_with_a_total(head["settings"])},
        "ledger": ledger_with_totals(data["ledger"]),
        "compaction": None,
        "turn_ledger": ledger_with_totals(empty),
        "consultations": [unpriced | each for each in data["consultations"]],
    }


def _to_format_3(data: Block) -> Block:
    def with_a_side(holder: Block) -> Block:
        return holder | {"settings": {**holder["settings"], "is_client_side": False}}

    return with_a_side(data) | {
        "head": data["head"] and with_a_side(data["head"]),
        "flight": data["flight"] and {**data["flight"], "consults": None, "advisor": None},
        "used": 0,
    }


def _to_format_4(data: Block) -> Block:
    """Drop two keys that nothing read, and give log entries the kind that their words show."""
    kinds = {"is switched on.": "advisor_on", "is switched off.": "advisor_off"}
    kinds |= dict.fromkeys(("open call(s)", "Took back an input"), "abandoned")

    def with_kind(entry: Block) -> Block:
        found = [kinds[words] for words in kinds if words in entry["content"]]
        return entry | {"kind": found[0]} if found else entry

    return without(data, "failed") | {
        "flight": data["flight"] and without(data["flight"], "open_calls"),
        "transcript": [with_kind(e) if e["role"] == "log" else e for e in data["transcript"]],
    }


FORMAT = Format("snapshot", Snapshot, [_to_format_2, _to_format_3, _to_format_4])


_PUBLIC_URL = re.compile(
    r"https?://(((mcp|api|www|docs)\.)*[a-z0-9-]+\.[a-z]+|localhost|\d+(\.\d+){3})(:\d+)?"
    r"(/(mcp|sse|api|v\d+))*/?"
)
"""A registered domain, with only the usual names around it. Any other part may be a key."""
_SECRET_NAME = re.compile(r"token$|key|secret|auth|header|credential|password")
_SERVER_FIELDS = ("type", "name", "tool_configuration")


def public_params(params: Block) -> Block:
    """Return the parameters without any that may hold a credential."""
    kept = {k: v for k, v in without(params, *TRANSPORT).items() if not _SECRET_NAME.search(k)}
    for name in kept.keys() & {"fallbacks", "resumption"}:
        kept[name] = without_tokens(kept[name])
    if isinstance(params.get("timeout"), int | float):
        kept["timeout"] = params["timeout"]
    if "mcp_servers" in kept:
        kept["mcp_servers"] = list(map(_public_server, kept["mcp_servers"]))
    if "extra_body" in kept:
        extra = without(kept["extra_body"], *TRANSPORT).items()
        kept["extra_body"] = {k: v for k, v in extra if k in ROUTING or not _holds_text(v)}
    return kept


def without_tokens(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: without_tokens(v) for k, v in value.items() if not k.endswith("token")}
    return list(map(without_tokens, value)) if isinstance(value, list) else value


def _public_server(server: Block) -> Block:
    kept = {name: value for name, value in server.items() if name in _SERVER_FIELDS}
    url = server.get("url")
    return kept | {"url": url} if isinstance(url, str) and _PUBLIC_URL.fullmatch(url) else kept


def _holds_text(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, str) or any(map(_holds_text, parts))


def require_urls(settings: Settings, error: type[Exception]) -> None:
    for server in settings.params.get("mcp_servers", ()):
        if server.get("type") == "url" and "url" not in server:
            fault = f"The URL of the MCP server {server.get('name')!r} was not saved, as a secret."
            raise error(f"{fault} Load with Conversation.from_dict(data, mcp_servers=[...]).")


_EDGES = {f"{e.source} {e.move} {e.dest}": e for e in tables.CONVERSATION.edges.values()}


def save(data: ConversationData) -> dict[str, Any]:
    position, pending, sent, journal = data.position, data.pending, data.sent, data.journal
    prefix = sent.prefix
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
        "head": prefix and keys_of(prefix) | {"settings": _save_settings(prefix.settings)},
        "flight": sent.flight and _save_flight(sent.flight),
        "used": data.client_advisor.used,
        "ledger": evolve(data.accounts.own.ledger, context_tokens=sent.context_tokens),
        "turn_ledger": data.accounts.own.turn,
        "messages": list(map(stored, sent.history.messages)),
        "notes": [i for i, each in enumerate(sent.history.messages) if isinstance(each, Note)],
    }
    return FORMAT.write(snapshot | keys_of(pending) | keys_of(sent) | keys_of(journal))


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
            client_advisor=client_advisor.ClientAdvisor(used=stored["used"]),
        )
        if stored["head"]:
            data.declare(_load_prefix(stored["head"]))
        _load_history(data, stored)
        if stored["flight"]:
            data.sent.flight = _load_flight(stored["flight"], data)
        _check_loose_ends(data, stored["turn"])
        # A model that has been registered since can change what the budget affords.
        data.position.begin(is_spent=data.is_spent())
        return data if data.position.state is stored["state"] else data.begin()


def _load_settings(stored: Block) -> Settings:
    # An earlier release let through what these two correct.
    stored = without_surrogates(stored)
    stored |= {"params": steps.repair_thinking(stored["params"]), "tools": freeze(stored["tools"])}
    stored |= {name: tuple(stored[name]) for name in ("tools", "instructions")}
    advisor, client_side = stored["advisor"], stored.pop("is_client_side")
    advisor = None if advisor is None else Advisor.from_tool(advisor, client_side=client_side)
    stored |= {"params": read_params(stored["params"]), "advisor": advisor}
    return Settings(**stored).checked()


def _load_prefix(stored: Block) -> Prefix:
    stored |= freeze(without_surrogates({name: stored[name] for name in ("tools", "system")}))
    read_tools(stored["tools"])
    for problem in check.check_settings(given(without(stored, "settings")), None):
        if problem.severity == "error":
            raise ValueError(problem)
    return Prefix(_load_settings(stored["settings"]), tuple(stored["tools"]), stored["system"])


def _load_flight(stored: Block, data: ConversationData) -> InFlight:
    if not (prefix := data.sent.prefix):
        raise ValueError("its turn has no request")
    cursor = data.sent.history.cursor
    flight = InFlight(prefix.request(), prefix.advisor, cursor, data.advisor_model)
    if stored["consults"]:
        advisor = Advisor.from_tool(stored["advisor"], client_side=True)
        request, tool = client_advisor.request_for(advisor, data.settings.params)
        flight = InFlight(request, tool, Cursor(), advisor.model, consults=stored["consults"])
    if stream := stored["stream"]:
        content = stream.content
        if any(map(block_fault, content)) or not set(stream.open) <= set(range(len(content))):
            raise ValueError("its stream is malformed")
        flight.stream = stream
        flight.calls = flight.calls.after(content)
    flight.resumes_pause, flight.forced = stored["resend_as"] == "paused", stored["forced"]
    return flight


def _load_history(data: ConversationData, stored: Block) -> None:
    transcript, messages = stored["transcript"], stored["messages"]
    for entry in transcript:
        if not (is_directive(entry) or "content" in entry):
            raise ValueError("an entry of its transcript is empty")
        data.journal.add(entry)
    for index, message in enumerate(messages):
        if type(message) is int and message >= 0:
            entry = transcript[message]
            messages[index] = FrozenDict(role=entry["role"], content=entry["content"])
    for index in stored["notes"]:
        messages[index] = Note(messages[index])
    problems = inputs.history_faults({}, messages, data.settings.platform)
    # An earlier release let through some content that is now repaired.
    inputs.take_in(data, messages, [*problems, *inputs.history_faults({}, data.pending.held)])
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
