"""From the host's request to the one that is sent: replay the edits, repair, hold the budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from attrs import Factory, define, evolve

from .. import prompts
from ..errors import BudgetError, ConfigError, RepairError, ReplayNeeded
from ..history import Cursor, Limits, cleanup, cuts, edits
from ..machine import Action, Offer, Terms, Turn, exchange, log, offer, request, tables
from ..machine.request import Edit, edit_between
from ..rules import Problem, Tag, check, repair, tagged
from ..spend import LOCK, Account, Accounts, Budget, Claim, Ledger
from ..spend.budget import check_budget, estimate_history, estimate_request
from ..wire import Advisor, Block, Message, Request, blocks, models
from ..wire.models import platform_of, traits_of
from .identify import Lineage, Retry, trace
from .records import Insertion, Records, ReplayedEdits, with_insertions
from .restore import restored
from .rounds import Rounds, canonical, digest
from .state import ConversationState

_NOBODY = Account()


class Policy(NamedTuple):
    """What the host asks for, for one request. `Governor` and its `start` document it."""

    advisor: Advisor | None
    budget: Budget
    repair: bool
    platform: str | None
    listener: exchange.Listener | None
    warn_once: Callable[[str], object]
    on_usage: exchange.UsageListener | None
    name: str | None = None
    state: ConversationState | None = None
    caller: str | None = None
    scopes: tuple[Account, ...] = ()
    advise: bool = True
    counts_tokens: bool = False
    host_drops: bool = False

    def __repr__(self) -> str:
        return "<Policy>"  # `caller` may be a credential.

    def adds_to(self, request: Request) -> bool:
        """Whether the host's advisor can advise this request."""
        if not (self.advisor and self.advise and models.can_advise(self.advisor.model, request)):
            return False
        others = (tool for tool in request.get("tools") or () if not blocks.is_advisor_tool(tool))
        is_name_free = all(blocks.field(tool, "name") != blocks.ADVISOR for tool in others)
        return is_name_free and models.PLATFORMS[models.platform_of(request, self.platform)]

    def accounts(self, own: Account) -> Accounts:
        return Accounts(own, scopes=self.scopes, default=self.budget)

    @property
    def limits(self) -> Budget:
        """The least that the conversation's budget and those of its scopes allow."""
        return self.accounts(_NOBODY).limits

    def examine(self, request: Request) -> tuple[list[Problem], Cursor]:
        """Return what needs a repair, and the history's cursor. Raises if nothing can be done."""
        problems, scan = check.survey(request, self.platform)
        waived = "sticky-history" if self.budget.keep_history else None
        problems = [each for each in problems if each.severity == "error" and each.rule != waived]
        rules = {problem.rule: problem for problem in problems}
        if "advisor-pair" in rules and "platform" not in rules:
            raise ConfigError(str(rules["advisor-pair"]))
        repair.refuse_beyond_repair(problems)
        if scan and scan.messages is not request["messages"]:
            request["messages"] = scan.messages  # With SDK objects as data.
        return problems, scan.cursor() if scan else Cursor()

    def refuse_unless_repairing(self, problems: list[Problem]) -> None:
        if problems and not self.repair:
            raise RepairError(f"The API would refuse this request. {problems[0]}")


