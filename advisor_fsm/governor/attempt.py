"""One request that the governor has let through, until it has been charged exactly once."""

import json
from contextlib import suppress
from functools import partial
from typing import Any, Self
from uuid import uuid4

from attrs import evolve

from ..errors import ProtocolError, ReplayNeeded
from ..machine import request
from ..machine.events import announce, log, tell
from ..machine.exchange import Exchange, settle
from ..machine.failure import MAX_STEPS, Verdict, diagnose
from ..signals import uninterrupted
from ..spend.account import LOCK
from ..spend.ledger import NOTHING, Ledger, Usage
from ..wire import blocks
from ..wire.blocks import advisor_in, field, without
from ..wire.responses import Response, read_response
from ..wire.stream import is_ignored, read_event
from . import thinking
from .lineage import Retry
from .outgoing import Outgoing
from .records import Record
from .replies import Reply
from .state import State, new_id


class Attempt:
    """One request that `Governor.start` has let through. Report what came of it, once.

    Attributes:
        request: The keywords to send. `betas`, if it has any, belong in the header anthropic-beta.
        is_over: Whether it has been charged. Further reports are then ignored.

    In a `with` or `async with`, an exception is reported as its failure, and is not raised if
    another attempt follows.
    """

    def __init__(self, out: Outgoing, total: Ledger, number: int) -> None:
        self._number, self._goes_on = number, False
        self.request = out.request if out.request["betas"] else blocks.without(out.request, "betas")
        self.is_over, self._out, self._total, self._is_async = False, out, total, False
        self._spent: Ledger | None = None
        self._record: Record | None = None
        self._retry: Retry | None = None
        """Once it is over, what another attempt at the same request goes on from."""
        self._may_not_show = False
        """Whether the host's next request may hold no trace of it."""
        self._unread: list[bytes] = []
        self._state: tuple[object, dict[str, Any]] = None, {}
        tool = out.advisor or advisor_in(out.asked.get("tools"))
        model = out.advisor_model or field(tool, "model")
        self._exchange = Exchange(out.request, out.advisor, out.cursor, model)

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
        stage, data = self._state
        if stage != (self.is_over, self._record):
            state = self._out.policy.state or State(data.get("id") or new_id(uuid4()), NOTHING)
            record, retry = (
                self._record,
                self._retry[1] if self._retry and self._may_not_show else None,
            )
            state = state.after(self._out.lineage, record, retry)
            self._state = (self.is_over, record), evolve(state, ledger=self._ledger()).to_dict()
        return self._state[1]

    def _ledger(self) -> Ledger:
        with LOCK:
            held = None if self.is_over else self._out.claim.reservation
            return self._out.lineage.standing.account.ledger.plus(
                held.as_spent() if held else NOTHING
            )

    def receive(self, response: Any) -> None:
        """Take the whole `response`, as a dict or an SDK message. One that is malformed is lost."""
        try:
            self._settle(read_response(response, self._exchange.model), lost=False)
        except ProtocolError as error:
            log.warning("A response is not whole, so its cost is estimated. %s", error)
            self.fail(error)

    def feed(self, event: Any) -> None:
        """Take one `event`, as a dict or an SDK object. `message_stop` ends the attempt."""
        exchange = self._exchange
        if self.is_over or exchange.stream.add_piece(event) or is_ignored(event):
            return
        with suppress(ProtocolError):
            announce(exchange.add(event := read_event(event)), self._out.policy.listener)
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
        out, stream = self._out, self._exchange.stream
        verdict = diagnose(error, self.request, distrust=out.edits.distrust, began=stream.has_begun)
        if not verdict.lost:
            # What this request added to the edits never took effect.
            out.edits = out.lineage.standing.edits
        may_repair = out.policy.repair and not out.is_thread and self._number < MAX_STEPS
        self._goes_on = may_repair and self._learn(verdict)
        self._settle(self._exchange.so_far(error), lost=verdict.lost)
        if out.policy.repair and out.is_thread and verdict.is_history_fault:
            raise ReplayNeeded("the thread's history needs a repair")
        return self._goes_on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, *_: object) -> bool:
        return error is not None and self.fail(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> bool:
        try:
            return self.__exit__(kind, error)
        finally:
            await self.asave()

    def cancel(self) -> None:
        """End an attempt that was never sent."""
        self._out.edits = self._out.lineage.standing.edits
        self._settle(None, lost=False)

    async def asave(self) -> None:
        """After `astart`, write the settlement to any store. This never raises."""
        await self._out.claim.asave()

    def _save_later(self) -> None:
        """For where nothing can be awaited. The store writes it with its next work."""
        self._out.claim.save(later=True)

    def _learn(self, verdict: Verdict) -> bool:
        """Note the repair, which later requests need as well. Returns whether it is a new one."""
        out, edits, rule = self._out, self._out.edits, verdict.cure
        if not rule:
            return False
        edit = request.repair(*out.editing, rule)
        if rule.name != "bound-thinking":
            out.remember(edit)
            changes_params = without(edit.request, "messages") != without(out.request, "messages")
            if verdict.distrusts or changes_params or not (edit.left_out or edit.appended):
                out.note(distrust=edits.distrust or verdict.distrusts, cures=edits.cures | {rule})
        elif out.can_drop_blocks and not blocks.drops_invalid_thinking(out.request):
            out.note(drop_block=True)
        else:
            thinking.void_all_thinking(out)
        if out.edits != edits:  # Otherwise the same request would only be refused again.
            log.warning("Retrying after a 400: %s", rule.repaired)
        return out.edits != edits

    @uninterrupted
    def _settle(self, response: Response | None, *, lost: bool) -> None:
        out = self._out
        before, shelf = out.lineage.standing, out.lineage.records.shelf
        spent, events, ended, was_ignored = settle(self._exchange, response, out.size, lost=lost)
        out.note(distrust=out.edits.distrust or was_ignored)
        kept = Reply(out, response) if response and (response.content or not lost) else None
        learnt: dict[str, Any] = {"context_tokens": spent.context_tokens or before.context_tokens}
        if kept and not lost:
            learnt["turn"] = kept.turn
        counts_all = out.policy.budget.max_total_cost is not None and spent != NOTHING
        counted = spent if counts_all else spent.of_the_advisor()
        branch = before.branch if counted is NOTHING else before.branch.plus(counted)
        after = evolve(before, branch=branch, edits=out.edits, **learnt)
        is_news = out.lineage.is_retry or counted is not NOTHING or out.edits != before.edits
        may_not_show = lost or not kept or kept.will_not_show
        may_be_retried = is_news and may_not_show

        def remember(key: int) -> None:
            with shelf.opened():
                if may_be_retried:
                    out.lineage.leave_for_retry((key, after))
                if kept:
                    retry = key if may_be_retried else None
                    is_intact = not (lost or was_ignored)
                    self._record = kept.remember(after, retry, is_intact=is_intact)

        with LOCK:
            if self.is_over:
                return
            self.is_over, key = True, shelf.new_id()
            self._retry, self._spent = (key, after), spent
            self._may_not_show = may_not_show
            self._total.add(spent)
            out.claim.settle(spent, partial(remember, key) if kept or may_be_retried else None)
        if not self._is_async:
            out.claim.save()
        announce(events, out.policy.listener)
        if out.policy.on_usage and (response or lost):
            tell(out.policy.on_usage, spent.summary(), list(ended))


def _parsed(data: bytes) -> Any:
    """What is wrong with a response is for the host to report."""
    with suppress(ValueError, RecursionError):
        return json.loads(data)
