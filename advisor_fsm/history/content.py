"""What a block may hold, and how one is repaired: its fields, breakpoints and citations."""

import json
import marshal
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .. import prompts
from ..wire import At, Block, Message, blocks, values
from ..wire.blocks import all_blocks, blocks_of, field, text_block, without
from . import attachments
from .edits import Messages, edit_blocks, located, map_blocks

MAX_NAME = 200
_OWN_FIELDS = {
    "message": "role content output_config",
    "text": "type text cache_control citations",
    "thinking": "type thinking signature",
    "redacted_thinking": "type data",
    "tool_use": "type id name input cache_control caller toolset_name",
    "server_tool_use": "type id name input cache_control caller",
    "tool_result": "type tool_use_id content is_error cache_control status toolset_name",
    "image": "type source cache_control transformations",
    "document": "type source cache_control citations context title",
}
FIELDS = {kind: frozenset(names.split()) for kind, names in _OWN_FIELDS.items()}
_NEEDED = {
    "message": "role content tool_calls",
    "text": "type text",
    "tool_use": "type id name input",
    "tool_result": "type tool_use_id content",
}
_FREE_FORM = ("input", "input_schema")
"""Fields whose keys the user chose, so that they may have any name."""
_OF_A_STREAM = frozenset({"index", "partial_json", "__json_buf"})
_STRAY = _OF_A_STREAM.union(
    ("model", "usage", "stop_reason", "stop_sequence", "stop_details", "container"),
    ("context_management", "provider_specific_fields", "annotations", "extras", "timestamp"),
    FIELDS["text"] | FIELDS["thinking"] | {"id", "name", "input", "role", "content"},
)
"""Fields of streams, responses, frameworks and other blocks. Any other may be the API's newest."""
_STRAY_IN = {kind: _STRAY - own for kind, own in FIELDS.items()}
_ENCODED_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
SURROGATE = re.compile("[\ud800-\udfff]")
_INDEXES = {"document": "document_index", "search_result": "search_result_index"}
_as_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode


def stray_fields(kind: str, holder: Block) -> Collection[str]:
    """Return the fields that do not belong in `holder`. `kind` is its type, or "message"."""
    return _STRAY_IN.get(kind, _OF_A_STREAM).intersection(holder)


def without_stray_fields(messages: Messages) -> list[Message]:
    """Remove the fields that streams and frameworks leave on messages and blocks."""
    result = []
    for message in messages:
        stray = stray_fields("message", message)
        result.append(_with_tidy_content(without(message, *stray) if stray else message))
    return result


def _with_tidy_content(holder: Block) -> Block:
    """Return a message or a tool result with `_tidied` applied to each of its blocks."""
    if not isinstance(old := holder.get("content"), list):
        return holder
    new = [each for block in old for each in _tidied(block)]
    return holder if new == old else {**holder, "content": new}


def _tidied(block: Block) -> list[Block]:
    """Remove a block's stray fields. What only they say moves to where the model reads it."""
    kind = block["type"]
    block = _with_tidy_content(block) if kind == "tool_result" else block
    if not (stray := stray_fields(kind, block)):
        return [block]
    rest = without(block, *stray)
    if kind == "tool_use":
        pieces = block.get("partial_json") or block.get("__json_buf")
        return [{**rest, "input": _as_object(pieces)} if pieces and not rest["input"] else rest]
    said = [block[name] for name in ("text", "content") if name in stray]
    known = [each.get("text") for each in (rest, *blocks.as_blocks(rest.get("content")))]
    texts = [text_block(each) for each in said if isinstance(each, str) and each.strip()]
    if not (texts := [each for each in texts if each["text"] not in known]):
        return [rest]
    if kind == "tool_result":
        return [{**rest, "content": [*blocks_of(rest), *texts]}]
    return [rest] if kind in blocks.THINKING or kind.endswith("tool_use") else [rest, *texts]


def without_field(value: Any, place: str, holder: str, name: str) -> Any:
    """Remove the field `name` wherever it stands in a `holder`, which is a type or a field.

    `place` is the field that holds `value`. What gives a block its meaning is never left out.
    """
    if isinstance(value, list):
        return [without_field(item, place, holder, name) for item in value]
    if not isinstance(value, dict):
        return value
    kind = str(value.get("type") or ("custom" if place == "tools" else ""))
    is_needed = name in _NEEDED.get("message" if place == "messages" else kind, "type").split()
    is_holder = holder in (kind, place) or (place == "cache_control" and holder == "ephemeral")
    kept = without(value, name) if is_holder and not is_needed else value
    return {k: v if k in _FREE_FORM else without_field(v, k, holder, name) for k, v in kept.items()}


