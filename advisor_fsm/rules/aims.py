"""What exactly an error is about, from its words. A rule's repair then acts on that alone.

Each takes a request and the API's words, without their quotation marks.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from ..history.attachments import attachments_in, fingerprint
from ..wire import blocks, media
from ..wire.blocks import Block, Request, all_blocks, field

Aim = Callable[[Request, str], list[str]]
_POSITION = re.compile(r"messages\.(\d{1,6})(?:\.content\.(\d{1,6})(\S*))?")
_KIND_IN_PATH = re.compile(r".*\.(image|pdf|document)\.source", re.IGNORECASE)
_KIND_IN_WORDS = re.compile(r"(?<![\w=/-])(image|pdf|document)s?(?![\w/-])", re.IGNORECASE)
_EXTRA_FIELD = re.compile(r"([\w.\-]{1,200}): Extra inputs are not permitted", re.IGNORECASE)
_LIMITS: dict[str, Callable[[Block], int]] = {
    r"(\d{1,9}) pixels": lambda block: media.image_of(block).side,
    r"> (\d{1,12}) bytes": lambda block: len(media.data_of(block) or ""),
    r"(\d{1,9}) PDF pages": media.pages_of,
}


def at_attachments(request: Request, words: str) -> list[str]:
    """The fingerprints of the fewest attachments that are sure to include the one that is meant."""
    kind = _KIND_IN_PATH.match(words.replace("\n", " ")) or _KIND_IN_WORDS.search(words)
    is_pdf, is_url = kind and kind[1].lower() != "image", "unable to download" in words.lower()
    kinds = ["document"] if is_pdf else ["image", "document"] if is_url else ["image"]

    def candidates(content: list[Block]) -> list[Block]:
        found = (each for each in attachments_in(content) if each["type"] in kinds)
        sources = ("url",) if is_url else ("base64", "url", "file")
        return [each for each in found if field(each, "source", "type") in sources]

    every = candidates(list(all_blocks(request["messages"])))
    chosen: list[Block] = []
    for pattern, size_of in _LIMITS.items():
        if limit := re.search(pattern, words):
            chosen += [each for each in every if size_of(each) > int(limit[1])]
            if "PDF" in pattern and not chosen:
                chosen = _oldest_beyond(every, int(limit[1]))
    if not chosen:
        named = next(filter(None, map(candidates, _places(request, words))), every)
        chosen = list(filter(media.looks_damaged, named)) or named
    return list(map(fingerprint, chosen))


def _oldest_beyond(documents: list[Block], most_pages: int) -> list[Block]:
    for at in reversed(range(len(documents))):
        if (most_pages := most_pages - media.pages_of(documents[at])) < 0:
            return documents[: at + 1]
    return []


def _places(request: Request, words: str) -> Iterator[list[Block]]:
    """What a position may mean, the most exact first. The API merges neighbours of one role."""
    if not (position := _POSITION.search(words)):
        return
    index, messages = int(position[1]), request["messages"]
    merged = [run for _, run in islice(blocks.runs(messages), index, index + 1)]
    for message in (*merged, messages[index : index + 1]):
        content = list(all_blocks(message))
        named = content[int(position[2]) :][:1] if position[2] else []
        if inner := re.match(r"(?:\.tool_result)?\.content\.(\d{1,6})", position[3] or ""):
            yield [
                part
                for each in named
                if each["type"] == "tool_result"
                for part in blocks.blocks_of(each)[int(inner[1]) :][:1]
            ]
        yield named
        yield content


def at_fields(_request: Request, words: str) -> list[str]:
    """Each refused field as `PART.NAME`, with the type of its block or the field above it."""
    found = []
    for path in _EXTRA_FIELD.findall(words):
        *above, name = path.removeprefix("body.").split(".")
        holder = next((each for each in reversed(above) if not each.isdigit()), "")
        found.append(f"{above[0] if above else ''}.{holder}.{name}")
    return found


def at_the_container(request: Request, _words: str) -> list[str]:
    return list(filter(None, [blocks.container_of(request)]))


def at_thinking_types(_request: Request, words: str) -> list[str]:
    return re.findall("adaptive|enabled|disabled|between_tools", words.lower())[:1]
