"""The edits in force in a conversation. The host never sees them, so each request needs them."""

from collections.abc import Iterable
from typing import NamedTuple

from ..history import edits
from ..history.edits import Messages
from ..machine.offer import Offer
from ..rules.catalog import Rule
from ..wire.blocks import Message, Request, is_blank
from ..wire.storage import Signed, stored
from .rounds import Rounds


@stored("depth offset message")
class Insertion(NamedTuple):
    """A message of the library's, which stands after `offset` blocks of the reply at `depth`."""

    depth: Signed[int]
    offset: int
    message: Message


@stored(
    "offer max_uses inserted left_out cures restores has_paused distrust drop_block frame "
    "thinking_from"
)
class Recurring(NamedTuple):
    offer: Offer | None = None
    """What the last request did about the advisor."""
    max_uses: int | None = None
    """As last declared. A removed advisor stays in `tools` with it."""
    inserted: tuple[Insertion, ...] = ()
    left_out: frozenset[str] = frozenset()
    """The ids and signatures of blocks that must not go back."""
    cures: frozenset[Rule] = frozenset()
    restores: bool = False
    """Whether the host has dropped advisor blocks from this conversation."""
    has_paused: bool = False
    """Whether the last response paused. A pause of text alone does not show in a history."""
    distrust: bool = False
    drop_block: bool = False
    frame: bytes | None = None
    """A digest of how the last request began, if its thinking is signed over that."""
    thinking_from: int = 0
    """The depth before which all thinking is void."""

    def cured(self, request: Request) -> Request:
        if self.left_out:
            request = {
                **request,
                "messages": edits.leave_out_ids(request["messages"], self.left_out),
            }
        for rule in self.cures:
            request = rule.apply(request)
        return request


def with_insertions(messages: Messages, inserted: Iterable[Insertion], shift: int) -> list[Message]:
    """`shift` is the depth of the first round of these messages."""
    rounds, due = Rounds(messages), sorted(inserted, key=lambda each: each[:2])[::-1]
    first = max(due[-1].depth - shift, 0) if due else len(rounds)
    later = [rounds[index] for index in range(first, len(rounds))]
    result = list(messages[: len(messages) - sum(len(r.question) + len(r.reply) for r in later)])
    for depth, shown in enumerate(later, shift + first):
        result += shown.question
        content, done = [block for block in shown.content if not is_blank(block)], 0
        while due and due[-1].depth <= depth:
            _, offset, message = due.pop()
            if before := content[done:offset]:
                result.append({"role": "assistant", "content": before})
            result.append(message)
            done = offset
        if not done:
            result += shown.reply
        elif content[done:]:
            result.append({"role": "assistant", "content": content[done:]})
    return result
