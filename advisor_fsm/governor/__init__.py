"""The driver for a history that someone else owns. It takes and gives plain data.

The host never sees the governor's edits, so its next request comes without them. They must recur,
in the same way each time, and the spend must carry over. `identify.py` says how a request is traced
to its conversation, and `prepare.py` what is then done to it.
"""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, Self, TypedDict, Unpack

from attrs import define

from ..errors import ConfigError, InvalidInput
from ..machine import Listener, UsageListener, log
from ..spend import Budget, Claim, HasAccount, Ledger, StoreBackend, Usage, accounts
from ..spend.budget import check_types
from ..wire import Advisor, Params, blocks, models
from . import prepare, threads
from .attempt import Attempt
from .prepare import Policy
from .records import CallersStore, MemoryStore, Records
from .state import ConversationState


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