@define(eq=False, repr=False)
class Draft:
    """One request, from when its conversation is known until it has been settled."""

    policy: Policy
    lineage: Lineage
    asked: Request
    """The request as the host sent it."""
    request: Request
    cursor: Cursor
    problems: list[Problem] | None = Factory(list)
    """What `check` has found in `request`. None if that has been edited since."""
    advisor: Block | None = None
    """The advisor's definition, as the server will go by it."""
    advisor_model: str | None = None
    """Its model, even where the request goes without it."""
    edits: ReplayedEdits = Factory(lambda self: self.lineage.inherited.edits, takes_self=True)
    begun: list[Block] = Factory(lambda self: self.lineage.rounds[-1].content, takes_self=True)
    """The reply that the request resumes, with any blocks that the host dropped."""
    claim: Claim = Factory(Claim)

    @property
    def accounts(self) -> Accounts:
        """The accounts that limit it. In a scope, an unnamed conversation counts one branch."""
        inherited, is_guessed = self.lineage.inherited, self.policy.scopes and not self.lineage.name
        return self.policy.accounts(Account(inherited.branch) if is_guessed else inherited.account)

    def size(self) -> int:
        """Estimate the request's tokens, on the high side."""
        lineage, record = self.lineage, self.lineage.record
        is_known = record and not record.is_adopted and lineage.first_new >= len(lineage.rounds) - 1
        known = lineage.inherited.context_tokens if is_known else 0
        size = exchange.request_size(self.request, lineage.rounds.messages, known)
        if known and self.policy.limits.limits_cost:
            # The host may have made an earlier message larger, which only reading all can show.
            return max(size, exchange.request_size(self.request, lineage.rounds.messages, 0))
        return size

    @property
    def is_thread(self) -> bool:
        return blocks.continues_thread(self.request)

    def note(self, **edits: Any) -> None:
        """Change the edits in force."""
        for name, value in edits.items():
            if getattr(self.edits, name) != value:
                self.edits = self.edits._replace(**{name: value})

    @property
    def editing(self) -> tuple[Request, Cursor, bool]:
        """The first arguments of the functions in `machine/request.py`.

        An edit will recur. Leaving out all thinking after it each time would lose the newer
        thinking too, which is valid, so the server is asked to choose where it can be.
        """
        return self.request, self.cursor, cleanup.is_bound(with_drop_block(self.request))

    def void_all_thinking(self) -> None:
        """Have all the thinking so far left out, from now on."""
        self.note(thinking_from=self.lineage.depth + bool(self.begun))

    def remember(self, edit: Edit) -> None:
        """Note what later requests would not get again by themselves."""
        offset = sum(not blocks.is_blank(block) for block in self.begun)
        inserted = (Insertion(self.lineage.depth, offset, each) for each in edit.appended)
        self.note(inserted=(*self.edits.inserted, *inserted))
        self.note(left_out=self.edits.left_out | edit.left_out)

    def apply(self, edit: Edit) -> None:
        """Make an edit to this request, and remember it."""
        self.remember(edit)
        if any(edit.request.get(name) != self.request.get(name) for name in ("messages", "tools")):
            self.note(drop_block=True)
            self.problems = None
        self.request = {**edit.request, "messages": [*edit.request["messages"], *edit.appended]}
        self.cursor.see(*edit.appended)

    def repair(self) -> None:
        """Check the request if it has been edited, and repair any fault."""
        if self.problems is None:
            self.problems, self.cursor = self.policy.examine(self.request)
        if self.problems:
            before, cursor, bound = self.editing
            asking, platform = with_drop_block(before), self.policy.platform
            repaired, scan = repair.repair_and_scan(asking, None, platform, bound=bound)
            for change in repaired.changes:
                log.warning("Repaired %s", change)
            self.apply(edit_between(before, repaired.request, cursor))
            self.problems, self.cursor = [], scan.cursor() if scan else Cursor()


def with_drop_block(request: Request) -> Request:
    """Ask the server to leave out the thinking that an edit has voided, if it can be asked to."""
    executor, kind = models.traits_of(request), blocks.field(request, "thinking", "type")
    # On the models that bind thinking, no `thinking` means adaptive.
    if not kind and all(each.known and each.binds for each in models.executors_of(request)):
        kind = "adaptive"
    if not (executor.known and executor.binds and kind in ("adaptive", "enabled")):
        return request
    thinking = {"type": kind, **(request.get("thinking") or {})}
    thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    return blocks.with_betas({**request, "thinking": thinking}, blocks.BINDING_BETA)


NO_CLIENT_SIDE = (
    "Only a Conversation runs a client-side advisor. The middleware, the adapters and the proxy "
    "cannot, nor can they count its requests. Send those with `run`, or a plain client."
)
_advisor = lru_cache(Advisor)
"""Checking a definition again for each request would take longer than the decision."""
_UNKNOWN_SPEND = (
    "An unknown history may have lost consultations, so it gets no new one. "
    "Name each conversation with the header `advisor-conversation`, or use a Scope."
)


def identify(asked: Request, policy: Policy, records: Records, retry: Retry | None) -> Draft:
    """Check a request and find its conversation. The result is still unedited."""
    problems, cursor = policy.examine(sent := _with_advisor(asked, policy))
    asked["messages"] = sent["messages"]
    if policy.limits.is_limited and blocks.advisor_in(cursor.inline_tools.values()):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    rounds, tool = Rounds(sent["messages"]), blocks.advisor_in(sent.get("tools"))
    is_incomplete = cursor.has_compaction or any(p.rule in tagged(Tag.CUT) for p in problems)

    def price(calls: int) -> Ledger:
        size = cuts.rough_size(sent["messages"]) if policy.limits.limits_cost else 0
        return estimate_history(tool, calls, size)

    with records.store.opened():
        if policy.host_drops and tool and not blocks.advisor_in(asked.get("tools")):
            records.learn(drops=True)
        lineage = trace(records, rounds, policy.name, learns=not policy.state)
        user = blocks.field(asked, "metadata", "user_id")
        lineage.sender = str([*(scope.key for scope in policy.scopes), user])
        lineage.take_up_retry(retry)
        lineage.adopt(cursor.advice, price, is_incomplete=is_incomplete)
    return Draft(policy, lineage, asked, sent, cursor, problems)


