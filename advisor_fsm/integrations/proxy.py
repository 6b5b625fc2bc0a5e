"""The governor as an HTTP proxy, for any client in any language. It needs the extra `proxy`."""

import posixpath
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Unpack
from urllib.parse import quote

import anyio
import httpx2
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from ..errors import AdvisorError, BudgetError, ConfigError, InvalidInput, ReplayNeeded, StoreError
from ..governor import Attempt, Governor, Options
from ..machine import log
from ..machine.exchange import may_have_run
from ..rules import Refusal
from ..sdk import endpoints
from ..spend import Budget
from ..wire import Advisor, blocks, models, values

Pairs = list[tuple[bytes, bytes]]
Pool = httpx2.AsyncBaseTransport

_OF_ONE_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te"),
    *(b"trailer", b"transfer-encoding", b"upgrade", b"host", b"expect"),
}
_OURS = {name.encode() for name in endpoints.OURS}
_OF_THE_BODY = {b"content-length", b"content-encoding", b"accept-encoding"}
_SET_BY_THE_SERVER = {b"date", b"server"}
_TIMEOUTS = {"connect": 10, "write": 600, "read": None, "pool": None}
"""Seconds to wait for the upstream. For an answer, the client sets the limit by hanging up."""


class _TooLarge(Exception):
    """The body of a request is over the API's limit."""


def proxy_app(
    upstream: str,
    advisor: Advisor | None = None,
    budget: Budget | None = None,
    *,
    transport: httpx2.AsyncBaseTransport | None = None,
    **options: Unpack[Options],
) -> Starlette:
    """Make the ASGI app that `advisor-fsm proxy` serves.

    Args:
        upstream: The base URL of the API, which is all that it ever connects to.
        advisor, budget, **options: As for `Governor`.
        transport: Sends the requests. By default it is a pool of direct connections.

    Returns:
        The app.

    Raises:
        ConfigError: The URL is not a plain base URL, or as for `Governor`.
    """
    url = None
    with suppress(httpx2.InvalidURL, TypeError):
        url = httpx2.URL(upstream)
    if not url or url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query:
        raise ConfigError("The upstream must be an http or https URL, with no password or query.")
    # A transport, unlike a client, keeps no cookie, follows no redirect and reads no proxy setting.
    pool = transport or httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None))
    governor = Governor(advisor, budget, **options)

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _Passage(governor, pool, url, Request(scope, receive), send).run()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with pool:
            yield

    return Starlette(routes=[Mount("/", forward)], lifespan=lifespan)


