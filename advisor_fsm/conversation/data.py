"""All that a conversation knows, in parts. Each part is changed only by its own methods."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, Self

from attrs import Factory, define, evolve, field, frozen

from ..history import Cursor, History, Note, cleanup, cuts, edits
from ..machine import Consultation, Due, Edit, Outcome, Position, exchange, offer, request, tables
from ..spend import LOCK, Account, Accounts, Budget, Claim, Ledger
from ..wire import Block, FrozenDict, FrozenList, Message, Request, Response, stored
from ..wire.blocks import THINKING, blocks_of, server_id_of
from ..wire.values import copy_fields, encode, freeze, given
from .client_advisor import ClientAdvisor
from .settings import Prefix, Settings

LogKind = Literal["advisor_on", "advisor_off", "abandoned"]
"""What a log entry says of the turn, for programs. "abandoned": open calls are gone."""


@stored("start summary")
@frozen
class Cut:
    """A trim or a summary, which waits until no call is open."""

    start: int
    summary: str | None = None


@stored("held results force cut compaction")
@define
class Pending:
    """What waits for a request that may carry it."""

    held: list[Message] = Factory(list)
    """The user's input."""
    results: dict[str, Block] = Factory(dict)
    """The tool results of this round, until all have come."""
    force: bool = False
    """Whether `force_consultation` was called."""
    cut: Cut | None = None
    compaction: Block | None = None
    """What `compact` has asked for, until it is answered. Input is held meanwhile."""
    copy = copy_fields

    def hold(self, message: Message) -> None:
        self.held.append(message)

    def take_held(self, start: int = 0) -> list[Message]:
        taken, self.held = self.held[start:], self.held[:start]
        return taken

    def add_result(self, result: Block) -> None:
        self.results[result["tool_use_id"]] = freeze(result)

    def take_results(self) -> dict[str, Block]:
        taken, self.results = self.results, {}
        return taken

    def set_force(self, is_wanted: bool) -> None:
        self.force = is_wanted

    def set_compaction(self, compaction: Block | None) -> None:
        self.compaction = compaction

    def set_cut(self, cut: Cut | None) -> None:
        self.cut = cut

    def follow_edit(self, before: list[Message], after: list[Message]) -> None:
        """Move the cut with its message. Counting rewritten ones as gone only makes it smaller."""
        if self.cut:
            kept = set(map(id, after))
            self.cut = evolve(self.cut, start=sum(id(m) in kept for m in before[: self.cut.start]))


@define(eq=False)
class InFlight(exchange.Exchange):
    resumes_pause: bool = False
    forced: bool = False
    """Whether `tool_choice` forces a consultation, which a resend has to do as well."""
    claim: Claim | None = None
    """Only a request that draws on shared accounts has one."""


@frozen
class Plan:
    """The last request's parameters, which stand for as long as what they came from does."""

    offer: offer.Offer
    revision: int
    params: Block = field(repr=False)
    grounds: object = None
    """The conversation's `grounds` when `offer` was last found to be right."""


@stored("requests bound stop_reason container", changes_refused="distrust")
@define
class Sent:
    """What has been sent, and what the server has said of it."""

    history: History = Factory(History)
    prefix: Prefix | None = None
    plan: Plan | None = None
    flight: InFlight | None = None
    requests: int = 0
    bound: bool = False
    """Whether the history may hold thinking that an edit would void."""
    stop_reason: str | None = None
    container: str | None = None
    context_tokens: int = 0
    changes_refused: bool = False
    """Whether the server has refused or ignored a system message that switches a tool."""

    def declare(self, prefix: Prefix, *, has_lost_thinking: bool = False) -> None:
        is_still_bound = self.bound and not has_lost_thinking
        self.bound = is_still_bound or cleanup.is_bound(prefix.settings.params)
        self.prefix, self.plan = prefix, None

    @property
    def current_plan(self) -> Plan | None:
        """The plan, unless the history has since gained something that it must answer to."""
        plan = self.plan
        return plan if plan and plan.revision == self.history.cursor.revision else None

    def keep_plan(self, plan: Plan) -> None:
        self.plan = plan

    def replace_history(self, history: History) -> None:
        self.history, self.plan = history, None

    def take_off(self, flight: InFlight) -> None:
        self.flight = flight
        self.requests += 1

    def land(self, spent: Ledger) -> None:
        self.flight, self.context_tokens = None, spent.context_tokens or self.context_tokens

    def note_stop(self, stop_reason: str | None, container: str | None = None) -> None:
        self.stop_reason, self.container = stop_reason, container or self.container

    def leave_container(self) -> None:
        self.container = None

    def note_changes_refused(self) -> None:
        self.changes_refused, self.plan = True, None

    def scale_context(self, before: list[Message]) -> None:
        """Estimate the context after a cut, from the last count and the share that is left."""
        if self.prefix and self.context_tokens:
            fixed = exchange.request_size(self.prefix.request(), [], 0) + 1
            old, new = (fixed + cuts.context_size(m) for m in (before, self.history.messages))
            self.context_tokens = self.context_tokens * new // old or 1

    def copy(self) -> Self:
        twin = copy_fields(self)
        if twin.flight:
            twin.flight.cursor, twin.flight.claim = twin.history.cursor, None
        return twin


