"""One request and what comes back of it, and what that spent."""

from typing import NamedTuple

from attrs import Factory, define

from ..history.calls import OpenCalls
from ..history.cursor import Cursor
from ..spend.account import Reservation
from ..spend.ledger import Ledger
from ..wire.blocks import Block, field, is_advisor_block, is_advisor_call
from ..wire.frozen import copy_fields
from ..wire.responses import PAUSES, Response
from ..wire.stream import Stream
from .events import Consultation, abandoned, consultations_in


@define(eq=False)
class Exchange:
    """A request in flight, and its stream so far."""

    model: str
    advisor: Block | None
    """The advisor's entry in the request's `tools`."""
    cursor: Cursor
    """At the end of the request's history."""
    calls: OpenCalls = Factory(lambda self: self.cursor.open_calls.copy(), takes_self=True)
    stream: Stream = Factory(Stream)
    copy = copy_fields

    def reservation(self, context_tokens: int) -> Reservation:
        max_uses = None if self.cursor.advisor_removed else field(self.advisor, "max_uses")
        return reservation_for(max_uses, self.cursor, self.advisor, context_tokens)

    def calls_after(self, event: Block) -> OpenCalls:
        """The calls that would be open after a stream event. Raises if it is out of order."""
        calls = self.calls.after(self.stream.started_by(event))
        if withdrawn := self.stream.withdrawn_by(event):
            calls.pop(withdrawn.get("id", ""), None)
        return calls

    def add(self, event: Block) -> list[Consultation]:
        """Take a stream event, and return what it shows of consultations."""
        content, shown = self.stream.content, len(self.stream.content)
        withdrawn = self.stream.withdrawn_by(event)
        self.stream.add(event)
        if withdrawn and self.calls.pop(withdrawn.get("id", ""), None):
            return abandoned([withdrawn["id"]] if is_advisor_call(withdrawn) else [])
        for block in content[shown:]:
            self.calls.see(block)
        return consultations_in(content[shown:])


def reservation_for(
    max_uses: int | None, cursor: Cursor, advisor: Block | None, context_tokens: int
) -> Reservation:
    """The consultations that a request allows. With no `max_uses`, those that it carries."""
    calls = max_uses - cursor.used if max_uses else len(cursor.open_calls.advisor_ids)
    return Reservation(max(calls, 0), advisor, context_tokens)


class Settlement(NamedTuple):
    spent: Ledger
    events: list[Consultation]
    """Those that the stream has not shown already."""
    removal_was_ignored: bool


def settle(
    exchange: Exchange, response: Response | None, context_tokens: int, *, lost: bool = False
) -> Settlement:
    """What an exchange spent.

    `response` is all that arrived, and has a stop reason only if it is whole. `lost` means that the
    server may have done more than that. `context_tokens` is about the size of the request.
    """
    if lost and not (response or exchange.stream.has_begun):
        # Unknown means spent.
        return Settlement(exchange.reservation(context_tokens).as_spent(), [], False)
    spent, content = Ledger(), response.content if response else ()
    if response:
        spent.record(response, exchange.advisor, context_tokens)
    if not (lost or exchange.calls or any(map(is_advisor_block, content))):
        return Settlement(spent, [], False)
    unseen = content[len(exchange.stream.content) :]
    still_open = exchange.calls.after(unseen).advisor_ids
    if lost:
        spent.unconfirmed_calls = len(still_open)
        spent.add_unpriced(len(still_open), exchange.advisor, context_tokens)
    if not response or not response.stop_reason:
        # The calls that the request carried will be sent again.
        still_open = [each for each in still_open if each not in exchange.cursor.open_calls]
    elif response.stop_reason in (*PAUSES, "tool_use"):
        still_open = []
    is_removed = bool(exchange.advisor) and exchange.cursor.advisor_removed
    events = [*consultations_in(unseen), *abandoned(still_open)]
    return Settlement(spent, events, is_removed and any(map(is_advisor_call, content)))
