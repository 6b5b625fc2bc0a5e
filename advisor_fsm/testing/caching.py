"""The simulator's prompt cache. It has no minimum length, and nothing in it expires."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from .server_view import Json, blocks_in, dig
from .signing import canonical

_LOOKBACK = 20
"""How many blocks before a breakpoint the API looks for a hit."""


class PromptCache:
    """Remembers the size in tokens of each prompt prefix that ended at a cache breakpoint."""

    def __init__(self) -> None:
        self._tokens_of: dict[bytes, int] = {}

    def use(self, request: Json, tokens: int, *, as_advisor: bool = False) -> Json:
        """Read and write the cache for a prompt of `tokens` tokens, and return the usage counts.

        With `as_advisor` the prompt is the advisor's. That has its own entries, ignores breakpoints
        on blocks, and finds a hit at any distance.
        """
        blocks = list(_prompt_blocks(request))
        marks: dict[int, Any] = {}
        for at, (_, block) in enumerate(blocks):
            if not as_advisor and (mark := _breakpoint_in(block)):
                marks[at] = mark
        if blocks and request.get("cache_control"):
            marks[len(blocks) - 1] = request["cache_control"]
        read = written = long = 0
        if marks:
            prefix, keys, sizes = blake2b(repr((request["model"], as_advisor)).encode()), [], [0]
            for place, block in blocks:
                prefix.update(place + (data := canonical(block)))
                keys.append(prefix.digest())
                sizes.append(sizes[-1] + len(data))
            reach = len(blocks) if as_advisor else _LOOKBACK
            near = {at for mark in marks for at in range(max(0, mark - reach), mark + 1)}
            hit = max((at for at in near if keys[at] in self._tokens_of), default=-1)
            hour = max((at for at in marks if dig(marks[at], "ttl") == "1h"), default=-1)
            counted = {at: min(tokens, sizes[at + 1] // 4) for at in marks}
            counted[len(blocks) - 1] = tokens
            read = min(tokens, self._tokens_of[keys[hit]]) if hit >= 0 else 0
            written = max(0, counted[max(marks)] - read) if hit < max(marks) else 0
            long = min(written, max(0, counted.get(hour, 0) - read))
            for at in marks:
                self._tokens_of.setdefault(keys[at], counted[at])
        counts: Json = {
            "input_tokens": tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }
        split = {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long}
        return counts | ({"cache_creation": split} if written else {})


def _prompt_blocks(request: Json) -> Iterator[tuple[bytes, Json]]:
    """Yield each block of the prompt in cache order, after the other bytes that its key covers.

    A message's key covers its role, `tool_choice` and `thinking`, so changing one is a miss.
    """
    yield from ((b"", tool) for tool in request.get("tools") or () if not tool.get("defer_loading"))
    yield from ((b"", block) for block in blocks_in(request.get("system")))
    settings = canonical({name: request.get(name) for name in ("tool_choice", "thinking")})
    for message in request["messages"]:
        place = settings + message["role"].encode()
        yield from ((place, block) for block in blocks_in(message.get("content")))


def _breakpoint_in(block: Json) -> Any:
    """Return the `cache_control` on a block or on one of its parts, or None."""
    parts = block["content"] if isinstance(block.get("content"), list) else []
    return next(filter(None, (dig(each, "cache_control") for each in (block, *parts))), None)