def govern(draft: Draft) -> None:
    """Make the edits that are in force, repair, hold the budget, and reserve."""
    if not draft.is_thread:
        _govern_history(draft)
    elif draft.advisor and (draft.edits.offer or not draft.cursor.advisor_removed):
        _decide_on_advisor(draft, draft.advisor)
    if draft.claim.reservation is None and not draft.policy.counts_tokens:
        # The governor has no say in this request's advisor, if it has one.
        check_budget(draft.policy.limits, None, traits_of(draft.request), draft.request)
        with _current_accounts(draft) as size:
            estimate = estimate_request(draft.request, draft.advisor, 0, size)
            draft.accounts.reserve(draft.claim, estimate)


def _govern_history(draft: Draft) -> None:
    policy, is_removed_by_host = draft.policy, draft.cursor.advisor_removed
    whole = _put_back_advice(draft)
    if draft.edits.inserted:
        _put_back_insertions(draft)
    if draft.problems is None:
        draft.problems, draft.cursor = policy.examine(draft.request)
    policy.refuse_unless_repairing(draft.problems)
    if policy.repair:
        if (repaired := draft.edits.repaired(draft.request)) is not draft.request:
            draft.apply(request.finished(*draft.editing, repaired))
        draft.repair()
        is_pause = draft.edits.has_paused and not blocks.token_of(draft.request)
        if is_pause and request.has_refused_prefill(draft.request, draft.cursor, is_pause=True):
            draft.apply(request.end_turn(*draft.editing))
    if not (tool := blocks.advisor_in(draft.request.get("tools"))):
        draft.note(offer=Offer(tables.OFF, Action.DROP))
    elif not is_removed_by_host:
        _hold_budget(draft, tool)
    if blocks.token_of(draft.asked) and not blocks.token_of(draft.request):
        draft.problems = None  # What only the token allowed, such as a prefill, needs a repair.
    draft.repair()
    if draft.edits.drop_block:
        draft.request = with_drop_block(draft.request)
    draft.advisor = blocks.advisor_in(draft.request.get("tools"))
    _leave_out_void_thinking(draft, whole)


def _with_advisor(asked: Request, policy: Policy) -> Request:
    """Add the host's advisor, if it can advise here."""
    tools, advisor = asked.get("tools") or [], policy.advisor
    if not isinstance(tools, list | tuple):
        return asked
    if any(blocks.field(tool, "description") == prompts.ADVISOR_TOOL for tool in tools):
        raise ConfigError(NO_CLIENT_SIDE)
    if advisor and policy.adds_to(asked):
        others = [tool for tool in tools if not blocks.is_advisor_tool(tool)]
        asked = {**asked, "tools": [*others, advisor.to_tool()]}
    return Cursor().with_betas(asked)


def _put_back_advice(draft: Draft) -> Rounds:
    """Put back the advisor's blocks that the host dropped, and return the history with them."""
    lineage = draft.lineage
    if blocks.advisor_in(draft.request.get("tools")) and _may_lack_advice(draft, lineage):
        with lineage.records.store.reading():
            messages = restored(draft.asked, lineage)
        if messages != draft.request["messages"]:
            draft.request, whole = {**draft.request, "messages": messages}, Rounds(messages)
            draft.begun, draft.problems = whole[-1].content, None
            draft.note(restores=True)
            return whole
    return lineage.rounds


def _may_lack_advice(draft: Draft, lineage: Lineage) -> bool:
    """Whether any advice may be missing. To find out takes a reading of the whole history."""
    record, shown = lineage.record, lineage.shown
    due = len(record.dropped.blocks) if record and record.dropped else 0
    lacks_last = shown is not None and sum(map(blocks.is_advisor_block, shown.content)) < due
    lacks_all = lineage.inherited.branch.advisor_calls > 0 and not draft.cursor.has_advisor_blocks
    return lacks_last or lacks_all or draft.edits.restores


