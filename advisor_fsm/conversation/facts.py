"""Everything that a conversation knows. Once it has begun, the tables give it each next state."""

from collections.abc import Sequence
from typing import Self

from attrs import Factory, define, evolve, field, frozen

from .. import prompts
from ..history import edits, trimming, voiding
from ..history.cursor import Cursor
from ..history.messages import History, Note
from ..machine import offer, request, tables
from ..machine.events import Consultation
from ..machine.exchange import Exchange, request_size
from ..machine.offer import Offer, Stage, Terms, Turn
from ..machine.request import Edit
from ..machine.tables import AdvisorState, Outcome, State, Transition
from ..spend.account import LOCK, Account, Accounts, Claim
from ..spend.estimates import Estimate
from ..spend.ledger import Ledger
from ..wire.blocks import ADVISOR, Block, Message, Request, user_message
from ..wire.frozen import FrozenDict, copy_fields, freeze
from ..wire.storage import stored
from .head import Head
from .settings import Settings


@define(eq=False)
class Flight(Exchange):
    resumes_pause: bool = False
    forced: bool = False
    """Whether `tool_choice` forces a consultation, which a resend has to do as well."""
    claim: Claim | None = None
    """Only a request that draws on shared accounts has one."""


@stored("start summary")
@frozen
class Cut:
    """A trim or a summary that waits until no call is open."""

    start: int
    summary: str | None = None


@frozen
class Plan:
    """The last request's parameters, which stand for as long as what they came from does."""

    settings: Settings
    offer: Offer
    revision: int
    params: Block = field(repr=False)
    grounds: object = None
    """What `Facts.grounds` were when `offer` was last found to be right."""


