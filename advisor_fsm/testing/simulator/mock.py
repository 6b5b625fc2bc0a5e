"""The simulator as a transport for real SDK clients, with no socket."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio
import httpx2

from .http import Piece, answer

if TYPE_CHECKING:
    from .api import FakeAPI


class _Body(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A response body for sync and async clients, which sleeps where the simulator says to wait."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        with _as_read_error():
            for piece in self._pieces:
                if isinstance(piece, bytes):
                    yield piece
                else:
                    time.sleep(piece)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_read_error():
            for piece in self._pieces:
                if isinstance(piece, bytes):
                    yield piece
                else:
                    await anyio.sleep(piece)


@contextmanager
def _as_read_error() -> Iterator[None]:
    """Turn a simulated `ConnectionError` into the error that a real broken connection gives."""
    try:
        yield
    except ConnectionError as error:
        raise httpx2.ReadError(str(error)) from None


def transport_for(api: "FakeAPI") -> httpx2.MockTransport:
    """Return a transport that answers each request from `api`."""

    def handle(request: httpx2.Request) -> httpx2.Response:
        with _as_read_error():
            status, headers, body = answer(api, request.url.path, request.headers, request.content)
        if headers["content-type"] == "text/event-stream" or api.wait:
            return httpx2.Response(status, headers=headers, stream=_Body(body))
        return httpx2.Response(status, headers=headers, content=b"".join(_Body(body)))

    return httpx2.MockTransport(handle)
