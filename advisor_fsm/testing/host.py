"""The referee for the governor. It plays a host: an application that keeps its own history."""

import json
from collections.abc import Hashable
from copy import deepcopy
from typing import Any, Self

from attrs import Factory, define, evolve

from .. import Governor, trim
from .fake_api import FakeAPI
from .judge import Judge, Move
from .script import Reply
from .server_view import Json, every_block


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

    def answer(self, reply: Reply, events: int | None = None, after: Any = None) -> None:
        """Send the host's next request through the governor, and answer it with `reply`.

        With `events`, the response is a stream that breaks after so many events. `after` is the
        failed attempt that this one retries.
        """
        attempt = self.governor.start(self._next_request(), after)
        self.judge(attempt.request, self.setup.budget)
        sent = json.dumps(attempt.request["messages"])
        for block in every_block(each for each in self.history if each["role"] == "user"):
            self.require((block.get("text") or block["content"]) in sent, "Promise 3: lost input.")
        if "advisor" in self.view().tools:
            self.require(self.must_return in sent, "Promise 3: advice did not go back.")
        if error := self.ask(reply):
            cured = attempt.fail(error)
            self.require(cured == (error is self.refusal), f"fail gave {cured} for: {error}")
            if cured:
                self.answer(reply, events, attempt)
            # Only a response makes a conversation known, and with it what was cured.
            self.was_refused = self.was_refused and cured and self.stop_reason != "input"
        elif events is not None:
            for event in list(FakeAPI.events(Reply(), self.response))[:-1][:events]:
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
        usage, view = self.governor.usage, self.view()
        for block in self.response.get("content", ()):
            view.read(block)
        return (
            (self.stop_reason, self.was_refused, min(view.used, 3)),
            min(usage.advisor_calls + usage.unconfirmed_calls, 3),
            frozenset(call["name"] for call in view.open_calls.values()),
            repr((view.offered().get("advisor"), self.request.get("thinking"))),
            "advisor" in view.tools,
            any(block["type"] == "tool_use" for block in every_block(self.history[-1:])),
            any(block["type"] == "thinking" for block in every_block(self.history)),
        )
