"""The simulator behind HTTP, for real SDK clients."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import httpx2

from .fake_api import FakeAPIError
from .server_view import Json

if TYPE_CHECKING:
    from .fake_api import FakeAPI


class _EventStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, events: Iterator[Json]) -> None:
        self._events = events

    def __iter__(self) -> Iterator[bytes]:
        try:
            for event in self._events:
                yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
        except ConnectionError as error:
            raise httpx2.ReadError(str(error)) from None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk


def transport_for(api: "FakeAPI") -> httpx2.MockTransport:
    def answer(http_request: httpx2.Request) -> httpx2.Response:
        path = http_request.url.path
        if not path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
            raise FakeAPIError(404, f"The simulator has no endpoint {path}.")
        try:
            request = {**json.loads(http_request.content)}
        except (ValueError, TypeError, RecursionError):
            raise FakeAPIError(400, "The request body is not a JSON object.") from None
        request["betas"] = http_request.headers.get("anthropic-beta", "").replace(",", " ").split()
        if path.endswith("count_tokens"):
            return httpx2.Response(200, json=api.count_tokens(**request))
        request["extra_headers"] = {
            "anthropic-version": http_request.headers.get("anthropic-version")
        }
        if not request.get("stream"):
            return httpx2.Response(200, json=api.create(**request))
        stream = _EventStream(api.stream(**request))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, stream=stream)

    def handle(http_request: httpx2.Request) -> httpx2.Response:
        try:
            return answer(http_request)
        except FakeAPIError as error:
            headers = {"retry-after-ms": "1"}
            return httpx2.Response(error.status_code, json=error.body, headers=headers)
        except ConnectionError as error:
            raise httpx2.ReadError(str(error)) from None

    return httpx2.MockTransport(handle)
