"""What is required of either driver, and a host that is held to it through the governor."""

import json
import struct
import zlib
from base64 import b64encode
from collections.abc import Hashable, Iterable
from copy import deepcopy
from functools import cache
from math import inf
from typing import Any, Self

from attrs import Factory, define, evolve, frozen

from ... import Advisor, Budget, Governor, Transition, prompts, trim
from ..simulator import script, view
from ..simulator.api import FakeAPI
from ..simulator.view import FakeAPIError, Json, ServerView, every_block


def picture(width: int = 8, height: int = 8, label: str = "image/png") -> Json:
    """Return an image block that holds a black PNG, and gives `label` as its media type."""
    source = {"type": "base64", "media_type": label, "data": _png(width, height)}
    return {"type": "image", "source": source}


@cache
def _png(width: int, height: int) -> str:
    """Return a black PNG of this size, in base64."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I{len(data) + 4}sI", len(data), kind + data, zlib.crc32(kind + data))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes((width + 1) * height)))
    return b64encode(b"\x89PNG\r\n\x1a\n" + head + rows + chunk(b"IEND", b"")).decode()


Move = tuple[Any, ...]
"""The name of a referee's method or of a change, and its arguments."""

_UNLIMITED = 1000


def tool(name: str) -> Json:
    """Return the definition of a client tool that takes any input."""
    return {"name": name, "description": "A tool.", "input_schema": {"type": "object"}}


class BrokenPromise(AssertionError):
    """A driver did what the library promises that it never does."""


@frozen
class Setup:
    """The configuration of the driver and of the simulator for one series of moves."""

    model: str
    advisor: Advisor | None
    budget: Budget
    reading: script.Reading = Factory(script.Reading)
    params: Json = Factory(lambda: {"tools": [tool("read")]})
    host: str | None = None
    """What a host of the governor does to its history. None is for `Conversation`."""


