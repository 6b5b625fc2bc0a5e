"""The checks that both referees share, made on the requests that reach the simulator.

A referee plays moves on a driver, which is a `Conversation` or a `Governor`, and fails if it breaks
a promise. docs/proof.md numbers the promises.
"""

import json
from collections.abc import Iterable
from math import inf
from typing import Any

from attrs import Factory, define, frozen

from .. import Advisor, Budget, Transition, prompts
from .errors import FakeAPIError
from .fake_api import FakeAPI
from .script import Reading, Reply
from .server_view import Json, ServerView, asks_the_advisor, count_advice, every_block, is_advisor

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
    reading: Reading = Factory(Reading)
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

    def require(self, held: object, fault: str) -> None:
        """Raise `BrokenPromise` with `fault` and the moves so far, unless `held` is true."""
        if not held:
            story = "".join(f"\n  {name}{tuple(rest)!r}" for name, *rest in self.moves)
            raise BrokenPromise(f"{fault}\n{self.setup}{story}")

    @property
    def advice(self) -> int:
        """The consultations so far, whether or not their advice arrived."""
        return self.advice_shown + self.advice_lost

    def view(self) -> ServerView:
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
        return block["type"] == "text" and (
            block["text"].startswith(prompts.ADVICE_LABEL)
            or any(each.get("text", "").startswith(block["text"]) for each in self.returned)
        )

    def _max_uses(self) -> int:
        """Return the `max_uses` that the last request declares, or a large number if unlimited."""
        tools = filter(is_advisor, self.request.get("tools", ()))
        return sum(each.get("max_uses") or _UNLIMITED for each in tools)

    def ask(self, reply: Reply) -> FakeAPIError | None:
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
        if asks_the_advisor(self.request):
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
        self.advice_shown += count_advice(blocks)
        self.require(self.advice <= self.ceiling, f"Promise 4: {self.advice} consultations.")

    def lose_response(self) -> None:
        """Count the advice in a response that never reached the driver, and check the ceiling."""
        self.advice_lost += count_advice(self.response["content"])
        self.show([])