@stored("transcript consultations")
@define
class Journal:
    """All that has happened, including what the history has lost since."""

    transcript: list[Message] = Factory(list)
    consultations: list[Consultation] = Factory(list)
    responses: dict[str, Sequence[Block]] = Factory(dict)
    """The content of each whole response by its id, to know a repeat."""
    news: list[Consultation | str] = Factory(list)
    """What the listener and the log will hear once this move is over."""
    copy = copy_fields

    def add(self, entry: Message) -> None:
        self.transcript.append(entry)
        if entry.get("id") and entry.get("stop_reason"):
            self.responses[entry["id"]] = entry["content"]

    def log(self, text: str, kind: LogKind | None = None) -> None:
        self.transcript.append(FrozenDict(given({"role": "log", "content": text, "kind": kind})))
        self.news.append(text)

    def report(self, news: Sequence[Consultation], ended: Sequence[Consultation] = ()) -> None:
        self.news += news
        self.consultations += ended

    def has(self, response: Response) -> bool:
        return self.responses.get(response.id or "") == response.content

    def forget(self, messages: list[Message]) -> list[Message]:
        """Drop and return the entries that have no block left in these `messages`."""
        present = Counter(key for message in messages for key in _block_keys(message))
        marks = {mark for _, mark in present}
        kept, forgotten = list[Message](), list[Message]()
        for entry in reversed(self.transcript):
            keys = [key for key in _block_keys(entry) if present[key] > 0]
            present.subtract(keys)
            (kept if keys else forgotten).append(entry)
        ids = {entry.get("id") for entry in kept}
        self.transcript = kept[::-1]
        self.responses = {id: content for id, content in self.responses.items() if id in ids}
        self.consultations = [each for each in self.consultations if each.id in marks]
        return forgotten[::-1]


def _block_keys(message: Message) -> list[tuple[str, str | bytes]]:
    """Name each block in a way that outlasts an edit, which makes new messages."""
    return [
        (message["role"], block.get("text") or server_id_of(block) or encode(block))
        for block in blocks_of(message)
        if block["type"] not in THINKING
    ]


