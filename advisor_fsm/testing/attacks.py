"""`attack`, which searches for the smallest stories in which someone else's agent fails.

A story is one conversation: the user's prompts, and the script that the simulator answers from.
"""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache
from random import Random
from traceback import extract_tb
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

from attrs import Factory, asdict, field, frozen

from .. import ConfigError
from .. import prompts as library_prompts
from .simulator.api import FakeAPI
from .simulator.script import Reading, Reply
from .simulator.view import Json, asks_the_advisor, count_advice, dig, every_block, is_advisor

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
    options: "AttackOptions"
    declared: set[Any] = Factory(set)
    """The names of the tools that the agent has declared so far."""

    @property
    def may_raise(self) -> tuple[type[BaseException], ...]:
        allowed = self.options.get("may_raise", ())
        return (allowed,) if isinstance(allowed, type) else tuple(allowed)

    def faults(self, prompts: Sequence[str], script: Sequence[Reply]) -> list[Fault]:
        """Play one story to the agent, and return its faults, gravest first."""
        asked: list[tuple[Json, Reply]] = []

        def answer(request: Json) -> Reply:
            reply = script[len(asked)] if len(asked) < len(script) else Reply("say")
            asked.append((request, reply))
            if len(asked) > _MAX_REQUESTS:
                raise _Endless
            return reply

        api, raised = FakeAPI(answer, seed=0, reading=self.options.get("reading")), None
        with nullcontext() if (port := self.options.get("port")) is None else api.serve(port):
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
        if (limit := self.options.get("max_calls")) is not None and calls > limit:
            error = f"{calls} consultations, where {limit} are allowed."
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


Story = tuple[tuple[str, ...], tuple[Reply, ...]]
"""One conversation to play: the user's prompts, and the simulator's script."""
_PROMPTS = tuple(f"Prompt {number}" for number in range(1, 5))
_REPLAY_OPTIONS = ("max_calls", "reading", "may_raise", "ignore", "port")


@frozen
class CounterExample:
    """The smallest story that was found for one fault. Print it to see all of it."""

    prompts: list[str]
    script: list[Reply]
    rule: str
    error: str
    request: Json = field(repr=False)  # It may hold credentials.
    response: Json | None = field(default=None, repr=False)
    """The answer to that request, if it is part of the fault."""
    test: str = field(default="", repr=False)
    """The source of a test that fails until the fault is repaired."""

    def __str__(self) -> str:
        tools = ", ".join(str(tool.get("name")) for tool in self.request.get("tools", ()))
        lines = [f"{self.rule}: {self.error}", f"request, with tools [{tools}]:"]
        for index, message in enumerate(self.request.get("messages", ())):
            kinds = ", ".join(str(block.get("type")) for block in every_block([message]))
            lines.append(f"  {index}. {message.get('role')}: {kinds}")
        lines += ["", *self.test.split("\n")]
        return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


class AttackOptions(TypedDict, total=False):
    """The keyword options of `attack`, which documents them."""

    max_calls: int | None
    reading: Reading | None
    may_raise: type[BaseException] | Sequence[type[BaseException]]
    ignore: Collection[str]
    port: int | None
    prompts: Sequence[str]
    inputs: Mapping[str, Json | Sequence[Json]]
    script: Sequence[Reply]
    awkward: bool
    outages: bool
    examples: int
    seed: int


@overload
def attack(
    agent: Agent, *, every: Literal[False] = False, **options: Unpack[AttackOptions]
) -> CounterExample | None: ...
@overload
def attack(
    agent: Agent, *, every: Literal[True], **options: Unpack[AttackOptions]
) -> list[CounterExample]: ...
def attack(agent: Agent, *, every: bool = False, **options: Unpack[AttackOptions]) -> Any:
    """Search for replies that make an agent earn a 400, overspend, loop, crash or lose work.

    Args:
        agent: `agent(api, prompts)` holds one conversation on `api` or `api.client()`. It may be
            async.
        every: Whether to return a list with each distinct fault.
        **options: Any of the following.
        max_calls: The most consultations that the agent should allow.
        reading: How the simulator reads the rules on which sources disagree.
        may_raise: The types of exception that the agent raises on purpose.
        ignore: The names of rules that are not to count.
        port: Serves each story's simulator there, as `api.url`, for an agent in another process.
        prompts: Your own. A story has the first one, or more.
        inputs: For each tool that the executor is to call, its input or a list of inputs.
        script: Plays this one story with all the prompts, in place of a search.
        awkward: False leaves out odd blocks and stop reasons.
        outages: Whether requests may fail. The agent may then give up with an exception.
        examples, seed: How many stories to try (300), and which.

    Returns:
        The smallest failing story that was found, or None. With `every`, a list of them.

    Raises:
        ConfigError: An option is unknown or wrong.
    """
    _check_options(options)
    prompts, trial = tuple(options.get("prompts", _PROMPTS)), Trial(agent, options)
    known, rules_seen, found = set(options.get("ignore", ())), set[str](), list[CounterExample]()

    @cache
    def faults(story: Story) -> list[Fault]:
        own = trial.faults(*story)
        rules_seen.update(fault.rule for fault in own)
        return own

    def new_faults(story: Story, of_losses: bool) -> list[Fault]:
        unknown = (each for each in faults(story) if known.isdisjoint((each.rule, each.kind)))
        return [each for each in unknown if (each.rule in LOSSES) == of_losses]

    # Most stories with a 400 have a loss too, which would hide it.
    for of_losses in (False, True):
        while (every or not found) and (not of_losses or rules_seen.intersection(LOSSES) - known):
            story = _search(prompts, options, lambda each: bool(new_faults(each, of_losses)))  # noqa: B023
            if story is None:
                break
            fault = new_faults(story, of_losses)[0]
            known.add(fault.kind)
            test = _replay_test(trial, fault, story, options)
            found.append(CounterExample(list(story[0]), list(story[1]), *fault[:4], test))
    if not found and (unknown := options.get("inputs", {}).keys() - trial.declared):
        raise ConfigError(f"inputs has {min(unknown)!r}, but the agent declares no such tool.")
    return found if every else next(iter(found), None)


