"""From the host's request to the one that is sent: replay the edits, repair, hold the budget."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from attrs import evolve

from .. import prompts
from ..errors import BudgetError, ConfigError, ReplayNeeded
from ..history import cleanup, cuts, edits
from ..history.attachments import Limits
from ..history.cursor import Cursor
from ..machine import offer, request, tables
from ..machine.events import log
from ..machine.exchange import calls_allowed
from ..machine.offer import Action, Offer, Terms, Turn
from ..machine.request import edit_between, end_turn, has_refused_prefill
from ..rules.catalog import Problem, Tag, tagged
from ..spend.accounts import LOCK, Claim
from ..spend.budget import check_budget, estimate_history, estimate_request
from ..spend.ledger import Ledger
from ..wire import blocks, models
from ..wire.blocks import Block, Request
from ..wire.models import Advisor, platform_of, traits_of
from .draft import Draft, Policy
from .identify import Lineage, Retry, trace
from .records import Insertion, Records, with_insertions
from .restore import restored
from .rounds import Rounds, canonical, digest

NO_CLIENT_SIDE = (
    "Only a Conversation runs a client-side advisor. The middleware, the adapters and the proxy "
    "cannot, nor can they count its requests. Send those with `run`, or a plain client."
)


def identify(
    asked: Request, policy: Policy, claim: Claim, records: Records, retry: Retry | None
) -> tuple[Draft, list[Problem]]:
    """Check a request and find its conversation. The result is still unedited."""
    request = _with_advisor(asked, policy)
    problems, cursor = policy.examine(request)
    asked["messages"] = request["messages"]
    if policy.limits.is_limited and blocks.advisor_in(cursor.inline_tools.values()):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    rounds, tool = Rounds(request["messages"]), blocks.advisor_in(request.get("tools"))
    is_incomplete = cursor.has_compaction or any(p.rule in tagged(Tag.CUT) for p in problems)

    def price(calls: int) -> Ledger:
        size = cuts.rough_size(request["messages"]) if policy.limits.limits_cost else 0
        return estimate_history(tool, calls, size)

    with records.store.opened():
        if policy.host_drops and tool and not blocks.advisor_in(asked.get("tools")):
            records.learn(drops=True)
        lineage = trace(records, rounds, policy.name, learns=not policy.state)
        lineage.sender = str(
            [*(scope.key for scope in policy.scopes), blocks.field(asked, "metadata", "user_id")]
        )
        lineage.take_up_retry(retry)
        lineage.adopt(cursor.advice, price, is_incomplete=is_incomplete)
    edits, begun = lineage.inherited.edits, rounds[-1].content
    return Draft(policy, claim, lineage, asked, request, cursor, edits, begun), problems


def govern(draft: Draft, problems: list[Problem]) -> None:
    """Make the edits that are in force, repair, and hold the budget."""
    policy, is_removed_by_host = draft.policy, draft.cursor.advisor_removed
    whole = _with_dropped_blocks(draft)
    has_insertions = _with_insertions(draft)
    # A system message mends nothing, and a repair reads the request again in any case.
    is_still_broken = problems and all(i.message["role"] == "system" for i in draft.edits.inserted)
    if (has_insertions and not is_still_broken) or whole is not draft.lineage.rounds:
        problems, draft.cursor = policy.examine(draft.request)
    policy.refuse_unless_repairing(problems)
    if policy.repair:
        before, cursor, bound = draft.editing
        if (repaired := draft.edits.repaired(before)) is not before:
            repaired = cleanup.finish(before, repaired, bound=bound, cursor=cursor)
            draft.apply(edit_between(before, repaired, cursor))
        draft.repair(problems)
        is_pause = draft.edits.has_paused and not blocks.token_of(draft.request)
        if is_pause and has_refused_prefill(draft.request, draft.cursor, is_pause=True):
            draft.apply(end_turn(*draft.editing))
    draft.advisor = blocks.advisor_in(draft.request.get("tools"))
    if not draft.advisor:
        draft.note(offer=Offer(tables.OFF, Action.DROP))
    elif not is_removed_by_host:
        hold_budget(draft, draft.advisor)
    if blocks.token_of(draft.asked) and not blocks.token_of(draft.request):
        draft.is_checked = False  # What only the token allowed, such as a prefill, needs a repair.
    draft.repair()
    if draft.edits.drop_block:
        draft.request = draft.dropping_blocks(draft.request)
    leave_out_void_thinking(draft, whole)


def _with_advisor(request: Request, policy: Policy) -> Request:
    """Add the host's advisor, if it can advise here."""
    tools, advisor = request.get("tools") or [], policy.advisor
    if not isinstance(tools, list | tuple):
        return request
    if any(blocks.field(tool, "description") == prompts.ADVISOR_TOOL for tool in tools):
        raise ConfigError(NO_CLIENT_SIDE)
    if advisor and policy.adds_to(request):
        others = [tool for tool in tools if not blocks.is_advisor_tool(tool)]
        request = {**request, "tools": [*others, advisor.to_tool()]}
    return Cursor().with_betas(request)


