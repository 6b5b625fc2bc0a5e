"""The simulator's side of HTTP, and its server on loopback for an agent in any process."""

import gzip
import json
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import TYPE_CHECKING, NamedTuple

from .view import FakeAPIError, Json, asks_the_advisor, count_advice

if TYPE_CHECKING:
    from .api import FakeAPI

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


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    api: "FakeAPI"


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request from the simulator, and then closes the connection."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: _Server

    def do_POST(self) -> None:
        # A connection that stayed open would outlive this simulator, and miss the port's next one.
        self.close_connection = True
        with suppress(OSError):  # The client has gone, or the script breaks the connection.
            status, headers, pieces = self._answer()
            self.send_response(status)
            headers |= {"transfer-encoding": "chunked", "connection": "close"}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "HEAD":
                return
            for piece in pieces:
                if isinstance(piece, bytes):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                else:
                    time.sleep(piece)
            self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST

    def _answer(self) -> Answer:
        """Return the simulator's answer, or a 400 for an unreadable body or a failing script."""
        try:
            body = self._body()
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile):
            return refusal(FakeAPIError(400, "The request body cannot be read."))
        headers = {name.lower(): ",".join(self.headers.get_all(name, ())) for name in self.headers}
        try:
            return answer(self.server.api, self.path.partition("?")[0], headers, body)
        except ConnectionError:
            raise
        except BaseException as error:
            return refusal(FakeAPIError(400, f"The simulator's script raised {error!r}."))

    def _body(self) -> bytes:
        """Read the request's body, which may be chunked or compressed with gzip."""
        chunks = [self.rfile.read(max(0, int(self.headers.get("content-length", 0))))]
        if self.headers.get("transfer-encoding", "").lower() == "chunked":
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
        body = b"".join(chunks)
        return gzip.decompress(body) if self.headers.get("content-encoding") == "gzip" else body

    def log_message(self, *_: object) -> None:
        """Log nothing, because a request's path may hold a key."""


@contextmanager
def serving(api: "FakeAPI", port: int) -> Iterator[str]:
    """Serve `api` on 127.0.0.1 from a background thread, and yield its URL."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.api, url = api, f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        api.url = url
        try:
            yield url
        finally:
            api.url = None
            server.shutdown()