@define
class Facts:
    settings: Settings
    """What the host wants. `head.settings` is what the last request was built from."""
    state: State = State.IDLE
    advisor_state: AdvisorState = AdvisorState.ON

    # What has been sent.
    history: History = Factory(History)
    head: Head | None = None
    plan: Plan | None = None
    flight: Flight | None = None
    requests: int = 0
    used: int = 0
    """The consultations since the last user input, which a client-side `max_uses` limits."""
    bound: bool = False
    """Whether the history may hold thinking that is signed over all that precedes it."""

    # What waits for a request that may carry it.
    held: list[Message] = Factory(list)
    held_past_turn: bool = False
    """Whether the turn ended with that input held, so that without it the user would speak next."""
    results: dict[str, Block] = Factory(dict)
    """The host's, and a client-side advisor's."""
    force: bool = False
    cut: Cut | None = None
    compaction: Block | None = None
    """What `compact` has asked for, until it is answered. Input is held meanwhile."""

    # What the server has said.
    stop_reason: str | None = None
    container: str | None = None
    distrust: bool = False
    responses: dict[str, Sequence[Block]] = Factory(dict)

    # The record.
    accounts: Accounts = Factory(lambda: Accounts(Account(turn=Ledger()), is_shared=False))
    """Its scopes are those around the last request."""
    context_tokens: int = 0
    consultations: list[Consultation] = Factory(list)
    transcript: list[Message] = Factory(list)
    path: list[Transition] = Factory(list)
    events: list[Consultation | str] = Factory(list)
    """With `edges`, what the listener and the log will hear once this move is over."""
    edges: list[Transition] = Factory(list)

    def begin(self, state: State) -> Self:
        """Take up a first state. At the user's move, the budget says which one it is."""
        if state in tables.USERS_MOVE:
            state = tables.BUDGET_EXHAUSTED if self.is_spent() else tables.IDLE
        self.state, self.accounts.own.budget = state, self.settings.budget
        self.advisor_state = self.decide().state
        return self

    def move(self, move: str, outcome: Outcome) -> None:
        """Follow the conversation's table. Every move does this before it changes anything."""
        dest = tables.CONVERSATION.next(self.state, outcome)
        edge = tables.CONVERSATION.edges[move, self.state, dest]
        if self.state in tables.USERS_MOVE and dest not in tables.USERS_MOVE:
            self.accounts.own.turn = Ledger()
        self.state = dest
        self.path.append(edge)
        self.edges.append(edge)
        if move != "change":
            self.held_past_turn = outcome is Outcome.INPUT_HELD

    def move_advisor(self, dest: AdvisorState | None = None) -> None:
        """Bring the advisor's machine to the state that `decide` got from its table."""
        dest = dest or self.decide().state
        if dest is not self.advisor_state:
            self.edges.append(tables.ADVISOR_EDGES[self.advisor_state, dest])
            self.advisor_state = dest

    def decide(self, state: AdvisorState | None = None) -> Offer:
        """What to do about the advisor as things stand, from its present state or from `state`."""
        return self._decide(state or self.advisor_state, self.stage, reserved=False)

    def offer_at(self, stage: Stage) -> Offer:
        """`decide`, for a request at this stage of a turn. It must leave what others reserved."""
        return self._decide(self.advisor_state, stage, reserved=True)

    @property
    def grounds(self) -> object:
        """What can change `decide`'s answer while a plan stands. None if others can change that."""
        left = self.accounts.left()
        return (
            None
            if self.accounts.is_shared
            else (self.advisor_state, self.history.cursor.used, left)
        )

    def _decide(self, state: AdvisorState, stage: Stage, *, reserved: bool) -> Offer:
        declared = self.head.advisor if self.head else None
        turn = Turn(stage, self.history.cursor, declared, self.bound, knows_tools=True)
        return offer.decide(state, self.terms, turn, self.accounts.left(reserved=reserved))

    @property
    def can_consult(self) -> bool:
        """Whether the advisor is wanted and affordable, whatever others have reserved."""
        return self.terms.advisor is not None and not self.is_spent()

    def is_spent(self, *more: Ledger, settings: Settings | None = None) -> bool:
        """Whether a new turn could not afford the advisor, after `more` and under `settings`."""
        settings = settings or self.settings
        accounts = self.accounts.without_scopes(settings.budget)
        terms = Terms(settings.advisor, accounts.limits, settings.executor, self.distrust)
        return settings.advisor is not None and not offer.is_affordable(terms, accounts.left(*more))

    def ending(self, *more: Ledger, held: list[Message] | None = None) -> Outcome:
        """The outcome of a move that ends the turn, having spent `more` and left this `held`."""
        if self.state in tables.USERS_MOVE:
            return Outcome.NO_EFFECT
        if self.held if held is None else held:
            return Outcome.INPUT_HELD
        return Outcome.BUDGET_SPENT if self.is_spent(*more) else Outcome.TURN_OVER

    def reservation(self, claim: Claim) -> Estimate:
        """Give the request in flight its claim, and return what it may bring."""
        assert self.flight
        claim.draw_on(self.accounts.own, *self.accounts.parents)
        self.flight.claim = claim
        return self.flight.reservation(self.request_size())

    def request_size(self) -> int:
        assert self.flight
        assert self.head
        # A client-side advisor reads the executor's head, and the results that have come so far.
        sent = self.head.request() if self.flight.consults else self.flight.request
        results = trimming.rough_size([*self.results.values()])
        if known := self.context_tokens:
            return request_size(sent, self.history.since_last_response(), known + results)
        return request_size(sent, [], self.history.rough_size() + results)

    def abandon(self) -> None:
        """Count the request of a subagent that is gone as lost."""
        if self.claim and self.claim.reservation:
            self.settle(self.claim.reservation.as_spent())

    @property
    def claim(self) -> Claim | None:
        return self.flight.claim if self.flight else None

    def apart(self) -> "Facts":
        """A copy that shares no budget. What others have in flight counts as lost in it."""
        with LOCK:
            twin = self.copy()
            twin.accounts = self.accounts.apart(self.claim)
        twin.settings = evolve(self.settings, budget=twin.accounts.limits)
        return twin

    def take_off(self, flight: Flight) -> None:
        self.flight = flight
        self.requests += 1

    def settle(self, spent: Ledger) -> None:
        """End the flight, and charge it."""
        assert self.flight
        with LOCK:
            (self.flight.claim or Claim([self.accounts.own])).settle(spent)
        self.context_tokens = spent.context_tokens or self.context_tokens
        self.flight = None
        self.used += spent.budgeted_calls

    @property
    def ledger(self) -> Ledger:
        return self.accounts.own.ledger

    @property
    def terms(self) -> Terms:
        settings = self.settings
        advisor = settings.advisor if settings.enabled else None
        return Terms(advisor, self.accounts.limits, settings.executor, self.distrust)

    @property
    def advisor_model(self) -> str | None:
        """The one that the last request declared, or else the one that the host wants."""
        if self.head and self.head.advisor:
            return str(self.head.advisor["model"])
        return self.settings.advisor.model if self.settings.advisor else None

    @property
    def stage(self) -> Stage:
        if self.held_past_turn or self.state in tables.USERS_MOVE:
            return "over"
        if self.state in tables.IN_FLIGHT:
            return "in flight"
        return "paused" if self.state is tables.PAUSED else "open"

    @property
    def is_under_way(self) -> bool:
        """Whether the next request must carry on as the last one began."""
        return self.state is tables.PAUSED or bool(self.history.cursor.open_calls)

    @property
    def is_client_side(self) -> bool:
        """Whether the last request declared a client-side advisor."""
        return self.head is not None and self.head.settings.is_client_side

    def is_advisors(self, call: Block) -> bool:
        """Whether a client call is the client-side advisor's, which the library answers."""
        return call["name"] == ADVISOR and self.is_client_side and not call.get("toolset_name")

    def consultations_due(self) -> list[str]:
        """The ids of such calls that have no result yet."""
        owed = self.history.cursor.owed.items()
        return [id for id, call in owed if self.is_advisors(call) and id not in self.results]

    def is_owed_by_host(self, id: str) -> bool:
        call = self.history.cursor.owed.get(id)
        return call is not None and id not in self.results and not self.is_advisors(call)

    def hosts_results(self) -> list[Block]:
        owed = self.history.cursor.owed
        return [result for id, result in self.results.items() if not self.is_advisors(owed[id])]

    @property
    def last_move(self) -> str | None:
        """Apart from changes."""
        return next((edge.move for edge in reversed(self.path) if edge.move != "change"), None)

    @property
    def has_just_failed(self) -> bool:
        return self.last_move == "fail"

    def outgoing(self) -> History:
        """The history to send. An advisor that will be back keeps its blocks in the real one."""
        if not self.history.cursor.has_advisor_blocks or self.keeps_blocks:
            return self.history
        if not (
            self.head and request.has_stranded_advice(self.head.request(), self.history.cursor)
        ):
            return self.history
        history = History()
        edit = request.fit(*self.editing, self.head.settings.limits, keeps_advice=False)
        history.replace(edit.request["messages"])
        return history

    @property
    def keeps_blocks(self) -> bool:
        """Whether the advisor's blocks may be sent as they are."""
        return bool(self.head and self.head.advisor) or (
            self.terms.keeps_blocks and not self.is_client_side
        )

    @property
    def editing(self) -> tuple[Request, Cursor, bool]:
        """The first arguments of the functions in `machine/request.py`."""
        params = (self.head or self.settings).request()
        return params | {"messages": self.history.messages}, self.history.cursor, self.bound

    def commit(self, edit: Edit) -> None:
        """Make an edit to the history, for good."""
        if (messages := edit.request["messages"]) is not self.history.messages:
            self.rewrite(messages, edit.reason)
        for message in edit.appended:
            # Held input is a better way to go on than a request to continue.
            self.end_pause()
            if message != voiding.CONTINUE:
                self.say(message)

    def record(self, text: str) -> None:
        self.transcript.append(FrozenDict(role="log", content=text))
        self.events.append(text)

    def say(self, message: Message) -> None:
        """Append a message that the library wrote."""
        self.transcript.append(message := freeze(message))
        self.history.append(Note(message) if message["role"] == "user" else message)

    def edit(self, edit: edits.MessagesEdit, reason: str) -> None:
        before = self.history.messages
        if (after := edit(before)) != before:
            self.rewrite(voiding.finish_messages(before, after, bound=self.bound), reason)

    def rewrite(self, messages: list[Message], reason: str) -> None:
        if messages == self.history.messages:
            return
        if self.cut:
            kept = set(map(id, messages))
            gone = sum(id(each) not in kept for each in self.history.messages[: self.cut.start])
            # Counting rewritten messages as gone can only make the cut smaller.
            self.cut = evolve(self.cut, start=self.cut.start - gone)
        self.history.replace(messages)
        self.record(reason)

    def scale_context(self, before: list[Message]) -> None:
        """After a cut, estimate the context from the last count and the share that is left."""
        if self.head and self.context_tokens:
            head = request_size(self.head.request(), [], 0) + 1
            old, new = (head + trimming.context_size(m) for m in (before, self.history.messages))
            self.context_tokens = self.context_tokens * new // old or 1

    def leave_out_open_calls(self, why: str) -> None:
        if self.history.cursor.open_calls:
            edit = request.end_turn(*self.editing)
            self.rewrite(edit.request["messages"], f"{edit.reason} {why}")

    def release(self) -> None:
        """Pass the held input on to the history."""
        for message in self.held:
            self.history.append(message)
            self.used = 0
        self.held.clear()

    def end_pause(self) -> None:
        """Go on by way of a user message, since what is left of the pause would be a prefill."""
        self.release()
        if self.history.cursor.role == "assistant":
            self.say(user_message(prompts.CONTINUE))

    def copy(self) -> "Facts":
        twin = copy_fields(self)
        if twin.flight:
            twin.flight.cursor, twin.flight.claim = twin.history.cursor, None
        return twin