def _with_dropped_blocks(draft: Draft) -> Rounds:
    """Put back the advisor's blocks that the host dropped, and return the history with them."""
    lineage = draft.lineage
    if blocks.advisor_in(draft.request.get("tools")) and _may_lack_blocks(draft, lineage):
        with lineage.records.store.reading():
            messages = restored(draft.asked, lineage)
        if messages != draft.request["messages"]:
            draft.request, whole = {**draft.request, "messages": messages}, Rounds(messages)
            draft.begun = whole[-1].content
            draft.note(restores=True)
            return whole
    return lineage.rounds


def _with_insertions(draft: Draft) -> bool:
    """Put back the governor's own messages that still have a place, and say if there are any."""
    if not draft.edits.inserted:
        return False
    lineage, request = draft.lineage, draft.request
    terms = Terms(None, draft.policy.budget, models.traits_of(request), draft.edits.changes_refused)
    takes_switches = terms.appends and blocks.advisor_in(request.get("tools"))
    kept = (each for each in draft.edits.inserted if each.depth >= lineage.shift + lineage.start)
    draft.note(inserted=tuple(i for i in kept if takes_switches or i.message["role"] == "user"))
    messages = with_insertions(request["messages"], draft.edits.inserted, lineage.shift)
    cursor = Cursor().see(*(each.message for each in draft.edits.inserted))
    draft.request = cursor.with_betas({**request, "messages": messages})
    return True


def _may_lack_blocks(draft: Draft, lineage: Lineage) -> bool:
    """Restoring reads the whole history, which a host that keeps the blocks is spared."""
    record, shown = lineage.record, lineage.shown
    due = len(record.dropped.blocks) if record and record.dropped else 0
    lacks_last = shown is not None and sum(map(blocks.is_advisor_block, shown.content)) < due
    has_lost_all = (
        lineage.inherited.branch.advisor_calls > 0 and not draft.cursor.has_advisor_blocks
    )
    return lacks_last or draft.edits.restores or has_lost_all


_advisor = lru_cache(Advisor)
"""Checking a definition again for each request would take longer than the decision."""
_UNKNOWN_SPEND = (
    "An unknown history may have lost consultations, so it gets no new one. "
    "Name each conversation with the header `advisor-conversation`, or use a Scope."
)


def hold_budget(draft: Draft, tool: Block) -> None:
    budget, executor = draft.policy.limits, traits_of(draft.request)
    advisor = _advisor(tool["model"], tool.get("max_uses"))
    check_budget(budget, advisor, executor, draft.request)
    draft.advisor_model = advisor.model
    terms = Terms(advisor, budget, executor, draft.edits.changes_refused)
    is_new = draft.edits.offer is None
    last = draft.edits.offer or Offer(tables.ON, Action.OFFER, budget.max_uses(advisor))
    while (decided := _decide(draft, terms, last, tool)).action is Action.END_TURN:
        draft.apply(request.end_turn(*draft.editing))
        draft.repair()
    if decided.state is tables.OFF and last.state is not tables.OFF:
        log.info("The budget allows no more consultations, so the advisor is switched off.")
    is_offered = decided.action is Action.OFFER
    max_uses = decided.max_uses if is_offered else draft.edits.max_uses or budget.max_uses(advisor)
    draft.note(offer=decided, max_uses=max_uses)
    if draft.is_thread:
        return
    if max_uses != tool.get("max_uses"):
        draft.request = request.with_max_uses(draft.request, max_uses)
    wanted = {blocks.ADVISOR: blocks.advisor_in(draft.request["tools"]) if is_offered else None}
    is_declared = decided.action in (Action.OFFER, Action.REMOVE)
    if not is_declared or is_offered == draft.cursor.advisor_removed:
        edit = request.switch_tools(*draft.editing, wanted, appends=is_declared)
        if is_new and decided.action is Action.REMOVE and (places := _earlier_places(draft, terms)):
            _insert(draft, edit.appended[0], places)
        else:
            draft.apply(edit)
        if decided.action is Action.DROP:
            limits = Limits.of(draft.request, platform_of(draft.request, draft.policy.platform))
            draft.apply(request.fit(*draft.editing, limits, keeps_advice=False))
    draft.request = request.fit_params(draft.request, draft.cursor)
    draft.advisor = blocks.advisor_in(draft.request.get("tools"))


def _decide(draft: Draft, terms: Terms, last: Offer, tool: Block) -> Offer:
    """Decide, and reserve what the request may bring, in one step. For `KEEP`, this is `last`."""
    cursor, token = draft.cursor, blocks.token_of(draft.request)
    is_paused = cursor.role == "assistant" and bool(
        cursor.resumes or draft.edits.has_paused or token
    )
    is_declared = last.action in (Action.OFFER, Action.REMOVE)
    declared = {"max_uses": last.max_uses or draft.edits.max_uses} if is_declared else None
    stage: tables.Stage = "paused" if is_paused else "open"
    turn = Turn(stage, cursor, declared, terms.executor.binds, draft.edits.offer is not None)
    with _numbers(draft) as size:
        decided = offer.decide(last.state, terms, turn, _left(draft))
        if decided.action is Action.KEEP:
            decided = evolve(last, state=decided.state)
        has_lapsed = decided.action is Action.REMOVE and not cursor.advisor_removed
        if has_lapsed or (decided.action, decided.max_uses) != (last.action, last.max_uses):
            _allow_a_change(draft)
        if decided.action is not Action.END_TURN:
            is_offered = decided.action is Action.OFFER
            _reserve(draft, tool, calls_allowed(decided.max_uses, cursor) * is_offered, size)
    return decided


