"""One request and what comes back of it: its consultations, its spend, and any failure."""

import logging
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import attrs
from attrs import Factory, define, evolve, frozen

from ..errors import ProtocolError
from ..history import Cursor, Messages, search
from ..history.cuts import rough_size
from ..rules import Refusal, Rule, Tag, repair
from ..spend import Estimate, Ledger, Usage, budget, ledger
from ..spend.ledger import ZERO
from ..wire import Block, Request, Response, Stream, Tokens, blocks, stored, values
from ..wire.blocks import field, is_advice, is_advisor_block, is_advisor_call, is_declined
from ..wire.responses import CUT_OFF, DISCARDED, PAUSES
from .tables import Transition

log = logging.getLogger("advisor_fsm")
warn_once = cache(partial(log.warning, "%s"))

_USUAL_REACTION = logging.INFO, "Treat it as transient."
_REACTIONS = {
    "max_uses_exceeded": (logging.DEBUG, "Expected: the turn's max_uses or the budget is used up."),
    "switched_off": (logging.DEBUG, "Expected: the client-side advisor is switched off."),
    "too_many_requests": (logging.WARNING, "The advisor's rate limit. Alert if it repeats."),
    "overloaded": (logging.WARNING, "Retry the turn if quality matters."),
    "prompt_too_long": (logging.WARNING, "Shrink the history, or use a larger advisor window."),
    "execution_time_exceeded": (logging.WARNING, "Set max_tokens on the advisor."),
    "model_not_found": (logging.ERROR, "Fix the advisor's model id."),
    "invalid_request": (logging.ERROR, "The API refuses the client-side advisor's request."),
}


@stored("id status advice encrypted error_code model tokens cost")
@frozen
class Consultation:
    """One consultation of the advisor, as of one moment.

    Attributes:
        id: The id of the advisor's call.
        status: "started", and then how it ended. "declined" means that the advisor refused, and
            "abandoned" that no result will come.
        advice: The advice, unless it is encrypted.
        encrypted: Whether only the server can read the advice.
        error_code: The API's code, if it failed.
        model: The advisor's model.
        tokens, cost: What it used, and that in US dollars. They are None until the response's usage
            has come, which is after a stream's events and never if it breaks off.
    """

    id: str
    status: Literal["started", "advised", "cut", "declined", "failed", "abandoned"]
    advice: str | None = None
    encrypted: bool = False
    error_code: str | None = None
    model: str | None = None
    tokens: Tokens | None = None
    cost: Decimal | None = None

    @property
    def cut(self) -> bool:
        """Whether the advice stopped at the advisor's `max_tokens`."""
        return self.status == "cut"

    @property
    def reaction(self) -> str | None:
        """The sensible reaction to the error, if there was one."""
        return self.error_code and _REACTIONS.get(self.error_code, _USUAL_REACTION)[1]


Event = Transition | Consultation
Listener = Callable[[Event], object]
UsageListener = Callable[[Usage, list[Consultation]], object]


def failed(call_id: str, code: str, model: str | None) -> Consultation:
    return Consultation(call_id, "failed", error_code=code, model=model, tokens=Tokens(), cost=ZERO)


def _consultation(block: Block, model: str | None) -> Consultation:
    """Read what the advisor's call, or its result, says of the consultation."""
    if is_advisor_call(block):
        return Consultation(block["id"], "started", model=model)
    call_id, content = block["tool_use_id"], block.get("content")
    if not is_advice(block):
        return failed(call_id, str(field(content, "error_code")), model)
    if is_declined(block):
        return Consultation(call_id, "declined", model=model)
    advice = text if isinstance(text := field(content, "text"), str) else None
    is_cut = field(content, "stop_reason") == "max_tokens"
    is_encrypted = field(content, "type") == "advisor_redacted_result"
    return Consultation(call_id, "cut" if is_cut else "advised", advice, is_encrypted, model=model)


def consultations_in(blocks: Iterable[Block], model: str | None) -> list[Consultation]:
    return [_consultation(block, model) for block in filter(is_advisor_block, blocks)]


def ended(consultations: Iterable[Consultation]) -> list[Consultation]:
    return [each for each in consultations if each.status != "started"]


def abandoned(call_ids: Iterable[str], model: str | None) -> list[Consultation]:
    return [Consultation(call_id, "abandoned", model=model) for call_id in call_ids]


