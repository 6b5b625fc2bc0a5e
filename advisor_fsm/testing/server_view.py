"""A request as the server reads it.

The judges must not share a fault with what they judge. So this repeats, on purpose, a little of
what the library knows about blocks, and imports none of it.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from .. import prompts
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
