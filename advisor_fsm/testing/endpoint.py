"""The simulator's side of HTTP, for the mock transport and the server alike."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from .errors import FakeAPIError
from .server_view import Json, asks_the_advisor, count_advice

if TYPE_CHECKING:
    from .fake_api import FakeAPI

Piece = bytes | float
"""Bytes to send, or seconds to wait."""


class Answer(NamedTuple):
    """An HTTP response, with a body that is produced as it is sent."""

    status: int
    headers: dict[str, str]
    pieces: Iterator[Piece]
    """The body. Iterating raises `ConnectionError` where the connection is to break."""


def answer(api: "FakeAPI", path: str, headers: Mapping[str, str], body: bytes) -> Answer:
    """Answer one HTTP request. Raises `ConnectionError` if the script breaks the connection.

    Header names are looked up in lower case.
    """
    try:
        request = _parse_request(path, headers, body)
        if path.endswith("count_tokens"):
            return _json_answer(api.count_tokens(**request))
        request["extra_headers"] = {"anthropic-version": headers.get("anthropic-version")}
        if request.get("stream"):
            pieces = _stream(api, api.stream(**request), from_advisor=asks_the_advisor(request))
            return Answer(200, {"content-type": "text/event-stream"}, pieces)
        response = api.create(**request)
    except FakeAPIError as error:
        return refusal(error)
    consultations = count_advice(response["content"]) + asks_the_advisor(request)
    return _json_answer(response, api.wait * consultations)


def refusal(error: FakeAPIError) -> Answer:
    """Return the HTTP response for an error. It asks an SDK to retry at once, if at all."""
    headers = {"content-type": "application/json", "retry-after-ms": "1"}
    return Answer(error.status_code, headers, iter([json.dumps(error.body).encode()]))


def _parse_request(path: str, headers: Mapping[str, str], body: bytes) -> Json:
    """Return the JSON body with the beta header as `betas`, or raise `FakeAPIError`."""
    if not path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
        raise FakeAPIError(404, f"The simulator has no endpoint {path}.")
    try:
        request = {**json.loads(body)}
    except (ValueError, TypeError, RecursionError):
        raise FakeAPIError(400, "The request body is not a JSON object.") from None
    return request | {"betas": headers.get("anthropic-beta", "").replace(",", " ").split()}


def _json_answer(data: Json, wait: float = 0) -> Answer:
    """Return a 200 response whose body comes after `wait` seconds."""
    pieces: list[Piece] = [float(wait), json.dumps(data).encode()]
    return Answer(200, {"content-type": "application/json"}, iter(filter(None, pieces)))


def _stream(api: "FakeAPI", events: Iterator[Json], *, from_advisor: bool) -> Iterator[Piece]:
    """Yield the encoded events, with the waits and pings that come before each piece of advice.

    `from_advisor` says that the whole response is advice, as for a client-side advisor.
    """
    for event in events:
        block = event.get("content_block")
        if block and (count_advice([block]) or (from_advisor and event["index"] == 0)):
            left = float(api.wait)
            while left > api.ping_every:
                yield from (float(api.ping_every), _encoded({"type": "ping"}))
                left -= api.ping_every
            if left:
                yield left
        yield _encoded(event)


def _encoded(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
