"""One request that the governor has let through, until it has been charged exactly once."""

from contextlib import suppress
from typing import Any

from ..errors import ProtocolError
from ..machine.events import announce, log
from ..machine.exchange import Exchange, settle
from ..machine.failure import Verdict, diagnose
from ..spend.scope import LOCK
from ..wire.blocks import Request, all_blocks, drops_invalid_thinking, is_advice, mark_of
from ..wire.responses import CUT_OFF, PAUSES, Response, read_response
from ..wire.stream import is_ignored, read_event
from .memory import Thread
from .outgoing import Outgoing, ReplayNeeded


class Attempt:
    """Send `request`, and report what came of it: `receive`, `feed` or `fail`."""

    def __init__(self, out: Outgoing, asked: Request) -> None:
        self.out, self.request, self._asked, self.is_over = out, out.request, asked, False
        self._exchange = Exchange(str(out.request.get("model")), out.advisor, out.cursor)

    def receive(self, response: Any) -> None:
        """Take a whole response. What is wrong with one is for the host to report."""
        try:
            self._settle(read_response(response, self._exchange.model, streamed=True), lost=False)
        except ProtocolError:
            log.warning("A response could not be read, so its cost is not known.")
            self.fail()

    def feed(self, event: Any) -> None:
        """Take one stream event. `message_stop` ends the attempt."""
        exchange = self._exchange
        if exchange.stream.add_piece(event) or is_ignored(event):
            return
        with suppress(ProtocolError):
            announce(exchange.add(read_event(event)), self.out.policy.listener)
            if event["type"] == "message_stop":
                self._settle(exchange.stream.so_far(exchange.model, whole=True), lost=False)

    def fail(self, error: Any = None) -> bool:
        """End an attempt that brought no whole response. True if one more would be cured."""
        if self.is_over:
            return False
        out, exchange = self.out, self._exchange
        began = exchange.stream.has_begun
        verdict = diagnose(error, self.request, distrust=out.edits.distrust, began=began)
        self._settle(exchange.stream.so_far(exchange.model, whole=False), lost=verdict.lost)
        return out.policy.repair and self._learn(verdict)

    def _learn(self, verdict: Verdict) -> bool:
        """Remember a cure, since the host's later requests will need it as well."""
        out, rule = self.out, verdict.cure
        if out.is_thread and verdict.is_history_fault:
            raise ReplayNeeded("the thread's history needs a repair")
        if not rule:
            return False
        before, after = _marks(self.request), _marks(rule.mend(self.request))
        out.edits = edits = out.memory.edits  # What this request added to them never took effect.
        may_drop_blocks = out.can_drop_blocks and not drops_invalid_thinking(self.request)
        if rule.name == "bound-thinking" and may_drop_blocks:
            out.note(drop_block=True)
        elif verdict.distrusts or (before == after and not verdict.ends_pause):
            out.note(distrust=edits.distrust or verdict.distrusts, cures=edits.cures | {rule})
        else:
            out.note(left_out=edits.left_out | (before - after))
        out.cure = rule if verdict.ends_pause else None
        out.memory.edits = out.edits
        log.warning("Retrying after a 400: %s", rule.repaired)
        return True

    def _settle(self, response: Response | None, *, lost: bool) -> None:
        out = self.out
        context = out.memory.spend.ledger.context_tokens
        settlement = settle(self._exchange, response, context, lost=lost)
        advice = {b["tool_use_id"] for b in (response.content if response else ()) if is_advice(b)}
        with LOCK:
            if self.is_over:
                return
            self.is_over = True
            out.policy.total.add(settlement.spent)
            for spend in out.charged:
                spend.reserved -= out.reserved
                spend.ledger.add(settlement.spent)
                spend.advice_ids |= advice
            if settlement.removal_was_ignored:
                out.note(distrust=True)
            if response:
                self._remember(response, whole=not (lost or settlement.removal_was_ignored))
        announce(settlement.events, out.policy.listener)

    def _remember(self, response: Response, *, whole: bool) -> None:
        out, memory, content = self.out, self.out.memory, response.content
        if response.stop_reason and out.is_added:
            memory.hidden.keep(out.unedited, content)
        if response.stop_reason in CUT_OFF:
            cut = {block["id"] for block in content if block["type"] == "tool_use"}
            out.note(left_out=out.edits.left_out | cut)
        if response.stop_reason:
            out.note(has_paused=response.stop_reason in PAUSES)
            memory.edits = out.edits
        memory.thread = None
        if whole and response.id and self.request.get("thread"):
            out.cursor.see({"role": "assistant", "content": content})
            memory.thread = Thread(response.id, out.cursor, out.advisor)
        out.policy.memories.keep(memory, self._asked, content)


def _marks(request: Request) -> set[str]:
    return {mark for mark in map(mark_of, all_blocks(request["messages"])) if mark}
