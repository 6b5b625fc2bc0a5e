"""From the host's request to the one that is sent."""

from .. import prompts
from ..errors import BudgetError, ConfigError
from ..history import trimming, voiding
from ..history.cursor import Cursor
from ..machine import tables
from ..machine.offer import Action, Offer, Terms
from ..machine.request import edit_between, end_turn, has_refused_prefill
from ..rules.catalog import Problem, Tag, tagged
from ..spend import estimates
from ..spend.account import Claim
from ..spend.ledger import Ledger
from ..wire import blocks, models
from ..wire.blocks import Request, advisor_in, is_advisor_block, is_advisor_tool
from .lineage import Lineage, Retry, trace
from .offering import hold_budget
from .outgoing import Outgoing, Policy
from .records import Records
from .recurring import with_insertions
from .restoring import restored
from .rounds import Rounds
from .thinking import leave_out_void_thinking

NO_CLIENT_SIDE = (
    "Only a Conversation runs a client-side advisor. The middleware, the adapters and the proxy "
    "cannot, nor can they count its requests. Send those with `run`, or a plain client."
)


def identify(
    asked: Request, policy: Policy, claim: Claim, records: Records, retry: Retry | None
) -> tuple[Outgoing, list[Problem]]:
    """Check a request and find its conversation. The result is still unedited."""
    request = _with_advisor(asked, policy)
    problems, cursor = policy.examine(request)
    asked["messages"] = request["messages"]
    if policy.limits.is_limited and advisor_in(cursor.inline_tools.values()):
        raise BudgetError("The advisor is defined inside the history. Declare it in tools instead.")
    rounds, tool = Rounds(request["messages"]), advisor_in(request.get("tools"))
    is_incomplete = cursor.has_compaction or any(p.rule in tagged(Tag.CUT) for p in problems)

    def price(calls: int) -> Ledger:
        size = trimming.rough_size(request["messages"]) if policy.limits.limits_cost else 0
        return estimates.of_history(tool, calls, size)

    with records.shelf.opened():
        if policy.host_drops and tool and not advisor_in(asked.get("tools")):
            records.learn(drops=True)
        lineage = trace(records, rounds, policy.name, learns=not policy.state)
        lineage.sender = str(
            [*(scope.key for scope in policy.scopes), blocks.field(asked, "metadata", "user_id")]
        )
        lineage.take_up_retry(retry)
        lineage.adopt(cursor.advice, price, is_incomplete=is_incomplete)
    edits, begun = lineage.standing.edits, rounds[-1].content
    return Outgoing(policy, claim, lineage, asked, request, cursor, edits, begun), problems


def govern(out: Outgoing, problems: list[Problem]) -> None:
    """Make the edits that are in force, repair, and hold the budget."""
    policy, is_removed_by_host = out.policy, out.cursor.advisor_removed
    whole = _with_dropped_blocks(out)
    has_insertions = _with_insertions(out)
    # A system message mends nothing, and a repair reads the request again in any case.
    is_still_broken = problems and all(i.message["role"] == "system" for i in out.edits.inserted)
    if (has_insertions and not is_still_broken) or whole is not out.lineage.rounds:
        problems, out.cursor = policy.examine(out.request)
    policy.refuse_unless_repairing(problems)
    if policy.repair:
        before, cursor, bound = out.editing
        if (repaired := out.edits.cured(before)) is not before:
            repaired = voiding.finish(before, repaired, bound=bound, cursor=cursor)
            out.apply(edit_between(before, repaired, cursor))
        out.repair(problems)
        is_pause = out.edits.has_paused and not blocks.token_of(out.request)
        if is_pause and has_refused_prefill(out.request, out.cursor, is_pause=True):
            out.apply(end_turn(*out.editing))
    out.advisor = advisor_in(out.request.get("tools"))
    if not out.advisor:
        out.note(offer=Offer(tables.OFF, Action.DROP))
    elif not is_removed_by_host:
        hold_budget(out, out.advisor)
    if blocks.token_of(out.asked) and not blocks.token_of(out.request):
        out.is_checked = False  # What only the token allowed, such as a prefill, needs a repair.
    out.repair()
    if out.edits.drop_block:
        out.request = out.dropping_blocks(out.request)
    leave_out_void_thinking(out, whole)


def _with_advisor(request: Request, policy: Policy) -> Request:
    """Add the host's advisor, if it can advise here."""
    tools, advisor = request.get("tools") or [], policy.advisor
    if not isinstance(tools, list | tuple):
        return request
    if any(blocks.field(tool, "description") == prompts.ADVISOR_TOOL for tool in tools):
        raise ConfigError(NO_CLIENT_SIDE)
    if advisor and policy.adds_to(request):
        others = [tool for tool in tools if not is_advisor_tool(tool)]
        request = {**request, "tools": [*others, advisor.to_tool()]}
    return Cursor().with_betas(request)


def _with_dropped_blocks(out: Outgoing) -> Rounds:
    """Put back the advisor's blocks that the host dropped, and return the history with them."""
    lineage = out.lineage
    if advisor_in(out.request.get("tools")) and _may_lack_blocks(out, lineage):
        with lineage.records.shelf.reading():
            messages = restored(out.asked, lineage)
        if messages != out.request["messages"]:
            out.request, whole = {**out.request, "messages": messages}, Rounds(messages)
            out.begun = whole[-1].content
            out.note(restores=True)
            return whole
    return lineage.rounds


def _with_insertions(out: Outgoing) -> bool:
    """Put back the governor's own messages that still have a place, and say if there are any."""
    if not out.edits.inserted:
        return False
    lineage, request = out.lineage, out.request
    terms = Terms(None, out.policy.budget, models.traits_of(request), out.edits.distrust)
    takes_switches = terms.appends and advisor_in(request.get("tools"))
    kept = (each for each in out.edits.inserted if each.depth >= lineage.shift + lineage.start)
    out.note(inserted=tuple(i for i in kept if takes_switches or i.message["role"] == "user"))
    messages = with_insertions(request["messages"], out.edits.inserted, lineage.shift)
    cursor = Cursor().see(*(each.message for each in out.edits.inserted))
    out.request = cursor.with_betas({**request, "messages": messages})
    return True


def _may_lack_blocks(out: Outgoing, lineage: Lineage) -> bool:
    """Restoring reads the whole history, which a host that keeps the blocks is spared."""
    record, shown = lineage.record, lineage.shown
    due = len(record.dropped.blocks) if record and record.dropped else 0
    lacks_last = shown is not None and sum(map(is_advisor_block, shown.content)) < due
    has_lost_all = lineage.standing.branch.advisor_calls > 0 and not out.cursor.has_advisor_blocks
    return lacks_last or out.edits.restores or has_lost_all
