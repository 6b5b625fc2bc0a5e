"""Pointing the simulator at someone else's agent loop."""

import asyncio
import inspect
from collections.abc import Callable
from random import Random
from typing import Any

from attrs import field, frozen

from .fake_api import FakeAPI
from .script import Reading, Reply
from .server_view import Json, count_advice, every_block

Agent = Callable[[FakeAPI, list[str]], Any]
_MAX_REQUESTS = 60


@frozen
class CounterExample:
    """The smallest story that was found in which the agent fails."""

    prompts: list[str]
    script: list[Reply]
    rule: str
    error: str
    request: Json = field(repr=False)  # It may hold credentials.

    def __str__(self) -> str:
        tools = ", ".join(str(tool.get("name")) for tool in self.request.get("tools", ()))
        lines = [f"{self.rule}: {self.error}", f"prompts = {self.prompts}"]
        lines += [f"script = {self.script}", f"last request, with tools [{tools}]:"]
        for index, message in enumerate(self.request.get("messages", ())):
            kinds = ", ".join(str(block.get("type")) for block in every_block([message]))
            lines.append(f"  {index}. {message.get('role')}: {kinds}")
        return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


class _Endless(BaseException):
    """Not an `Exception`, so that an agent's own retries cannot swallow it."""


def attack(
    agent: Agent,
    *,
    max_calls: int | None = None,
    awkward: bool = True,
    outages: bool = False,
    reading: Reading | None = None,
    examples: int = 300,
    seed: int = 0,
) -> CounterExample | None:
    """Search for prompts and replies that make an agent earn a 400, overspend, loop or crash.

    Args:
        agent: `agent(api, prompts)` holds one conversation on `api` or `api.client()`. It may be
            async.
        max_calls: The most consultations that the agent should allow.
        awkward: Whether replies include odd blocks and stop reasons.
        outages: Whether requests may fail. The agent may then give up with an exception.
        reading: How the simulator reads the rules on which sources disagree.
        examples, seed: How many stories to try, and which.

    Returns:
        The smallest failing story that was found, or None.
    """
    from hypothesis import HealthCheck, find, settings
    from hypothesis import strategies as st
    from hypothesis.errors import NoSuchExample

    from .strategies import replies

    def attempt(case: tuple[int, list[Reply]]) -> CounterExample | None:
        return _attempt(agent, *case, max_calls, reading)

    scripts = st.lists(replies(awkward=awkward, outages=outages), max_size=8)
    options = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
    options = settings(options, max_examples=examples)
    try:
        cases = st.tuples(st.integers(1, 4), scripts)
        found = find(cases, lambda case: bool(attempt(case)), settings=options, random=Random(seed))
    except NoSuchExample:
        return None
    return attempt(found)


def _attempt(
    agent: Agent, turns: int, script: list[Reply], max_calls: int | None, reading: Reading | None
) -> CounterExample | None:
    used: list[Reply] = []

    def answer(_: Json) -> Reply:
        used.append(script[len(used)] if len(used) < len(script) else Reply("say"))
        if len(used) > _MAX_REQUESTS:
            raise _Endless
        return used[-1]

    api, fault = FakeAPI(answer, seed=0, reading=reading), None
    prompts = [f"Prompt {number + 1}" for number in range(turns)]
    try:
        result = agent(api, list(prompts))
        if inspect.iscoroutine(result):
            asyncio.run(result)
    except _Endless:
        fault = "endless", f"The agent sent more than {_MAX_REQUESTS} requests."
    except Exception as error:
        if not (used and (used[-1].status != 200 or used[-1].break_after is not None)):
            fault = "crash", f"{type(error).__name__}: {error}"
    request = api.requests[-1] if api.requests else {}
    if max_calls is not None and _certain_calls(api, used) > max_calls:
        fault = "overspent", f"{api.advisor_calls} consultations, where {max_calls} are allowed."
    if api.refusals:
        fault, request = (api.refusals[0].rule, api.refusals[0].message), api.refusals[0].request
    return fault and CounterExample(prompts, script, *fault, request)


def _certain_calls(api: FakeAPI, used: list[Reply]) -> int:
    """The advice that the agent was shown: a response that broke off may never have arrived."""
    answered = (reply for reply in used if reply.status == 200)
    return sum(
        count_advice(response["content"])
        for reply, response in zip(answered, api.responses, strict=False)
        if reply.break_after is None and "compact" not in reply.parts
    )
