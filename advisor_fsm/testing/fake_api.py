"""A simulator of the Messages API with the advisor tool."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from random import Random
from threading import RLock
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from ..blocks import (
    ADVISOR,
    Block,
    Request,
    all_blocks,
    as_blocks,
    changed_tool,
    field,
    is_advice,
    resumes,
    without,
)
from ..errors import InvalidInput
from ..frozen import freeze, given, thaw
from ..models import lookup
from ..responses import CUT_OFF
from ..rules import Problem, check
from ..settings import TRANSPORT
from .composer import Composer
from .events import events_of
from .script import Reading, Reply, random_reply
from .signing import Signer, canonical

if TYPE_CHECKING:
    import anthropic
    import httpx2

Script = Iterable[Reply] | Callable[[Request], Reply]
_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class FakeAPIError(Exception):
    """An error response. Like the SDK's errors, it has a `status_code` and a `body`."""

    def __init__(self, status_code: int, message: str, rule: str = "", **details: Any) -> None:
        super().__init__(message)
        self.status_code, self.message, self.rule = status_code, message, rule
        self.request: Request = {}
        error = {"type": _ERROR_TYPES.get(status_code, "api_error"), "message": message}
        self.body = {"type": "error", "error": error | ({"details": details} if details else {})}


class FakeAPI:
    """Refuses what the API refuses, and otherwise answers as the script says.

    `script` is a series of replies, or a function of the request. When a series runs out, the
    answers are drawn from `seed` if there is one, and are plain text if not.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        seed: int | None = None,
        reading: Reading | None = None,
        account: str = "main",
    ) -> None:
        self.reading, self.account = reading or Reading(), account
        self.requests: list[Request] = []
        self.responses: list[Block] = []
        self.refusals: list[FakeAPIError] = []
        self._random = None if seed is None else Random(seed)
        self._script = script if callable(script) else iter(script)
        self._stem = uuid4().hex[:6] if seed is None else f"s{abs(seed)}x"
        self._counter = count(1)
        self._lock = RLock()
        self._threads: dict[str, Request] = {}
        self._paused: dict[bytes, list[bytes]] = {}
        self._cut_calls: set[str] = set()

    @property
    def advisor_calls(self) -> int:
        """The consultations that gave advice."""
        return sum(is_advice(block) for each in self.responses for block in each["content"])

    def create(self, **request: Any) -> Block:
        """The response as a dict. Raises `FakeAPIError`, or `ConnectionError` if it breaks off."""
        reply, response = self.respond(request)
        if reply.break_after is not None:
            raise ConnectionError("The simulated connection broke off.")
        return response

    def stream(self, **request: Any) -> Iterator[Block]:
        """The response as stream events. An error status is raised at once."""
        return self.events(*self.respond(request))

    @staticmethod
    def events(reply: Reply, response: Block) -> Iterator[Block]:
        events = list(events_of(response))
        if reply.break_after is None:
            yield from events
            return
        yield from islice(events[:-1], reply.break_after)
        if not reply.error_event:
            raise ConnectionError("The simulated stream broke off.")
        yield FakeAPIError(529, "Overloaded").body

    def count_tokens(self, **request: Any) -> Block:
        request = _plain(request)
        self.judge(request)
        return {"input_tokens": len(json.dumps(request["messages"])) // 4}

    def respond(self, request: Request, reply: Reply | None = None) -> tuple[Reply, Block]:
        """Answer one request, as `reply` says or else as the script does."""
        with self._lock:
            try:
                self.requests.append(request := _plain(request))
                whole = self._with_thread(request)
                for name in ("model", "max_tokens"):
                    if name not in whole:
                        raise FakeAPIError(400, f"{name}: Field required", "shape")
                signer = self.judge(whole)
            except FakeAPIError as error:
                error.request = request
                self.refusals.append(error)
                raise
            reply = reply or self._next_reply(whole)
            if reply.status != 200:
                raise FakeAPIError(reply.status, f"Simulated error {reply.status}")
            response = Composer(whole, self.reading, self.account, self._serial).compose(
                reply, signer
            )
            self._remember(whole, response)
            return reply, thaw(response)

    def judge(self, request: Request) -> Signer:
        """Raise the error that the API would answer this request with, if any."""
        for problem in check({"betas": [], **request}, strict=True):
            if self._is_enforced(problem, request):
                status = 413 if problem.rule == "too-large" else 400
                raise FakeAPIError(status, f"{problem.path}: {problem.api_words}", problem.rule)
        for block in all_blocks(request["messages"]):
            if fault := self._hidden_fault(block):
                raise FakeAPIError(400, *fault)
        tools = self._paused.get(_ending(request))
        if self.reading.same_tools_on_resume and tools not in (None, _tools(request)):
            raise FakeAPIError(400, "A paused turn must be resumed with the same tools.", "resume")
        signer, binding = Signer(request), lookup(request.get("model", "")).binds_thinking
        asked = field(request, "thinking", "block_binding", "prefix_mismatch_behavior")
        doubted = binding == "maybe" and not (self.reading.always_binds or asked)
        for words in signer.read(enforced=binding != "no" and not doubted):
            raise FakeAPIError(400, words, "bound-thinking")
        return signer

    def _is_enforced(self, problem: Problem, request: Request) -> bool:
        reading = self.reading
        switches = {
            "sticky-history": reading.sticky_history,
            "max-uses": reading.zero_max_uses_refused,
            "system-while-open": reading.system_while_open_refused,
            "bound-thinking-risk": reading.always_binds,
            "prefill": reading.text_pause_is_prefill or _ending(request) not in self._paused,
        }
        return problem.severity == "error" and switches.get(problem.rule, True)

    def _hidden_fault(self, block: Block) -> tuple[str, str] | None:
        """The faults that `check` cannot see, because they depend on the server's memory."""
        kind = block["type"]
        if kind == "tool_use" and block["id"] in self._cut_calls:
            return f"The `tool_use` {block['id']} was cut off and cannot be sent back.", "cut-call"
        if kind == "advisor_tool_result":
            blob = str(field(block, "content", "encrypted_content"))
            if blob.startswith("fake.") and not blob.startswith(f"fake.{self.account}."):
                return "Advisor tool result content could not be processed.", "foreign-advice"
        refused = self.reading.advisor_removal == "refused" and changed_tool(block)[0] == ADVISOR
        if refused and kind in ("tool_removal", "tool_addition"):
            return f"`{kind}` is not supported for the tool '{ADVISOR}'.", "removal-refused"
        return None

    def _serial(self) -> str:
        return f"{self._stem}{next(self._counter)}"

    def _next_reply(self, request: Request) -> Reply:
        if callable(self._script):
            return self._script(request)
        if reply := next(self._script, None):
            return reply
        return random_reply(self._random) if self._random else Reply("say")

    def _with_thread(self, request: Request) -> Request:
        if field(request, "thread", "type") != "continue":
            return request
        held = self._threads.get(str(field(request, "thread", "previous_message_id")))
        if held is None:
            raise FakeAPIError(404, "Thread not found.", error_code="thread_not_found")
        if "tools" in request or "system" in request:
            raise FakeAPIError(400, "`tools` and `system` cannot be set on a continued thread.")
        messages = [*held["messages"], *request.get("messages", ())]
        return {**request, **held, "messages": messages, "thread": {"type": "create"}}

    def _remember(self, request: Request, response: Block) -> None:
        self.responses.append(response)
        content, stop = response["content"], response["stop_reason"]
        after = [*request["messages"], *[{"role": "assistant", "content": content}][: len(content)]]
        if stop == "pause_turn" and content:
            self._paused[_ending({"messages": after})] = _tools(request)
        if stop in CUT_OFF:
            self._cut_calls |= {block["id"] for block in content if block["type"] == "tool_use"}
        if "thread" in request:
            kept: Request = {name: request[name] for name in ("tools", "system") if name in request}
            self._threads[response["id"]] = {**kept, "messages": after}

    def transport(self) -> "httpx2.MockTransport":
        """A transport for the SDK's sync and async HTTP clients. It opens no socket."""
        from .transport import transport_for

        return transport_for(self)

    def client(self, **options: Any) -> "anthropic.Anthropic":
        """A real SDK client that talks to this simulator."""
        import anthropic
        import httpx2

        http_client = httpx2.Client(transport=self.transport())
        return anthropic.Anthropic(**_CLIENT | options, http_client=http_client)

    def async_client(self, **options: Any) -> "anthropic.AsyncAnthropic":
        import anthropic
        import httpx2

        http_client = httpx2.AsyncClient(transport=self.transport())
        return anthropic.AsyncAnthropic(**_CLIENT | options, http_client=http_client)


_CLIENT: dict[str, Any] = {"api_key": "simulated", "max_retries": 0}


def _plain(request: Request) -> Request:
    params = given(without(request, *TRANSPORT, "extra_body")) | dict(
        request.get("extra_body") or {}
    )
    try:
        return dict(freeze(params, 200))
    except InvalidInput as error:
        raise FakeAPIError(400, str(error), "shape") from None


def _tools(request: Request) -> list[bytes]:
    return [canonical(tool) for tool in request.get("tools") or ()]


def _ending(request: Request) -> bytes:
    """What identifies a paused response: its last server block, or else its text."""
    last = request["messages"][-1]
    blocks = as_blocks(last.get("content")) if last["role"] == "assistant" else []
    marks = [block for block in blocks if resumes(block)] or [b for b in blocks if b.get("text")]
    return canonical(marks[-1]) if marks else b"none" + last["role"].encode()