def announce(events: Iterable[Event | str], listener: Listener | None) -> None:
    """Log the events, never with their content, and tell the listener. Text is only logged."""
    for event in events:
        if isinstance(event, str):
            log.info("%s", event)
            continue
        if isinstance(event, Transition):
            log.debug("%s: %s -> %s", event.move, event.source, event.dest)
        elif event.error_code:
            level, reaction = _REACTIONS.get(event.error_code, _USUAL_REACTION)
            log.log(level, "Consultation %r failed: %r. %s", event.id, event.error_code, reaction)
        else:
            level = logging.DEBUG if event.status in ("started", "advised") else logging.INFO
            log.log(level, "Consultation %r: %s", event.id, event.status)
        if listener:
            tell(listener, event)


def tell(listener: Callable[..., object], *news: object) -> None:
    try:
        listener(*news)
    except Exception:
        # The move has happened, so it must not look refused to its caller.
        log.exception("The listener raised an exception.")


MAX_STEPS, MAX_PAUSES = 50, 10
"""The most requests that a driver sends by itself for one answer, and the most pauses in a row."""
_TIMEOUTS = (408, 504, 524)
_TRANSIENT: dict[Any, int | None] = {
    "rate_limit_error": 429,
    "api_error": 500,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_LASTING = {"permission_error": 403, "not_found_error": 404, "request_too_large": 413}
"""The status of each type of error, since a bare body has none, and a stream's is 200."""
_CODES: dict[int | None, str] = {
    **dict.fromkeys((400, 401, 422), "invalid_request"),
    **dict.fromkeys((403, 404), "model_not_found"),
    **dict.fromkeys(_TIMEOUTS, "execution_time_exceeded"),
    **dict.fromkeys((503, 529), "overloaded"),
    413: "prompt_too_long",
    429: "too_many_requests",
}
_NEVER_CONNECTED = {"ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol"}
_NEVER_CONNECTED |= {"ConnectionRefusedError", "gaierror"}
_NOT_SENT = {"TypeError", "ValueError", "UnicodeEncodeError", "AnthropicError"}
_NOT_SENT |= {"ConfigError", "BudgetError", "StoreError", "RepairError"}
"""What the SDK or the middleware raises before sending. A subclass may come from a response."""


@define(eq=False)
class Exchange:
    """A request in flight, and its stream so far."""

    request: Request = attrs.field(repr=False)
    """Only its parameters are read. They may hold credentials."""
    advisor: Block | None
    """The advisor's entry in the request's `tools`."""
    cursor: Cursor
    """At the end of the request's history."""
    advisor_model: str | None
    """The conversation's advisor, even where this request goes without it."""
    calls: search.OpenCalls = Factory(lambda self: self.cursor.open_calls.copy(), takes_self=True)
    stream: Stream = Factory(Stream)
    consults: str | None = None
    """If this is a client-side advisor's request, the id of the call that it answers."""
    copy = values.copy_fields

    @property
    def model(self) -> str:
        return str(self.request.get("model"))

    def reservation(self, size: int) -> Estimate:
        """Estimate all that the request may bring, given its `size` in tokens."""
        if self.consults:
            return budget.estimate_calls(self.request, self.advisor, 1, size)
        is_offered = self.advisor and not self.cursor.advisor_removed
        calls = calls_allowed(field(self.advisor, "max_uses"), self.cursor) if is_offered else 0
        return budget.estimate_request(self.request, self.advisor, calls, size)

    def so_far(self, error: object = None) -> Response | None:
        """Return what arrived of a response that failed with this `error`, if anything did."""
        shown = error._response if isinstance(error, ProtocolError) else None
        return shown or self.stream.so_far(self.model, whole=False)

    def calls_after(self, event: Block) -> search.OpenCalls:
        """Return the calls that a stream event would leave open. Raises if it is out of order."""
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
            ids = [withdrawn["id"]] if blocks.is_advisor_call(withdrawn) else []
            return abandoned(ids, self.advisor_model)
        for block in content[shown:]:
            self.calls.see(block)
        return consultations_in(content[shown:], self.advisor_model)


def calls_allowed(max_uses: int | None, cursor: Cursor) -> int:
    """Count the consultations that a request which offers the advisor may run.

    With no `max_uses` nothing says how many, so it is those that it carries, or else one.
    """
    return max(max_uses - cursor.used, 0) if max_uses else len(cursor.open_calls.advisor_ids) or 1


def request_size(request: Request, messages: Messages, known: int) -> int:
    """Estimate a request's tokens, on the high side. `known` is the last context size, or 0."""
    end = blocks.after_last(messages, "assistant", len(messages)) if known else 0
    # The head may have changed since, so it is counted again.
    head = {name: request.get(name) for name in ("system", "tools")}
    return known + rough_size([head, *messages[blocks.reply_start(messages, end) :]])


class Settlement(NamedTuple):
    spent: Ledger
    events: Sequence[Consultation] = ()
    """Those that the stream has not shown already."""
    ended: Sequence[Consultation] = ()
    """Each consultation whose result came, with its cost."""
    removal_was_ignored: bool = False


def settle(
    exchange: Exchange, response: Response | None, size: Callable[[], int], *, lost: bool = False
) -> Settlement:
    """Work out what an exchange spent.

    `response` is all that arrived, and has a stop reason only if it is whole. `lost` means that the
    server may have done more than that. `size` gives the `request_size`, which is seldom needed.
    """
    if lost and (exchange.consults or not (response or exchange.stream.has_begun)):
        # Unknown means spent.
        return Settlement(exchange.reservation(size()).as_spent())
    if exchange.consults and response:
        # From here on, it is counted and priced as if the server had run it.
        call = {"type": "server_tool_use", "id": exchange.consults, "name": blocks.ADVISOR}
        response = _as_the_servers_advice(response, exchange.consults)
        exchange = evolve(exchange, calls=search.OpenCalls().after([call]), stream=Stream())
    spent, content, model = Ledger(), response.content if response else (), exchange.advisor_model
    if response:
        spent.record(response, model)
    is_reported = not response or (bool(response.entries) and not spent.unpriced_calls)
    if is_reported and not (lost or exchange.calls or any(map(blocks.is_advisor_block, content))):
        return Settlement(_or_reserved(spent, exchange, size))
    unseen = content[len(exchange.stream.content) :]
    still_open = exchange.calls.after(unseen).advisor_ids
    if lost or not is_reported:
        context = spent.context_tokens or size()
        spent.add(_unreported(exchange, response, spent.unpriced_calls, context, lost))
    if not response or not response.stop_reason:
        # The calls that the request carried will be sent again.
        still_open = [each for each in still_open if each not in exchange.cursor.open_calls]
    elif response.stop_reason in (*PAUSES, "tool_use"):
        still_open = []
    is_removed = bool(exchange.advisor) and exchange.cursor.advisor_removed
    shown = priced(consultations_in(content, model), response) if response else []
    seen = len(shown) - sum(map(blocks.is_advisor_block, unseen))
    events = [*shown[seen:], *abandoned(still_open, model)]
    was_ignored = is_removed and any(map(blocks.is_advisor_call, content))
    return Settlement(_or_reserved(spent, exchange, size), events, ended(shown), was_ignored)


def _as_the_servers_advice(response: Response, call_id: str) -> Response:
    """Rewrite a client-side advisor's response as the result that the server would have given."""
    stop = response.stop_reason
    text = "".join(block["text"] for block in response.content if block["type"] == "text")
    reason = "refusal" if stop in DISCARDED else "max_tokens" if stop in CUT_OFF else "end_turn"
    content = {"type": "advisor_result", "text": text, "stop_reason": reason}
    is_free = stop == "refusal" and not response.billed_anyway
    entries = [
        ("advisor_message", model, Tokens() if is_free and not tokens.output else tokens)
        for _, model, tokens in response.entries[-1:]
    ]
    result = {"type": blocks.ADVISOR_RESULT, "tool_use_id": call_id, "content": content}
    return evolve(response, content=[result], stop_reason="end_turn", entries=entries)


def _unreported(
    exchange: Exchange, response: Response | None, advice: int, context: int, lost: bool
) -> Ledger:
    """Estimate what a response shows and its usage lacks, and the calls that it left running.

    `advice` is how many of its consultations have no price, and `context` the size that they read.
    """
    entries, content = (response.entries, response.content) if response else ([], ())
    unseen = content[len(exchange.stream.content) :]
    running = len(exchange.calls.after(unseen).advisor_ids) if lost else 0
    calls = budget.estimate_calls(exchange.request, exchange.advisor, advice + running, context)
    spent = calls._replace(calls=running).as_spent()
    # A stream reports its first reading at its start, and all else with its stop reason.
    is_reported = entries and (not lost or field(exchange.stream.message, "stop_reason"))
    if exchange.consults or is_reported:
        return spent
    written = sum(_written(block) for block in [*content, *exchange.stream.pieces()])
    unreported = max(0, written - sum(tokens.output for *_, tokens in entries))
    readings = [Tokens(output=unreported), *[Tokens(context)] * (advice + (not entries))]
    return spent.plus(budget.estimate_executor(exchange.request, readings).as_spent())


def _written(block: Block) -> int:
    """Estimate the tokens that the executor wrote for a block."""
    return rough_size([block[name] for name in ("text", "thinking", "input") if block.get(name)])


def _or_reserved(spent: Ledger, exchange: Exchange, size: Callable[[], int]) -> Ledger:
    """Count a response from a model with no price as the most that its request could cost."""
    if spent.cost is None:
        spent.budgeted_total += exchange.reservation(size()).total_cost
    return spent


def priced(consultations: list[Consultation], response: Response) -> list[Consultation]:
    """Give each piece of advice its entry in the usage. Earlier ones are of a discarded output."""
    entries = [entry for entry in response.entries if entry[0] == "advisor_message"]
    advised = [at for at, c in enumerate(consultations) if c.status not in ("started", "failed")]
    if len(entries) >= len(advised):
        for at, (_, model, tokens) in zip(advised[::-1], entries[::-1], strict=False):
            cost = ledger.billed(model, tokens, response.usage, advising=True)
            consultations[at] = evolve(consultations[at], model=model, tokens=tokens, cost=cost)
    return consultations


class Verdict(NamedTuple):
    lost: bool
    """Whether the server may have worked on the request, and billed it."""
    is_history_fault: bool = False
    rule: Rule | None = None
    """The rule whose repair would let the request through."""
    refuses_changes: bool = False
    """Whether the repair is to switch tools off by leaving them out, from now on."""


def diagnose(exchange: Exchange, error: Any, request: Request, changes_refused: bool) -> Verdict:
    """Say what an `error` means for a `request`. It is an exception, an error body or a message."""
    began = exchange.stream.has_begun
    refusal = Refusal.of(error)
    rule = None if began else refusal.rule_behind(request)
    is_history_fault = any(rule.repaired for rule in refusal.rules_named())
    if began or (rule is None and may_have_run(error)):
        return Verdict(lost=True)
    if rule is None or (Tag.SWITCHING in rule.tags and changes_refused):
        return Verdict(False, is_history_fault)
    return Verdict(False, True, rule, Tag.SWITCHING in rule.tags)


def was_not_sent(error: Any) -> bool:
    return type(error).__name__ in _NOT_SENT


def advisor_error_code(error: Any) -> str:
    """Name a client-side advisor's failure as the server's advisor tool would have."""
    refusal = Refusal.of(error)
    if refusal.status == 400 and "too long" in refusal.text:
        return "prompt_too_long"
    if any("Timeout" in name for name in repair.class_names(error)):
        return "execution_time_exceeded"
    kind = field(getattr(error, "body", error), "error", "type")
    return _CODES.get((_TRANSIENT | _LASTING).get(kind, refusal.status), "unavailable")


def is_transient(error: Any) -> bool:
    """Whether a stream that ended with this `error` event may work if it is sent again."""
    return field(getattr(error, "body", None), "error", "type") in (None, *_TRANSIENT)


def may_have_run(error: Any) -> bool:
    """Whether the server may have worked on the request. Only an error can rule that out."""
    refusal = Refusal.of(error)
    if refusal.status:
        return refusal.status < 400 or refusal.status in _TIMEOUTS
    is_400 = any(Tag.SWITCHING not in rule.tags for rule in refusal.rules_named())
    if is_400 or was_not_sent(error):
        return False
    causes: list[Any] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = getattr(error, "__cause__", None)
    return not any(_NEVER_CONNECTED & repair.class_names(cause) for cause in causes)
