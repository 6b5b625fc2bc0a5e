"""What is stored: the schema of snapshots and saved scopes, and the migrations between formats.

The schema is the contract with every later release, so it stands apart from the live classes. A
live class may gain a field without any effect here. To store something new, add its key below,
and append to `MIGRATIONS` a function that gives older data that key.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NewType, TypedDict, is_typeddict

from ..errors import AdvisorError, SnapshotError
from .blocks import Block, without
from .frozen import MAX_DEPTH, freeze

if TYPE_CHECKING:
    from cattrs import Converter

Index = NewType("Index", int)
"""A number that is stored as a key, and so as text."""


class Row(TypedDict):
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost: Decimal | None


class Ledger(TypedDict):
    executors: dict[str, Row]
    advisors: dict[str, Row]
    advisor_calls: int
    unconfirmed_calls: int
    unpriced_calls: int
    assumed_cost: Decimal
    budgeted_total: Decimal
    unreported_cost: Decimal
    advisor_only_cost: Decimal | None
    context_tokens: int


class Budget(TypedDict):
    max_calls: int | None
    max_cost: Decimal | None
    keep_history: bool
    max_total_cost: Decimal | None


class Settings(TypedDict):
    params: Block
    tools: tuple[Block, ...]
    advisor: Block | None
    is_client_side: bool
    budget: Budget
    enabled: bool
    instructions: tuple[str, ...]
    platform: str | None


class Head(TypedDict):
    settings: Settings
    tools: list[Block]
    system: Any


class OpenBlock(TypedDict):
    delta_type: str | None
    delta_field: str
    pieces: list[str]
    citations: list[Any]


class Stream(TypedDict):
    message: Block | None
    content: list[Block]
    open: dict[Index, OpenBlock]
    unparsed: list[int]


class Flight(TypedDict):
    resend_as: Literal["open", "paused"]
    forced: bool
    open_calls: list[str]
    stream: Stream | None
    consults: str | None
    advisor: Block | None
    """With `consults`, the call and the definition of a client-side advisor that is asked."""


class Cut(TypedDict):
    start: int
    summary: str | None


class Tokens(TypedDict):
    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int


class Consultation(TypedDict):
    id: str
    status: Literal["started", "advised", "cut", "declined", "failed", "abandoned"]
    advice: str | None
    encrypted: bool
    error_code: str | None
    model: str | None
    tokens: Tokens | None
    cost: Decimal | None


class Snapshot(TypedDict):
    """docs/reference.md says what each key holds."""

    state: str
    advisor_state: str
    settings: Settings
    head: Head | None
    turn: Literal["over", "open", "paused"]
    flight: Flight | None
    requests: int
    used: int
    held: list[Block]
    results: dict[str, Block]
    stop_reason: str | None
    container: str | None
    failed: bool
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


class Scope(TypedDict):
    name: str | None
    budget: Budget | None
    ledger: Ledger | None
    """None if a store holds it."""


def _scope_with_a_budget(data: Block) -> Block:
    """A scope no longer counts what a history shows, so it needs no ids to tell that apart."""
    return {"name": None, "budget": None, **without(data, "advice_ids")}


def _ledger_with_totals(ledger: Block) -> Block:
    """What the advisor alone would have cost is not known of spend that was not compared."""
    rows = [*ledger["executors"].values(), *ledger["advisors"].values()]
    total = sum(Decimal(row["cost"] or 0) for row in rows) + Decimal(ledger["assumed_cost"])
    alone = None if rows else "0"
    return ledger | {
        "budgeted_total": str(total),
        "unreported_cost": "0",
        "advisor_only_cost": alone,
    }


def _budget_with_a_total(holder: Block) -> Block:
    return holder | {"budget": holder["budget"] and {"max_total_cost": None, **holder["budget"]}}


def _scope_with_totals(data: Block) -> Block:
    return _budget_with_a_total(data) | {"ledger": _ledger_with_totals(data["ledger"])}


def _snapshot_with_totals(data: Block) -> Block:
    head, unpriced = data["head"], dict.fromkeys(("model", "tokens", "cost"))
    counts = dict.fromkeys(("advisor_calls", "unconfirmed_calls", "unpriced_calls"), 0)
    empty = {"executors": {}, "advisors": {}, "assumed_cost": "0", "context_tokens": 0, **counts}
    return data | {
        "settings": _budget_with_a_total(data["settings"]),
        "head": head and head | {"settings": _budget_with_a_total(head["settings"])},
        "ledger": _ledger_with_totals(data["ledger"]),
        "compaction": None,
        "turn_ledger": _ledger_with_totals(empty),
        "consultations": [unpriced | each for each in data["consultations"]],
    }


def _snapshot_with_a_client_side(data: Block) -> Block:
    def with_a_side(holder: Block) -> Block:
        return holder | {"settings": {**holder["settings"], "is_client_side": False}}

    return with_a_side(data) | {
        "head": data["head"] and with_a_side(data["head"]),
        "flight": data["flight"] and {**data["flight"], "consults": None, "advisor": None},
        "used": 0,
    }


MIGRATIONS: dict[Any, list[Callable[[Block], Block]]] = {
    Snapshot: [_snapshot_with_totals, _snapshot_with_a_client_side],
    Scope: [_scope_with_a_budget, _scope_with_totals],
}
"""For each schema, the first turns format 1 into format 2, and so on."""


def write(schema: Any, source: Any, **values: Any) -> Block:
    """JSON data in the newest format. A key that `values` lacks is an attribute of `source`.

    Wire content is not copied, so the result may share it with `source`.
    """
    data = _converter().unstructure(fields(schema, source, **values), schema)
    return {"format": len(MIGRATIONS[schema]) + 1, **data}


def fields(schema: Any, source: Any, **values: Any) -> Block:
    """The keys of a schema, from `values` or else from the attributes of `source`."""
    return {k: values[k] if k in values else getattr(source, k) for k in schema.__annotations__}


@contextmanager
def reading(schema: Any, data: Any) -> Iterator[Block]:
    """Stored data of any format, migrated and checked against the schema.

    Whatever is wrong with it, here or in the body of the `with`, becomes a `SnapshotError`.
    """
    from cattrs import BaseValidationError, transform_error

    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is not int or version < 1:
        raise SnapshotError("This is not a snapshot: it has no format number.")
    if version > len(MIGRATIONS[schema]) + 1:
        raise SnapshotError(f"The snapshot has format {version}. Upgrade advisor_fsm to read it.")
    try:
        data = without(data, "format")
        for migrate in MIGRATIONS[schema][version - 1 :]:
            data = migrate(data)
        yield _converter().structure(data, schema)
    except BaseValidationError as error:
        cause = transform_error(error, "snapshot")[0]
        raise SnapshotError(f"The snapshot is corrupt: {cause}") from None
    except (
        AdvisorError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise SnapshotError(f"The snapshot is corrupt: {cause}") from None


@cache
def _converter() -> "Converter":
    from cattrs import Converter  # On first use, since importing it takes 15 ms.

    def writer(schema: Any) -> Callable[[Any], Block]:
        hooks = {k: converter.get_unstructure_hook(v) for k, v in schema.__annotations__.items()}

        def write_one(source: Any) -> Block:
            values = source if isinstance(source, dict) else fields(schema, source)
            return {key: hook(values[key]) for key, hook in hooks.items()}

        return write_one

    converter = Converter(forbid_extra_keys=True, unstruct_collection_overrides={tuple: list})
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, _exactly)
    converter.register_structure_hook(Decimal, _amount)
    converter.register_structure_hook(Index, lambda text, _: int(text))
    converter.register_unstructure_hook_func(lambda kind: kind in (Decimal, Index), str)
    converter.register_structure_hook_func(lambda kind: kind in (Block, Any), _wire_data)
    converter.register_unstructure_hook_func(lambda kind: kind in (Block, Any), lambda data: data)
    converter.register_unstructure_hook_factory(is_typeddict, writer)
    return converter


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise ValueError(kind)
    return value


def _amount(text: Any, _: type) -> Decimal:
    if not (amount := Decimal(_exactly(text, str))).is_finite() or amount < 0:
        raise ValueError(text)
    return amount


def _wire_data(value: Any, kind: Any) -> Any:
    if kind is not Any and not isinstance(value, dict):
        raise TypeError(kind)
    return freeze(value, MAX_DEPTH + 1)