def without_citations(block: Block) -> Block:
    if block["type"] == "tool_result" and isinstance(parts := block.get("content"), list):
        return {**block, "content": list(map(without_citations, parts))}
    has_citations = block["type"] == "text" and "citations" in block
    return without(block, "citations") if has_citations else block


def is_unsigned(thinking: Block) -> bool:
    """Whether a thinking block lacks the signature or the data that the API checks."""
    return not thinking.get("signature" if thinking["type"] == "thinking" else "data")


def repaired_block(block: Block) -> Block | None:
    """Return the block as the API takes it, usually the same one, or None if it must go."""
    kind = block["type"]
    if kind == "tool_use":
        if len(block["name"]) <= MAX_NAME and isinstance(block["input"], dict):
            return block
        return {**block, "name": block["name"][:MAX_NAME], "input": _as_object(block["input"])}
    if kind == "tool_result" and block.get("is_error"):
        if is_empty(block):
            return {**block, "content": prompts.FAILED}
        if not blocks.is_all_text(block):
            parts = blocks_of(block)
            label = [] if blocks.references(block) else [text_block(prompts.FAILED_WITH)]
            return {**without(block, "is_error"), "content": [*label, *parts]}
    if kind in blocks.THINKING:
        return None if is_unsigned(block) else block
    return None if kind == "compaction" and block.get("content") == "" else block


def repair_blocks(messages: Messages) -> list[Message]:
    return edit_blocks(messages, lambda block, _: repaired_block(block))


def is_empty(result: Block) -> bool:
    """Whether a tool result has no content, or only blank text."""
    return all(map(blocks.is_blank, blocks_of(result)))


def mixes_references(result: Block) -> bool:
    """Whether a tool result holds both tool references and other content."""
    return len({part["type"] == "tool_reference" for part in blocks_of(result)}) > 1


def _as_object(value: Any) -> Block:
    """Turn a tool call's input into an object, by parsing it as JSON or by wrapping it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {} if value in (None, "", []) else {"input": value}


def measure(data: Any) -> tuple[int, bool, bool]:
    """Return the data's rough size, whether it may hold a surrogate, and whether it is plain.

    Plain data has only built-in types. This uses `marshal`, which is as fast as a copy.
    """
    try:
        encoded = marshal.dumps(data, 2)
    except ValueError:  # It takes no subclass, such as a conversation's read-only data.
        encoded = values.encode(data, default=str)
        return len(encoded), b"\\ud" in encoded, False
    return len(encoded), b"\xed" in encoded and bool(_ENCODED_SURROGATE.search(encoded)), True


def paths_to_surrogates(value: Any, path: str = "") -> Iterator[str]:
    """Yield the path of each key or string with a surrogate, which is not valid Unicode."""
    if isinstance(value, str) and not value.isascii() and SURROGATE.search(value):
        yield path
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner = f"{path}.{str(key)[:40]!a}".replace("'", "").removeprefix(".")
            yield from paths_to_surrogates(key, inner)
            yield from paths_to_surrogates(item, inner)


def without_surrogates(value: Any) -> Any:
    """Join each pair of surrogates into its character, and make a lone one U+FFFD."""
    if isinstance(value, dict):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_surrogates, value))
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def breakpoints(content: Iterable[Block]) -> list[bool]:
    """List the cache breakpoints in these blocks, in order, as whether each lasts an hour."""
    found = []
    for block in content:
        if "content" in block and _has_parts(block):
            found += breakpoints(block["content"])
        if block.get("cache_control"):
            found.append(field(block, "cache_control", "ttl") == "1h")
    return found


def _has_parts(block: Block) -> bool:
    return block.get("type") == "tool_result" and isinstance(block.get("content"), list)


def _newest_that_fit(marks: list[bool], before: list[bool], after: list[bool]) -> Iterator[bool]:
    """Say for each breakpoint whether it can stay, between those `before` and `after`.

    A request may have four, and none that lasts an hour may follow a shorter one. The newest win.
    """
    room, long_only = blocks.MAX_BREAKPOINTS - len(before) - len(after), any(after)
    keep = []
    for is_long in reversed(marks):
        fits = room > 0 and (all(before) if is_long else not long_only)
        keep.append(fits)
        room -= fits
        long_only |= fits and is_long
    return reversed(keep)


def _unmarked(content: Iterable[Block], keep: Iterator[bool]) -> list[Block]:
    """Remove each breakpoint for which `keep` yields False, in the order of `breakpoints`."""
    result = []
    for block in content:
        if _has_parts(block):
            block = {**block, "content": _unmarked(block["content"], keep)}
        dropped = block.get("cache_control") and not next(keep)
        result.append(without(block, "cache_control") if dropped else block)
    return result


def _prefix(request: Mapping[str, Any]) -> list[Block]:
    """Return the tools and the system prompt's blocks, in the order in which they are cached."""
    system = request.get("system")
    return [*request.get("tools", ()), *(system if isinstance(system, list) else ())]


