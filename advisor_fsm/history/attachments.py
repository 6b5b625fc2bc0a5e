"""The images and documents in a history: what the API makes of them, and its limits on them."""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from hashlib import blake2b
from io import BytesIO
from itertools import count
from math import ceil
from typing import Any, NamedTuple, TypeVar

from .. import prompts
from ..wire import Block, Message, Params, Request, models
from ..wire.blocks import all_blocks, blocks_of, field, text_block
from .edits import Messages, map_blocks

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
_KINDS = ("image", "document")
_HOLDERS = ("tool_result", "mcp_tool_result", "document")
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class Image(NamedTuple):
    """An image's format and size in pixels, read from its header. An unknown size is 0."""

    media_type: str | None = None
    """What its bytes are, if that is known."""
    width: int = 0
    height: int = 0

    @property
    def side(self) -> int:
        return max(self.width, self.height)


def data_of(block: Block) -> str | None:
    """Return the base64 text of an image or a document, or None if it is given another way."""
    data = field(block, "source", "data")
    return data if isinstance(data, str) and block["source"].get("type") == "base64" else None


def bare(data: str) -> str:
    """Strip from base64 the start of a data URL, or the `b'...'` that `str` puts around bytes."""
    data = data[2:-1] if data.startswith("b'") and data.endswith("'") else data
    return data[found.end() :] if (found := _DATA_URL.match(data)) else data


def _once(read: Callable[[str], T]) -> Callable[[str], T]:
    """Decorate a reader of base64 so that it remembers its answers, but not their megabytes.

    A history is sent again and again, and its attachments should be read only once.
    """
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
    """Decode base64 that may be cut off anywhere. Return no bytes if that fails."""
    for end in (len(data), len(data) - 1):  # One character too many is no byte.
        with suppress(ValueError):
            return b64decode(data[:end] + "==")
    return b""


@_once
def _read_image(data: str) -> Image:
    """Read an image's format and size, decoding no more of it than that needs."""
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
    """Count the pages of a PDF in base64. Return 0 if it cannot be read."""
    from pypdf import PdfReader  # On first use, since importing it takes 100 ms.

    try:
        return len(PdfReader(BytesIO(pdf)).pages) if b"%%EOF" in (pdf := _decoded(data)) else 0
    except Exception:  # A damaged file raises errors of every kind.
        return 0


def pages_of(block: Block) -> int:
    """Return the number of pages in a PDF block, or 0 if that is not known."""
    return _count_pages(data) if (data := data_of(block)) else 0


def looks_damaged(block: Block) -> bool:
    """Whether an attachment in base64 cannot be read, or lacks the end of its format."""
    if not (data := data_of(block)):
        return False
    if block["type"] != "image":
        return not pages_of(block)
    image = image_of(block)
    return not image.side or _ENDS.get(str(image.media_type), b"") not in _decoded(bare(data))[-64:]