@define
class Judge:
    """The base of both referees. It sends requests to the simulator and counts consultations.

    Every field but `api` and `edges` is replaced, never changed, so a shallow copy is a fork.
    """

    setup: Setup
    api: FakeAPI = Factory(lambda self: FakeAPI(seed=0, reading=self.setup.reading), True)
    moves: tuple[Move, ...] = ()
    edges: set[Transition] = Factory(set)
    """Every edge taken, by this referee and its forks."""
    request: Json = Factory(lambda: {"messages": []})
    refusal: FakeAPIError | None = None
    response: Json = Factory(dict)
    returned: tuple[Json, ...] = ()
    """Every block that the simulator has written for the executor."""
    advice_shown: int = 0
    advice_lost: int = 0
    """The consultations in responses that never arrived. They count against the ceiling too."""
    ceiling: float = inf
    """The most consultations that promise 4 allows at this point."""
    limit: float = inf
    """The budget that the ceiling was worked out from."""
    was_refused: bool = False
    judged: int = 0
    """How many requests the last move built."""

    def _listen(self, event: Any) -> None:
        if isinstance(event, Transition):
            self.edges.add(event)

    def require(self, held: object, fault: str) -> None:
        """Raise `BrokenPromise` with `fault` and the moves so far, unless `held` is true."""
        if not held:
            story = "".join(f"\n  {name}{tuple(rest)!r}" for name, *rest in self.moves)
            raise BrokenPromise(f"{fault}\n{self.setup}{story}")

    @property
    def advice(self) -> int:
        """The consultations so far, whether or not their advice arrived."""
        return self.advice_shown + self.advice_lost

    def last_view(self) -> ServerView:
        """Return the server's view of the last request that was judged."""
        return ServerView(self.request, self.setup.reading)

    def judge(self, request: Json, budget: Budget) -> None:
        """Check that a request earns no 400 and alters no block, which are promises 1 and 3.

        Also work out `ceiling`, the most consultations that there may be after its response.
        """
        self.request, self.refusal = request, None
        self.judged += 1
        try:
            self.api.judge(request)
        except FakeAPIError as error:
            opted_out = error.rule == "sticky-history" and budget.keep_history
            expected = opted_out or error.rule == "removal-refused"
            self.require(expected and not self.was_refused, f"Promise 1: a 400: {error}")
            self.refusal = error
        for block in every_block(m for m in request["messages"] if m["role"] == "assistant"):
            self.require(self._may_go_back(block), f"Promise 3: {block} was altered.")
        limit = inf if budget.max_calls is None else budget.max_calls
        excess = self._max_uses() * (self.setup.reading.max_uses_per == "request")
        limit += self.advice_lost if excess else 0  # Only a response can show such a server.
        self.ceiling = limit + excess if self.advice <= limit else self.advice
        self.limit = limit

    def _may_go_back(self, block: Json) -> bool:
        """Return whether an assistant block in a request is a fair copy of one that was returned.

        It must be verbatim, or else advice turned into text, a call without its `caller`, or text
        that was cut short.
        """
        if block in self.returned or (block["type"] == "tool_use" and "caller" not in block):
            return True
        text = block.get("text", "")
        is_start = any(each.get("text", "").startswith(text) for each in self.returned)
        return block["type"] == "text" and (is_start or text.startswith(prompts.ADVICE_LABEL))

    def _max_uses(self) -> int:
        """Return the `max_uses` that the last request declares, or a large number if unlimited."""
        tools = filter(view.is_advisor, self.request.get("tools", ()))
        return sum(each.get("max_uses") or _UNLIMITED for each in tools)

    def ask(self, reply: script.Reply) -> FakeAPIError | None:
        """Send the request that was judged. Return its error, or set `response` and return None."""
        if self.refusal:
            self.was_refused = True
            return self.refusal
        try:
            self.response = self.api.respond(self.request, reply)[1]
        except FakeAPIError as error:
            return error
        finally:
            self.api.requests.clear()
            self.api.responses.clear()
        if view.asks_the_advisor(self.request):
            self.advice_lost += 1  # Until the whole of it has arrived.
            self.show([])
            return None
        self.returned += tuple(self.response["content"])
        # Promise 4 holds where the server counts and removes as documented, and only there.
        reading, kinds = self.setup.reading, [block["type"] for block in self.response["content"]]
        resets = kinds[:-1].count("compaction") if reading.compaction_resets else 0
        removed = "tool_removal" in json.dumps(self.request["messages"])
        ignored = removed and reading.advisor_removal == "ignored"
        self.ceiling += self._max_uses() * (resets + ignored)
        return None

    def show(self, blocks: Iterable[Json]) -> None:
        """Count the advice in blocks that reached the driver, and check the ceiling."""
        self.advice_shown += view.count_advice(blocks)
        self.require(self.advice <= self.ceiling, f"Promise 4: {self.advice} consultations.")

    def lose_response(self) -> None:
        """Count the advice in a response that never reached the driver, and check the ceiling."""
        self.advice_lost += view.count_advice(self.response["content"])
        self.show([])


