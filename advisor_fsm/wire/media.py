"""What the API will make of an image or a PDF, read from as little of it as will tell."""

import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from io import BytesIO
from math import ceil
from typing import NamedTuple, TypeVar

from .blocks import Block, field

T = TypeVar("T")
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
MAX_SIDE, MANY_IMAGES, MAX_SIDE_AMONG_MANY = 8000, 20, 2000
_STARTS = {
    "image/jpeg": rb"\xff\xd8\xff",
    "image/png": rb"\x89PNG",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heif": rb"....ftyp",
    "image/svg+xml": rb"<svg|<\?xml",
    "text/html": rb"(?i)\s*<(!doctype|html)",
    "application/pdf": rb"%PDF",
}
_ENDS = {"image/jpeg": b"\xff\xd9", "image/png": b"IEND", "image/gif": b";"}
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_BASE64 = re.compile(r"[\w+/=\s-]*", re.ASCII)
_PATCH, _LARGEST_IMAGE, _PAGE = 28, 4_784, 3_000
"""An image has a token for each square of so many pixels, and is scaled down to so many tokens. A
page of a PDF has about so many."""
_REMEMBERED = 4_096


class Image(NamedTuple):
    media_type: str | None = None
    """What its bytes are, if that is known."""
    width: int = 0
    height: int = 0

    @property
    def side(self) -> int:
        return max(self.width, self.height)


def data_of(block: Block) -> str | None:
    """The base64 text of an image or a document, unless it is given in another way."""
    data = field(block, "source", "data")
    return data if isinstance(data, str) and block["source"].get("type") == "base64" else None


def bare(data: str) -> str:
    """Base64 without the start of a data URL, or the marks that `str` puts around bytes."""
    data = data[2:-1] if data.startswith("b'") and data.endswith("'") else data
    return data[found.end() :] if (found := _DATA_URL.match(data)) else data


def starts_as_base64(data: str) -> bool:
    return bool(_BASE64.fullmatch(bare(data)[:200]))


def _once(read: Callable[[str], T]) -> Callable[[str], T]:
    """A history is sent again and again. This remembers each answer, but not its megabytes."""
    known: dict[tuple[int, int], T] = {}

    @wraps(read)
    def remembering(data: str) -> T:
        with suppress(KeyError):
            return known[len(data), hash(data)]
        if len(known) >= _REMEMBERED:
            known.clear()
        known[len(data), hash(data)] = answer = read(bare(data))
        return answer

    return remembering


def _decoded(data: str) -> bytes:
    for end in (len(data), len(data) - 1):  # One character too many is no byte.
        with suppress(ValueError):
            return b64decode(data[:end] + "==")
    return b""


@_once
def _read_image(data: str) -> Image:
    import imagesize  # type: ignore[import-untyped]

    start = _decoded(data[:64])
    kind = next((kind for kind, sign in _STARTS.items() if re.match(sign, start, re.DOTALL)), None)
    # A JPEG may have any amount of metadata before its size.
    for length in (2**10, 2**17, len(data)) if kind in IMAGE_TYPES else ():
        width, height = imagesize.get(BytesIO(_decoded(data[:length])), exif_rotation=False)
        if width > 0:
            return Image(kind, width, height)
    return Image(kind)


def image_of(block: Block) -> Image:
    return _read_image(data) if (data := data_of(block)) else Image()


@_once
def _count_pages(data: str) -> int:
    from pypdf import PdfReader  # On first use, since importing it takes 100 ms.

    try:
        return len(PdfReader(BytesIO(pdf)).pages) if b"%%EOF" in (pdf := _decoded(data)) else 0
    except Exception:  # A damaged file raises errors of every kind.
        return 0


def pages_of(block: Block) -> int:
    """0 where that is not known."""
    return _count_pages(data) if (data := data_of(block)) else 0


def looks_damaged(block: Block) -> bool:
    if not (data := data_of(block)):
        return False
    if block["type"] != "image":
        return not pages_of(block)
    image = image_of(block)
    return not image.side or _ENDS.get(str(image.media_type), b"") not in _decoded(bare(data))[-64:]


def tokens_of(block: Block) -> int:
    """About what an image, or a PDF in base64, adds to the context."""
    if block["type"] != "image":
        return _PAGE * (pages_of(block) or 1 + len(data_of(block) or "") // 100_000)
    _, width, height = image_of(block)
    return min(ceil(width / _PATCH) * ceil(height / _PATCH) or _LARGEST_IMAGE, _LARGEST_IMAGE)