class _Passage:
    """One request on its way to the upstream, and its answer on the way back."""

    def __init__(
        self, governor: Governor, pool: Pool, upstream: httpx2.URL, request: Request, send: Send
    ) -> None:
        self._governor, self._pool, self._upstream = governor, pool, upstream
        self._request, self._send = request, send
        self._headers = {name: ",".join(request.headers.getlist(name)) for name in request.headers}
        self._has_body, self._has_answered = anyio.Event(), False

    async def run(self) -> None:
        """Forward the request until it is answered or the client hangs up, and report failures."""
        async with anyio.create_task_group() as group:
            group.start_soon(self._cancel_on_hanging_up, group.cancel_scope)
            try:
                await self._forward()
            except ClientDisconnect:
                pass
            except (AdvisorError, _TooLarge, httpx2.HTTPError, httpx2.InvalidURL) as error:
                status, body = _as_the_api_would(error)
                log.warning("A request failed with %s, for %s.", status, type(error).__name__)
                # An answer that is left unfinished breaks the connection, as the upstream did.
                if not self._has_answered:
                    response = JSONResponse(body, status)
                    await response(self._request.scope, self._request.receive, self._send)
            group.cancel_scope.cancel()

    async def _cancel_on_hanging_up(self, scope: anyio.CancelScope) -> None:
        await self._has_body.wait()
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    async def _forward(self) -> None:
        """Govern a request that carries a history, and pass on any other."""
        request, governor = self._request, self._governor
        # However a path is spelt, a server may read it as one that spends.
        path = posixpath.normpath(request.scope["path"])
        if not endpoints.carries_a_history(request.method, path, governor._limits):
            return await self._pass_on(self._chunks())
        content = await self._whole_body()
        try:
            body = endpoints.read_body(content, self._headers, governor._limits)
        except BudgetError:
            raise InvalidInput("The body must be a JSON object, and not compressed.") from None
        if body is None:
            return await self._pass_on(content)
        options = endpoints.options_of(path, self._headers)
        options["caller"] = caller_of(self._headers)
        async for attempt in governor.attempts(body, **options):
            async with attempt:
                await self._make(attempt)
        return None

    async def _chunks(self) -> AsyncIterator[bytes]:
        async for chunk in self._request.stream():
            yield chunk
        self._has_body.set()

    async def _whole_body(self) -> bytes:
        """Read the request's body, and raise `_TooLarge` as soon as it is over the API's limit."""
        content, declared = bytearray(), self._headers.get("content-length", "")
        limit, _ = models.PLATFORM_LIMITS[self._governor._policy.platform or "anthropic"]
        if declared.isdecimal() and int(declared) > limit:
            raise _TooLarge
        async for chunk in self._chunks():
            content += chunk
            if len(content) > limit:
                raise _TooLarge
        return bytes(content)

    async def _pass_on(self, content: Any) -> None:
        """Send the request and its answer on, with their bodies as they are."""
        if not self._headers.keys() & {"content-length", "transfer-encoding"}:
            content = None
            self._has_body.set()
        async with self._sent(_passed_on(self._request.headers.raw, _OURS), content) as answer:
            await self._begin(answer, ())
            async for chunk in answer.stream:  # type: ignore[union-attr]
                await self._write(chunk)
            await self._write(b"", is_last=True)

    async def _make(self, attempt: Attempt) -> None:
        """Send an attempt's request, and pass on the answer unless another attempt follows."""
        headers = _passed_on(self._request.headers.raw, {*_OURS, *_OF_THE_BODY, b"anthropic-beta"})
        if betas := attempt.request.get("betas"):
            headers.append((b"anthropic-beta", ",".join(betas).encode("latin-1")))
        content = values.encode(blocks.without(attempt.request, "betas"))
        async with self._sent(headers, content) as answer:
            if not answer.is_success:
                await answer.aread()
                if attempt.fail(Refusal(answer.status_code, answer.text)):
                    return
            await self._begin(answer, _OF_THE_BODY)
            async for chunk in answer.aiter_bytes():
                attempt.feed_bytes(chunk)
                await attempt.asave()
                await self._write(chunk)
            attempt.end_of_bytes()
            await attempt.asave()
            await self._write(b"", is_last=True)

    @asynccontextmanager
    async def _sent(self, headers: Pairs, content: Any) -> AsyncIterator[httpx2.Response]:
        """Send a request to the same path of the upstream, and close its answer afterwards."""
        scope = self._request.scope
        path = scope["raw_path"].partition(b"?")[0].removeprefix(quote(scope["root_path"]).encode())
        if ".." in scope["path"].split("/") or not path.startswith(b"/"):
            raise httpx2.InvalidURL("A path must stay below the upstream's.")
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        url = self._upstream.copy_with(raw_path=self._upstream.raw_path.rstrip(b"/") + path + query)
        request = httpx2.Request(scope["method"], url, headers=headers, content=content)
        request.extensions["timeout"] = _TIMEOUTS
        answer = await self._pool.handle_async_request(request)
        try:
            yield answer
        finally:
            with anyio.CancelScope(shield=True):
                await answer.aclose()

    async def _begin(self, answer: httpx2.Response, stale: Iterable[bytes]) -> None:
        """Send the client the answer's status and headers, other than the `stale` ones."""
        headers = _passed_on(answer.headers.raw, {*stale, *_SET_BY_THE_SERVER})
        self._has_answered = True
        status = answer.status_code
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, chunk: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not is_last})


def caller_of(headers: endpoints.Headers) -> str | None:
    """Return a request's credentials, which tell callers apart. Only digests of them are kept."""
    names = (name for name in headers if name.encode("latin-1") not in _OF_ONE_HOP)
    found = (headers[name] for name in names if name.endswith(("api-key", "authorization")))
    return " ".join(sorted({value.removeprefix("Bearer ") for value in found})) or None


def _passed_on(headers: Pairs, also_without: set[bytes]) -> Pairs:
    """Return the headers without those that concern one connection, and without `also_without`."""
    pairs = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in pairs if name == b"connection").lower()
    unwanted = {*_OF_ONE_HOP, *also_without, *map(bytes.strip, listed.split(b","))}
    return [(name, value) for name, value in pairs if name not in unwanted]


def _as_the_api_would(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the status and body that report an error in the API's own format."""
    if isinstance(error, ReplayNeeded):
        return 404, endpoints.thread_not_found(error)
    if isinstance(error, _TooLarge):
        status, kind, message = 413, "request_too_large", "The request is over the API's limit."
    elif isinstance(error, StoreError):
        log.error("%s", error)  # Where the store is, is no business of the client's.
        status, kind, message = 503, "api_error", "The store failed, so nothing was sent."
    elif isinstance(error, BudgetError):
        status, kind, message = 402, "billing_error", str(error)
    elif isinstance(error, httpx2.HTTPError):
        # A 504 tells a client that counts its own spend that the request may have run.
        status, kind = (504, "timeout_error") if may_have_run(error) else (502, "api_error")
        message = f"The upstream failed with {type(error).__name__}."
    else:
        status, kind, message = 400, "invalid_request_error", str(error)
    return status, endpoints.error_body(kind, f"advisor-fsm proxy: {message}")
