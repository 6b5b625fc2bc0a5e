"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and the spend must carry over. `identify.py` says how a request is traced
to its conversation, and `prepare.py` what is then done to it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self, TypedDict, Unpack
from uuid import uuid4

from attrs import define, evolve

from ..errors import ConfigError, InvalidInput, ProtocolError, ReplayNeeded
from ..machine import Exchange, Listener, UsageListener, log, request
from ..machine.exchange import MAX_STEPS, Verdict, announce, diagnose, settle, tell
from ..signals import uninterrupted
from ..spend import LOCK, Budget, Claim, HasAccount, Ledger, StoreBackend, Usage, accounts
from ..spend.budget import check_types
from ..spend.ledger import NOTHING
from ..wire import Advisor, Params, Response, blocks, models, responses
from ..wire.blocks import advisor_in, field, without
from . import identify, prepare, records, restore, threads
from .prepare import Policy
from .records import CallersStore, MemoryStore, Records
from .rounds import Round, TurnText, server_ids_in
from .state import ConversationState, new_id


class Attempt:
    """One request that `Governor.start` has let through. Report what came of it, once.

    Attributes:
        request: The keywords to send. `betas`, if it has any, belong in the header anthropic-beta.
        is_over: Whether it has been charged. Further reports are then ignored.

    In a `with` or `async with`, an exception is reported as its failure, and is not raised if
    another attempt follows.
    """

    def __init__(self, draft: prepare.Draft, total: Ledger, number: int) -> None:
        self._number, self._goes_on = number, False
        sent = draft.request
        self.request = sent if sent["betas"] else without(sent, "betas")
        self.is_over, self._draft, self._total, self._is_async = False, draft, total, False
        self._spent: Ledger | None = None
        self._record: records.Record | None = None
        self._retry: identify.Retry | None = None
        """Once it is over, what another attempt at the same request goes on from."""
        self._may_not_show = False
        """Whether the host's next request may hold no trace of it."""
        self._unread: list[bytes] = []
        self._state: tuple[object, dict[str, Any]] = None, {}
        tool = draft.advisor or advisor_in(draft.asked.get("tools"))
        model = draft.advisor_model or field(tool, "model")
        self._exchange = Exchange(draft.request, draft.advisor, draft.cursor, model)

    @property
    def usage(self) -> Usage | None:
        """What it spent, once it is over."""
        return self._spent.summary() if self._spent else None

    @property
    def conversation_usage(self) -> Usage:
        """What its conversation has spent. Until it is over, it counts there as lost."""
        return self._ledger().summary()

    @property
    def state(self) -> dict[str, Any]:
        """JSON data for the host to keep, and give to `start` with the next request."""
        draft, stage = self._draft, (self.is_over, self._record)
        if stage != self._state[0]:
            new = ConversationState(self._state[1].get("id") or new_id(uuid4()), NOTHING)
            retry = self._retry[1] if self._retry and self._may_not_show else None
            state = (draft.policy.state or new).after(draft.lineage, self._record, retry)
            self._state = stage, evolve(state, ledger=self._ledger()).to_dict()
        return self._state[1]

    def _ledger(self) -> Ledger:
        """Return the conversation's spend. Until the attempt is over, it counts there as lost."""
        account, held = self._draft.lineage.inherited.account, self._draft.claim.reservation
        with LOCK:
            return account.ledger.plus(held.as_spent() if held and not self.is_over else NOTHING)

    def receive(self, response: Any) -> None:
        """Take the whole `response`, as a dict or an SDK message. One that is malformed is lost."""
        try:
            self._settle(responses.read_response(response, self._exchange.model), lost=False)
        except ProtocolError as error:
            log.warning("A response is not whole, so its cost is estimated. %s", error)
            self.fail(error)

    def feed(self, event: Any) -> None:
        """Take one `event`, as a dict or an SDK object. `message_stop` or `error` ends it."""
        exchange = self._exchange
        if self.is_over or exchange.stream.add_piece(event) or responses.is_ignored(event):
            return
        with suppress(ProtocolError):
            if (event := responses.read_event(event))["type"] == "error":
                self._settle(exchange.so_far(), lost=True)
            announce(exchange.add(event), self._draft.policy.listener)
            if event["type"] == "message_stop":
                self._settle(exchange.stream.so_far(exchange.model, whole=True), lost=False)

    def feed_bytes(self, chunk: bytes) -> None:
        """Take the next `chunk` of a successful HTTP body: events if the request has `stream`."""
        self._unread.append(chunk)
        if self.request.get("stream") and b"\n" in chunk:
            *lines, rest = b"".join(self._unread).split(b"\n")
            self._unread = [rest]
            for line in lines:
                if line.startswith(b"data:"):
                    self.feed(_parsed(line[5:]))

    def end_of_bytes(self) -> None:
        """Report that the body has ended or broken off, which ends the attempt."""
        if not self.is_over and (body := b"".join(self._unread).strip()).startswith(b"{"):
            self.receive(_parsed(body))
        self.fail()

    def fail(self, error: Any = None) -> bool:
        """End an attempt that brought no whole response.

        Args:
            error: The exception, the API's error body or its message, as for `Conversation.fail`.

        Returns:
            Whether the cause has been repaired, so that another attempt follows.

        Raises:
            ReplayNeeded: The request continued a server-held thread whose history needs a repair.
        """
        if self.is_over:
            return False
        draft = self._draft
        verdict = diagnose(self._exchange, error, self.request, draft.edits.changes_refused)
        if not verdict.lost:
            # What this request added to the edits never took effect.
            draft.edits = draft.lineage.inherited.edits
        may_repair = draft.policy.repair and not draft.is_thread and self._number < MAX_STEPS
        self._goes_on = may_repair and self._learn(verdict)
        self._settle(self._exchange.so_far(error), lost=verdict.lost)
        if draft.policy.repair and draft.is_thread and verdict.is_history_fault:
            raise ReplayNeeded("the thread's history needs a repair")
        return self._goes_on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, *_: object) -> bool:
        goes_on = error is not None and self.fail(error)
        self._draft.claim.save()  # Even if `astart` made it.
        return goes_on

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, *_: object) -> bool:
        try:
            return error is not None and self.fail(error)
        finally:
            await self.asave()

    def cancel(self) -> None:
        """End an attempt that was never sent."""
        self._draft.edits = self._draft.lineage.inherited.edits
        self._settle(None, lost=False)

    async def asave(self) -> None:
        """After `astart`, write the settlement to any store. This never raises."""
        await self._draft.claim.asave()

    def _learn(self, verdict: Verdict) -> bool:
        """Note the repair, which later requests need as well. Returns whether it is a new one."""
        draft, edits, rule = self._draft, self._draft.edits, verdict.rule
        if not rule:
            return False
        edit = request.repair(*draft.editing, rule)
        if rule.name != "bound-thinking":
            draft.remember(edit)
            draft.note(changes_refused=edits.changes_refused or verdict.refuses_changes)
            changes_params = without(edit.request, "messages") != without(draft.request, "messages")
            if verdict.refuses_changes or changes_params or not (edit.left_out or edit.appended):
                draft.note(repairs=edits.repairs | {rule})
        elif prepare.with_drop_block(draft.request) != draft.request and not edits.drop_block:
            draft.note(drop_block=True)
        else:
            draft.void_all_thinking()
        if draft.edits != edits:  # Otherwise the same request would only be refused again.
            log.warning("Retrying after a 400: %s", rule.repaired)
        return draft.edits != edits

    def _settle(self, response: Response | None, *, lost: bool) -> None:
        """Charge the attempt once, and keep what its conversation's next request will inherit."""
        draft = self._draft
        before, store = draft.lineage.inherited, draft.lineage.records.store
        spent, events, ended, was_ignored = settle(self._exchange, response, draft.size, lost=lost)
        draft.note(changes_refused=draft.edits.changes_refused or was_ignored)
        kept = NewRecord(draft, response) if response and (response.content or not lost) else None
        turn = kept.turn if kept and not lost else before.turn
        counts_all = draft.policy.budget.max_total_cost is not None and spent != NOTHING
        counted = spent if counts_all else spent.of_the_advisor()
        branch = before.branch if counted is NOTHING else before.branch.plus(counted)
        context = spent.context_tokens or before.context_tokens
        after = evolve(before, branch=branch, edits=draft.edits, context_tokens=context, turn=turn)
        is_news = draft.lineage.is_retry or counted is not NOTHING or draft.edits != before.edits
        may_not_show = lost or not kept or kept.will_not_show
        may_be_retried = is_news and may_not_show

        def remember(key: int) -> None:
            with store.opened():
                if may_be_retried:
                    draft.lineage.leave_for_retry((key, after))
                if kept:
                    self._record = kept.remember(after, key if may_be_retried else None)
                if kept and self._record and not (lost or was_ignored):
                    threads.remember(draft, self._record, kept.response)

        @uninterrupted
        def charge() -> None:
            self.is_over, key = True, store.new_id()
            self._retry, self._spent, self._may_not_show = (key, after), spent, may_not_show
            self._total.add(spent)
            draft.claim.settle(spent, partial(remember, key) if kept or may_be_retried else None)

        with LOCK:
            if self.is_over:
                return
            charge()
        if not self._is_async:
            draft.claim.save()
        announce(events, draft.policy.listener)
        if draft.policy.on_usage and (response or lost):
            tell(draft.policy.on_usage, spent.summary(), list(ended))


