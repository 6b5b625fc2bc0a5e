"""The simulator on loopback HTTP, for an agent in any process or language."""

import gzip
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import TYPE_CHECKING

from .endpoint import Answer, answer, refusal
from .errors import FakeAPIError

if TYPE_CHECKING:
    from .fake_api import FakeAPI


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
