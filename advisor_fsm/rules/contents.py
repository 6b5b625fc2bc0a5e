"""The rules about what a block holds. `Scan` passes on only the blocks that are not plain."""

from typing import Any

from ..history import attachments, citations, content
from ..history.attachments import Limits
from ..history.edits import Messages
from ..wire import blocks, media
from ..wire.blocks import API_VERSION, Block, Params, field
from .catalog import Findings, Path, printable

At = tuple[int, ...]

_WORST_ESCAPE = len("\\u0000")
_FRAME = 200
"""More than the bytes of JSON around the text of one message, or of one call and its result."""


class Contents:
    def __init__(self, found: Findings) -> None:
        self.add = found.add
        self.breakpoints: list[tuple[Path, Any]] = []
        self.attachments: list[tuple[At, Block]] = []
        self.newly_refused: list[tuple[Path, str]] = []
        """What only the newer version of the API refuses."""
        self.unmeasured: list[Any] = []
        """All that may hold a surrogate, or is of a size that `Scan` has not counted."""
        self.has_citations = False
        self.is_plain = True

    def fields(self, kind: str, holder: Block, at: At) -> None:
        if mark := holder.get("cache_control"):
            self.breakpoints.append((at, mark))
        if holder.keys() <= content.FIELDS.get(kind, frozenset()):
            return
        stray = content.stray_fields(kind, holder)
        names = holder.keys() - content.FIELDS[kind] if kind in content.FIELDS else stray
        for name in sorted(names, key=str):
            if name == "parsed_output":
                self.add("parsed-output", at)
            elif name == "tool_calls" and holder[name]:
                self.add("shape", _path(at, name), "tool_use blocks in content, not tool_calls")
            else:
                self.add("stray-field" if name in stray else "unknown-field", _path(at, name), name)

    def block(self, block: Block, at: At, role: str) -> None:
        """Any block that has more than its usual fields, or is of a rarer type."""
        kind = block["type"]
        self.fields(kind, block, at)
        if kind == "text":
            if block.get("citations"):
                self.has_citations = True
                self.unmeasured.append(block["citations"])
                if role == "user":
                    self.newly_refused.append((_path(at, "citations"), "citations"))
        elif kind == "tool_result":
            if block.get("is_error") and content.is_empty(block):
                self.add("empty-error", at)
            elif block.get("is_error") and not blocks.is_all_text(block):
                self.add("error-not-text", at)
        elif kind in blocks.THINKING:
            if content.is_unsigned(block):
                self.add("unsigned-thinking", at)
            self.unmeasured.append(block)
        elif kind in ("server_tool_use", blocks.ADVISOR_RESULT):
            self.unmeasured.append(block)
        elif kind != "tool_use":
            self._rare_block(block, at, role)

    def _rare_block(self, block: Block, at: At, role: str) -> None:
        if block["type"] == "compaction" and block.get("content") == "":
            self.add("empty-compaction", at)
        elif block["type"] == "document" and role == "assistant":
            self.newly_refused.append((at, "document"))
        self.attachments += [(at, each) for each in attachments.attachments_in([block])]
        self.unmeasured.append(blocks.without(block, "source") if media.data_of(block) else block)

    def call(self, block: Block, at: At) -> None:
        if len(block["name"]) > content.MAX_NAME:
            self.add("call-name", _path(at, "name"))
        if not isinstance(block["input"], dict):
            self.add("call-input", _path(at, "input"))
        self.unmeasured.append(block["name"])

    def finish(self, messages: Messages, params: Params, platform: str, text_size: int) -> None:
        limits = Limits.of(params, platform)
        if self.attachments:
            self._check_attachments(limits)
        for at in (
            citations.stranded_in(messages)
            if self.has_citations and not blocks.continues_thread(params)
            else ()
        ):
            self.add("stranded-citation", at)
        if version_of(params) >= API_VERSION:
            sampling = [(name, name) for name in blocks.SAMPLING if name in params]
            for path, name in (*sampling, *self.newly_refused):
                self.add("api-version", path, name, version_of(params))
        head = {name: params[name] for name in params if name not in blocks.OUTSIDE_THE_BODY}
        try:
            self._measure(head | {"messages": messages}, limits, text_size)
        except (RecursionError, TypeError, ValueError):
            self.add("shape", "", "JSON data that is not nested without end")

    def _check_attachments(self, limits: Limits) -> None:
        usable = []
        for at, block in self.attachments:
            if block["type"] == "image" and (why := limits.why_never(block)):
                self.add("unusable-image", at, why)
                continue
            if attachments.relabelled(block) is not block:
                kind = media.image_of(block).media_type
                self.add("media-type", at, field(block, "source", "media_type"), kind)
            if block["type"] == "image":
                usable.append((at, media.image_of(block).side))
        if len(usable) > limits.images:
            self.add("many-images", usable[0][0], len(usable), limits.images)
        for at, side in usable if len(usable) > media.MANY_IMAGES else ():
            if side > media.MAX_SIDE_AMONG_MANY:
                self.add("large-among-many", at, side, len(usable))

    def _measure(self, body: Params, limits: Limits, text_size: int) -> None:
        """Reading all of a request is slow, so it is done only where a quick look calls for it."""
        messages = body["messages"]
        size, may_hold_surrogate, is_plain = content.measure(
            [self.unmeasured, {**body, "messages": None}]
        )
        self.is_plain &= is_plain
        for path in content.paths_to_surrogates(body) if may_hold_surrogate else ():
            self.add("lone-surrogate", path)
        encoded = sum(len(media.data_of(block) or "") for _, block in self.attachments)
        frames = _FRAME * (len(messages) + len(self.unmeasured))
        if _WORST_ESCAPE * (text_size + size) + encoded + frames > limits.request_bytes:
            excess = attachments.size_in_bytes(body) - limits.request_bytes
            if excess > 0:
                rule = "heavy-attachments" if encoded > excess else "too-large"
                self.add(rule, "messages", f"{limits.request_bytes >> 20} MB")


def version_of(params: Params) -> str:
    """The API version that a request names in its headers, or else an empty string."""
    headers = params.get("extra_headers")
    named = headers.items() if isinstance(headers, dict) else ()
    found = next((value for name, value in named if str(name).lower() == "anthropic-version"), "")
    return found if isinstance(found, str) else ""


def _path(at: At, name: object) -> str:
    return f"messages.{'.content.'.join(map(str, at))}.{printable(str(name)[:100])}"
