"""A request as the server reads it: its tools, its signatures and its place in the cache.

The judges must not share a fault with what they judge. So this repeats, on purpose, a little of
what the library knows about blocks, and imports none of it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from ... import prompts
from .script import Reading

Json = dict[str, Any]
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


def blocks_in(content: Any) -> Sequence[Json]:
    """Return content as a list of blocks, whether it is a list, a string or absent."""
    is_text = content and isinstance(content, str)
    return [{"type": "text", "text": content}] if is_text else content or []


def every_block(messages: Iterable[Json]) -> list[Json]:
    return [block for message in messages for block in blocks_in(message.get("content"))]


def dig(value: Any, *keys: str) -> Any:
    """Return the value under these nested keys, or None if any is missing."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def count_advice(blocks: Iterable[Json]) -> int:
    """Count the advisor results that hold advice, plain or encrypted, and not an error."""
    kinds = (dig(block, "content", "type") for block in blocks)
    return sum(kind in ("advisor_result", "advisor_redacted_result") for kind in kinds)


def tokens_in(request: Json) -> int:
    """Return an invented token count for a request: a quarter of its prompt's length as JSON."""
    parts = (request.get(name) for name in ("tools", "system", "messages"))
    return sum(len(json.dumps(part)) for part in parts if part) // 4


def is_advisor(tool: Json | None) -> bool:
    """Return whether `tool` is the advisor tool that the server runs."""
    return str(dig(tool, "type")).startswith("advisor_")


def is_client_advisor(tool: Json | None) -> bool:
    """Return whether `tool` is the client tool that the library offers in the advisor's place."""
    return bool(dig(tool, "description") == prompts.ADVISOR_TOOL)


def asks_the_advisor(request: Json) -> bool:
    """Return whether `request` is one that the library sends to a client-side advisor."""
    return request.get("system") == prompts.ADVISOR


def switched_tool(block: Json) -> str | None:
    """Return the name of the tool that a `tool_addition` or `tool_removal` block is about."""
    name: str | None = dig(block, "tool", "name") or dig(block, "tool", "definition", "name")
    return name if block["type"] in ("tool_addition", "tool_removal") else None


class ServerView:
    """Tracks the tools on offer, the open server calls, and the advice so far in this turn."""

    def __init__(self, request: Json, reading: Reading) -> None:
        self.reading = reading
        self.tools = {tool.get("name"): tool for tool in request.get("tools") or ()}
        self.switched: dict[str | None, bool] = {}
        self.open_calls: dict[str, Json] = {}
        self.used = 0
        for message in request["messages"]:
            for block in blocks_in(message.get("content")):
                if message["role"] == "user" and block["type"] != "tool_result":
                    self.used = 0
                self.read(block)
            if message["role"] == "system":
                self.used = 0

    def read(self, block: Json) -> None:
        """Update the view for the next block of the conversation."""
        kind = block["type"]
        if kind in SERVER_CALLS:
            self.open_calls[block["id"]] = block
        elif kind.endswith("_tool_result"):
            self.open_calls.pop(block["tool_use_id"], None)
            self.used += count_advice([block])
        elif kind == "compaction" and self.reading.compaction_resets:
            self.used, self.switched = 0, {}
        elif name := switched_tool(block):
            if definition := dig(block, "tool", "definition"):
                self.tools[name] = definition
            if name != "advisor" or self.reading.advisor_removal != "ignored":
                self.switched[name] = kind == "tool_addition"

    def offered(self) -> dict[Any, Json]:
        """Return the tools that the executor can call now, by name."""
        tools = self.tools.items()
        return {n: t for n, t in tools if self.switched.get(n, not t.get("defer_loading"))}


_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class FakeAPIError(Exception):
    """An error response. Like the SDK's errors, it has a `status_code` and a `body`.

    Args:
        status_code, message: The HTTP status, and the API's words.
        rule: The name of the rule that was broken, if any.
        **details: The `details` of the error's body.
    """

    def __init__(self, status_code: int, message: str, rule: str = "", **details: Any) -> None:
        super().__init__(message)
        self.status_code, self.message, self.rule = status_code, message, rule
        self.request: Json = {}
        error = {"type": _ERROR_TYPES.get(status_code, "api_error"), "message": message}
        self.body = {"type": "error", "error": error | ({"details": details} if details else {})}


