"""What became of each consultation, for UIs and logs."""

import logging
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, partial
from typing import Literal

from attrs import frozen

from ..spend import Usage
from ..spend.ledger import ZERO
from ..wire import Block, Tokens, stored
from ..wire.blocks import field, is_advice, is_advisor_block, is_advisor_call, is_declined
from .tables import Transition

log = logging.getLogger("advisor_fsm")
warn_once = cache(partial(log.warning, "%s"))

_TRANSIENT = logging.INFO, "Treat it as transient."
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
        return self.error_code and _REACTIONS.get(self.error_code, _TRANSIENT)[1]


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
            level, reaction = _REACTIONS.get(event.error_code, _TRANSIENT)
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
