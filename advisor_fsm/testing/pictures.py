"""Real images of any size, for tests."""

import struct
import zlib
from base64 import b64encode
from functools import cache

from .server_view import Json


def picture(width: int = 8, height: int = 8, label: str = "image/png") -> Json:
    """Return an image block that holds a black PNG, and gives `label` as its media type."""
    source = {"type": "base64", "media_type": label, "data": _png(width, height)}
    return {"type": "image", "source": source}


@cache
def _png(width: int, height: int) -> str:
    """Return a black PNG of this size, in base64."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I{len(data) + 4}sI", len(data), kind + data, zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b64encode(b"\x89PNG\r\n\x1a\n" + head + rows + chunk(b"IEND", b"")).decode()
