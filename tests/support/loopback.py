"""Servers on loopback, for tests whose clients run in other processes."""

import multiprocessing
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from support.postgres import free_port

processes = multiprocessing.get_context("forkserver")
"""Each starts from a server that has only imported these, and so knows no conversation."""
processes.set_forkserver_preload(
    [
        *("anthropic.resources.beta", "sqlalchemy", "genai_prices", "support.helpers"),
        *("advisor_fsm.integrations.pydantic_ai", "advisor_fsm.integrations.langchain"),
    ]
)


class _Server(ThreadingHTTPServer):
    request_queue_size = 32


@contextmanager
def serving(answer):
    """`answer` takes an `httpx2.Request` and gives a `Response`. Yields the base URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url, headers = f"http://upstream{self.path}", self.headers.items()
            response = answer(httpx2.Request(self.command, url, headers=headers, content=body))
            with suppress(OSError):
                self.send_response(response.status_code)
                for header in response.headers.multi_items():
                    self.send_header(*header)
                self.end_headers()
                for chunk in response.stream:
                    self.wfile.write(chunk)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def proxying(upstream, *arguments, log=subprocess.DEVNULL):
    """Runs `advisor-fsm proxy`. Yields its base URL."""
    port = free_port()
    command = [sys.executable, "-m", "advisor_fsm", "proxy", "--upstream", upstream, *arguments]
    with subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as proxy:
        try:
            while proxy.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            proxy.terminate()
