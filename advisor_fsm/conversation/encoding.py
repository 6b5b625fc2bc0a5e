"""The next request in the shapes that other endpoints and raw HTTP clients take."""

from collections.abc import Mapping, Sequence
from typing import Any, Required, TypedDict

from attrs import field, frozen

from ..errors import ConfigError
from ..rules.scan import version_of
from ..wire import Params, Request, blocks
from ..wire.values import encode, given

_COUNTED = (
    *("messages", "model", "system", "tools", "tool_choice", "thinking", "output_config", "speed"),
    *("cache_control", "compaction", "context_management", "mcp_servers", "billing_policy"),
    *("betas", *blocks.AS_HEADERS, *blocks.TRANSPORT),
)


class CreateParams(TypedDict, total=False):
    """The keywords for `client.beta.messages.create` or `stream`, as a plain dict.

    It leaves `stream` out, so that a type checker can tell what `create` returns.
    """

    model: Required[str]
    max_tokens: Required[int]
    messages: Required[list[Any]]
    system: Any
    tools: Any
    tool_choice: Any
    thinking: Any
    betas: Any
    billing_policy: Any
    cache_control: Any
    compaction: Any
    container: Any
    context_management: Any
    diagnostics: Any
    fallback_credit_token: Any
    fallbacks: Any
    inference_geo: Any
    mcp_servers: Any
    metadata: Any
    output_config: Any
    service_tier: Any
    speed: Any
    stop_sequences: Any
    user_profile_id: Any
    workspace_id: Any
    extra_headers: Any
    extra_query: Any
    extra_body: Any
    timeout: Any


@frozen
class EncodedRequest:
    """A `body` and `headers` for `POST /v1/messages`. Either may hold credentials."""

    body: bytes = field(repr=lambda body: f"<{len(body):,} bytes>")
    headers: Mapping[str, str] = field(repr=lambda headers: f"<{', '.join(headers)}>")


def for_count_tokens(request: Request) -> Request:
    return {name: value for name, value in request.items() if name in _COUNTED}


def _body(request: Params) -> Request:
    return {**blocks.without(request, *blocks.OUTSIDE_THE_BODY), **request.get("extra_body", {})}


def for_batch(request: Params, custom_id: str) -> Request:
    outside = {name: request[name] for name in blocks.OUTSIDE_THE_BODY if name in request}
    entry = {"custom_id": custom_id, "params": blocks.without(_body(request), "stream")}
    return {"requests": [entry], **blocks.without(outside, "extra_body")}


def check_version(*sources: Request) -> None:
    """Refuse parameters that the API version lacks. Only a request as bytes has a known one."""
    params = {name: value for each in sources for name, value in given(each).items()}
    if (version_of(params) or blocks.API_VERSION) >= blocks.API_VERSION:
        for name in _body(params).keys() & blocks.SAMPLING:
            fix = "Leave it out, or pass extra_headers={'anthropic-version': '2023-06-01'}."
            raise ConfigError(f"API version {blocks.API_VERSION} has no {name}. {fix}")


def as_bytes(params: Request, messages: Sequence[bytes]) -> EncodedRequest:
    headers = {"content-type": "application/json", "anthropic-version": blocks.API_VERSION}
    if "betas" in params:
        headers["anthropic-beta"] = ",".join(params["betas"])
    headers |= given({header: params.get(name) for name, header in blocks.AS_HEADERS.items()})
    extra = params.get("extra_headers", {})
    headers |= {name.lower(): value for name, value in extra.items() if isinstance(value, str)}
    return EncodedRequest(joined(_body(params), messages), headers)


def joined(params: Params, messages: Sequence[bytes]) -> bytes:
    """Join a request's body. The brackets go on the end pieces, so the history is copied once."""
    pieces = list(messages)
    pieces[0] = encode(blocks.without(params, "messages"))[:-1] + b',"messages":[' + pieces[0]
    pieces[-1] += b"]}"
    return b",".join(pieces)