def fit_messages(request: Mapping[str, Any], messages: Sequence[Message]) -> list[Message]:
    """Return the messages with only the newest breakpoints that fit beside the request's."""
    marks = [breakpoints(blocks_of(message)) for message in messages]
    flat = [mark for each in marks for mark in each]
    keep = _newest_that_fit(flat, breakpoints(_prefix(request)), breakpoints([dict(request)]))
    result = []
    for message, own in zip(messages, marks, strict=True):
        kept = [next(keep) for _ in own]
        if not all(kept):
            message = {**message, "content": _unmarked(blocks_of(message), iter(kept))}
        result.append(message)
    return result


def fit_prefix(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request with only the newest breakpoints that fit in its tools and system."""
    keep = _newest_that_fit(breakpoints(_prefix(request)), [], breakpoints([dict(request)]))
    lists = (name for name in ("tools", "system") if isinstance(request.get(name), list))
    return {**request, **{name: _unmarked(request[name], keep) for name in lists}}


class Sources:
    """What a history offers for citing: web pages by URL, documents and results by number."""

    def __init__(self, content: Iterable[Block]) -> None:
        self.urls: set[str] = set()
        self.numbered: dict[str, list[Block]] = {index: [] for index in _INDEXES.values()}
        for block in content:
            inner = block.get("content")
            if block["type"] == "web_search_tool_result" and isinstance(inner, list):
                self.urls.update(str(field(result, "url")) for result in inner)
            parts = inner if isinstance(inner, list) else [field(inner, "content")]
            for part in (block, *parts):
                if index := _INDEXES.get(str(field(part, "type"))):
                    self.numbered[index].append(part)

    def has(self, citation: Block) -> bool:
        """Whether the source that a citation names is here. An unknown kind of citation passes."""
        if field(citation, "type") == "web_search_result_location":
            return str(citation.get("url")) in self.urls
        numbers = ((field(citation, index), len(found)) for index, found in self.numbered.items())
        return all(type(number) is not int or number < count for number, count in numbers)


def citations_of(block: Block) -> list[Block]:
    found = block.get("citations") if block["type"] == "text" else None
    return found if isinstance(found, list) else []


def stranded_in(messages: Messages) -> list[At]:
    """Return the places of the blocks that cite a source which is not in the history."""
    sources = Sources(all_blocks(messages))
    return [at for at, b in located(messages) if not all(map(sources.has, citations_of(b)))]


def map_citations(messages: Messages, change: Callable[[Block], Block | None]) -> list[Message]:
    """Replace each citation by `change(citation)`, or leave it out where that is None."""

    def changed(block: Block, _: At) -> Block:
        kept = list(filter(None, map(change, old := citations_of(block))))
        if kept == old:
            return block
        return {**block, "citations": kept} if kept else without(block, "citations")

    return map_blocks(messages, changed)


def following(before: Messages, after: Messages) -> list[Message]:
    """Renumber each citation whose source an edit has moved, and drop it if that is gone."""
    contents = [each.get("content") or () for each in after]
    if not [1 for each in contents if type(each) is not str for b in each if "citations" in b]:
        return list(after)
    old, new = Sources(all_blocks(before)), Sources(all_blocks(after))
    moved = {index: _moves(old.numbered[index], new.numbered[index]) for index in old.numbered}

    def change(citation: Block) -> Block | None:
        for index, moves in moved.items():
            if type(number := field(citation, index)) is int:
                if number in moves:
                    return {**citation, index: moves[number]}
                return None if old.has(citation) else citation
        return None if old.has(citation) and not new.has(citation) else citation

    return map_citations(after, change)


def _moves(old: list[Block], new: list[Block]) -> dict[int, int]:
    """Map the old number of each source that stays to its new one. Of twins, the newest stay."""
    places, moves = defaultdict(list), {}
    for number, block in enumerate(new):
        places[_identity(block)].append(number)
    for number in reversed(range(len(old))):
        if found := places[_identity(old[number])]:
            moves[number] = found.pop()
    if len(old) == len(new):  # None is gone, so the others were repaired where they stood.
        rest = sorted(number for found in places.values() for number in found)
        moves |= zip([n for n in range(len(old)) if n not in moves], rest, strict=True)
    return moves


def _identity(block: Block) -> str:
    """Return a string that is equal for two blocks with the same source."""
    return attachments.data_of(block) or _as_sorted_json(block.get("source"))