def _put_back_insertions(draft: Draft) -> None:
    """Put back the governor's own messages that still have a place."""
    lineage, asked, edits = draft.lineage, draft.request, draft.edits
    terms = Terms(None, draft.policy.budget, traits_of(asked), edits.changes_refused)
    takes_changes = terms.appends and blocks.advisor_in(asked.get("tools"))
    placed = (each for each in edits.inserted if each.depth >= lineage.shift + lineage.start)
    kept = tuple(each for each in placed if takes_changes or each.message["role"] == "user")
    draft.note(inserted=kept)
    messages = with_insertions(asked["messages"], kept, lineage.shift)
    cursor = Cursor().see(*(each.message for each in kept))
    draft.request = cursor.with_betas({**asked, "messages": messages})
    # A system message repairs nothing, and a repair reads the request again in any case.
    if not draft.problems or any(each.message["role"] == "user" for each in kept):
        draft.problems = None


def _hold_budget(draft: Draft, tool: Block) -> None:
    """Decide on the advisor, and carry that out."""
    is_new = draft.edits.offer is None
    action, terms = _decide_on_advisor(draft, tool)
    if draft.edits.max_uses != tool.get("max_uses"):
        draft.request = request.with_max_uses(draft.request, draft.edits.max_uses)
    is_offered, is_declared = action is Action.OFFER, action in (Action.OFFER, Action.REMOVE)
    if not is_declared or is_offered == draft.cursor.advisor_removed:
        wanted = {blocks.ADVISOR: blocks.advisor_in(draft.request["tools"]) if is_offered else None}
        edit = request.switch_tools(*draft.editing, wanted, appends=is_declared)
        if is_new and action is Action.REMOVE and (places := _earlier_places(draft, terms)):
            _insert(draft, edit.appended[0], places)
        else:
            draft.apply(edit)
    if action is Action.DROP:
        limits = Limits.of(draft.request, platform_of(draft.request, draft.policy.platform))
        draft.apply(request.fit(*draft.editing, limits, keeps_advice=False))
    draft.request = request.fit_params(draft.request, draft.cursor)


def _decide_on_advisor(draft: Draft, tool: Block) -> tuple[Action, Terms]:
    """Decide and note what to do about the advisor, ending any turn that cannot go on."""
    budget, executor = draft.policy.limits, traits_of(draft.request)
    advisor = _advisor(tool["model"], tool.get("max_uses"))
    check_budget(budget, advisor, executor, draft.request)
    draft.advisor_model = advisor.model
    terms = Terms(advisor, budget, executor, draft.edits.changes_refused)
    last = draft.edits.offer or Offer(tables.ON, Action.OFFER, budget.max_uses(advisor))
    while (decided := _decide(draft, terms, last, tool)).action is Action.END_TURN:
        draft.apply(request.end_turn(*draft.editing))
        draft.repair()
    if decided.state is tables.OFF and last.state is not tables.OFF:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    is_offered = decided.action is Action.OFFER
    max_uses = decided.max_uses if is_offered else draft.edits.max_uses or budget.max_uses(advisor)
    draft.note(offer=decided, max_uses=max_uses)
    return decided.action, terms


def _decide(draft: Draft, terms: Terms, last: Offer, tool: Block) -> Offer:
    """Decide, and reserve what the request may bring, in one step. For `KEEP`, this is `last`."""
    cursor, has_paused = draft.cursor, draft.edits.has_paused or blocks.token_of(draft.request)
    is_paused = cursor.ends_in_pause or (cursor.ends_in_prefill and has_paused)
    is_declared = last.action in (Action.OFFER, Action.REMOVE)
    declared = {"max_uses": last.max_uses or draft.edits.max_uses} if is_declared else None
    stage: tables.Stage = "paused" if is_paused else "open"
    turn = Turn(stage, cursor, declared, terms.executor.binds, draft.edits.offer is not None)
    with _current_accounts(draft) as size:
        decided = offer.decide(last.state, terms, turn, _left(draft))
        if decided.action is Action.KEEP:
            decided = evolve(last, state=decided.state)
        has_lapsed = decided.action is Action.REMOVE and not cursor.advisor_removed
        if has_lapsed or (decided.action, decided.max_uses) != (last.action, last.max_uses):
            _allow_a_change(draft)
        if decided.action is not Action.END_TURN and not draft.policy.counts_tokens:
            is_offered = decided.action is Action.OFFER
            calls = exchange.calls_allowed(decided.max_uses, cursor) if is_offered else 0
            draft.accounts.reserve(draft.claim, estimate_request(draft.request, tool, calls, size))
    return decided