def reserve(draft: Draft) -> None:
    """For a request whose advisor the governor has no say in, if it has one."""
    if draft.claim.reservation is None and not draft.policy.counts_tokens:
        check_budget(draft.policy.limits, None, traits_of(draft.request), draft.request)
        with _numbers(draft) as size:
            _reserve(draft, draft.advisor, 0, size)


@contextmanager
def _numbers(draft: Draft) -> Iterator[int]:
    """Make the accounts current, and keep others out. Gives the request's size, if that counts."""
    accounts = draft.claim.accounts
    is_priced = draft.policy.limits.limits_cost or any(account.store for account in accounts)
    size = draft.size() if is_priced else draft.lineage.inherited.context_tokens
    with draft.claim.current(), LOCK:
        yield size


def _reserve(draft: Draft, tool: Block | None, calls: int, size: int) -> None:
    if not draft.policy.counts_tokens:
        draft.accounts.reserve(draft.claim, estimate_request(draft.request, tool, calls, size))


def _left(draft: Draft) -> int | None:
    policy = draft.policy
    is_unknown = draft.lineage.inherited.is_unknown and not (policy.scopes or draft.lineage.name)
    if is_unknown and policy.budget.is_limited:
        policy.warn_once(_UNKNOWN_SPEND)
        return 0
    return draft.accounts.left(reserved=True)


def _allow_a_change(draft: Draft) -> None:
    """Some requests are good only while they are just like the one before."""
    if draft.is_thread:
        raise ReplayNeeded("the budget needs a change to the thread's advisor")
    if blocks.field(draft.request, "resumption", "token"):
        raise BudgetError("The budget is spent, and a resumed request cannot be changed.")
    # Only the credit for the refused attempt is lost.
    draft.request = blocks.without(draft.request, "fallback_credit_token")


def _insert(draft: Draft, message: blocks.Message, places: list[int]) -> None:
    """Put a message before the replies at these indexes, in this request and in later ones."""
    inserted = [Insertion(draft.lineage.shift + place, 0, message) for place in places]
    draft.note(inserted=(*draft.edits.inserted, *inserted))
    messages = with_insertions(draft.request["messages"], inserted, draft.lineage.shift)
    draft.request = {**draft.request, "messages": messages}
    draft.cursor.see(message)


def _earlier_places(draft: Draft, terms: Terms) -> list[int]:
    """Where an earlier process put the removal, since the thinking after it is signed over it.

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
    """A digest that changes if a reply's blocks are merged, dropped or rewritten."""
    kept = (block for block in content if block["type"] not in blocks.THINKING)
    return digest(*(f"{block['type']} {len(block.get('text') or '')}" for block in kept))


def void_all_thinking(draft: Draft) -> None:
    draft.note(thinking_from=draft.lineage.depth + bool(draft.begun))


def leave_out_void_thinking(draft: Draft, restored: Rounds) -> None:
    """`restored` is the host's history, with the blocks that it dropped."""
    lineage, record, binds = draft.lineage, draft.lineage.record, traits_of(draft.request).binds
    frame = _frame(draft) if binds else None
    if record and not blocks.drops_invalid_thinking(draft.request):
        reply = restored[record.depth - lineage.shift].content
        # On any model, what stands between a reply's thinking blocks must stay as it was.
        is_signed = binds or sum(block["type"] in blocks.THINKING for block in reply) > 1
        is_reshaped = is_signed and record.shape and record.shape != shape_of(reply)
        if is_reshaped or (frame and draft.edits.frame not in (None, frame)):
            void_all_thinking(draft)
    draft.note(frame=frame or draft.edits.frame)
    # A reply that is continued by a token must go back as it came.
    end = len(restored) - bool(blocks.token_of(draft.request))
    earlier = map(restored.__getitem__, range(min(draft.edits.thinking_from - lineage.shift, end)))
    if void := {
        str(blocks.server_id_of(b))
        for shown in earlier
        for b in shown.content
        if b["type"] in blocks.THINKING
    }:
        after = draft.request | {"messages": edits.leave_out_ids(draft.request["messages"], void)}
        draft.request = cleanup.finish(draft.request, after, bound=False)


def _frame(draft: Draft) -> bytes:
    head = [each for each in cleanup.signed_head(draft.request) if not each.get("defer_loading")]
    opening = [b.get("text") or b["type"] for b in blocks.blocks_of(draft.asked["messages"][0])]
    return digest(canonical(head), str(draft.lineage.shift), *opening)