def _check_options(options: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if an option is unknown or has the wrong kind of value."""

    def is_list_of(kind: type, value: Any) -> bool:
        return isinstance(value, list | tuple | set) and all(isinstance(v, kind) for v in value)

    kinds: dict[str, tuple[str, Callable[[Any], object]]] = {
        "prompts": ("a list of one or more strings", lambda v: v and is_list_of(str, v)),
        "ignore": ("a list of the names of rules", lambda v: is_list_of(str, v)),
        "script": ("a list of Reply objects", lambda v: is_list_of(Reply, v)),
        "may_raise": ("types of exception", lambda v: isinstance(v, type) or is_list_of(type, v)),
        "inputs": ("a mapping of tools' names", lambda v: isinstance(v, Mapping)),
        "max_calls": ("a whole number", lambda v: isinstance(v, int | None)),
        "examples": ("a whole number of 1 or more", lambda v: isinstance(v, int) and v > 0),
    }
    for name, value in options.items():
        if name not in AttackOptions.__optional_keys__:
            raise ConfigError(f"attack has no option {name!r}.")
        if name in kinds and not kinds[name][1](value):
            raise ConfigError(f"{name} must be {kinds[name][0]}.")


def _search(
    prompts: tuple[str, ...], options: AttackOptions, fails: Callable[[Story], bool]
) -> Story | None:
    """Return the smallest story found for which `fails` is true, or None.

    If the options have a script, only that story is tried, and Hypothesis is not needed.
    """
    if "script" in options:
        story = prompts, tuple(options["script"])
        return story if fails(story) else None

    from hypothesis import HealthCheck, Phase, find, settings
    from hypothesis import strategies as st
    from hypothesis.errors import NoSuchExample

    from .strategies import replies

    lines = replies(awkward=options.get("awkward", True), outages=options.get("outages", False))
    calls = [
        (name, each)
        for name, given in options.get("inputs", {}).items()
        for each in ([given] if isinstance(given, Mapping) else given)
    ]
    if calls:
        lines = st.builds(_with_call, lines, st.sampled_from(calls))
    openings = st.integers(1, len(prompts)).map(lambda count: prompts[:count])
    stories = st.tuples(openings, st.lists(lines, max_size=8).map(tuple))
    limits = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
    phases = Phase.generate, Phase.shrink
    limits = settings(limits, max_examples=options.get("examples", 300), phases=phases)
    try:
        return find(stories, fails, settings=limits, random=Random(options.get("seed", 0)))
    except NoSuchExample:
        return None


def _with_call(reply: Reply, call: tuple[str, Json]) -> Reply:
    """Return `reply` with its tool calls changed to use the tool name and input in `call`."""
    parts = [f"{part}:{call[0]}" if part in ("call", "program") else part for part in reply.parts]
    options: Json = asdict(reply, recurse=False) | {"input": call[1]}
    return reply if tuple(parts) == options.pop("parts") else Reply(*parts, **options)


def _replay_test(trial: Trial, fault: Fault, story: Story, options: Mapping[str, Any]) -> str:
    """Return the source of a test that replays `story`, for the user to paste."""
    name = getattr(trial.agent, "__name__", "")
    name = name if name.isidentifier() else "agent"
    shown = {key: repr(options[key]) for key in _REPLAY_OPTIONS if options.get(key) is not None}
    imports = [f"from advisor_fsm.testing import {'Reading, ' * ('reading' in shown)}Reply, attack"]
    if trial.may_raise:
        shown["may_raise"] = f"[{', '.join(each.__name__ for each in trial.may_raise)}]"
    for each in (*trial.may_raise, trial.agent):
        module, own = getattr(each, "__module__", None), getattr(each, "__qualname__", "")
        if module not in (None, "__main__", "builtins") and own.isidentifier():
            imports.append(f"from {module} import {own}")
        elif each is trial.agent:
            imports.append(f"# Import or define {name}, which is your agent.")
    arguments = "".join(f", {key}={value}" for key, value in shown.items())
    function = [
        f"def test_{re.sub('[^a-z0-9]', '_', fault.kind.split()[0].lower())}():",
        f"    prompts = {list(story[0])!r}",
        f"    script = {list(story[1])!r}",
        f"    assert attack({name}, prompts=prompts, script=script{arguments}) is None",
    ]
    return "\n".join([*imports, "\n", *function])
