"""Everything that a conversation knows. Once it has begun, the tables give it each next state."""

from collections.abc import Sequence
from typing import Self

from attrs import Factory, define, evolve, field, frozen

from .. import prompts
from ..history import edits, trimming, voiding
from ..history.messages import History, Note
from ..machine import offer, tables
from ..machine.events import OPEN_CALLS, Consultation
from ..machine.exchange import Exchange, request_size
from ..machine.offer import Offer, Stage, Terms, Turn
from ..machine.tables import AdvisorState, Outcome, State, Transition
from ..spend.account import LOCK, Account, Claim, least
from ..spend.budget import Budget, share_of, tightest
from ..spend.estimates import Estimate
from ..spend.ledger import Ledger
from ..wire.blocks import ADVISOR, Block, Message, advisor_in, user_message
from ..wire.frozen import FrozenDict, copy_fields, freeze
from ..wire.storage import stored
from .head import Head
from .settings import Settings

_NO_LIMIT = Budget()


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
    account: Account = Factory(lambda: Account(turn=Ledger()))
    parents: tuple[Account, ...] = ()
    """For a subagent, the accounts that it draws on besides its own."""
    scopes: tuple[Account, ...] = ()
    """Those around the last request. They can switch the advisor off, but only while they last."""
    is_shared: bool = False
    """Whether it has had a parent, a subagent or a scope, so that others use its accounts."""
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
        self.state, self.account.budget = state, self.settings.budget
        self.advisor_state = self.decide().state
        return self

    def move(self, move: str, outcome: Outcome) -> None:
        """Follow the conversation's table. Every move does this before it changes anything."""
        dest = tables.CONVERSATION.next(self.state, outcome)
        edge = tables.CONVERSATION.edges[move, self.state, dest]
        if self.state in tables.USERS_MOVE and dest not in tables.USERS_MOVE:
            self.account.turn = Ledger()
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
        left = self.settings.budget.left(self.account.ledger)
        return None if self.is_shared else (self.advisor_state, self.history.cursor.used, left)

    def _decide(self, state: AdvisorState, stage: Stage, *, reserved: bool) -> Offer:
        declared = self.head.advisor if self.head else None
        turn = Turn(stage, self.history.cursor, declared, self.bound, knows_tools=True)
        left = self._left(self.settings.budget, reserved=reserved)
        if self.scopes:
            with LOCK:
                left = least(
                    [left, *(each.left(_NO_LIMIT, reserved=reserved) for each in self.scopes)]
                )
        return offer.decide(state, self.terms, turn, left)

    @property
    def can_consult(self) -> bool:
        """Whether the advisor is wanted and affordable, whatever others have reserved."""
        return self.terms.advisor is not None and not self.is_spent()

    def is_spent(self, *more: Ledger, settings: Settings | None = None) -> bool:
        """Whether a new turn could not afford the advisor, after `more` and under `settings`."""
        settings = settings or self.settings
        terms = Terms(settings.advisor, self.limits(settings), settings.executor, self.distrust)
        left = self._left(settings.budget, *more, reserved=False)
        return settings.advisor is not None and not offer.is_affordable(terms, left)

    def ending(self, *more: Ledger, held: list[Message] | None = None) -> Outcome:
        """The outcome of a move that ends the turn, having spent `more` and left this `held`."""
        if self.state in tables.USERS_MOVE:
            return Outcome.NO_EFFECT
        if self.held if held is None else held:
            return Outcome.INPUT_HELD
        return Outcome.BUDGET_SPENT if self.is_spent(*more) else Outcome.TURN_OVER

    def limits(self, settings: Settings) -> Budget:
        if not self.parents:
            return settings.budget
        return tightest(settings.budget, *(parent.budget for parent in self.parents))

    def _left(self, budget: Budget, *more: Ledger, reserved: bool) -> int | None:
        if not self.is_shared:
            return budget.left(self.account.ledger, *more)
        with LOCK:
            accounts = (evolve(self.account, budget=budget), *self.parents)
            return least(each.left(budget, *more, reserved=reserved) for each in accounts)

    def refuse_if_spent(self, scopes: Sequence[Account]) -> None:
        for account in (self.account, *self.parents, *scopes):
            account.refuse_if_spent(_NO_LIMIT)

    def reserve(self, claim: Claim) -> None:
        """Let those who share a budget know what the request in flight may bring."""
        assert self.flight
        claim.draw_on(self.account, *self.parents)
        claim.reserve(self.flight.reservation(self.request_size()))
        self.flight.claim = claim

    def request_size(self) -> int:
        assert self.flight
        assert self.head
        # A client-side advisor reads the executor's head, and the results that have come so far.
        request = self.head.request() if self.flight.consults else self.flight.request
        results = trimming.rough_size([*self.results.values()])
        if known := self.ledger.context_tokens:
            return request_size(request, self.history.since_last_response(), known + results)
        return request_size(request, [], self.history.rough_size() + results)

    def abandon(self) -> None:
        """Count the request of a subagent that is gone as lost."""
        if reservation := self._reservation:
            self.settle(reservation.as_spent())

    @property
    def _reservation(self) -> Estimate | None:
        return self.flight.claim.reservation if self.flight and self.flight.claim else None

    def budget_apart(self) -> Budget:
        """The budget that a subagent would have on its own: its spend, and all that is left."""
        budget = self.settings.budget
        with LOCK:
            for parent in self.parents:
                theirs = parent.at_worst(apart_from=self._reservation).ledger
                budget = tightest(budget, share_of(parent.budget or _NO_LIMIT, theirs, self.ledger))
        return budget

    def apart(self) -> "Facts":
        """A copy that shares no budget. What others have in flight counts as lost in it."""
        with LOCK:
            twin = self.copy()
            twin.settings = evolve(self.settings, budget=self.budget_apart())
            twin.account = self.account.at_worst(apart_from=self._reservation)
        twin.account.budget, twin.parents, twin.scopes = twin.settings.budget, (), ()
        twin.is_shared = False
        return twin

    def take_off(self, flight: Flight) -> None:
        self.flight = flight
        self.requests += 1

    def settle(self, spent: Ledger) -> None:
        """End the flight, and charge it."""
        assert self.flight
        with LOCK:
            if claim := self.flight.claim:
                # A subagent's context is not its parent's.
                contexts = [parent.ledger.context_tokens for parent in self.parents]
                claim.settle(spent)
                for parent, context in zip(self.parents, contexts, strict=True):
                    parent.ledger.context_tokens = context
            else:
                self.account.settle(None, spent)
        self.flight = None
        self.used += spent.budgeted_calls

    @property
    def ledger(self) -> Ledger:
        return self.account.ledger

    @property
    def terms(self) -> Terms:
        settings = self.settings
        advisor = settings.advisor if settings.enabled else None
        budget = self.limits(settings)
        if self.scopes:
            budget = tightest(budget, *(scope.budget for scope in self.scopes))
        return Terms(advisor, budget, settings.executor, self.distrust)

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
        cursor = self.history.cursor
        if not (cursor.has_advisor_blocks and self.head and self.strands_advice(self.head)):
            return self.history
        before, history = self.history.messages, History()
        history.replace(voiding.finish(before, edits.leave_out_advisor(before), bound=self.bound))
        return history

    def strands_advice(self, head: Head) -> bool:
        """Whether the advisor's blocks could not be sent under this head."""
        is_declared = head.advisor or advisor_in(self.history.cursor.inline_tools.values())
        return not (is_declared or (self.terms.keeps_blocks and not head.settings.is_client_side))

    def record(self, text: str) -> None:
        self.transcript.append(FrozenDict(role="log", content=text))
        self.events.append(text)

    def say(self, message: Message) -> None:
        """Append a message that the library wrote."""
        self.transcript.append(message := freeze(message))
        self.history.append(Note(message) if message["role"] == "user" else message)

    def edit(self, edit: edits.Edit, reason: str) -> None:
        before = self.history.messages
        if (after := edit(before)) is not before and after != before:
            self.rewrite(voiding.finish(before, after, bound=self.bound), reason)

    def rewrite(self, messages: list[Message], reason: str) -> None:
        if self.cut:
            kept = set(map(id, messages))
            gone = sum(id(each) not in kept for each in self.history.messages[: self.cut.start])
            # Counting rewritten messages as gone can only make the cut smaller.
            self.cut = evolve(self.cut, start=self.cut.start - gone)
        self.history.replace(messages)
        self.record(reason)

    def scale_context(self, before: list[Message]) -> None:
        """After a cut, estimate the context from the last count and the share that is left."""
        if self.head and self.ledger.context_tokens:
            head = request_size(self.head.request(), [], 0) + 1
            old, new = (head + trimming.context_size(m) for m in (before, self.history.messages))
            with LOCK:
                self.ledger.context_tokens = self.ledger.context_tokens * new // old or 1

    def leave_out_open_calls(self, why: str) -> None:
        if calls := self.history.cursor.open_calls:
            self.edit(edits.leave_out_open_calls, f"Left out {len(calls)} {OPEN_CALLS}. {why}")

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