def _parsed(data: bytes) -> Any:
    """Parse JSON, or return None. What is wrong with a response is for the host to report."""
    with suppress(ValueError, RecursionError):
        return json.loads(data)


class NewRecord:
    """A response, read for its record. That takes time, so only `remember` needs the lock."""

    def __init__(self, draft: prepare.Draft, response: Response) -> None:
        self._lineage, self.response, content = draft.lineage, response, list(response.content)
        current, stop = draft.lineage.rounds[-1], response.stop_reason
        if stop in responses.CUT_OFF and field(draft.request, "resumption", "type") != "enabled":
            cut = {block["id"] for block in content if block["type"] == "tool_use"}
            draft.note(left_out=draft.edits.left_out | cut)
            content = [block for block in content if block["type"] != "tool_use"]
        # The host may or may not keep a reply that broke off or was refused. Only words would show.
        if is_whole := stop not in (None, *responses.DISCARDED):
            draft.note(has_paused=stop in responses.PAUSES)
        reply = [*current.reply, {"role": "assistant", "content": content}]
        self._round, whole = Round(current.question, reply), [*draft.begun, *response.content]
        is_wordless = all(b["type"] != "tool_use" and not b.get("text") for b in content)
        dropped = restore.dropped_from(whole if is_whole or not is_wordless else draft.begun)
        keys, asked = server_ids_in(whole), None if draft.is_thread else draft.asked
        keys += restore.keys_to(dropped, keys, asked, draft.lineage) if dropped else []
        turn = draft.lineage.inherited.turn
        if not turn or (not current.reply and any(map(blocks.starts_turn, current.question))):
            turn = TurnText(self._round.asked)
        self.turn = turn.after(content)
        aliases = self.turn.aliases(draft.lineage.name, self._round, is_final=stop != "tool_use")
        shape = prepare.shape_of(whole) if is_whole else b""
        self._parts = {"shape": shape, "dropped": dropped, "keys": tuple(keys), "aliases": aliases}
        self.will_not_show = is_wordless or stop in responses.DISCARDED
        """Whether the host's next request may hold no trace of it."""

    def remember(self, inherited: records.Inherited, retry: int | None) -> records.Record:
        lineage, edits, last = self._lineage, inherited.edits, len(self._lineage.rounds) - 1
        record = lineage.next_record(last, self._round, inherited, retry=retry, **self._parts)
        is_shared = edits is lineage.inherited.edits
        size = 0 if is_shared else 8 * len(edits.inserted) + 100 * len(edits.left_out)
        lineage.records.keep(record, server_ids_in(self.response.content), size)
        return record


