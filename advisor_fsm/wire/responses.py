"""Reading a response, whole or from its stream, and refusing one that is malformed."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from attrs import Factory, define, evolve

from ..errors import ProtocolError
from . import blocks, values
from .blocks import CALLS, Block, field, is_server_result
from .storage import Index, stored

frozen_from_server = partial(values.freeze_or, ProtocolError, "The response")
DISCARDED = ("refusal", "schema_enforcement_failed")
CUT_OFF = ("max_tokens", "model_context_window_exceeded")
_COUNTS = [f"{k}_tokens" for k in ("input", "output", "cache_read_input", "cache_creation_input")]
_BILLED_CATEGORIES = ("bio", "frontier_llm", "reasoning_extraction")
PAUSES = ("pause_turn", "compaction")

_PIECES = {kind: (f"{kind}_delta", kind) for kind in ("text", "thinking", "connector_text")}
_PIECES |= dict.fromkeys(CALLS, ("input_json_delta", "partial_json"))
"""For each type of block that comes in pieces, the type of its deltas and their field."""
_DELTAS = {kind for kind, _ in _PIECES.values()}
_PARTS = ("index", "message", "content_block", "delta", "usage", "incomplete", "error")
_BLOCK_EVENTS = ("content_block_start", "content_block_delta", "content_block_stop")
EVENTS = frozenset({"message_start", "message_delta", "message_stop", "error", *_BLOCK_EVENTS})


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
    """The parts of a response that the library uses, after they have been checked."""

    id: str | None
    content: Sequence[Block]
    stop_reason: str | None
    usage: Any
    entries: list[Entry]
    container: str | None
    billed_anyway: Sequence[str] = ()
    """The models whose refusal is billed, although it has no output."""


def read_response(response: Any, model: str, *, streamed: bool = False) -> Response:
    """Check and read a response, as a dict or an SDK object, or raise `ProtocolError`.

    `model` is the one that was asked. Only a `streamed` response may lack a stop reason.
    """
    data = values.as_data(response)
    if not isinstance(data, dict):
        raise ProtocolError(f"Expected a response message, found {type(response).__name__}.")
    if data.get("type") == "error":
        raise ProtocolError("This is an error, not a response. Pass it to fail().")
    if data.get("role", "assistant") != "assistant":
        raise ProtocolError("The response's role is not assistant.")
    if not isinstance(data.get("content"), (list, tuple)):
        raise ProtocolError("The response's content is not a list of blocks.")
    stop_reason = data.get("stop_reason")
    if not isinstance(stop_reason, str | None):
        raise ProtocolError("The response's stop_reason is not a string.")
    content = frozen_from_server(data["content"])
    _check_blocks(content)
    usage, container = values.as_data(data.get("usage")), field(data, "container", "id")
    container = container if isinstance(container, str) else None
    response_id = data["id"] if isinstance(data.get("id"), str) else None
    entries = entries_of(usage, data.get("model") or model, content)
    read = Response(response_id, content, stop_reason, usage, entries, container)
    if stop_reason == "refusal" or len(entries) > 1:
        read.billed_anyway = _billed_anyway(data, entries)
    if stop_reason is None and not streamed:
        error = ProtocolError("The response has no stop_reason.")
        error._response = read
        raise error
    return read


def _billed_anyway(data: Block, entries: list[Entry]) -> list[str]:
    """List the models that refused for a reason that is billed even without output."""
    hops = (block for block in map(values.as_data, data["content"]) if block["type"] == "fallback")
    refusals = [(field(hop, "from", "model"), field(hop, "trigger", "category")) for hop in hops]
    refusals += [(model, field(data, "stop_details", "category")) for _, model, _ in entries[-1:]]
    return [model for model, category in refusals if category in _BILLED_CATEGORIES]


def entries_of(usage: Any, model: str, content: Sequence[Block]) -> list[Entry]:
    """List the iterations in a response's usage. Each is one run of one model.

    Raises `ProtocolError` if they are malformed.
    """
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
    """Read the token counts of one iteration, or raise `ProtocolError`."""
    if not isinstance(entry, dict):
        raise ProtocolError("The response's usage is not an object.")
    counts = [entry.get(name) or 0 for name in _COUNTS]
    counts.append(counts[3] and (field(entry, "cache_creation", "ephemeral_1h_input_tokens") or 0))
    for count in counts:
        if type(count) is not int or count < 0:
            raise ProtocolError("The response's usage holds a token count that is not a count.")
    return Tokens._make(counts)


def _check_blocks(content: Sequence[Any], start: int = 0) -> None:
    """Raise `ProtocolError` for the first malformed block. They are numbered from `start`."""
    for index, block in enumerate(content, start):
        if fault := blocks.block_fault(block):
            raise ProtocolError(f"The response's content.{index}{fault[0]} is not {fault[1]}.")


@stored("delta_type delta_field pieces citations")
@define
class OpenBlock:
    """What has arrived for a streamed block that has not stopped yet."""

    delta_type: str | None
    delta_field: str
    pieces: list[str] = Factory(list)
    citations: list[Any] = Factory(list)


@stored("message content open unparsed")
@define
class Stream:
    """Assembles a response from its stream events. A refused event leaves it as it was."""

    message: Block | None = None
    content: list[Block] = Factory(list)
    open: dict[Index, OpenBlock] = Factory(dict)
    unparsed: list[int] = Factory(list)
    """The calls whose input was cut in the middle of its JSON."""

    def add_piece(self, event: Any) -> bool:
        """Take an event if it is an ordinary delta, and return whether it was.

        This is the fast path, since such deltas make up nearly all of a stream.
        """
        try:
            if type(event) is not dict:
                event = event.__dict__
            if event["type"] != "content_block_delta":
                return False
            block, delta = self.open[event["index"]], event["delta"]
            if type(delta) is not dict:
                delta = delta.__dict__
            if delta["type"] == block.delta_type and type(delta[block.delta_field]) is str:
                block.pieces.append(delta[block.delta_field])
                return True
        except (AttributeError, KeyError, TypeError):
            pass
        return False

    @property
    def has_begun(self) -> bool:
        return self.message is not None

    def started_by(self, event: Block) -> list[Block]:
        """Return the blocks that one of `EVENTS` would add. Raise if it is out of order."""
        kind = event["type"]
        if kind == "error":
            raise ProtocolError(f"The stream broke with {event.get('error')!r}. Call fail().")
        if self.has_begun == (kind == "message_start"):
            order = "after" if self.has_begun else "before"
            raise ProtocolError(f"The event {kind} came {order} message_start.")
        started, due = list[Block](), len(self.content)
        if kind == "message_start":
            started = _part(event, "message").get("content") or []
            if not isinstance(started, list):
                raise ProtocolError("The content of message_start is not a list.")
        elif kind == "content_block_start":
            block = _part(event, "content_block")
            if event.get("index") != due:
                raise ProtocolError(f"Block {event.get('index')!r} started where {due} was due.")
            started = [{"input": {}, **block} if str(block.get("type")) in CALLS else block]
        _check_blocks(started, due)
        return started

    def withdrawn_by(self, event: Block) -> Block | None:
        """Return the block, if any, that an event would take back as incomplete."""
        if event["type"] != "content_block_stop" or not event.get("incomplete"):
            return None
        if (index := self._open_index(event)) != len(self.content) - 1:
            raise ProtocolError(f"Block {index} is incomplete, but others follow it.")
        return self.content[index]

    def add(self, event: Block) -> None:
        """Take one of `EVENTS`, as data. `message_stop` only checks that the stream is whole."""
        self.content += self.started_by(event)
        getattr(self, f"_{event['type']}")(event)

    def _message_start(self, event: Block) -> None:
        self.message = {**_part(event, "message"), "content": []}

    def _content_block_start(self, _event: Block) -> None:
        pieces = _PIECES.get(self.content[-1]["type"], (None, ""))
        self.open[len(self.content) - 1] = OpenBlock(*pieces)

    def _open_index(self, event: Block) -> int:
        """Return the index of the block that an event names. Raise if that is not open."""
        index = event.get("index")
        if type(index) is not int or index not in self.open:
            raise ProtocolError(f"The event {event['type']} names block {index!r}: it is not open.")
        return index

    def _content_block_delta(self, event: Block) -> None:
        index, delta = self._open_index(event), dict(_part(event, "delta"))
        if self.add_piece({**event, "delta": delta}):
            return
        block, kind = self.content[index], delta.pop("type", None)
        if kind == "citations_delta" and "citation" in delta:
            self.open[index].citations.append(delta["citation"])
        elif kind in ("signature_delta", "compaction_delta"):
            names = ["signature"] if kind == "signature_delta" else ["content", "encrypted_content"]
            self.content[index] = block | {name: delta[name] for name in names if name in delta}
        elif not isinstance(kind, str) or (block["type"] in _PIECES and kind in _DELTAS):
            raise ProtocolError(f"Block {index}, of type {block['type']}, got a malformed {kind}.")
        elif kind == "input_json_delta" and isinstance(delta.get("partial_json"), str):
            # A kind of call that this release does not know.
            self.open[index] = OpenBlock(kind, "partial_json", [delta["partial_json"]])

    def _content_block_stop(self, event: Block) -> None:
        index = self._open_index(event)
        if self.withdrawn_by(event):
            self.content.pop()
        elif (block := self._joined(index)) is None:
            self.unparsed.append(index)
        else:
            self.content[index] = block
        del self.open[index]

    def _joined(self, index: int) -> Block | None:
        """Return an open block with its pieces filled in, or None if its input is no object."""
        block, parts = self.content[index], self.open[index]
        text = "".join(parts.pieces)
        if parts.citations:
            block = {**block, "citations": [*(block.get("citations") or ()), *parts.citations]}
        if not text:
            return block
        if parts.delta_type != "input_json_delta":
            return {**block, parts.delta_field: f"{block.get(parts.delta_field) or ''}{text}"}
        try:
            value = frozen_from_server(json.loads(text), values.MAX_DEPTH - 2)
        except (ValueError, RecursionError, ProtocolError):
            return None
        return {**block, "input": value} if isinstance(value, dict) else None

    def _message_delta(self, event: Block) -> None:
        delta = values.given(_part(event, "delta"))
        usage = values.given(_part(event, "usage")) if event.get("usage") is not None else {}
        earlier = field(self.message, "usage")
        usage = {**earlier, **usage} if isinstance(earlier, dict) else usage
        self.message = {**(self.message or {}), **delta, "usage": usage}

    def _message_stop(self, _event: Block) -> None:
        if self.open and field(self.message, "stop_reason") not in (*CUT_OFF, *DISCARDED):
            raise ProtocolError(f"The stream stopped while block {min(self.open)} is open.")
        if self.unparsed and field(self.message, "stop_reason") == "tool_use":
            raise ProtocolError(f"The input of block {self.unparsed[0]} is not a JSON object.")

    def response(self) -> Block:
        """Return the response so far. Of unfinished blocks, only text and results stay."""
        content = []
        for index, block in enumerate(self.content):
            if index in self.open and block["type"] == "text":
                content.append(self._joined(index))
            elif index not in self.unparsed and (index not in self.open or is_server_result(block)):
                content.append(block)
        return {**(self.message or {}), "content": content}

    def pieces(self) -> list[Block]:
        """Return, as text, what has come of the unfinished blocks that `response` omits."""
        left_out = (self.open[at] for at in self.open if self.content[at]["type"] != "text")
        return [{"text": "".join(block.pieces)} for block in left_out]

    def so_far(self, model: str, *, whole: bool) -> Response | None:
        """Read the response so far, for its cost, or return None if the stream has not begun.

        It never raises, so that nothing can block `fail`. Only a `whole` one keeps its stop reason.
        """
        if not self.has_begun:
            return None
        data = blocks.without(self.response(), "role", "type")
        stop_reason = data.get("stop_reason")
        data["stop_reason"] = stop_reason if whole and isinstance(stop_reason, str) else None
        try:
            return read_response(data, model, streamed=True)
        except ProtocolError:
            content = [block for block in data["content"] if block["type"] == blocks.ADVISOR_RESULT]
            return read_response({"content": content}, model, streamed=True)

    def copy(self) -> Self:
        still_open = {index: values.copy_fields(block) for index, block in self.open.items()}
        return evolve(values.copy_fields(self), open=still_open)


def _part(event: Block, name: str) -> Any:
    """Return a read-only copy of the object in one field of an event, or raise `ProtocolError`."""
    if not isinstance(part := values.as_data(event.get(name)), dict):
        raise ProtocolError(f"The event {event['type']} has no {name}.")
    return frozen_from_server(part, values.MAX_DEPTH - 1)


def _type_of(event: Any) -> Any:
    return event.get("type") if isinstance(event, dict) else getattr(event, "type", None)


def is_ignored(event: Any) -> bool:
    """Whether this is a ping, one of the SDK's own events, or of a type that is not known yet."""
    kind = _type_of(event)
    return isinstance(kind, str) and kind not in EVENTS and kind != "message"


def read_event(event: Any) -> Block:
    """Return a stream event, which may be an SDK object, as a dict. Raise if it is no event."""
    if not isinstance(kind := _type_of(event), str):
        raise ProtocolError(f"Expected a stream event with a type, found {type(event).__name__}.")
    if kind == "message":
        raise ProtocolError("This is a whole response, not a stream event. Pass it to receive().")
    if isinstance(event, dict):
        return event
    # Not `to_dict()`: the SDK hangs a snapshot of the whole message on some events.
    parts = {name: values.as_data(vars(event)[name]) for name in _PARTS if name in vars(event)}
    return {"type": kind, **parts}
