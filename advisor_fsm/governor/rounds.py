"""A history as rounds, each known by digests of what hosts preserve.

A *round* is one reply of the assistant, with the messages that asked for it. Hosts change system
prompts, merge text blocks, move cache breakpoints and drop blocks that they do not know. They keep
the text and the ids of tool calls, so only those go into a round's digests.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from operator import itemgetter
from typing import NamedTuple
from zlib import crc32

from ..history import Messages
from ..wire import Block, Message, stored
from ..wire.blocks import blocks_of, reply_start, server_id_of

_sorted_json = json.JSONEncoder(sort_keys=True, default=str).encode


def canonical(value: object) -> str:
    """Return JSON that does not depend on the order of keys."""
    try:
        return _sorted_json(value)
    except TypeError:  # Keys that are numbers cannot be sorted among those that are strings.
        return _sorted_json(json.loads(json.dumps(value, default=str)))


def digest(*parts: str | bytes | None) -> bytes:
    data = [p if isinstance(p, bytes) else (p or "").encode(errors="surrogatepass") for p in parts]
    return blake2b(b"\xff".join(data), digest_size=16).digest()


def words_of(content: Iterable[Block]) -> str:
    """Return the text without its whitespace, which hosts add where they merge blocks."""
    return "".join("".join([b["text"] for b in content if b["type"] == "text"]).split())


def wording_of(messages: Iterable[Message]) -> bytes:
    """Return a digest of the words and the call ids, which is what hosts keep."""
    content = [block for each in messages if each["role"] != "system" for block in blocks_of(each)]
    ids = [server_id_of(block) for block in content if block["type"] in ("tool_use", "tool_result")]
    return digest(words_of(content), *ids)


class Round:
    def __init__(self, question: Messages, reply: Messages) -> None:
        self.question, self.reply = question, reply
        self.content = [block for message in reply for block in blocks_of(message)]

    @cached_property
    def asked(self) -> bytes:
        return wording_of(self.question)

    @cached_property
    def said(self) -> bytes:
        return wording_of(self.reply)

    @cached_property
    def server_ids(self) -> list[bytes]:
        """The ids and signatures in the reply."""
        return server_ids_in(self.content)

    @cached_property
    def is_signed(self) -> bool:
        """Whether it has an id that only a server makes. A tool call may be written by hand."""
        return any(block["type"] != "tool_use" and server_id_of(block) for block in self.content)

    @property
    def is_wordless(self) -> bool:
        return self.said == _NO_WORDS


_NO_WORDS = wording_of(())


def server_ids_in(content: Iterable[Block]) -> list[bytes]:
    # A result names its call's id, so the block's type tells the two apart.
    return [digest(block["type"], found) for block in content if (found := server_id_of(block))]


@stored("prompt first last joined")
class TurnText(NamedTuple):
    """Checksums of the text of a turn so far, for hosts that keep only what the user saw of it."""

    prompt: bytes
    first: int = 0
    last: int = 0
    joined: int = 0

    def after(self, content: Iterable[Block]) -> "TurnText":
        prompt, first, last, joined = self
        for block in content:
            if block["type"] == "text" and (words := _encoded(words_of([block]))):
                last, joined = crc32(words), crc32(words, joined)
                first = first or last
        return TurnText(prompt, first, last, joined)

    def aliases(self, name: str | None, shown: Round, *, is_final: bool) -> tuple[bytes, ...]:
        """Return the keys that find the newest round, `shown`, if it comes back in another form.

        That is the turn as its first text block, its last, or all of them joined. A reply with no
        words may come back behind the turn's prompt, or behind the end of its question.
        """
        has_other_forms = is_final and (self.first != self.joined or self.prompt != shown.asked)
        sums = {self.first, self.last, self.joined} - {0} if has_other_forms else set()
        forms = {(self.prompt, each) for each in sums}
        if shown.is_wordless:
            forms |= {(self.prompt, 0), (wording_of(shown.question[-1:]), 0)}
        return tuple(digest("alias", name, asked, str(words)) for asked, words in forms)


def aliases_of(shown: Round, name: str | None) -> list[bytes]:
    """Return the keys under which `TurnText.aliases` may have put a round that matches no other."""
    words = str(crc32(_encoded(words_of(shown.content))))
    questions = [shown.asked, *[wording_of(shown.question[-1:])] * shown.is_wordless]
    return [digest("alias", name, asked, words) for asked in questions]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Rounds(Sequence[Round]):
    """A history's rounds. The last is to be answered, and has a reply only if that is resumed."""

    def __init__(self, messages: Messages) -> None:
        self.messages, self._roles = messages, list(map(itemgetter("role"), messages))
        # A reply starts where the assistant follows another role. `str.count` finds those fastest.
        order = "user" + "".join(self._roles)
        replies = order.count("userassistant") + order.count("systemassistant")
        self._count = replies + (self._roles[-1:] != ["assistant"])
        # A match seldom looks far back, so rounds are made on demand, from the end.
        self._newest_first, self._end = list[Round](), len(messages)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Round:  # type: ignore[override]
        back = self._count - 1 - range(self._count)[index]
        while len(self._newest_first) <= back:
            first = start = reply_start(self.messages, self._end)
            while first and self._roles[first - 1] != "assistant":
                first -= 1
            made = Round(self.messages[first:start], self.messages[start : self._end])
            self._newest_first.append(made)
            self._end = first
        return self._newest_first[back]

    def __iter__(self) -> Iterator[Round]:
        return map(self.__getitem__, range(self._count))