@define
class ConversationData:
    """The parts, with the questions and the changes that concern several of them."""

    settings: Settings
    """What the host wants. `sent.prefix.settings` is what the last request was built from."""
    accounts: Accounts
    """Its scopes are those around the last request."""
    position: Position = Factory(Position)
    pending: Pending = Factory(Pending)
    sent: Sent = Factory(Sent)
    journal: Journal = Factory(Journal)
    client_advisor: ClientAdvisor = Factory(ClientAdvisor)
    copy = copy_fields

    @classmethod
    def of(cls, settings: Settings, ledger: Ledger, turn: Ledger, **parts: Any) -> Self:
        account = Account(ledger, settings.budget, turn=turn)
        return cls(settings, Accounts(account, is_shared=False), **parts)

    def begin(self) -> Self:
        """Bring both machines into line with the budget, without telling the listener."""
        self.position.begin(is_spent=self.is_spent())
        self.move_advisor()
        self.position.news.clear()
        return self

    # The machines.

    def move(self, move: str, outcome: Outcome) -> None:
        """Follow the conversation's table. Every move does this before it changes anything."""
        was_users_move = (position := self.position).state in tables.USERS_MOVE
        position.move(move, outcome)
        if was_users_move and position.state not in tables.USERS_MOVE:
            self.accounts.own.turn = Ledger()

    def move_advisor(self) -> None:
        """Move the advisor's machine as things stand."""
        self.position.move_advisor(self.decide(self.position.stage, reserved=False).outcome)

    def change(self, *, warn: bool = False, **fields: Any) -> None:
        """Make one of the moves in `CHANGES`, which replaces these fields of the settings."""
        settings = evolve(self.settings, **fields).checked(warn=warn) if fields else self.settings
        is_spent = self.is_spent(settings=settings)
        self.move("change", tables.outcome_of_change(self.position.state, is_spent=is_spent))
        self.settings, self.accounts.own.budget = settings, settings.budget
        self.move_advisor()

    def ending(self, *spent: Ledger, taken_back: int = 0) -> Outcome:
        """Return the outcome of ending the turn, once so many held inputs are `taken_back`."""
        has_held, is_spent = len(self.pending.held) > taken_back, self.is_spent(*spent)
        return tables.outcome_of_ending(self.position.state, has_held=has_held, is_spent=is_spent)

    @property
    def due(self) -> Due:
        cursor = self.sent.history.cursor
        return self.position.due(
            has_advisor_call=self.client_advisor.is_declared and bool(cursor.owed),
            has_open_call=bool(cursor.open_calls),
            wants_summary=bool(self.pending.compaction),
        )

    @property
    def is_under_way(self) -> bool:
        """Whether the executor's next request must go on as the last one began."""
        return self.position.state is tables.PAUSED or bool(self.sent.history.cursor.open_calls)

    # The advisor and the budget.

    @property
    def terms(self) -> offer.Terms:
        settings, limits = self.settings, self.accounts.limits
        advisor = settings.advisor if settings.enabled else None
        return offer.Terms(advisor, limits, settings.executor, self.sent.changes_refused)

    def decide(self, stage: tables.Stage, *, reserved: bool = True) -> offer.Offer:
        """Decide on the advisor at this `stage`. A request must leave what others `reserved`."""
        sent, left = self.sent, self.accounts.left(reserved=reserved)
        declared = sent.prefix.advisor if sent.prefix else None
        turn = offer.Turn(stage, sent.history.cursor, declared, sent.bound, knows_tools=True)
        return offer.decide(self.position.advisor_state, self.terms, turn, left)

    @property
    def grounds(self) -> object:
        """What can change `decide`'s answer while a plan stands, or None if others can."""
        own = self.position.advisor_state, self.sent.history.cursor.used
        return None if self.accounts.is_shared else (*own, self.accounts.left())

    def is_spent(self, *more: Ledger, settings: Settings | None = None) -> bool:
        """Whether a new turn could not afford the advisor, after `more` and under `settings`."""
        settings = settings or self.settings
        accounts = self.accounts.without_scopes(settings.budget)
        terms = offer.Terms(
            settings.advisor, accounts.limits, settings.executor, changes_refused=False
        )
        return settings.advisor is not None and not offer.is_affordable(terms, accounts.left(*more))

    @property
    def can_consult(self) -> bool:
        """Whether the advisor is wanted and affordable, whatever others have reserved."""
        return self.terms.advisor is not None and not self.is_spent()

    @property
    def advisor_model(self) -> str | None:
        """The advisor that the last request declared, or else the one that the host wants."""
        if (prefix := self.sent.prefix) and prefix.advisor:
            return str(prefix.advisor["model"])
        return self.settings.advisor.model if self.settings.advisor else None

    # The request in flight.

    @property
    def prefix(self) -> Prefix:
        """The last request's, where there must have been one."""
        assert self.sent.prefix
        return self.sent.prefix

    @property
    def flight(self) -> InFlight:
        """The request in flight, where there must be one."""
        assert self.sent.flight
        return self.sent.flight

    @property
    def claim(self) -> Claim | None:
        return self.sent.flight.claim if self.sent.flight else None

    def declare(self, prefix: Prefix, *, has_lost_thinking: bool = False) -> None:
        self.sent.declare(prefix, has_lost_thinking=has_lost_thinking)
        self.client_advisor.follow(prefix)

    def amend(self, change: Callable[[Settings], Settings]) -> None:
        """Change the host's settings and the last request's alike, for what is no edit."""
        self.settings = change(self.settings)
        if self.sent.prefix:
            self.declare(evolve(self.prefix, settings=change(self.prefix.settings)))

    def request_size(self) -> int:
        """Estimate the tokens of the request in flight, on the high side."""
        history, known = self.sent.history, self.sent.context_tokens
        # A client-side advisor reads the executor's prefix, and the results that have come so far.
        params = self.prefix.request() if self.flight.consults else self.flight.request
        results = cuts.rough_size([*self.pending.results.values()])
        if known:
            return exchange.request_size(params, history.since_last_response(), known + results)
        return exchange.request_size(params, [], history.rough_size() + results)

    def reserve(self, claim: Claim) -> None:
        """Let those who share a budget know what the request in flight may bring."""
        claim.draw_on(self.accounts.own, *self.accounts.parents)
        claim.reserve(self.flight.reservation(self.request_size()))
        self.flight.claim = claim

    def settle(self, spent: Ledger) -> None:
        """End the flight, and charge it."""
        with LOCK:
            if self.flight.claim:
                self.flight.claim.settle(spent)
            else:
                self.accounts.own.settle(None, spent)
        self.sent.land(spent)
        self.client_advisor.count(spent.budgeted_calls)

    def draw_on(self, parent: "ConversationData", budget: Budget | None) -> None:
        """Make a new conversation a subagent, with no limits but this `budget` and its parents'."""
        budget = budget or Budget(keep_history=parent.settings.budget.keep_history)
        self.settings, own = evolve(self.settings, budget=budget), self.accounts.own
        parents = parent.accounts.own, *parent.accounts.parents
        self.accounts = Accounts(evolve(own, budget=budget), parents)
        parent.accounts.is_shared = True
        self.begin()
        if parent.sent.flight and not parent.flight.claim:
            parent.reserve(Claim())

    def abandon(self) -> None:
        """Count the request of a subagent that is gone as lost."""
        if self.claim and self.claim.reservation:
            self.settle(self.claim.reservation.as_spent())

    def apart(self) -> "ConversationData":
        """Return a copy that shares no budget. What others have in flight counts as lost in it."""
        with LOCK:
            twin = self.copy()
            if self.accounts.is_shared:
                twin.accounts = self.accounts.apart(self.claim)
                twin.settings = evolve(self.settings, budget=twin.accounts.limits)
        return twin

    # A round of tool calls.

    def is_owed_by_host(self, id: str) -> bool:
        call = self.sent.history.cursor.owed.get(id)
        return bool(call and id not in self.pending.results and not self.client_advisor.owns(call))

    def consultations_due(self) -> list[str]:
        return self.client_advisor.unanswered(self.sent.history.cursor.owed, self.pending.results)

    def hosts_results(self) -> list[Block]:
        owed, results = self.sent.history.cursor.owed, self.pending.results
        return [results[id] for id in results if not self.client_advisor.owns(owed[id])]

    def add_results(self, *results: Block, by_host: bool = False) -> None:
        """Take results, and pass the round on to the history once it is whole."""
        owed = self.sent.history.cursor.owed
        is_whole = len(self.pending.results) + len(results) == len(owed)
        # A round that holds nothing of the host's is no input, so `rewind` passes over it.
        kind = FrozenDict if by_host or (is_whole and self.hosts_results()) else Note
        for result in results:
            self.pending.add_result(result)
        if is_whole:
            content = self.client_advisor.in_order(owed, self.pending.take_results())
            self.append(kind(role="user", content=FrozenList(content)))

    # The history.

    def append(self, message: Message) -> None:
        self.journal.add(message)
        self.sent.history.append(message)

    def last_replies(self) -> list[Message]:
        """Return the assistant's messages since the host's last one."""
        newest_first = reversed(self.sent.history.messages)
        since = takewhile(lambda each: each["role"] != "user" or type(each) is Note, newest_first)
        return [each for each in since if each["role"] == "assistant"][::-1]

    def release(self) -> None:
        """Pass the held input on to the history."""
        for message in self.pending.take_held():
            self.sent.history.append(message)
            self.client_advisor.start_turn()

    def end_reply(self) -> None:
        """Make the history end with the user: by the held input, or else a request to continue."""
        self.release()
        if self.sent.history.cursor.role == "assistant":
            self.append(Note(cleanup.CONTINUE))

    @property
    def editing(self) -> tuple[Request, Cursor, bool]:
        """The first arguments of the functions in `machine/request.py`."""
        history, params = self.sent.history, (self.sent.prefix or self.settings).request()
        return params | {"messages": history.messages}, history.cursor, self.sent.bound

    def commit(self, edit: Edit) -> None:
        """Make an edit for good. If it asks to continue, held input does that instead."""
        self.rewrite(edit.request["messages"], edit.reason)
        if edit.appended and self.position.stage != "over":
            self.end_reply()

    def edit(self, edit: edits.MessagesEdit, reason: str) -> None:
        """Make an edit that only a `Conversation` needs, and clear up after it."""
        before = self.sent.history.messages
        if (after := edit(before)) != before:
            self.rewrite(cleanup.finish_messages(before, after, bound=self.sent.bound), reason)

    def rewrite(self, messages: list[Message], reason: str, kind: LogKind | None = None) -> None:
        before = self.sent.history.messages
        if messages is not before and messages != before:
            self.pending.follow_edit(before, messages)
            self.sent.replace_history(History.of(messages))
            self.journal.log(reason, kind)

    def leave_out_open_calls(self, why: str) -> None:
        if self.sent.history.cursor.open_calls:
            edit = request.end_turn(*self.editing)
            self.rewrite(edit.request["messages"], f"{edit.reason} {why}", "abandoned")