_MARK = "fake"
_THINKING = ("thinking", "redacted_thinking")
BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
_encode = json.JSONEncoder(sort_keys=True).encode
MODIFIED = (
    "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified."
)


def canonical(block: Json) -> bytes:
    """Encode a block or a tool for comparison, without the fields that do not count as an edit."""
    kept = {k: v for k, v in block.items() if v is not None and k != "cache_control"}
    if block.get("type") == "tool_result":
        kept["content"] = [canonical(part).decode() for part in blocks_in(block.get("content"))]
        kept["is_error"] = bool(block.get("is_error"))
    elif str(block.get("type")).endswith("_tool_result"):
        kept["content"] = _without_nulls(block.get("content"))
    if kept.get("caller") == {"type": "direct"}:
        del kept["caller"]
    return _encode(kept).encode()


def _without_nulls(value: Any) -> Any:
    """Remove the None fields at any depth, which frameworks add to a server tool's result."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _short_hash(data: bytes) -> str:
    return blake2b(data, digest_size=6).hexdigest()


class Signer:
    """Reads a request block by block, and can then sign whatever thinking comes next."""

    def __init__(self, request: Json) -> None:
        self._request = request
        self._deferred = {}
        self._prefix = blake2b(digest_size=6)
        for tool in request.get("tools") or ():
            if tool.get("defer_loading"):
                self._deferred[tool.get("name")] = tool
            else:
                self._prefix.update(canonical(tool))
        for block in blocks_in(request.get("system")):
            self._prefix.update(canonical(block))
        self._predecessor = ""
        self._since_thinking: list[bytes] | None = None

    def add(self, role: str, block: Json) -> None:
        """Take the next block of the conversation into the hashes."""
        if block["type"] in _THINKING:
            self._predecessor = _short_hash(str(block.get("signature")).encode())
            self._since_thinking = []
            return
        data = role.encode() + canonical(block)
        self._prefix.update(data)
        loaded = dig(block, "content", "tool_references") or block.get("content")
        names = [dig(part, "tool_name") for part in loaded] if isinstance(loaded, list) else []
        for name in (*names, switched_tool(block)):
            if name and name in self._deferred:
                self._prefix.update(canonical(self._deferred.pop(name)))
        if role != "assistant":
            self._since_thinking = None
        elif self._since_thinking is not None:
            self._since_thinking.append(data)

    def _hashes(self) -> list[str]:
        """Return the hashes of the prompt so far, the last signature, and the blocks since that."""
        gap = "" if self._since_thinking is None else _short_hash(b"".join(self._since_thinking))
        return [self._prefix.hexdigest(), self._predecessor, gap]

    def sign(self, serial: str, *, binds: bool) -> str:
        """Return a signature for a thinking block here. With `binds` it is valid only here."""
        return ".".join([_MARK, serial, "bound" if binds else "free", *self._hashes()])

    def verify(self, *, enforced: bool) -> None:
        """Read the request's messages, and raise `FakeAPIError` at a bad signature."""
        messages = self._request["messages"]
        latest = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=0)
        while latest and messages[latest - 1]["role"] == "assistant":
            latest -= 1
        behavior = dig(self._request, "thinking", "block_binding", "prefix_mismatch_behavior")
        for i, message in enumerate(messages):
            for j, block in enumerate(blocks_in(message.get("content"))):
                fault = self._fault(block, enforced=enforced, latest=i >= latest)
                if fault == BOUND and behavior == "drop_block":
                    continue
                if fault:
                    raise FakeAPIError(400, f"messages.{i}.content.{j}: {fault}", "bound-thinking")
                self.add(message["role"], block)

    def _fault(self, block: Any, *, enforced: bool, latest: bool) -> str | None:
        """Return the API's error message if `block` is thinking whose signature fails here."""
        signed = str(block.get("signature")).split(".") if block["type"] in _THINKING else []
        if len(signed) != 6 or signed[0] != _MARK:
            return None
        prefix, predecessor, gap = self._hashes()
        broken_chain = predecessor and predecessor != signed[4]
        if enforced and signed[2] == "bound" and (prefix != signed[3] or broken_chain):
            return BOUND
        return MODIFIED if latest and gap and gap != signed[5] else None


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
        counts: Json = {"input_tokens": tokens - read - written, "cache_read_input_tokens": read}
        counts["cache_creation_input_tokens"] = written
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
