"""A conversation to and from the stored schema, without its credentials."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ..history.content import without_surrogates
from ..history.messages import Note
from ..machine import tables
from ..rules import steps
from ..rules.check import check_settings
from ..spend.account import Account, Accounts
from ..wire.advisor import Advisor
from ..wire.blocks import Block, Message, is_directive, without
from ..wire.frozen import FrozenDict, freeze, given
from ..wire.shape import block_fault
from . import consulting
from .adoption import CORRECTED, correct, history_faults
from .facts import Facts, Flight
from .head import Head
from .schema import FORMAT, SavedSettings
from .secrets import public_params, without_tokens
from .settings import Settings, read_params, read_tools

_MENDED_LATER = {
    *("prefill-whitespace", "cache-limit", "cache-order", "unknown-reference", "too-large"),
    *("many-images", "large-among-many", "heavy-attachments", "platform"),
}
_PLAIN = (
    "requests",
    "used",
    "held",
    "results",
    "stop_reason",
    "container",
    "force",
    "compaction",
    "bound",
    "distrust",
    "transcript",
    "cut",
    "consultations",
)
_EDGES = {f"{e.source} {e.move} {e.dest}": e for e in tables.CONVERSATION.edges.values()}


def save(facts: Facts) -> dict[str, Any]:
    head, messages = facts.head, facts.history.messages
    # A message that stands in the transcript unchanged is stored as its index there.
    indexes = {id(entry.get("content")): index for index, entry in enumerate(facts.transcript)}

    def stored(message: Message) -> Any:
        index = indexes.get(id(message.get("content")))
        same = index is not None and facts.transcript[index]["role"] == message["role"]
        return index if same and len(message) == 2 and "content" in message else message

    fields = {name: getattr(facts, name) for name in _PLAIN}
    fields |= {
        "state": facts.state,
        "advisor_state": facts.advisor_state,
        "turn": _turn(facts),
        "ledger": evolve(facts.ledger, context_tokens=facts.context_tokens),
        "turn_ledger": facts.accounts.own.turn,
        "failed": facts.has_just_failed,
        "settings": _save_settings(facts.settings),
        "head": head
        and {"settings": _save_settings(head.settings), "tools": head.tools, "system": head.system},
        "flight": facts.flight and _save_flight(facts.flight),
        "messages": list(map(stored, messages)),
        "notes": [index for index, message in enumerate(messages) if isinstance(message, Note)],
        "path": [f"{edge.source} {edge.move} {edge.dest}" for edge in facts.path],
    }
    return FORMAT.write(fields)


def _save_settings(settings: Settings) -> Block:
    fields = {name: getattr(settings, name) for name in SavedSettings.__annotations__}
    advisor = settings.advisor and settings.advisor._definition()
    return fields | {"params": public_params(settings.params), "advisor": advisor}


def _turn(facts: Facts) -> str:
    if facts.flight:
        return "paused" if facts.flight.resumes_pause else "open"
    return facts.stage


def _save_flight(flight: Flight) -> Block:
    stream = evolve(flight.stream, message=without_tokens(flight.stream.message))
    return {
        "resend_as": "paused" if flight.resumes_pause else "open",
        "forced": flight.forced,
        "open_calls": flight.calls.advisor_ids,
        "consults": flight.consults,
        "advisor": flight.advisor if flight.consults else None,
        "stream": stream if stream.has_begun else None,
    }


def load(data: Mapping[str, Any]) -> Facts:
    with FORMAT.reading(data) as stored:
        facts = Facts(
            _load_settings(stored["settings"]),
            head=stored["head"] and _load_head(stored["head"]),
            path=[_EDGES[step] for step in stored["path"]],
            held_past_turn=stored["turn"] == "over" and bool(stored["held"]),
            accounts=Accounts(
                Account(stored["ledger"], turn=stored["turn_ledger"]), is_shared=False
            ),
            context_tokens=stored["ledger"].context_tokens,
            **{name: stored[name] for name in _PLAIN},
        )
        _load_history(facts, stored["messages"], stored["notes"])
        facts.flight = stored["flight"] and _load_flight(stored["flight"], facts)
        facts.state = stored["state"]
        _check_loose_ends(facts, stored["turn"])
        # A model that has been registered since can change what the budget affords.
        if facts.begin(facts.state).state == stored["state"]:
            facts.advisor_state = stored["advisor_state"]
        return facts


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


def _load_head(stored: Block) -> Head:
    stored |= freeze(without_surrogates({name: stored[name] for name in ("tools", "system")}))
    read_tools(stored["tools"])
    for problem in check_settings(given(without(stored, "settings")), None):
        if problem.severity == "error":
            raise ValueError(problem)
    return Head(_load_settings(stored["settings"]), tuple(stored["tools"]), stored["system"])


def _load_flight(stored: Block, facts: Facts) -> Flight:
    if not (head := facts.head):
        raise ValueError("its turn has no request")
    flight = Flight(head.request(), head.advisor, facts.history.cursor, facts.advisor_model)
    if stored["consults"]:
        advisor = Advisor.from_tool(stored["advisor"], client_side=True)
        flight = consulting.flight_of(facts, stored["consults"], advisor._definition(), {})
    if stream := stored["stream"]:
        content = stream.content
        if any(map(block_fault, content)) or not set(stream.open) <= set(range(len(content))):
            raise ValueError("its stream is malformed")
        flight.stream = stream
        flight.calls = flight.calls.after(content)
    flight.resumes_pause, flight.forced = stored["resend_as"] == "paused", stored["forced"]
    return flight


def _load_history(facts: Facts, messages: list[Any], notes: list[int]) -> None:
    for index, message in enumerate(messages):
        if type(message) is int and message >= 0:
            entry = facts.transcript[message]
            messages[index] = FrozenDict(role=entry["role"], content=entry["content"])
    for index in notes:
        messages[index] = Note(messages[index])
    problems = history_faults({}, messages, facts.settings.platform)
    for problem in (*problems, *history_faults({}, facts.held)):
        if problem.rule not in CORRECTED | _MENDED_LATER:
            raise ValueError(problem)
    if not all(each.get("content") or is_directive(each) for each in messages):
        raise ValueError("a message is empty")
    if not all(is_directive(each) or "content" in each for each in facts.transcript):
        raise ValueError("an entry of its transcript is empty")
    facts.history.replace(messages)
    # An earlier release let these through.
    correct(facts, [problem for problem in problems if problem.rule not in _MENDED_LATER])
    responses = (each for each in facts.transcript if each.get("id") and each.get("stop_reason"))
    facts.responses = {entry["id"]: entry["content"] for entry in responses}


def _check_loose_ends(facts: Facts, turn: str) -> None:
    cursor, flight, state = facts.history.cursor, facts.flight, facts.state
    due = facts.consultations_due()
    owed_by_host = list(filter(facts.is_owed_by_host, cursor.owed))
    consults = flight and flight.consults
    faults = {
        f"it cannot be in {state}": turn != _turn(facts)
        or (state in tables.IN_FLIGHT) != bool(flight)
        or (state is tables.AWAITING_ADVISOR)
        != bool(consults or (flight and flight.calls.advisor_ids))
        or (state is tables.TOOL_USE_PENDING) != bool(owed_by_host)
        or (due and not (owed_by_host or consults or (state is tables.READY and turn == "open")))
        or (consults and consults not in due)
        or (facts.held_past_turn and state is not tables.READY),
        "a result is malformed": any(map(block_fault, facts.results.values())),
        "a result answers no call": facts.results and not facts.results.keys() < cursor.owed.keys(),
        "its turn has no request": facts.is_under_way and not facts.head,
        "its turn has no messages": turn != "over" and not cursor.role,
        "a call is open after the turn": turn == "over" and cursor.open_calls,
        "it has nothing to compact": facts.compaction and not facts.head,
        "a cut is out of range": facts.cut and facts.cut.start > len(facts.history.messages),
    }
    for fault, present in faults.items():
        if present:
            raise ValueError(fault)
