"""Citations, which point at a search result by its URL, and at other sources by their number."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from ..wire import media
from ..wire.blocks import At, Block, Message, all_blocks, field, without
from .edits import Messages, located, map_blocks

_INDEXES = {"document": "document_index", "search_result": "search_result_index"}


class Sources:
    """What a history offers for citing."""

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
        if field(citation, "type") == "web_search_result_location":
            return str(citation.get("url")) in self.urls
        numbers = ((field(citation, index), len(found)) for index, found in self.numbered.items())
        return all(type(number) is not int or number < count for number, count in numbers)


def citations_of(block: Block) -> list[Block]:
    found = block.get("citations") if block["type"] == "text" else None
    return found if isinstance(found, list) else []


def stranded_in(messages: Messages) -> list[At]:
    sources = Sources(all_blocks(messages))
    return [at for at, b in located(messages) if not all(map(sources.has, citations_of(b)))]


def map_citations(messages: Messages, change: Callable[[Block], Block | None]) -> list[Message]:
    def changed(block: Block, _: At) -> Block:
        kept = list(filter(None, map(change, old := citations_of(block))))
        if kept == old:
            return block
        return {**block, "citations": kept} if kept else without(block, "citations")

    return map_blocks(messages, changed)


def following(before: Messages, after: Messages) -> list[Message]:
    """After an edit, renumber each citation whose source has moved, and drop it if that is gone."""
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
    """For each source that stays, its old number and its new one. Of twins, the newest stay."""
    places, moves = defaultdict(list), {}
    for number, block in enumerate(new):
        places[_identity(block)].append(number)
    for number in reversed(range(len(old))):
        if found := places[_identity(old[number])]:
            moves[number] = found.pop()
    if len(old) == len(new):  # None is gone, so the others were corrected where they stood.
        rest = sorted(number for found in places.values() for number in found)
        moves |= zip([n for n in range(len(old)) if n not in moves], rest, strict=True)
    return moves


def _identity(block: Block) -> str:
    return media.data_of(block) or json.dumps(block.get("source"), sort_keys=True, default=str)