@contextmanager
def _current_accounts(draft: Draft) -> Iterator[int]:
    """Make the accounts current, and keep others out. Gives the request's size, if that counts."""
    accounts = draft.claim.accounts
    is_priced = draft.policy.limits.limits_cost or any(account.store for account in accounts)
    size = draft.size() if is_priced else draft.lineage.inherited.context_tokens
    with draft.claim.current(), LOCK:
        yield size


def _left(draft: Draft) -> int | None:
    """Count the consultations that may still start. Unknown spend leaves none."""
    policy = draft.policy
    is_unknown = draft.lineage.inherited.is_unknown and not (policy.scopes or draft.lineage.name)
    if is_unknown and policy.budget.is_limited:
        policy.warn_once(_UNKNOWN_SPEND)
        return 0
    return draft.accounts.left(reserved=True)


def _allow_a_change(draft: Draft) -> None:
    """Let the request change, or raise: some are good only while they are like the one before."""
    if draft.is_thread:
        raise ReplayNeeded("the budget needs a change to the thread's advisor")
    if blocks.field(draft.request, "resumption", "token"):
        raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
    # Only the credit for the refused attempt is lost.
    draft.request = blocks.without(draft.request, "fallback_credit_token")


def _insert(draft: Draft, message: Message, places: list[int]) -> None:
    """Put a message before the replies at these indexes, in this request and in later ones."""
    inserted = [Insertion(draft.lineage.shift + place, 0, message) for place in places]
    draft.note(inserted=(*draft.edits.inserted, *inserted))
    messages = with_insertions(draft.request["messages"], inserted, draft.lineage.shift)
    draft.request = {**draft.request, "messages": messages}
    draft.cursor.see(message)


def _earlier_places(draft: Draft, terms: Terms) -> list[int]:
    """Find where an earlier process put the removal, since later thinking is signed over it.

    That is where the budget ran out, and again after each compaction.
    """
    limit, cursor, is_removed = terms.budget.max_calls, Cursor(), False
    left, places = None if limit is None else limit - draft.cursor.advice, list[int]()
    for index, shown in enumerate(Rounds(draft.request["messages"])):
        cursor.see(*shown.question)
        is_place = cursor.role in ("user", "system") and not (is_removed or cursor.open_calls)
        if is_place and not offer.is_affordable(terms, left, cursor.used):
            places, is_removed = [*places, index], True
        cursor.see(*shown.reply)
        for block in shown.content:
            places = [] if blocks.is_advisor_call(block) else places
            is_removed = is_removed and bool(places) and block["type"] != "compaction"
    return places if is_removed else []


def shape_of(content: Sequence[Block]) -> bytes:
    """Return a digest that changes if a reply's blocks are merged, dropped or rewritten."""
    kept = (block for block in content if block["type"] not in blocks.THINKING)
    return digest(*(f"{block['type']} {len(block.get('text') or '')}" for block in kept))


def _leave_out_void_thinking(draft: Draft, restored: Rounds) -> None:
    """Leave out the thinking that the host's own edits have voided in its `restored` history.

    Hosts trim histories, put the time in the system prompt and merge text blocks. Reading the whole
    history would cost too much, so this compares how the request begins, and its last reply, with
    what was seen before. An edit in between is found by the API, and repaired then.
    """
    lineage, record, binds = draft.lineage, draft.lineage.record, traits_of(draft.request).binds
    frame = _frame(draft) if binds else None
    if record and not blocks.drops_invalid_thinking(draft.request):
        reply = restored[record.depth - lineage.shift].content
        # On any model, what stands between a reply's thinking blocks must stay as it was.
        is_signed = binds or sum(block["type"] in blocks.THINKING for block in reply) > 1
        is_reshaped = is_signed and record.shape and record.shape != shape_of(reply)
        if is_reshaped or (frame and draft.edits.frame not in (None, frame)):
            draft.void_all_thinking()
    draft.note(frame=frame or draft.edits.frame)
    # A reply that is continued by a token must go back as it came.
    end = len(restored) - bool(blocks.token_of(draft.request))
    earlier = range(min(draft.edits.thinking_from - lineage.shift, end))
    if void := request.signatures_in(b for at in earlier for b in restored[at].content):
        after = draft.request | {"messages": edits.leave_out_ids(draft.request["messages"], void)}
        draft.request = cleanup.finish(draft.request, after, bound=False)


def _frame(draft: Draft) -> bytes:
    """Return a digest of how the request begins: its tools, system prompt and first message."""
    head = [each for each in cleanup.signed_head(draft.request) if not each.get("defer_loading")]
    opening = [b.get("text") or b["type"] for b in blocks.blocks_of(draft.asked["messages"][0])]
    return digest(canonical(head), str(draft.lineage.shift), *opening)
