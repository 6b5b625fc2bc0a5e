"""Snapshots: a conversation as versioned JSON data, without its credentials."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from attrs import evolve

from . import states
from .adoption import history_faults
from .advisor import Advisor
from .blocks import Block, Message, without
from .errors import AdvisorError, SnapshotError
from .facts import Facts
from .frozen import MAX_DEPTH, FrozenDict, freeze, given, thaw
from .history import Note
from .rules import check_settings
from .rules.shape import block_fault
from .settings import TRANSPORT, Settings, read_params, read_tools
from .states import AdvisorState, Position, State, Transition

if TYPE_CHECKING:
    from cattrs import Converter

T = TypeVar("T")
FORMAT = 1
_NOT_STORED = ("history", "responses", "events", "plan", "quiet")
_MENDED_LATER = (
    "prefill-whitespace",
    "cache-limit",
    "cache-order",
    "unknown-reference",
    "too-large",
)


@cache
def _converter() -> "Converter":
    from cattrs import Converter
    from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

    converter = Converter(
        forbid_extra_keys=True, unstruct_collection_overrides={tuple: list, set: sorted}
    )
    for kind in (str, int, bool):
        converter.register_structure_hook(kind, _exactly)
    converter.register_structure_hook(Decimal, lambda text, _: _amount(text))
    converter.register_unstructure_hook(Decimal, str)
    converter.register_structure_hook_func(lambda kind: kind in (Block, Any), _wire_data)
    converter.register_unstructure_hook_func(lambda kind: kind in (Block, Any), thaw)
    converter.register_structure_hook(Advisor, lambda tool, _: Advisor.from_tool(tool))
    converter.register_unstructure_hook(Advisor, lambda advisor: thaw(advisor.to_tool()))
    omitted: dict[str, Any] = dict.fromkeys(_NOT_STORED, override(omit=True))
    converter.register_structure_hook(Facts, make_dict_structure_fn(Facts, converter, **omitted))
    converter.register_unstructure_hook(
        Facts, make_dict_unstructure_fn(Facts, converter, **omitted)
    )
    return converter


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        raise ValueError(kind)
    return value


def _amount(text: Any) -> Decimal:
    if not (amount := Decimal(_exactly(text, str))).is_finite() or amount < 0:
        raise ValueError(text)
    return amount


def _wire_data(value: Any, kind: Any) -> Any:
    if kind is not Any and not isinstance(value, dict):
        raise TypeError(kind)
    return freeze(value, MAX_DEPTH + 1)


_SECRET_IN_URL = re.compile(
    r"(?<=//)[^/@]*@|(?<=[?&])[^=&]*(token|key|secret|auth|sig|pass)[^=&]*=[^&#]*&?", re.IGNORECASE
)


def _without_credentials(settings: Settings) -> Settings:
    params = without(settings.params, *TRANSPORT)
    if isinstance(timeout := settings.params.get("timeout"), int | float):
        params["timeout"] = timeout
    if "mcp_servers" in params:
        params["mcp_servers"] = [
            without(server, "authorization_token", "headers")
            | ({"url": _SECRET_IN_URL.sub("", str(server["url"]))} if "url" in server else {})
            for server in params["mcp_servers"]
        ]
    return evolve(settings, params=params)


def save(facts: Facts, position: Position, path: list[Transition]) -> dict[str, Any]:
    head = facts.head and evolve(facts.head, settings=_without_credentials(facts.head.settings))
    public = evolve(facts, settings=_without_credentials(facts.settings), head=head)
    data = _converter().unstructure(public)
    if stream := (data["flight"] or {}).get("stream"):
        stream["open"] = {str(index): block for index, block in stream["open"].items()}
    messages = facts.history.messages
    # A message that stands in the transcript unchanged is stored as its index there.
    indexes = {id(entry.get("content")): index for index, entry in enumerate(facts.transcript)}

    def stored(message: Message) -> Any:
        index = indexes.get(id(message.get("content")))
        same = index is not None and facts.transcript[index]["role"] == message["role"]
        return index if same and len(message) == 2 and "content" in message else thaw(message)

    return {
        "format": FORMAT,
        "state": position.state.value,
        "advisor_state": position.advisor.value,
        **data,
        "messages": [stored(message) for message in messages],
        "notes": [index for index, message in enumerate(messages) if isinstance(message, Note)],
        "path": [f"{edge.source} {edge.move} {edge.dest}" for edge in path],
    }


def load(data: Any) -> tuple[Facts, Position, list[Transition]]:
    with _reading(data):
        return _load(data)


def save_record(record: Any) -> dict[str, Any]:
    return {"format": FORMAT, **_converter().unstructure(record)}


def load_record(data: Any, kind: type[T]) -> T:
    with _reading(data):
        record = _converter().structure(without(data, "format"), kind)
        _require_all(_converter().unstructure(record), data)
        return record


@contextmanager
def _reading(data: Any) -> Iterator[None]:
    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is not int or version < 1:
        raise SnapshotError("This is not a snapshot: it has no format number.")
    if version > FORMAT:
        raise SnapshotError(f"The snapshot has format {version}. Upgrade advisor_fsm to read it.")
    from cattrs import BaseValidationError, transform_error

    try:
        yield
    except BaseValidationError as error:
        cause = transform_error(error, "snapshot")[0]
    except KeyError as error:
        cause = f"{error} is missing or unknown"
    except (AdvisorError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = str(error)
    else:
        return
    raise SnapshotError(f"The snapshot is corrupt: {cause}")


def _load(data: Mapping[str, Any]) -> tuple[Facts, Position, list[Transition]]:
    fields = without(data, "format", "state", "advisor_state", "messages", "notes", "path")
    if stream := (fields["flight"] or {}).get("stream"):
        stream = {**stream, "open": {int(index): each for index, each in stream["open"].items()}}
        fields["flight"] = {**fields["flight"], "stream": stream}
    facts = _converter().structure(fields, Facts)
    _require_all(_converter().unstructure(evolve(facts, transcript=[])), fields)
    facts.settings = _checked(facts.settings)
    if facts.head:
        head = facts.head = evolve(facts.head, settings=_checked(facts.head.settings))
        read_tools(head.tools)
        for problem in check_settings(given({"tools": head.tools, "system": head.system}), None):
            if problem.severity == "error":
                raise ValueError(problem)

    def message(stored: Any) -> Any:
        if type(stored) is not int:
            return _wire_data(stored, Block)
        entry = facts.transcript[_exactly(stored, int)]
        return (
            entry if len(entry) == 2 else FrozenDict(role=entry["role"], content=entry["content"])
        )

    messages = [message(stored) for stored in data["messages"]]
    for index in data["notes"]:
        messages[index] = Note(messages[index])
    for problem in (*history_faults({}, messages), *history_faults({}, facts.held)):
        if problem.rule not in _MENDED_LATER:
            raise ValueError(problem)
    facts.history.replace(messages)
    facts.responses = {
        entry["id"]: entry["content"]
        for entry in facts.transcript
        if entry["role"] == "assistant" and entry.get("id") and entry.get("stop_reason")
    }
    _check_loose_ends(facts)
    edges = {f"{e.source} {e.move} {e.dest}": e for e in states.CONVERSATION.edges}
    position = Position(State(data["state"]), AdvisorState(data["advisor_state"]))
    return facts, position, [edges[step] for step in data["path"]]


def _require_all(whole: Any, stored: Any) -> None:
    """A field that is missing must not quietly get its default: that could reset the spend."""
    if isinstance(whole, dict):
        for key, value in whole.items():
            _require_all(value, stored[key])


def _checked(settings: Settings) -> Settings:
    return evolve(settings, params=read_params(settings.params)).checked()


def _check_loose_ends(facts: Facts) -> None:
    cursor, flight = facts.history.cursor, facts.flight
    stream = flight.stream if flight else None
    streamed = stream.content if stream else []
    faults = {
        "a block is malformed": any(map(block_fault, [*facts.results.values(), *streamed])),
        "an open block is missing": stream and any(i >= len(streamed) for i in stream.open),
        "results are owed in flight": flight and cursor.owed,
        "a result answers no call": facts.results and not facts.results.keys() < cursor.owed.keys(),
        "its turn has no request": (flight or facts.mid_turn) and not facts.head,
        "its turn has no messages": facts.turn != "over" and not cursor.role,
        "a call is open after the turn": facts.turn == "over" and cursor.open_calls,
        "a cut is out of range": facts.cut and facts.cut.start > len(facts.history.messages),
    }
    for fault, present in faults.items():
        if present:
            raise ValueError(fault)
