"""Watching one HTTP attempt go by, and charging it to its scope exactly once."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any

import httpx2
from anthropic import APIResponse, AsyncAPIResponse

from ..errors import ProtocolError
from ..governor.memory import Memories, Thread
from ..governor.outgoing import Outgoing
from ..machine.events import Consultation, Listener, announce, follow, log
from ..rules.cures import Failure
from ..spend.ledger import Ledger
from ..spend.scope import LOCK
from ..wire import blocks
from ..wire.blocks import is_advice
from ..wire.responses import CUT_OFF, Response, read_response
from ..wire.stream import Stream, is_ignored, read_event


class Attempt:
    def __init__(
        self,
        out: Outgoing,
        request: blocks.Request,
        memories: Memories,
        total: Ledger,
        listener: Listener | None,
    ) -> None:
        """`request` is the framework's own, before it was governed."""
        self.out, self._request, self._memories = out, request, memories
        self._ledgers, self._listener = [*(spend.ledger for spend in out.charged), total], listener
        self._open_calls = out.cursor.advisor_calls
        self.failure: Failure | None = None
        self._stream = Stream()
        self._pieces: list[bytes] = []
        self._reserved: int | None = out.allowance
        for spend in out.charged:
            spend.reserved += out.allowance

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self.end()

    def watch(self, response: APIResponse[Any] | AsyncAPIResponse[Any], *, is_events: bool) -> None:
        source = response.http_response
        if not source.is_success:
            if source.status_code == 400:
                self.failure = Failure(400, source.text)
            self.end(billed=False)
        elif source.is_stream_consumed:
            self.take(source.content, is_events=is_events)
            self.end()
        else:
            # The tee gives decoded bytes, which these two headers would misdescribe.
            stale = ("content-encoding", "content-length")
            response.http_response = httpx2.Response(
                source.status_code,
                headers=[pair for pair in source.headers.multi_items() if pair[0] not in stale],
                stream=Tee(source, self, is_events=is_events),
                request=source.request,
                extensions=source.extensions,
            )

    def take(self, chunk: bytes, *, is_events: bool) -> None:
        self._pieces.append(chunk)
        if is_events and b"\n" in chunk:
            *lines, rest = b"".join(self._pieces).split(b"\n")
            self._pieces = [rest]
            for line in lines:
                if line.startswith(b"data:"):
                    # What is wrong with a stream is for the SDK to report.
                    with suppress(ProtocolError, ValueError, RecursionError):
                        self._feed(json.loads(line[5:]))

    def _feed(self, event: Any) -> None:
        stream = self._stream
        if stream.add_piece(event) or is_ignored(event):
            return
        before = len(stream.content)
        stream.add(read_event(event))
        announce(follow(stream.content[before:], self._open_calls), self._listener)
        if event["type"] == "message_stop":
            self._settle(stream.so_far(self._model, whole=True), whole=True)

    @property
    def _model(self) -> str:
        return str(self.out.request.get("model"))

    def end(self, *, billed: bool = True) -> None:
        """The body is over, whole or not."""
        if self._reserved is None:
            return
        if self._stream.message is not None:
            self._settle(self._stream.so_far(self._model, whole=False), whole=False)
            return
        try:
            response = read_response(json.loads(b"".join(self._pieces)), self._model, streamed=True)
        except (ProtocolError, ValueError, RecursionError):
            if self._pieces:
                log.warning("A response could not be read, so its cost is not known.")
            self._settle(None, whole=not billed)
        else:
            announce(follow(response.content, self._open_calls), self._listener)
            self._settle(response, whole=True)

    def _settle(self, response: Response | None, *, whole: bool) -> None:
        out = self.out
        with LOCK:
            if self._reserved is None:
                return
            for spend in out.charged:
                spend.reserved -= self._reserved
            self._reserved = None
            for ledger in self._ledgers:
                if response:
                    ledger.record(response, out.advisor)
                if not whole:
                    ledger.add_unconfirmed(len(self._open_calls), out.advisor)
            if response:
                self._remember(response, whole=whole)
        goes_on = whole and (not response or response.stop_reason in ("pause_turn", "tool_use"))
        ended = () if goes_on else self._open_calls
        announce([Consultation(call_id, "abandoned") for call_id in ended], self._listener)

    def _remember(self, response: Response, *, whole: bool) -> None:
        out, content = self.out, response.content
        for spend in out.charged:
            spend.advice_ids |= {block["tool_use_id"] for block in content if is_advice(block)}
        if whole and out.unedited:
            out.memory.hidden.keep(out.unedited, content)
        if response.stop_reason in CUT_OFF:
            out.memory.left_out |= {block["id"] for block in content if block["type"] == "tool_use"}
        out.memory.thread = None
        if whole and response.id and out.request.get("thread"):
            out.cursor.see({"role": "assistant", "content": content})
            betas = [beta for beta in out.request["betas"] if beta in blocks.BETAS]
            out.memory.thread = Thread(response.id, out.cursor, out.advisor, betas)
            if out.cursor.advisor_removed and any(map(blocks.is_advisor_call, content)):
                out.memory.thread, out.memory.distrust = None, True
        self._memories.keep(out.memory, self._request, content)


class Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes each chunk on as it comes, once the attempt has seen it."""

    def __init__(self, source: httpx2.Response, attempt: Attempt, *, is_events: bool) -> None:
        self._source, self._attempt, self._is_events = source, attempt, is_events

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._source.iter_bytes():
                self._attempt.take(chunk, is_events=self._is_events)
                yield chunk
        finally:
            self._attempt.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._source.aiter_bytes():
                self._attempt.take(chunk, is_events=self._is_events)
                yield chunk
        finally:
            self._attempt.end()

    def close(self) -> None:
        self._attempt.end()
        self._source.close()

    async def aclose(self) -> None:
        self._attempt.end()
        await self._source.aclose()

    def __del__(self) -> None:
        self._attempt.end()
