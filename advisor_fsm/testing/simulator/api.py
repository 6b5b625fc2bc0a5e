"""A simulator of the Messages API with the advisor tool."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import count, islice
from math import inf
from random import Random
from threading import RLock
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from ... import ConfigError, Model, Problem, check
from . import view
from .composer import Composer, events_of
from .script import Reading, Reply, random_reply
from .view import FakeAPIError, Json, PromptCache, Signer

if TYPE_CHECKING:
    import anthropic
    import httpx2

Script = Iterable[Reply] | Callable[[Json], Reply]


class FakeAPI:
    """A simulated API, which refuses what the real one refuses and else answers from a script.

    It records `requests`, `responses` and `refusals`. While it serves, `url` is its base URL.

    Args:
        script: A series of replies, or a function of the request.
        seed: Draws the replies once a series has run out. Without it they are plain text.
        reading: How to read the rules on which sources disagree.
        account: Whose encrypted advice it can read.
        wait: The seconds that each consultation takes, over HTTP or for a client.
        ping_every: The seconds between the pings of a stream meanwhile.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        seed: int | None = None,
        reading: Reading | None = None,
        account: str = "main",
        wait: float = 0,
        ping_every: float = 30,
    ) -> None:
        if not (0 <= wait < inf and ping_every > 0):
            raise ConfigError("wait must be 0 or more seconds, and ping_every more than 0.")
        self.wait, self.ping_every = wait, ping_every
        self.url: str | None = None
        self.reading, self.account = reading or Reading(), account
        self.requests: list[Json] = []
        self.responses: list[Json] = []
        self.refusals: list[FakeAPIError] = []
        self._random = None if seed is None else Random(seed)
        self.play(script)
        self._cache = PromptCache()
        self._id_prefix = uuid4().hex[:6] if seed is None else f"s{abs(seed)}x"
        self._counter = count(1)
        self._lock = RLock()
        self._threads: dict[str, Json] = {}
        self._paused: dict[bytes, list[bytes]] = {}
        self._has_compacted_unasked = False
        self._client_side_calls = 0
        self._cut_calls: set[str] = set()

    @property
    def advisor_calls(self) -> int:
        """The consultations that gave advice, on the server or in a request of their own."""
        return view.count_advice(view.every_block(self.responses)) + self._client_side_calls

    def play(self, script: Script) -> None:
        """Answer from this `script` from now on."""
        self._script = script if callable(script) else iter(script)

    def create(self, /, **request: Any) -> Json:
        """Return the response to `request`, as a dict.

        Raises:
            FakeAPIError: The request is refused, or the script gives an error status.
            ConnectionError: The script breaks the connection.
        """
        reply, response = self.respond(request)
        if reply.break_after is not None:
            raise ConnectionError("The simulated connection broke off.")
        return response

    def stream(self, /, **request: Any) -> Iterator[Json]:
        """Return the response to `request`, as events. Raises as `create` does."""
        return self.events(*self.respond(request))

    @staticmethod
    def events(reply: Reply, response: Json) -> Iterator[Json]:
        """Yield the events of `response`, breaking off where `reply` says."""
        events = list(events_of(response))
        if reply.break_after is None:
            yield from events
            return
        yield from islice(events[:-1], reply.break_after)
        if not reply.error_event:
            raise ConnectionError("The simulated stream broke off.")
        yield FakeAPIError(529, "Overloaded").body

    def count_tokens(self, /, **request: Any) -> Json:
        """Return an invented count for `request`. Raises `FakeAPIError` if it is refused."""
        request = _request_body(request)
        self.judge(request)
        return {"input_tokens": view.tokens_in(request)}

    def respond(self, request: Json, reply: Reply | None = None) -> tuple[Reply, Json]:
        """Answer `request` as `reply` or else the script says. Return that and the response."""
        with self._lock:
            try:
                headers = request.get("extra_headers")
                self.requests.append(request := self._share_messages(_request_body(request)))
                whole = self._with_thread(request)
                for name in ("model", "max_tokens"):
                    if name not in whole:
                        raise FakeAPIError(400, f"{name}: Field required", "shape")
                signer = self.judge(whole | {"extra_headers": headers})
            except FakeAPIError as error:
                error.request = request
                self.refusals.append(error)
                raise
            reply = reply or self._next_reply(whole)
            if not isinstance(reply, Reply):
                raise ConfigError(f"A script is made of Reply objects, not of {reply!r}.")
            if reply.status != 200:
                raise FakeAPIError(reply.status, f"Simulated error {reply.status}")
            composer = Composer(whole, self.reading, self.account, self._serial, self._cache)
            response = composer.compose(reply, signer)
            self._remember(whole, response)
            return reply, _copy(response)

    def judge(self, request: Json) -> Signer:
        """Raise the `FakeAPIError` that the API would answer `request` with, if any.

        Otherwise return a `Signer` that has read the request, ready to sign the response.
        """
        for problem in check({"betas": [], **request}, strict=True):
            if self._is_enforced(problem, request):
                status = 413 if problem.rule in ("too-large", "heavy-attachments") else 400
                raise FakeAPIError(status, f"{problem.path}: {problem.api_words}", problem.rule)
        for block in view.every_block(request["messages"]):
            if fault := self._hidden_fault(block):
                raise FakeAPIError(400, *fault)
        tools = self._paused.get(_pause_key(request))
        if self.reading.same_tools_on_resume and tools not in (None, _tools(request)):
            raise FakeAPIError(400, "A paused turn must be resumed with the same tools.", "resume")
        signer, binding = Signer(request), Model.named(request.get("model", "")).binds_thinking
        asked = view.dig(request, "thinking", "block_binding", "prefix_mismatch_behavior")
        doubted = binding == "maybe" and not (self.reading.always_binds or asked)
        signer.verify(enforced=binding != "no" and not doubted)
        return signer

    def _is_enforced(self, problem: Problem, request: Json) -> bool:
        """Return whether a problem that `check` found is refused under this simulator's reading."""
        reading = self.reading
        switches = {
            "sticky-history": reading.sticky_history,
            "max-uses": reading.zero_max_uses_refused,
            "system-while-open": reading.system_while_open_refused,
            "bound-thinking-risk": reading.always_binds,
            # A script may compact where the request did not ask, which is not the client's fault.
            "compaction-strategy": not self._has_compacted_unasked,
            "prefill": reading.text_pause_is_prefill or _pause_key(request) not in self._paused,
        }
        return problem.severity == "error" and switches.get(problem.rule, True)

    def _hidden_fault(self, block: Json) -> tuple[str, str] | None:
        """Return the message and the rule for a fault in `block` that `check` cannot see, if any.

        These faults depend on what only the server knows, such as which calls it cut off.
        """
        kind = block["type"]
        if kind == "tool_use" and block["id"] in self._cut_calls:
            return f"The `tool_use` {block['id']} was cut off and cannot be sent back.", "cut-call"
        if kind == "advisor_tool_result" and self._is_foreign(block):
            return "Advisor tool result content could not be processed.", "foreign-advice"
        if kind == "web_search_tool_result" and self._is_foreign(block):
            return "Invalid `encrypted_content` in `search_result` block", "foreign-search"
        if self.reading.advisor_removal == "refused" and view.switched_tool(block) == "advisor":
            return f"`{kind}` is not supported for the tool 'advisor'.", "removal-refused"
        return None

    def _is_foreign(self, block: Json) -> bool:
        """Return whether a result block holds content that was encrypted for another account."""
        results = block["content"] if type(block.get("content")) is list else [block.get("content")]
        blobs = [str(view.dig(each, "encrypted_content")) for each in results]
        own = f"fake.{self.account}."
        return any(blob.startswith("fake.") and not blob.startswith(own) for blob in blobs)

    def _share_messages(self, request: Json) -> Json:
        """Return `request`, changed to share the messages that it repeats from the last request.

        Otherwise the record of a long conversation would hold a copy of the history for each step.
        """
        last = view.dig(self.requests[-1], "messages") if self.requests else None
        messages = request.get("messages")
        if isinstance(last, list) and isinstance(messages, list) and messages[: len(last)] == last:
            messages[: len(last)] = last
        return request

    def _serial(self) -> str:
        """Return a new unique string, for ids and made-up text."""
        return f"{self._id_prefix}{next(self._counter)}"

    def _next_reply(self, request: Json) -> Reply:
        """Return the script's next reply or, once it has run out, a random or a plain one."""
        if callable(self._script):
            return self._script(request)
        if reply := next(self._script, None):
            return reply
        return random_reply(self._random) if self._random else Reply("say")

    def _with_thread(self, request: Json) -> Json:
        """Return `request` with the history and settings of the stored thread that it continues."""
        if view.dig(request, "thread", "type") != "continue":
            return request
        held = self._threads.get(str(view.dig(request, "thread", "previous_message_id")))
        if held is None:
            raise FakeAPIError(404, "Thread not found.", error_code="thread_not_found")
        if "tools" in request or "system" in request:
            raise FakeAPIError(400, "`tools` and `system` cannot be set on a continued thread.")
        if request.get("tool_choice") != held.get("tool_choice"):
            words = "`tool_choice` differs from the value stored with the thread."
            raise FakeAPIError(400, words, "thread", error_code="thread_fingerprint_mismatch")
        messages = [*held["messages"], *request.get("messages", ())]
        return {**request, **held, "messages": messages, "thread": {"type": "create"}}

    def _remember(self, request: Json, response: Json) -> None:
        """Record a response, and the pause, cut calls or thread that later requests must match."""
        self.responses.append(response)
        self._client_side_calls += view.asks_the_advisor(request)
        content, stop = response["content"], response["stop_reason"]
        after = [*request["messages"], *[{"role": "assistant", "content": content}][: len(content)]]
        if stop == "pause_turn" and content:
            self._paused[_pause_key({"messages": after})] = _tools(request)
        if stop in ("max_tokens", "model_context_window_exceeded"):
            self._cut_calls |= {block["id"] for block in content if block["type"] == "tool_use"}
        if "compact_" not in str(request.get("context_management")) and "compaction" not in request:
            self._has_compacted_unasked |= any(block["type"] == "compaction" for block in content)
        if "thread" in request:
            fixed = ("tools", "system", "tool_choice")
            kept: Json = {name: request[name] for name in fixed if name in request}
            self._threads[response["id"]] = {**kept, "messages": after}

    def serve(self, port: int = 0) -> AbstractContextManager[str]:
        """Serve on 127.0.0.1 inside a `with`, which gives the URL. `port` 0 is any free one."""
        from .http import serving

        return serving(self, port)

    def transport(self) -> "httpx2.MockTransport":
        """Return a transport for the SDK's sync and async HTTP clients. It opens no socket."""
        from .mock import transport_for

        return transport_for(self)

    def client(self, **options: Any) -> "anthropic.Anthropic":
        """Return a real SDK client on this simulator. `options` go to its constructor."""
        import anthropic
        import httpx2

        http_client = httpx2.Client(transport=self.transport())
        return anthropic.Anthropic(**_CLIENT_DEFAULTS | options, http_client=http_client)

    def async_client(self, **options: Any) -> "anthropic.AsyncAnthropic":
        """Return a real async SDK client on this simulator. `options` go to its constructor."""
        import anthropic
        import httpx2

        http_client = httpx2.AsyncClient(transport=self.transport())
        return anthropic.AsyncAnthropic(**_CLIENT_DEFAULTS | options, http_client=http_client)


