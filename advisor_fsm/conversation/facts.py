"""Everything that a conversation knows, as data that can be copied and saved."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
from attrs import Factory, define, evolve, frozen

from .. import prompts
from ..history import edits
from ..history.messages import History, Note
from ..machine.events import Consultation, Event, log
from ..spend.budget import OFF
from ..spend.ledger import Ledger
from ..wire.blocks import Block, Message, advisor_in, user_message
from ..wire.frozen import FrozenDict, freeze
from ..wire.stream import Stream
from .settings import Settings


@frozen
class Head:
    """What stands before the messages in a request. Bound thinking is signed over it."""

    settings: Settings
    tools: tuple[Block, ...]
    system: Any
    advisor: Block | None = attrs.field(init=False, eq=False, repr=False)

    @advisor.default
    def _declared_advisor(self) -> Block | None:
        return advisor_in(self.tools)


@define
class Flight:
    resend_as: Literal["open", "paused"]
    forced: bool
    open_calls: list[str]
    """The advisor's calls that the request carried or the stream has shown."""
    stream: Stream | None = None


@frozen
class Cut:
    """A trim or a summary that waits until no call is open."""

    start: int
    summary: str | None = None


@define
class Facts:
    settings: Settings
    """What the host wants. `head.settings` is what the last request was built from."""
    head: Head | None = None
    turn: Literal["over", "open", "paused"] = "over"
    flight: Flight | None = None
    requests: int = 0
    held: list[Message] = Factory(list)
    results: dict[str, Block] = Factory(dict)
    stop_reason: str | None = None
    container: str | None = None
    failed: bool = False
    """Whether the last thing to happen was a failure, which held input had no part in."""
    force: bool = False
    cut: Cut | None = None
    bound: bool = False
    """Whether the history may hold thinking that is bound to what precedes it."""
    distrust: bool = False
    """Whether the server has refused or ignored a cheaper way of switching a tool off."""
    ledger: Ledger = Factory(Ledger)
    consultations: list[Consultation] = Factory(list)
    transcript: list[Message] = Factory(list)
    # A snapshot stores the history in a form of its own, and derives the rest.
    history: History = Factory(History)
    responses: dict[str, Sequence[Block]] = Factory(dict)
    events: list[Event] = Factory(list)
    plan: "Plan | None" = None
    quiet: bool = False

    @property
    def appends(self) -> bool:
        """Whether a change can be appended as a system message."""
        return self.settings.executor.system_messages and not self.distrust

    @property
    def mid_turn(self) -> bool:
        """Whether the next request must carry on as the last one began."""
        return self.turn == "paused" or bool(self.history.cursor.open_calls)

    @property
    def declared_uses(self) -> int | None:
        """The `max_uses` that the server may be going by, or `OFF`."""
        tool = self.head and self.head.advisor
        return OFF if not tool or self.history.cursor.advisor_removed else tool.get("max_uses")

    def record(self, text: str) -> None:
        self.transcript.append(FrozenDict(role="log", content=text))
        if not self.quiet:
            log.info("%s", text)

    def say(self, message: Message) -> None:
        """Append a message that the library wrote."""
        self.transcript.append(message := freeze(message))
        self.history.append(Note(message) if message["role"] == "user" else message)

    def edit(self, edit: edits.Edit, reason: str) -> bool:
        """Apply an edit, and say whether it changed anything."""
        before = self.history.messages
        edited = edit(before)
        if edited == before:
            return False
        after = edits.finish(before, edited, bound=self.bound)
        resumed = self.history.cursor.resumes
        if self.cut:
            kept = set(map(id, after))
            gone = sum(id(message) not in kept for message in before[: self.cut.start])
            # Counting rewritten messages as gone can only make the cut smaller.
            self.cut = evolve(self.cut, start=self.cut.start - gone)
        self.history.replace(after)
        self.record(reason)
        if self.turn == "paused" and resumed and not self.history.cursor.resumes:
            self.end_pause()
        return True

    def release(self) -> None:
        """Pass the held input on to the history."""
        for message in self.held:
            self.history.append(message)
        self.held.clear()
        self.turn = "open"

    def end_pause(self) -> None:
        """Go on by way of a user message, since what is left of the pause would be a prefill."""
        self.release()
        if self.history.cursor.role == "assistant":
            self.say(user_message(prompts.CONTINUE))

    def copy(self) -> "Facts":
        flight = self.flight and evolve(
            self.flight,
            open_calls=list(self.flight.open_calls),
            stream=self.flight.stream and self.flight.stream.copy(),
        )
        parts = "held results ledger consultations transcript history responses"
        copies = {name: getattr(self, name).copy() for name in parts.split()}
        return evolve(self, flight=flight, events=[], **copies)


@frozen
class Plan:
    """The last request's parameters, which stand for as long as what they came from does."""

    settings: Settings
    max_uses: int | None
    revision: int
    params: Block
