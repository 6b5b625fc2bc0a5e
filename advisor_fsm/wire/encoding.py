"""JSON as bytes. `msgspec` is ten times as fast as `json`, but refuses a lone surrogate.

Such text has to get through, since a repair mends it and a transcript keeps it.
"""

import json
from typing import Any

import msgspec


def encode(data: Any) -> bytes:
    try:
        return msgspec.json.encode(data)
    except (UnicodeError, TypeError):
        return json.dumps(data, separators=(",", ":")).encode()


def decode(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)


def encode_exactly(data: Any) -> bytes | None:
    """None unless it is plain JSON data. `msgspec` would turn bytes to text, and NaN to null."""
    try:
        encoded = msgspec.json.encode(data)
    except (UnicodeError, TypeError):
        return None
    return encoded if msgspec.json.decode(encoded) == data else None
