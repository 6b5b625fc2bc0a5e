"""Keeping credentials out of a snapshot. What may hold one stays only if it plainly does not."""

import re
from typing import Any

from ..wire.blocks import TRANSPORT, Block, without
from .settings import ROUTING, Settings

_PUBLIC_URL = re.compile(
    r"https?://(((mcp|api|www|docs)\.)*[a-z0-9-]+\.[a-z]+|localhost|\d+(\.\d+){3})(:\d+)?"
    r"(/(mcp|sse|api|v\d+))*/?"
)
"""A registered domain, with only the usual names around it. Any other part may be a key."""
_SECRET_NAME = re.compile(r"token$|key|secret|auth|header|credential|password")
_SERVER_FIELDS = ("type", "name", "tool_configuration")


def public_params(params: Block) -> Block:
    kept = {k: v for k, v in without(params, *TRANSPORT).items() if not _SECRET_NAME.search(k)}
    kept |= {
        name: without_tokens(kept[name]) for name in ("fallbacks", "resumption") if name in kept
    }
    if isinstance(params.get("timeout"), int | float):
        kept["timeout"] = params["timeout"]
    if "mcp_servers" in kept:
        kept["mcp_servers"] = list(map(_public_server, kept["mcp_servers"]))
    if "extra_body" in kept:
        extra = without(kept["extra_body"], *TRANSPORT).items()
        kept["extra_body"] = {k: v for k, v in extra if k in ROUTING or not _holds_text(v)}
    return kept


def without_tokens(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: without_tokens(v) for k, v in value.items() if not k.endswith("token")}
    return list(map(without_tokens, value)) if isinstance(value, list) else value


def _public_server(server: Block) -> Block:
    kept = {name: value for name, value in server.items() if name in _SERVER_FIELDS}
    url = server.get("url")
    return kept | {"url": url} if isinstance(url, str) and _PUBLIC_URL.fullmatch(url) else kept


def _holds_text(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, str) or any(map(_holds_text, parts))


def require_urls(settings: Settings, error: type[Exception]) -> None:
    for server in settings.params.get("mcp_servers", ()):
        if server.get("type") == "url" and "url" not in server:
            raise error(
                f"The URL of the MCP server {server.get('name')!r} was not saved: it may hold a "
                "secret. Load the snapshot with Conversation.from_dict(data, mcp_servers=[...])."
            )
