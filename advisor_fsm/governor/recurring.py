"""The edits in force in a conversation. The host never sees them, so each request needs them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from attrs import frozen

from ..history import edits
from ..history.edits import Messages
from ..machine.offer import Offer
from ..rules.catalog import Rule
from ..wire.blocks import Message, Request, all_blocks, is_blank, mark_of


class Insertion(NamedTuple):
    """A message of the library's, which stands after `offset` blocks of the `reply`-th reply."""

    reply: int
    offset: int
    message: Message


@frozen
class Recurring:
    offer: Offer | None = None
    """What the last request did about the advisor."""
    max_uses: int | None = None
    """As last declared. A removed advisor stays in `tools` with it."""
    inserted: tuple[Insertion, ...] = ()
    left_out: frozenset[str] = frozenset()
    """The ids and signatures of blocks that must not go back."""
    cures: frozenset[Rule] = frozenset()
    has_paused: bool = False
    """Whether the last response paused. A pause of text alone does not show in a history."""
    distrust: bool = False
    drop_block: bool = False

    def cured(self, request: Request) -> Request:
        if gone := self.left_out:
            messages = edits.leave_out_advisor(request["messages"], gone)
            messages = edits.map_blocks(messages, lambda b, _: None if mark_of(b) in gone else b)
            request = {**request, "messages": messages}
        for rule in self.cures:
            request = rule.mend(request)
        return request


def rounds(messages: Messages) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each run of the assistant's messages, after what led to it. The last may be empty."""
    asked, reply = list[Message](), list[Message]()
    for message in messages:
        if reply and message["role"] != "assistant":
            yield asked, reply
            asked, reply = [], []
        (reply if message["role"] == "assistant" else asked).append(message)
    yield asked, reply


def at_the_end(messages: Messages, message: Message) -> Insertion:
    *earlier, (_, reply) = rounds(messages)
    return Insertion(len(earlier), sum(not is_blank(b) for b in all_blocks(reply)), message)


def with_insertions(messages: Messages, inserted: Iterable[Insertion]) -> list[Message]:
    result, due = list[Message](), sorted(inserted, key=lambda each: each[:2])[::-1]
    for number, (asked, reply) in enumerate(rounds(messages)):
        result += asked
        done = 0
        while due and due[-1].reply <= number:
            _, offset, message = due.pop()
            if offset > done:
                content, cut = [b for b in all_blocks(reply) if not is_blank(b)], offset - done
                result.append({"role": "assistant", "content": content[:cut]})
                reply = [{"role": "assistant", "content": content[cut:]}] if content[cut:] else []
            result.append(message)
            done = offset
        result += reply
    return result
