"""A history as rounds, each known by digests of what hosts preserve.

A *round* is one reply of the assistant, with the messages that asked for it. Hosts change system
prompts, merge text blocks, move cache breakpoints and drop blocks that they do not know. They keep
the text and the ids of tool calls, so only those go into a round's digests.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from operator import itemgetter

from ..history.edits import Messages
from ..wire.blocks import Block, Message, all_blocks, mark_of


def digest(*parts: str | bytes | None) -> bytes:
    data = [p if isinstance(p, bytes) else (p or "").encode(errors="surrogatepass") for p in parts]
    return blake2b(b"\xff".join(data), digest_size=16).digest()


def words_of(content: Iterable[Block]) -> str:
    """The text without its whitespace, which hosts add where they merge blocks."""
    return "".join("".join(b["text"] for b in content if b["type"] == "text").split())


def wording_of(messages: Iterable[Message]) -> bytes:
    content = list(all_blocks(each for each in messages if each["role"] != "system"))
    ids = (mark_of(block) for block in content if block["type"] in ("tool_use", "tool_result"))
    return digest(words_of(content), *ids)


class Round:
    def __init__(self, question: Messages, reply: Messages) -> None:
        self.question, self.reply, self.content = question, reply, list(all_blocks(reply))

    @cached_property
    def asked(self) -> bytes:
        return wording_of(self.question)

    @cached_property
    def said(self) -> bytes:
        return wording_of(self.reply)

    @cached_property
    def marks(self) -> list[bytes]:
        """The ids and signatures in the reply."""
        return marks_in(self.content)

    @cached_property
    def is_signed(self) -> bool:
        """Whether it has a mark that only a server makes. A tool call may be written by hand."""
        return any(block["type"] != "tool_use" and mark_of(block) for block in self.content)

    @property
    def is_wordless(self) -> bool:
        return self.said == _NO_WORDS


_NO_WORDS = wording_of(())


def marks_in(content: Iterable[Block]) -> list[bytes]:
    # A result names its call's id, so the block's type tells the two apart.
    return [digest(block["type"], mark) for block in content if (mark := mark_of(block))]


class Rounds(Sequence[Round]):
    """The last round is the one to be answered. It has a reply only if the request resumes one."""

    def __init__(self, messages: Messages) -> None:
        is_reply = bytes(map("assistant".__eq__, map(itemgetter("role"), messages)))
        self._replies = [found.span() for found in re.finditer(b"\x01+", is_reply)]
        if not is_reply.endswith(b"\x01"):
            self._replies.append((len(messages), len(messages)))
        self._messages, self._made = messages, dict[int, Round]()

    def __len__(self) -> int:
        return len(self._replies)

    def __getitem__(self, index: int) -> Round:  # type: ignore[override]
        index = range(len(self))[index]
        if index not in self._made:
            first, (start, end) = self._replies[index - 1][1] if index else 0, self._replies[index]
            self._made[index] = Round(self._messages[first:start], self._messages[start:end])
        return self._made[index]

    def __iter__(self) -> Iterator[Round]:
        return map(self.__getitem__, range(len(self)))
