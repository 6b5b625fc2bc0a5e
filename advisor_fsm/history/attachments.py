"""The images and documents in a history, the API's limits on them, and leaving some out."""

import json
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple

from .. import prompts
from ..wire import media
from ..wire.blocks import Block, Message, Params, Request, all_blocks, blocks_of, field, text_block
from ..wire.models import PLATFORM_LIMITS, executors_of
from .edits import Messages, map_blocks

_KINDS = ("image", "document")
_HOLDERS = ("tool_result", "mcp_tool_result", "document")
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class Limits(NamedTuple):
    request_bytes: int
    image_bytes: int
    images: int

    @classmethod
    def of(cls, request: Params, platform: str) -> "Limits":
        has_small_window = any(model.window <= 200_000 for model in executors_of(request))
        return cls(*PLATFORM_LIMITS[platform], 100 if has_small_window else 600)

    def why_never(self, image: Block) -> str | None:
        """Why no request could carry this image, whatever its label."""
        data, found = media.data_of(image), media.image_of(image)
        if data is None:
            return None
        if not data:
            return "is empty"
        if not found.media_type and not media.starts_as_base64(data):
            return "is not base64"
        if (kind := found.media_type or image["source"].get("media_type")) not in media.IMAGE_TYPES:
            return f"is {str(kind)[:40]}, not JPEG, PNG, GIF or WebP"
        if found.side > media.MAX_SIDE:
            return f"is {found.width} by {found.height} pixels, over {media.MAX_SIDE} a side"
        is_too_large = len(data) > self.image_bytes
        return f"is over {self.image_bytes >> 20} MB of base64" if is_too_large else None


def size_in_bytes(data: Any) -> int:
    return len(_as_json(data).encode(errors="replace"))


def _parts_of(block: Block) -> list[Block]:
    holder = block.get("source") if block["type"] == "document" else block
    parts = field(holder, "content") if block["type"] in _HOLDERS else None
    is_usable = isinstance(parts, list) and all(isinstance(field(p, "type"), str) for p in parts)
    return parts if is_usable and parts else []


def attachments_in(content: Iterable[Block]) -> Iterator[Block]:
    """In order, with those inside results and documents."""
    for block in content:
        if block["type"] in _KINDS:
            yield block
        if block["type"] in _HOLDERS:
            yield from attachments_in(_parts_of(block))


def map_attachments(messages: Messages, change: Callable[[Block], Block]) -> list[Message]:
    """`change` is called in the order of `attachments_in`."""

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
    """An image with the media type that its bytes have, and any attachment as bare base64."""
    if not (data := media.data_of(block)):
        return block
    source = {**block["source"], "data": media.bare(data)}
    if block["type"] == "image" and (kind := media.image_of(block).media_type) in media.IMAGE_TYPES:
        source["media_type"] = kind
    return block if source == block["source"] else {**block, "source": source}


def fingerprint(block: Block) -> str:
    source = media.data_of(block) or _as_json(block.get("source"))
    return blake2b(source.encode(errors="replace"), digest_size=8).hexdigest()


def note_for(block: Block, why: str) -> Block:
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
        kept |= {at: media.image_of(found[at]).side for at in added}
        for at in _crowded_out(kept, limits, set(added)) if added else ():
            reasons[at] = "is one of too many images for one request"
            del kept[at]
    sizes = [len(media.data_of(block) or "") for block in found]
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
    large = [at for at in sides if sides[at] > media.MAX_SIDE_AMONG_MANY]
    small = [at for at in sides if sides[at] <= media.MAX_SIDE_AMONG_MANY]
    only_small = [*large, *small[: max(0, len(small) - limits.images)]]
    if not large:
        return only_small
    # Large ones go first here too, since each would be outlawed again by the next image.
    by_worth = sorted([*large, *small], key=new.__contains__)
    few_enough = by_worth[: max(0, len(sides) - media.MANY_IMAGES)]
    takes_a_new_one = large[-1] in new and len(new) <= media.MANY_IMAGES
    return few_enough if takes_a_new_one or len(few_enough) < len(only_small) else only_small
