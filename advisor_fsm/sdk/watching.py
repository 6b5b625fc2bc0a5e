"""Showing an HTTP response to the governor as it goes by, without holding any of it back."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import httpx2
from anthropic import APIResponse, AsyncAPIResponse

from ..governor.attempt import Attempt


def watch(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> None:
    source = response.http_response
    tee = _Tee(source, attempt)
    if source.is_stream_consumed:
        tee.take(source.content)
        tee.end()
        return
    # The tee gives decoded bytes, which these two headers would misdescribe.
    stale = ("content-encoding", "content-length")
    response.http_response = httpx2.Response(
        source.status_code,
        headers=[pair for pair in source.headers.multi_items() if pair[0] not in stale],
        stream=tee,
        request=source.request,
        extensions=source.extensions,
    )


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes each chunk on as it comes, once the attempt has seen it."""

    def __init__(self, source: httpx2.Response, attempt: Attempt) -> None:
        self._source, self._attempt, self._pieces = source, attempt, list[bytes]()

    @property
    def elapsed(self) -> timedelta:
        """A response asks its stream for this."""
        return self._source.elapsed

    def take(self, chunk: bytes) -> None:
        self._pieces.append(chunk)
        if self._attempt.request.get("stream") and b"\n" in chunk:
            *lines, rest = b"".join(self._pieces).split(b"\n")
            self._pieces = [rest]
            for line in lines:
                if line.startswith(b"data:"):
                    self._attempt.feed(_parsed(line[5:]))

    def end(self) -> None:
        if not self._attempt.is_over and (body := b"".join(self._pieces).strip()).startswith(b"{"):
            self._attempt.receive(_parsed(body))
        self._attempt.fail()

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._source.iter_bytes():
                self.take(chunk)
                yield chunk
        finally:
            self.end()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._source.aiter_bytes():
                self.take(chunk)
                await self._attempt.asave()
                yield chunk
        finally:
            self.end()
            await self._attempt.asave()

    def close(self) -> None:
        self.end()
        self._source.close()

    async def aclose(self) -> None:
        self.end()
        await self._attempt.asave()
        await self._source.aclose()

    def __del__(self) -> None:
        if not self._attempt.is_over:
            self.end()
            self._attempt.save_later()


def _parsed(data: bytes) -> Any:
    """What is wrong with a response is for the SDK to report."""
    with suppress(ValueError, RecursionError):
        return json.loads(data)