@define
class HostReferee(Judge):
    """Sends a host's history through a `Governor`, and checks the promises after each move.

    `setup.host` says what the host does to its history: "faithful" keeps all of it, "drops" leaves
    out the advisor's blocks, and "trims" keeps only the last few messages.
    """

    governor: Governor = Factory(lambda self: Governor(self.setup.advisor, self.setup.budget), True)
    history: tuple[Json, ...] = ()
    stop_reason: str | None = None
    must_return: str = ""
    """The id of a consultation in the last reply, if that has a call which proves it."""

    def fork(self) -> Self:
        """Return a copy on which moves can be played without affecting this referee."""
        return evolve(self, governor=deepcopy(self.governor))

    def play(self, move: Move) -> bool:
        """Make a move and check the promises. Returns True, since a host has no illegal moves."""
        self.moves, self.judged = (*self.moves, move), 0
        getattr(self, move[0])(*move[1:])
        counted = self.governor.usage.advisor_calls == self.advice_shown
        self.require(counted, "Promise 4: the count of consultations is wrong.")
        return True

    def add_user(self) -> None:
        """Append a user message, even if results are owed or a turn is paused, as hosts do."""
        self.history += ({"role": "user", "content": f"<user {len(self.moves)}>"},)
        self.stop_reason = "input"

    def answer(self, reply: script.Reply, events: int | None = None, after: Any = None) -> None:
        """Send the host's next request through the governor, and answer it with `reply`.

        With `events`, the response is a stream that breaks after so many events. `after` is the
        failed attempt that this one retries.
        """
        attempt = self.governor.start(self._next_request(), after)
        self.judge(attempt.request, self.setup.budget)
        sent = json.dumps(attempt.request["messages"])
        for block in every_block(each for each in self.history if each["role"] == "user"):
            self.require((block.get("text") or block["content"]) in sent, "Promise 3: lost input.")
        if "advisor" in self.last_view().tools:
            self.require(self.must_return in sent, "Promise 3: advice did not go back.")
        if error := self.ask(reply):
            repaired = attempt.fail(error)
            self.require(repaired == (error is self.refusal), f"fail gave {repaired} for: {error}")
            if repaired:
                self.answer(reply, events, attempt)
            # Only a response makes a conversation known, and with it what was repaired.
            self.was_refused = self.was_refused and repaired and self.stop_reason != "input"
        elif events is not None:
            for event in list(FakeAPI.events(script.Reply(), self.response))[:-1][:events]:
                attempt.feed(event)
                self.show([event["content_block"]] if "content_block" in event else [])
            if not events:
                self.lose_response()
            attempt.fail()
            self.was_refused = False
        else:
            attempt.receive(self.response)
            self._keep_response()

    def _keep_response(self) -> None:
        """Add the response to the history, in the way that this kind of host does."""
        self.show(content := self.response["content"])
        kinds = [block["type"] for block in content]
        starts_with_advice = kinds[:2] == ["server_tool_use", "advisor_tool_result"]
        has_proof = starts_with_advice and kinds[-1] == "tool_use"
        self.must_return = content[0]["id"] if has_proof else ""
        if self.setup.host == "drops":
            content = [b for b in content if "advisor" not in (b.get("name"), b["type"][:7])]
        self.history += ({"role": "assistant", "content": content},)
        self.stop_reason = self.response["stop_reason"]

    def _next_request(self) -> Json:
        """Add the tool results or the user message that is due, and return the host's request."""
        calls = [b["id"] for b in every_block(self.history[-1:]) if b["type"] == "tool_use"]
        if self.stop_reason == "tool_use" and calls:
            results = [{"type": "tool_result", "tool_use_id": id, "content": id} for id in calls]
            self.history += ({"role": "user", "content": results},)
            self.stop_reason = "input"
        elif self.stop_reason not in ("input", "pause_turn", "compaction"):
            self.add_user()
        request = {"model": self.setup.model, "max_tokens": 1024, "betas": [], **self.setup.params}
        if self.setup.host == "trims":
            # With no reply left in it, a history cannot be told from a new one.
            window = trim(self.history, max_messages=4)
            if every_block(each for each in window if each["role"] == "assistant"):
                self.history = tuple(window)
        return request | {"messages": list(self.history)}

    def abstract(self, looks_back: bool) -> Hashable:
        """Return a summary by which the exhaustive check tells states apart.

        It covers the end of the host's history, and what the governor last sent.
        """
        usage, server = self.governor.usage, self.last_view()
        for block in self.response.get("content", ()):
            server.read(block)
        return (
            (self.stop_reason, self.was_refused, min(server.used, 3)),
            min(usage.advisor_calls + usage.unconfirmed_calls, 3),
            frozenset(call["name"] for call in server.open_calls.values()),
            repr((server.offered().get("advisor"), self.request.get("thinking"))),
            "advisor" in server.tools,
            any(block["type"] == "tool_use" for block in every_block(self.history[-1:])),
            any(block["type"] == "thinking" for block in every_block(self.history)),
        )
