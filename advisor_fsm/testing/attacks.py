"""`attack`, which searches for the smallest stories in which someone else's agent fails.

A story is one conversation: the user's prompts, and the script that the simulator answers from.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from random import Random
from typing import Any, Literal, TypedDict, Unpack, overload

from attrs import asdict, field, frozen

from .. import ConfigError
from .script import Reading, Reply
from .server_view import Json, every_block
from .verdicts import LOSSES, Agent, Fault, Trial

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
    """The source of a test that fails until the fault is mended."""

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
    prompts, trial = tuple(options.get("prompts", _PROMPTS)), _trial(agent, options)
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


def _trial(agent: Agent, options: AttackOptions) -> Trial:
    """Build the `Trial` that plays stories to `agent` under these options."""
    allowed = options.get("may_raise", ())
    may_raise = (allowed,) if isinstance(allowed, type) else tuple(allowed)
    max_calls = options.get("max_calls")
    return Trial(agent, max_calls, options.get("reading"), may_raise, options.get("port"))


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
    stories = st.tuples(
        st.integers(1, len(prompts)).map(lambda count: prompts[:count]),
        st.lists(lines, max_size=8).map(tuple),
    )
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
