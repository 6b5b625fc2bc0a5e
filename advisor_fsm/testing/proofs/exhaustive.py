"""The exhaustive check: every move in every abstract state, until no new state appears.

docs/proof.md says what the abstraction keeps, and what closing it does and does not prove.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

from attrs import evolve, frozen

from ... import Advisor, Budget, Transition
from ..simulator.script import Reading, Reply
from .judge import HostReferee, Move, Setup, tool
from .referee import Referee

Moves = tuple[Move, ...]
PLAIN, STRONG = "claude-opus-4-8", "claude-fable-5-2"


def _answers(*replies: Reply) -> Moves:
    """Return an "answer" move for each reply."""
    return tuple(("answer", reply) for reply in replies)


_BASICS: Moves = (
    *[(name,) for name in ("add_user", "next_request", "add_tool_result", "interrupt")],
    *_answers(Reply("think", "consult", "think", "say"), Reply("think", "say", "consult:open")),
    *_answers(Reply("think", "consult:open", "call"), Reply(stop="refusal")),
)
_QUEUED = (*_BASICS, ("queue_user",))
_TURNS: Moves = (
    *_QUEUED,
    *[("rewind",), ("fail",), ("fail", 529), ("lose", Reply("consult", "consult", "say"))],
    ("stream", Reply("consult", "say"), 2),
    ("stream", Reply("consult", "say"), 6),
    *_answers(Reply("say"), Reply("consult", "call"), Reply("say", stop="pause_turn")),
    *_answers(Reply("say", "call", stop="max_tokens"), Reply("consult:open", stop="end_turn")),
)
_CLIENT_SIDE: Moves = (
    *_QUEUED,
    *[("rewind",), ("fail", 529), ("lose", Reply("say")), ("stream", Reply("say"), 3)],
    *_answers(Reply("say"), Reply("consult", "consult")),
)
_HOSTS: Moves = (
    *[move for move in _TURNS if move[0] in ("add_user", "answer")],
    *[("answer", Reply("consult", "say"), events) for events in (0, 3, 6)],
    *_answers(Reply(status=529), Reply("consult", "search:open"), Reply("compact")),
)
_SERVER: Moves = (
    *_QUEUED,
    ("next_request", "compact"),
    *_answers(Reply("consult", "search:open"), Reply("program"), Reply("compact")),
    *_answers(Reply("think", "call", "fallback", "think", "say"), Reply("empty", "think")),
    *_answers(Reply("call", "call", "say"), Reply("consult:overloaded", "say")),
)


@frozen
class Scenario:
    """One configuration to explore, and its alphabet: the moves to try in each state."""

    name: str
    setup: Setup
    alphabet: tuple[Move, ...]
    looks_back: bool = False
    """Whether states also differ by the message before the last input, where `rewind` lands."""


def _setup(model: str, calls: int = 1, keep: bool = False, **reading: Any) -> Setup:
    """Return a setup with an advisor that `model` accepts, and a budget of `calls` calls."""
    advisor = Advisor(PLAIN if model.endswith(("-4-5", "-4-6")) else STRONG, min(calls, 2))
    return Setup(model, advisor, Budget(calls, keep_history=keep), Reading(**reading))


def scenarios() -> Iterator[Scenario]:
    """Yield every scenario of the exhaustive check.

    The executors stand for each combination of the model traits that the library acts on.
    """
    prefill, plain, system = "claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-4-8"
    binding, unknown = "claude-sonnet-5-6", "claude-unknown"
    for model in (prefill, plain, system, binding, unknown):
        yield Scenario(f"turns on {model}", _setup(model, 2), _TURNS)
    yield Scenario("keep_history", _setup(plain, keep=True, sticky_history=False), _TURNS)
    yield Scenario("rewinds", _setup(binding), (*_BASICS, ("rewind",)), looks_back=True)
    for model in (prefill, binding):
        yield Scenario(f"server tools on {model}", _setup(model), _SERVER)
    for removal in ("refused", "ignored"):
        yield Scenario(f"removal {removal}", _setup(binding, advisor_removal=removal), _QUEUED)
    plainly = (("next_request",), *_answers(Reply("think", "say")))
    images = (*plainly, ("add_images", "many"), ("add_images", "large"), ("rewind",))
    yield Scenario("images", _setup(binding), images)
    searches = _answers(Reply("search", "think", "cite"), Reply("cite"), Reply("consult:declined"))
    yield Scenario("citations", _setup(binding), (*plainly, *searches, ("add_user",), ("trim", 3)))
    for model in (plain, binding):
        summaries = (*_QUEUED, ("compact",), ("fail",), ("rewind",))
        yield Scenario(f"compaction on {model}", _setup(model), summaries)
    yield Scenario("max_uses per request", _setup(plain, max_uses_per="request"), _QUEUED)
    on_the_client = Advisor(STRONG, 1, client_side=True)
    for model in (prefill, binding):
        setup = Setup(model, on_the_client, Budget(2))
        yield Scenario(f"client side on {model}", setup, _CLIENT_SIDE)
    whole_turns = (*_BASICS, ("rewind", 1), ("rewind", 2), ("forget",))
    yield Scenario("whole turns", _setup(binding), whole_turns, looks_back=True)
    hosts = product(("faithful", "drops", "trims"), (plain, binding))
    for host, model in (*hosts, ("faithful", unknown)):
        yield Scenario(f"{host} host on {model}", evolve(_setup(model, 2), host=host), _HOSTS)
    for model, other in ((plain, binding), (binding, plain)):
        changes: dict[str, tuple[Move, ...]] = {
            "executor": (("set_executor", other), ("set_executor", model)),
            "advisor": (("set_advisor", Advisor("claude-opus-5-6", 1)), ("set_advisor", None)),
            "failover": (("set_advisor", on_the_client), ("set_advisor", Advisor(STRONG, 1))),
            "off and on": (("disable_advisor",), ("enable_advisor",), ("force_consultation",)),
            "budget": (("set_budget", Budget(2)), ("set_budget", Budget(0))),
            "tools": (("add_tools", tool("write")), ("remove_tools", "write")),
            "subagents": (("subagent",), ("rewind",)),
            "instruction": (("add_instruction", "Be brief."),),
            "cuts": (("trim", 1), ("replace_history", "A summary.")),
        }
        for name, moves in changes.items():
            setup = Setup(model, Advisor(STRONG, 1), Budget(1))
            yield Scenario(f"{name} on {model}", setup, (*_BASICS, *moves))


def verify(
    chosen: Iterable[Scenario] | None = None, progress: Callable[[str], object] = str
) -> Counter[str]:
    """Explore each scenario breadth first, and return counts of what was covered.

    Raises `BrokenPromise` with a shortest series of moves that breaks a promise.
    """
    counts, edges = Counter[str](), set[Transition]()
    for scenario in scenarios() if chosen is None else chosen:
        progress(scenario.name)
        first = (HostReferee if scenario.setup.host else Referee)(scenario.setup, edges=edges)
        seen, frontier = {first.abstract(scenario.looks_back)}, deque([first])
        counts.update(scenarios=1, abstract_states=1)
        while frontier:
            referee = frontier.popleft()
            for move in scenario.alphabet:
                after = referee.fork()
                accepted = after.play(move)
                counts.update(moves=1, refused_moves=not accepted, requests_judged=after.judged)
                if accepted and (state := after.abstract(scenario.looks_back)) not in seen:
                    counts["abstract_states"] += 1
                    seen.add(state)
                    frontier.append(after)
    return counts + Counter(edges_taken=len(edges))
