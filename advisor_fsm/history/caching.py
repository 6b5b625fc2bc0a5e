"""Choosing which cache breakpoints to send."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..wire.blocks import MAX_BREAKPOINTS, Block, Message, blocks_of, field, without


def breakpoints(blocks: Iterable[Block]) -> list[bool]:
    """For each breakpoint in these blocks, in order, whether it lasts an hour."""
    found = []
    for block in blocks:
        if "content" in block and _has_parts(block):
            found += breakpoints(block["content"])
        if block.get("cache_control"):
            found.append(field(block, "cache_control", "ttl") == "1h")
    return found


def _has_parts(block: Block) -> bool:
    return block.get("type") == "tool_result" and isinstance(block.get("content"), list)


def _newest_that_fit(marks: list[bool], before: list[bool], after: list[bool]) -> Iterator[bool]:
    room, long_only = MAX_BREAKPOINTS - len(before) - len(after), any(after)
    keep = []
    for is_long in reversed(marks):
        fits = room > 0 and (all(before) if is_long else not long_only)
        keep.append(fits)
        room -= fits
        long_only |= fits and is_long
    return reversed(keep)


def _unmarked(blocks: Iterable[Block], keep: Iterator[bool]) -> list[Block]:
    result = []
    for block in blocks:
        if _has_parts(block):
            block = {**block, "content": _unmarked(block["content"], keep)}
        dropped = block.get("cache_control") and not next(keep)
        result.append(without(block, "cache_control") if dropped else block)
    return result


def _prefix(request: Mapping[str, Any]) -> list[Block]:
    system = request.get("system")
    return [*request.get("tools", ()), *(system if isinstance(system, list) else ())]


def fit_messages(request: Mapping[str, Any], messages: Sequence[Message]) -> list[Message]:
    """The messages with only the newest breakpoints that fit beside the request's own."""
    marks = [breakpoints(blocks_of(message)) for message in messages]
    flat = [mark for each in marks for mark in each]
    keep = _newest_that_fit(flat, breakpoints(_prefix(request)), breakpoints([dict(request)]))
    result = []
    for message, own in zip(messages, marks, strict=True):
        kept = [next(keep) for _ in own]
        if not all(kept):
            message = {**message, "content": _unmarked(blocks_of(message), iter(kept))}
        result.append(message)
    return result


def fit_prefix(request: Mapping[str, Any]) -> dict[str, Any]:
    """The request with only the newest breakpoints that fit in its tools and system prompt."""
    keep = _newest_that_fit(breakpoints(_prefix(request)), [], breakpoints([dict(request)]))
    lists = (name for name in ("tools", "system") if isinstance(request.get(name), list))
    return {**request, **{name: _unmarked(request[name], keep) for name in lists}}
