"""Showing an HTTP response to the governor as it goes by, without holding any of it back."""

from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any

import httpx2
from anthropic import APIResponse, AsyncAPIResponse

from ..governor.attempt import Attempt


def watch(attempt: Attempt, response: APIResponse[Any] | AsyncAPIResponse[Any]) -> None:
    source = response.http_response
    if source.is_stream_consumed:
        attempt.feed_bytes(source.content)
        attempt.end_of_bytes()
        return
    # The tee gives decoded bytes, which these two headers would misdescribe.
    stale = ("content-encoding", "content-length")
    response.http_response = httpx2.Response(
        source.status_code,
        headers=[pair for pair in source.headers.multi_items() if pair[0] not in stale],
        stream=_Tee(source, attempt),
        request=source.request,
        extensions=source.extensions,
    )


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes each chunk on as it comes, once the attempt has seen it."""

    def __init__(self, source: httpx2.Response, attempt: Attempt) -> None:
        self._source, self._attempt = source, attempt

    @property
    def elapsed(self) -> timedelta:
        """A response asks its stream for this."""
        return self._source.elapsed

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._source.iter_bytes():
                self._attempt.feed_bytes(chunk)
                yield chunk
        finally:
            self._attempt.end_of_bytes()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._source.aiter_bytes():
                self._attempt.feed_bytes(chunk)
                await self._attempt.asave()
                yield chunk
        finally:
            self._attempt.end_of_bytes()
            await self._attempt.asave()

    def close(self) -> None:
        self._source.close()
        self._attempt.end_of_bytes()

    async def aclose(self) -> None:
        self._attempt.end_of_bytes()
        try:
            await self._source.aclose()
        finally:
            await self._attempt.asave()

    def __del__(self) -> None:
        if not self._attempt.is_over:
            self._attempt.end_of_bytes()
            self._attempt._save_later()