_DUMP_OPTIONS = {"by_alias": True, "exclude_unset": True, "warnings": False}
_CLIENT_DEFAULTS: dict[str, Any] = {"api_key": "simulated", "max_retries": 0}


def _request_body(request: Json) -> Json:
    """Return the JSON body that an SDK client would send for these keywords."""
    unsent = ("extra_headers", "extra_query", "timeout", "extra_body")
    unset = ("NoneType", "Omit", "NotGiven")
    params = {k: v for k, v in request.items() if k not in unsent and type(v).__name__ not in unset}
    try:
        return _copy(params | dict(request.get("extra_body") or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise FakeAPIError(400, f"The request is not JSON: {error}", "shape") from None


def _copy(data: Json) -> Json:
    """Return a deep copy as plain JSON data, with any SDK objects converted."""
    return dict(json.loads(json.dumps(data, default=_sdk_data, allow_nan=False)))


def _sdk_data(value: Any) -> Any:
    """Convert an SDK object or a mapping into data that `json` can encode."""
    if hasattr(value, "model_dump"):
        excluded = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", exclude=excluded, **_DUMP_OPTIONS)
    return value.to_dict() if hasattr(value, "to_dict") else {**value}


def _tools(request: Json) -> list[bytes]:
    """Return the request's tools in a form that can be compared with another request's."""
    return [view.canonical(tool) for tool in request.get("tools") or ()]


def _pause_key(request: Json) -> bytes:
    """Return a key for the response that `request` ends with, to recognise a resumed pause.

    The key is the response's last server block, or else its last text.
    """
    last = request["messages"][-1]
    blocks = view.every_block([last] if last["role"] == "assistant" else [])
    marks = [b for b in blocks if b["type"].endswith(("_tool_use", "_tool_result", "compaction"))]
    marks = marks or [block for block in blocks if block.get("text")]
    return view.canonical(marks[-1]) if marks else b"none" + last["role"].encode()