class Options(TypedDict, total=False):
    """The keywords of `Governor`, which every shell around it takes too."""

    repair: bool
    listener: Listener | None
    on_usage: UsageListener | None
    store: StoreBackend | None
    platform: str | None
    memory: int
    memory_bytes: int


class RequestOptions(TypedDict, total=False):
    """The keywords of `Governor.start`."""

    name: str | None
    state: Mapping[str, Any] | None
    caller: str | None
    scopes: Iterable[HasAccount]
    advise: bool
    counts_tokens: bool
    platform: str | None
    host_drops: bool


class Governor:
    """Adds or governs the advisor, repairs histories and holds a budget, for a framework's author.

    It does no I/O of its own and needs no SDK. One serves any number of conversations and threads.

    Args:
        advisor: The advisor to add wherever it can advise. With None, a request's own is governed.
        budget: Limits for each conversation, and for each `Scope` that has none of its own.
        repair: Whether to repair a request that the API would refuse.
        listener: Called with each `Consultation`.
        on_usage: Called as each request ends, with its `Usage` and its priced consultations.
        store: A `Store` for what it remembers, which then outlasts a restart and is shared.
        platform: Where requests go. By default it is read from the model id.
        memory, memory_bytes: Without a store, the most responses to remember, and the most bytes.

    Raises:
        ConfigError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        *,
        repair: bool = True,
        listener: Listener | None = None,
        on_usage: UsageListener | None = None,
        store: StoreBackend | None = None,
        platform: str | None = None,
        memory: int = 50_000,
        memory_bytes: int = 64 * 1024 * 1024,
    ) -> None:
        check_types(advisor, budget := budget or Budget())
        if advisor and advisor.client_side:
            raise ConfigError(prepare.NO_CLIENT_SIDE)
        accounts.check_store(store)
        models.platform_of({}, platform)
        if any(type(limit) is not int or limit < 1 for limit in (memory, memory_bytes)):
            raise ConfigError("memory and memory_bytes must be whole numbers of 1 or more.")
        warn_once = cache(partial(log.warning, "%s"))
        self._policy = Policy(advisor, budget, repair, platform, listener, warn_once, on_usage)
        self._store, self._memory, self._total = store, MemoryStore(memory, memory_bytes), Ledger()

    @property
    def usage(self) -> Usage:
        """The usage of all the requests that it has governed."""
        with accounts.LOCK:
            return self._total.summary()

    def attempts(self, request: Params, **options: Unpack[RequestOptions]) -> "Attempts":
        """Govern one request until it is answered, repairing it as often as the API refuses it.

        Args:
            request, **options: As for `start`.

        Returns:
            The attempts, for `for` or `async for`. Send each one's `request` inside `with attempt`
            or `async with attempt`, and tell it what came. Each step raises what `start` does.
        """
        if isinstance(scopes := options.get("scopes"), Iterator):  # Each attempt reads them.
            options["scopes"] = list(scopes)
        return Attempts(self, request, options)

    def start(
        self, request: Params, after: Attempt | None = None, **options: Unpack[RequestOptions]
    ) -> Attempt:
        """Start one attempt at a request, and reserve what it may spend.

        Args:
            request: The keywords of a Messages request, as JSON data. It is not changed.
            after: An attempt at the same request whose `fail` returned True.
            **options: Any of the following.
            name: Names the conversation, which is otherwise known by its history.
            state: The `state` of the conversation's last attempt.
            caller: Whose request it is. Callers share no conversation, whatever names they use.
            scopes: Scopes to charge, besides any that the code is inside.
            advise: False adds no advisor to this request, such as a title or a summary.
            counts_tokens: Whether it is for `count_tokens`. The attempt is then over at once.
            platform: Where this request goes.
            host_drops: Whether the host is known to drop the blocks of an advisor that is added.

        Returns:
            The attempt. Send its `request`, and tell it what came of that.

        Raises:
            BudgetError: `max_total_cost` is reached, the store failed, or a budget cannot be held.
            RepairError: The request has a fault that was not repaired.
            ConfigError: The API refuses this pair of models, or an option is wrong.
            SnapshotError: The state is corrupt, or from a newer release.
            ReplayNeeded: The request continues a server-held thread that has to start again.
        """
        policy = self._policy_for(options)
        return self._start(request, after, policy, accounts.claim_on(policy.scopes, self._store))

    async def astart(
        self, request: Params, after: Attempt | None = None, **options: Unpack[RequestOptions]
    ) -> Attempt:
        """`start`, with the same `request`, `after` and `options`, which never blocks on a store.

        Await the attempt's `asave` once it is over.
        """
        policy, started = self._policy_for(options), list[Attempt]()
        claim = accounts.claim_on(policy.scopes, self._store)
        try:
            await claim.wait_for(lambda: started.append(self._start(request, after, policy, claim)))
        except BaseException:
            for attempt in started:
                await claim.wait_for(attempt.cancel)
            raise
        started[0]._is_async = True
        return started[0]

    def _limits(self, scopes: Iterable[HasAccount] = ()) -> Budget:
        """Return the limits that hold for a request inside these scopes."""
        return self._policy_for({"scopes": scopes}).limits

    def _policy_for(self, options: Mapping[str, Any]) -> Policy:
        """Check the options of one request, and add them to the governor's own."""
        if unknown := options.keys() - RequestOptions.__optional_keys__:
            raise ConfigError(f"start has no option {min(unknown)!r}.")
        for key in ("name", "caller"):
            if not isinstance(options.get(key), str | None) or options.get(key) == "":
                raise ConfigError(f"{key} must be a string that is not empty.")
        state = ConversationState.from_dict(options["state"]) if options.get("state") else None
        own = {**options, "state": state, "name": options.get("name") or (state and state.id)}
        own["scopes"] = accounts.scopes_around(options.get("scopes", ()))
        own["platform"] = self._policy.platform or options.get("platform")
        return self._policy._replace(**own)

    def _start(self, asked: Params, after: Attempt | None, policy: Policy, claim: Claim) -> Attempt:
        if not isinstance(asked, Mapping) or not isinstance(asked.get("betas") or [], list):
            raise InvalidInput("Expected a request as a mapping, with any betas as a list.")
        request = {**asked, "betas": asked.get("betas") or []}
        store = self._store._records(claim) if self._store else self._memory
        records = Records(CallersStore(store, policy.caller) if policy.caller else store)
        if policy.state and policy.name:
            with store.opened():
                policy.state.add_to(records, policy.name)
        identify = threads.identify if blocks.continues_thread(request) else prepare.identify
        draft = identify(request, policy, records, after._retry if after else None)
        draft.claim = claim
        claim.draw_on(draft.lineage.inherited.account)
        try:
            prepare.govern(draft)
        except BaseException:
            Attempt(draft, self._total, 0).cancel()
            raise
        attempt = Attempt(draft, self._total, after._number + 1 if after else 1)
        if policy.counts_tokens:
            attempt.cancel()
        return attempt


@define(repr=False)
class Attempts:
    """The governor's loop, which does no I/O: send this, report what came, and go on if need be."""

    _governor: Governor
    _request: Params
    _options: RequestOptions
    _last: Attempt | None = None

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Attempt:
        if self._last and not self._last._goes_on:
            raise StopIteration
        self._last = self._governor.start(self._request, self._last, **self._options)
        return self._last

    async def __anext__(self) -> Attempt:
        if self._last and not self._last._goes_on:
            raise StopAsyncIteration
        self._last = await self._governor.astart(self._request, self._last, **self._options)
        return self._last
