"""Reading a response, and refusing one that is malformed."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import define

from ..errors import ProtocolError
from .blocks import Block, field
from .frozen import as_data, freeze_or
from .shape import block_fault
from .storage import stored

frozen_from_server = partial(freeze_or, ProtocolError, "The response")
DISCARDED = ("refusal", "schema_enforcement_failed")
CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_COUNTS = [f"{k}_tokens" for k in ("input", "output", "cache_read_input", "cache_creation_input")]
_BILLED_CATEGORIES = ("bio", "frontier_llm", "reasoning_extraction")
PAUSES = ("pause_turn", "compaction")


@stored("input output cache_read cache_write cache_write_1h")
class Tokens(NamedTuple):
    """Counts of tokens. `input` is without those of `cache_read` and `cache_write`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour."""

    @property
    def prompt(self) -> int:
        """All that the model read."""
        return self.input + self.cache_read + self.cache_write


Entry = tuple[str, str, Tokens]
"""An iteration's type, its model and its tokens."""


@define
class Response:
    id: str | None
    content: Sequence[Block]
    stop_reason: str | None
    usage: Any
    entries: list[Entry]
    container: str | None
    billed_anyway: Sequence[str] = ()
    """The models whose refusal is billed, although it has no output."""


def read_response(response: Any, model: str, *, streamed: bool = False) -> Response:
    """`model` is the one that was asked. A stream may end without a stop reason."""
    data = as_data(response)
    if not isinstance(data, dict):
        raise ProtocolError(f"Expected a response message, found {type(response).__name__}.")
    if data.get("type") == "error":
        raise ProtocolError("This is an error, not a response. Pass it to fail().")
    if data.get("role", "assistant") != "assistant":
        raise ProtocolError("The response's role is not assistant.")
    if not isinstance(data.get("content"), list | tuple):
        raise ProtocolError("The response's content is not a list of blocks.")
    stop_reason, response_id = data.get("stop_reason"), data.get("id")
    if not isinstance(stop_reason, str | None):
        raise ProtocolError("The response's stop_reason is not a string.")
    content = frozen_from_server(data["content"])
    for index, block in enumerate(content):
        check_block(block, index)
    usage, container = as_data(data.get("usage")), field(data, "container", "id")
    read = Response(
        response_id if isinstance(response_id, str) else None,
        content,
        stop_reason,
        usage,
        entries := entries_of(usage, data.get("model") or model, content),
        container if isinstance(container, str) else None,
        _billed_anyway(data, entries) if stop_reason == "refusal" or len(entries) > 1 else (),
    )
    if stop_reason is None and not streamed:
        error = ProtocolError("The response has no stop_reason.")
        error._response = read
        raise error
    return read


def _billed_anyway(data: Block, entries: list[Entry]) -> list[str]:
    hops = (block for block in map(as_data, data["content"]) if block["type"] == "fallback")
    refusals = [(field(hop, "from", "model"), field(hop, "trigger", "category")) for hop in hops]
    refusals += [(model, field(data, "stop_details", "category")) for _, model, _ in entries[-1:]]
    return [model for model, category in refusals if category in _BILLED_CATEGORIES]


def entries_of(usage: Any, model: str, content: Sequence[Block]) -> list[Entry]:
    """The iterations of a response's usage. Raises `ProtocolError` if they are malformed."""
    if usage is None:
        return []
    iterations = field(usage, "iterations") or [usage]
    if not isinstance(iterations, list):
        raise ProtocolError("The response's usage.iterations is not a list.")
    first = model
    if len(iterations) > 1:
        hops = (field(block, "from", "model") for block in content if block["type"] == "fallback")
        first = next(hops, None) or model
    entries = []
    for entry in iterations:
        tokens = _tokens(entry)
        kind = entry.get("type") or "message"
        default = "unknown" if kind == "advisor_message" else first if kind == "message" else model
        entries.append((str(kind), str(entry.get("model") or default), tokens))
    return entries


def _tokens(entry: Any) -> Tokens:
    if not isinstance(entry, dict):
        raise ProtocolError("The response's usage is not an object.")
    counts = [entry.get(name) or 0 for name in _COUNTS]
    counts.append(counts[3] and (field(entry, "cache_creation", "ephemeral_1h_input_tokens") or 0))
    for count in counts:
        if type(count) is not int or count < 0:
            raise ProtocolError("The response's usage holds a token count that is not a count.")
    return Tokens._make(counts)


def check_block(block: Any, index: int) -> None:
    if fault := block_fault(block):
        raise ProtocolError(f"The response's content.{index}{fault[0]} is not {fault[1]}.")