def tokens_of(block: Block) -> int:
    """Estimate the tokens that an image, or a PDF in base64, adds to the context."""
    if block["type"] != "image":
        return _PAGE * (pages_of(block) or 1 + len(data_of(block) or "") // 100_000)
    _, width, height = image_of(block)
    return min(ceil(width / _PATCH) * ceil(height / _PATCH) or _LARGEST_IMAGE, _LARGEST_IMAGE)


class Limits(NamedTuple):
    """The most that one request may carry: its bytes, one image's base64, and images in all."""

    request_bytes: int
    image_bytes: int
    images: int

    @classmethod
    def of(cls, request: Params, platform: str) -> "Limits":
        """Return the limits for this request's models on this platform."""
        has_small_window = any(model.window <= 200_000 for model in models.executors_of(request))
        return cls(*models.PLATFORM_LIMITS[platform], 100 if has_small_window else 600)

    def why_never(self, image: Block) -> str | None:
        """Say why no request could carry this image, whatever its label, or return None."""
        data, found = data_of(image), image_of(image)
        if data is None:
            return None
        if not data:
            return "is empty"
        if not found.media_type and not _BASE64.fullmatch(bare(data)[:200]):
            return "is not base64"
        if (kind := found.media_type or image["source"].get("media_type")) not in IMAGE_TYPES:
            return f"is {str(kind)[:40]}, not JPEG, PNG, GIF or WebP"
        if found.side > MAX_SIDE:
            return f"is {found.width} by {found.height} pixels, over {MAX_SIDE} a side"
        is_too_large = len(data) > self.image_bytes
        return f"is over {self.image_bytes >> 20} MB of base64" if is_too_large else None


def size_in_bytes(data: Any) -> int:
    """Return the size of data as compact JSON in UTF-8."""
    return len(_as_json(data).encode(errors="replace"))


def _parts_of(block: Block) -> list[Block]:
    """Return the blocks nested in a result or a document, or none if they are malformed."""
    holder = block.get("source") if block["type"] == "document" else block
    parts = field(holder, "content") if block["type"] in _HOLDERS else None
    is_usable = isinstance(parts, list) and all(isinstance(field(p, "type"), str) for p in parts)
    return parts if is_usable and parts else []


def attachments_in(content: Iterable[Block]) -> Iterator[Block]:
    """Yield the images and documents in order, with those inside results and documents."""
    for block in content:
        if block["type"] in _KINDS:
            yield block
        if block["type"] in _HOLDERS:
            yield from attachments_in(_parts_of(block))


def map_attachments(messages: Messages, change: Callable[[Block], Block]) -> list[Message]:
    """Replace each attachment by `change(block)`, in the order of `attachments_in`."""

    def changed(block: Block, _: object = None) -> Block:
        new, parts = change(block) if block["type"] in _KINDS else block, _parts_of(block)
        inner = list(map(changed, parts))
        if new is not block or all(a is b for a, b in zip(parts, inner, strict=True)):
            return new
        if block["type"] == "document":
            return {**block, "source": {**block["source"], "content": inner}}
        return {**block, "content": inner}

    return map_blocks(messages, changed)


def relabelled(block: Block) -> Block:
    """Return an attachment as bare base64, and an image with the media type of its bytes."""
    if not (data := data_of(block)):
        return block
    source = {**block["source"], "data": bare(data)}
    if block["type"] == "image" and (kind := image_of(block).media_type) in IMAGE_TYPES:
        source["media_type"] = kind
    return block if source == block["source"] else {**block, "source": source}


def fingerprint(block: Block) -> str:
    """Return a short hash of an attachment's source, by which it can be recognised later."""
    source = data_of(block) or _as_json(block.get("source"))
    return blake2b(source.encode(errors="replace"), digest_size=8).hexdigest()


def note_for(block: Block, why: str) -> Block:
    """Make the text that stands in for an attachment that was left out."""
    return text_block(prompts.LEFT_OUT.format(kind=block["type"], why=why))


def fit(request: Request, limits: Limits) -> list[Message]:
    """Return the messages with a note in place of each attachment that has no room.

    The oldest go first. A new image stays even if that costs several older ones.
    """
    messages = map_attachments(request["messages"], relabelled)
    found = list(attachments_in(all_blocks(messages)))
    images = [at for at, block in enumerate(found) if block["type"] == "image"]
    reasons = {at: why for at in images if (why := limits.why_never(found[at]))}
    # The messages are gone through in order, so that an image which was left out once stays out.
    kept: dict[int, int] = {}
    places = count()
    for message in messages:
        added = [next(places) for _ in attachments_in(blocks_of(message))]
        added = [at for at in added if found[at]["type"] == "image" and at not in reasons]
        kept |= {at: image_of(found[at]).side for at in added}
        for at in _crowded_out(kept, limits, set(added)) if added else ():
            reasons[at] = "is one of too many images for one request"
            del kept[at]
    sizes = [len(data_of(block) or "") for block in found]
    if sum(sizes) > limits.request_bytes // 4:
        excess = size_in_bytes({**request, "messages": messages}) - limits.request_bytes
        excess -= sum(sizes[at] for at in reasons)
        for at, size in enumerate(sizes):
            if excess > 0 and size and at not in reasons:
                reasons[at], excess = "would make the request too large", excess - size
    whys = (reasons.get(at, "") for at in range(len(found)))
    return map_attachments(messages, lambda b: note_for(b, own) if (own := next(whys)) else b)


def _crowded_out(sides: dict[int, int], limits: Limits, new: set[int]) -> list[int]:
    """Choose the images to leave out, so that either few enough stay or only small ones do.

    `sides` has the longer side of each image by its place, oldest first.
    """
    large = [at for at in sides if sides[at] > MAX_SIDE_AMONG_MANY]
    small = [at for at in sides if sides[at] <= MAX_SIDE_AMONG_MANY]
    only_small = [*large, *small[: max(0, len(small) - limits.images)]]
    if not large:
        return only_small
    # Large ones go first here too, since each would be outlawed again by the next image.
    by_worth = sorted([*large, *small], key=new.__contains__)
    few_enough = by_worth[: max(0, len(sides) - MANY_IMAGES)]
    takes_a_new_one = large[-1] in new and len(new) <= MANY_IMAGES
    return few_enough if takes_a_new_one or len(few_enough) < len(only_small) else only_small
