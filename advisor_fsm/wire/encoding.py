"""JSON as bytes. `msgspec` is ten times as fast as `json`, but refuses a lone surrogate.

Such text has to get through, since a repair mends it and a transcript keeps it.
"""

import json
from collections.abc import Callable
from typing import Any

import msgspec


def encode(data: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """`default` is as for `json.dumps`. A surrogate comes out as an escape."""
    try:
        return msgspec.json.encode(data)
    except (UnicodeError, TypeError):
        return json.dumps(data, separators=(",", ":"), default=default).encode()


def decode(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text)


def is_plain_json(data: Any) -> bool:
    """Whether `encode` keeps it as it is. It would turn bytes into text, and NaN into null."""
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(data)) == data)
    except (UnicodeError, TypeError):
        return False
