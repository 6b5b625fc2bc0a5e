"""What the library needs to know of an SDK client. All use of the SDK's private parts is here."""

from collections.abc import Callable
from copy import copy
from functools import lru_cache
from typing import Any, cast

import anthropic
import httpx2
from anthropic import APIRequest, BetaAutoResumeMiddleware, BetaRefusalFallbackMiddleware

from ..errors import ConfigError
from ..machine.exchange import warn_once
from ..wire import Request

SENDS_ITS_OWN = (BetaAutoResumeMiddleware, BetaRefusalFallbackMiddleware)
"""The SDK's middlewares that make several requests of one."""
_SIGNS = {
    "bedrock": ("Bedrock", "bedrock-runtime.", "bedrock-mantle."),
    "vertex": ("Vertex", "aiplatform.googleapis.com"),
    "foundry": ("Foundry", ".services.ai.azure.com"),
}
"""For each platform without the advisor, a part of its client's class name, and of its hosts."""


def client_behind(call_next: Callable[..., Any]) -> Any:
    """Find the client at the end of a middleware chain, or None if the chain is not the SDK's.

    The SDK does not pass it on, and a request does not show it: its path and body are rewritten
    only later, and frameworks replace its user agent. But each link is a closure over the next.
    """
    link: Any = call_next
    while cells := getattr(link, "__closure__", None):
        outer = dict(zip(link.__code__.co_freevars, cells, strict=True))
        if "call_next" not in outer:
            client = outer["self"].cell_contents if "self" in outer else None
            if hasattr(client, "middleware"):
                return client
            break
        link = outer["call_next"].cell_contents
    warn_once(
        "The SDK's client cannot be found from this middleware. Pass platform= on Bedrock, Vertex "
        "or Foundry, and list AdvisorMiddleware after any middleware that sends its own requests."
    )
    return None


def platform_of(client: Any) -> str | None:
    """Name the client's platform if it is one without the advisor tool, or else return None."""
    kind: Any = type(client)
    return None if client is None else _platform_of(kind, client.base_url.host)


@lru_cache
def _platform_of(kind: type, host: str) -> str | None:
    names = " ".join([host, *(each.__name__ for each in kind.__mro__)])
    return next((name for name, signs in _SIGNS.items() if any(s in names for s in signs)), None)


def takes_bytes(client: Any, after: object = None) -> bool:
    """Whether nothing reads a request's body as data, once the middleware `after` has had it.

    Bedrock and Vertex rewrite the body, and so may a subclass. Tracing may record it.
    """
    if type(client) not in (anthropic.Anthropic, anthropic.AsyncAnthropic):
        return False
    is_last = not client.middleware or client.middleware[-1] is after
    return is_last and client.open_telemetry["traces"]["content_mode"] != "content"


def with_body(request: APIRequest, body: Request | bytes) -> APIRequest:
    """Copy a request with another body. `APIRequest.copy` would copy the old history first."""
    twin = copy(request)
    options = twin.options = copy(request.options)
    options.json_data, options.content = (None, body) if isinstance(body, bytes) else (body, None)
    return twin


def check_order(client: Any, ours: anthropic.Middleware) -> None:
    """Raise if a middleware that sends its own requests follows ours, which cannot see those."""
    chain = list(client.middleware) if client else []
    for later in chain[chain.index(ours) :] if ours in chain else ():
        if isinstance(later, SENDS_ITS_OWN):
            name = type(later).__name__
            fault = f"AdvisorMiddleware cannot count the requests of a {name} that comes after it."
            raise ConfigError(f"{fault} Use middleware=[{name}(...), AdvisorMiddleware(...)].")


def error_of(client: Any, response: httpx2.Response) -> Exception:
    """Return the error that the SDK would raise for a response."""
    return cast(Exception, client._make_status_error_from_response(response))
