"""Plays one story to someone else's agent, and reports what it did wrong."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from traceback import extract_tb
from typing import Any, NamedTuple

from attrs import Factory, frozen

from .. import prompts as library_prompts
from .fake_api import FakeAPI
from .script import Reading, Reply
from .server_view import Json, asks_the_advisor, count_advice, dig, every_block, is_advisor

Agent = Callable[[FakeAPI, list[str]], Any]
LOSSES = ("advice-dropped", "pause-abandoned")
"""The faults that waste money or an answer, and that nothing reports."""
_MAX_REQUESTS = 60
_RESUMES_EXPECTED = 2
"""How many pauses in a row an agent has to resume. It may give up on a longer chain."""
_ANSWERED = ("end_turn", "stop_sequence", "tool_use", "pause_turn")


class Fault(NamedTuple):
    """One thing that the agent did wrong, with the request in which it shows."""

    rule: str
    error: str
    request: Json
    response: Json | None = None
    place: str = ""
    """For a crash, its type and where it was raised, which tell it from another."""

    @property
    def kind(self) -> str:
        """The key by which two faults count as the same."""
        return self.place or self.rule


class _RoundTrip(NamedTuple):
    """One request of the agent's, and the simulator's response."""

    request: Json
    response: Json | None
    """The response, or None if it failed or broke off."""


class _Endless(BaseException):
    """Stops an agent that has sent too many requests.

    It is not an `Exception`, so that an agent's own retries cannot swallow it.
    """


@frozen
class Trial:
    """An agent, and the options that hold for every story played to it. `attack` explains them."""

    agent: Agent
    max_calls: int | None
    reading: Reading | None
    may_raise: tuple[type[BaseException], ...]
    port: int | None
    declared: set[Any] = Factory(set)
    """The names of the tools that the agent has declared so far."""

    def faults(self, prompts: Sequence[str], script: Sequence[Reply]) -> list[Fault]:
        """Play one story to the agent, and return its faults, gravest first."""
        asked: list[tuple[Json, Reply]] = []

        def answer(request: Json) -> Reply:
            reply = script[len(asked)] if len(asked) < len(script) else Reply("say")
            asked.append((request, reply))
            if len(asked) > _MAX_REQUESTS:
                raise _Endless
            return reply

        api, raised = FakeAPI(answer, seed=0, reading=self.reading), None
        with nullcontext() if self.port is None else api.serve(self.port):
            try:
                _wait_for(self.agent(api, list(prompts)))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                raised = error
        responses, trips = iter(api.responses), []
        for request, reply in asked[:_MAX_REQUESTS]:
            response = next(responses, None) if reply.status == 200 else None
            trips.append(_RoundTrip(request, response if reply.break_after is None else None))
        self.declared.update(t.get("name") for each, _ in asked for t in each.get("tools") or ())
        refused = [Fault(each.rule, each.message, each.request) for each in api.refusals]
        is_refused = refused and (not api.requests or refused[-1].request is api.requests[-1])
        faults = [*refused, *self._overspent(trips)]
        if len(asked) > _MAX_REQUESTS:
            error_text = f"The agent sent more than {_MAX_REQUESTS} requests."
            faults.append(Fault("endless", error_text, *trips[-1]))
        elif not is_refused:
            faults += self._bad_ending(trips, raised)
        faults += _dropped_advice(trips)
        faults += _abandoned_pauses(trips, prompts, has_returned=not (raised or refused))
        return faults

    def _overspent(self, trips: list[_RoundTrip]) -> Iterator[Fault]:
        """Yield a fault if the agent was shown more than `max_calls` consultations.

        Responses with a compaction do not count, because a compaction may reset `max_uses`.
        """
        calls = sum(
            count_advice(response["content"]) + asks_the_advisor(request)
            for request, response in trips
            if response and "compaction" not in _kinds(response)
        )
        if self.max_calls is not None and calls > self.max_calls:
            error = f"{calls} consultations, where {self.max_calls} are allowed."
            yield Fault("overspent", error, *trips[-1])

    def _bad_ending(self, trips: list[_RoundTrip], raised: BaseException | None) -> Iterator[Fault]:
        """Yield a fault if the agent crashed or sent nothing. It may give up after an outage."""
        last = trips[-1] if trips else _RoundTrip({}, None)
        if trips and (last.response is None or isinstance(raised, self.may_raise)):
            return
        if raised:
            name, frame = type(raised).__name__, extract_tb(raised.__traceback__)[-1]
            place = f"{name} {frame.filename}:{frame.lineno}"
            yield Fault("crash", f"{name}: {raised}", *last, place=place)
        elif not trips:
            yield Fault("silent", "The agent sent no request to the simulator.", {})


def _wait_for(result: Any) -> None:
    """Run an async agent to its end. Do nothing if `result` is not awaitable.

    It gets a thread of its own, since the caller's may have a running event loop.
    """
    if inspect.isawaitable(result):
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        async def wait() -> None:
            await result

        with ThreadPoolExecutor(1) as pool:
            pool.submit(copy_context().run, asyncio.run, wait()).result()


def _kinds(response: Json) -> list[str]:
    return [block["type"] for block in response["content"]]


def _dropped_advice(trips: list[_RoundTrip]) -> Iterator[Fault]:
    """Yield a fault if the agent sent a response back without the advice in it.

    It looks at the first later request that has the rest of the response. That request is at fault
    only if it still declares the advisor.
    """
    sent = [json.dumps(each.request["messages"]) for each in trips]
    for at, (_, response) in enumerate(trips):
        if not response or response["stop_reason"] not in _ANSWERED:
            continue
        content, kinds = response["content"], _kinds(response)
        if "compaction" in kinds or "fallback" in kinds:
            continue
        results = [b["content"] for b in content if count_advice([b])]
        given = [each for each in results if each["stop_reason"] != "refusal"]
        advice = [each.get("text") or each["encrypted_content"] for each in given]
        rest = [block["text"] for block in content if block.get("text")]
        rest += [f'{block["id"]}"' for block in content if block["type"] == "tool_use"]
        later = (i for i in range(at + 1, len(sent)) if any(mark in sent[i] for mark in rest))
        if (i := next(later, None)) is None:
            continue
        request = trips[i].request
        lacks = any(json.dumps(each)[1:-1] not in sent[i] for each in advice)
        if lacks and any(map(is_advisor, request.get("tools") or ())):
            error = f"The advice in response {at + 1} was paid for, and request {i + 1} lacks it."
            yield Fault("advice-dropped", error, request)
            return


def _abandoned_pauses(
    trips: list[_RoundTrip], prompts: Sequence[str], *, has_returned: bool
) -> Iterator[Fault]:
    """Yield a fault if the agent returned, or took the next prompt, when a turn was paused."""

    def prompts_in(request: Json) -> Counter[str]:
        said = every_block(each for each in request["messages"] if each["role"] == "user")
        texts = [b["text"] for b in said if b.get("text") not in (None, library_prompts.CONTINUE)]
        whole = "\n".join(texts)
        counts = {p: len(re.findall(rf"(?<!\w){re.escape(p)}(?!\w)", whole)) for p in prompts}
        return Counter(counts)

    chain = 0
    for at, (request, response) in enumerate(trips):
        chain = chain + 1 if dig(response, "stop_reason") == "pause_turn" else 0
        following = [each.request for each in trips[at + 1 : at + 2]]
        moves_on = prompts_in(following[0]) - prompts_in(request) if following else has_returned
        # A script may pause any request, but the API only one that has a tool of the server's.
        can_pause = any("input_schema" not in tool for tool in request.get("tools") or ())
        if 0 < chain <= _RESUMES_EXPECTED and moves_on and can_pause:
            error = f"Response {at + 1} stopped with pause_turn, and was not resumed."
            yield Fault("pause-abandoned", error, request, response)
            return
