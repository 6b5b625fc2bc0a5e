"""The keys of a snapshot, and the migrations from its older formats."""

from typing import Any, Literal, TypedDict

from ..machine.events import Consultation
from ..machine.tables import AdvisorState, State
from ..spend.budget import Budget
from ..spend.ledger import Ledger
from ..spend.migrations import budget_with_a_total, ledger_with_totals
from ..wire.blocks import Block, without
from ..wire.storage import Format
from ..wire.stream import Stream
from .data import Cut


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


class Snapshot(TypedDict):
    """docs/reference.md says what each key holds."""

    state: State
    advisor_state: AdvisorState
    settings: SavedSettings
    head: SavedPrefix | None
    turn: Literal["over", "open", "paused"]
    flight: SavedFlight | None
    requests: int
    used: int
    held: list[Block]
    results: dict[str, Block]
    stop_reason: str | None
    container: str | None
    force: bool
    compaction: Block | None
    cut: Cut | None
    bound: bool
    distrust: bool
    ledger: Ledger
    turn_ledger: Ledger
    consultations: list[Consultation]
    transcript: list[Block]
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
