"""The first four promises, over all moves, legal and illegal. `Referee` holds the invariants."""

from collections import Counter
from typing import ClassVar

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from advisor_fsm import Advisor, ConfigError, State, states
from advisor_fsm.testing import strategies
from advisor_fsm.testing.referee import Referee, Setup, tool

EXECUTORS = strategies.executors() | st.just("claude-not-yet-released")
PARAMS = st.fixed_dictionaries(
    {"tools": st.sampled_from([[tool("read")], [tool("read")], []])},
    optional={
        "system": st.just("Be careful."),
        "cache_control": st.sampled_from(
            [{"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}]
        ),
        "fallbacks": st.just([{"model": "claude-sonnet-4-6"}]),
    },
)
REPLIES = strategies.replies(outages=True)
ANY_ADVISOR = st.builds(Advisor, strategies.executors(), st.sampled_from([1, 2, None]))


def named(name, *arguments):
    return st.tuples(st.just(name), *arguments)


SEND = named("next_request", st.sampled_from(["dict", "bytes", "previewed"] * 4 + ["compact"]))
ANSWER = named("answer", REPLIES) | named("stream", REPLIES, st.integers(1, 12))
INPUT = named("add_user", st.booleans())
RESULT = named("add_tool_result", st.integers(0, 3))
UPSET = st.one_of(
    named("queue_user"),
    named("fail", st.sampled_from([None, 429, 529])),
    named("interrupt"),
    named("rewind"),
    named("reload"),
)
CHANGE = st.one_of(
    named("set_executor", EXECUTORS),
    named("set_advisor", ANY_ADVISOR | st.none()),
    named("set_budget", strategies.budgets()),
    named("disable_advisor"),
    named("enable_advisor"),
    named("force_consultation"),
    named("add_tools", st.sampled_from([tool("write"), tool("read") | {"description": "New."}])),
    named("remove_tools", st.sampled_from(["read", "write"])),
    named("add_instruction", st.sampled_from(["Be brief.", "Use French."])),
    named("trim", st.integers(1, 6)),
    named("replace_history", st.just("A summary.")),
)


@st.composite
def setups(draw):
    model = draw(EXECUTORS)
    advisor = draw(strategies.advisors(model))
    rest = draw(strategies.budgets()), draw(strategies.readings()), draw(PARAMS)
    try:
        setup = Setup(model, draw(st.sampled_from([advisor, Advisor(advisor.model)])), *rest)
        setup.start()
    except ConfigError:
        return Setup(model, advisor, *rest)
    return setup


class Conversations(RuleBasedStateMachine):
    edges: ClassVar = set()
    counts: ClassVar = Counter()

    @initialize(setup=setups())
    def start(self, setup):
        self.referee = Referee.start(setup)
        self.referee.edges = self.edges
        self.counts[setup.model] += 1

    def play(self, move):
        accepted = self.referee.play(move)
        self.counts.update(["steps", (move[0], accepted)])

    @rule(data=st.data(), steps=st.integers(1, 4))
    def go_on(self, data, steps):
        """Random moves are mostly illegal, so this rule makes those that the state calls for."""
        for _ in range(steps):
            chat = self.referee.chat
            due = ANSWER if chat.request_token else RESULT if chat.pending_tool_calls else INPUT
            self.play(data.draw(SEND if chat.can_send else due))

    @invariant()
    def any_upset_would_be_safe_here(self):
        for move in [("interrupt",), ("rewind",), ("queue_user",), ("fail",)]:
            fork = self.referee.fork()
            if fork.play(move) and fork.chat.can_send:
                fork.play(("next_request",))

    @rule(move=UPSET)
    def upset(self, move):
        self.play(move)

    @rule(move=CHANGE)
    def change(self, move):
        self.play(move)

    @rule(move=st.one_of(SEND, ANSWER, INPUT, RESULT))
    def out_of_turn(self, move):
        self.play(move)


def test_the_promises_hold_on_every_edge(record_property):
    examples = 2 * settings.default.max_examples
    run_state_machine_as_test(Conversations, settings=settings(max_examples=examples))

    edges, counts = Conversations.edges, Conversations.counts
    print(f"{counts['steps']:,} steps")
    assert {edge.dest for edge in edges} >= set(State)
    assert {*states.CONVERSATION.edges, *states.ADVISOR.edges} - edges == set()
    assert all(counts[move, True] for move in states.CHANGES)
    assert all(counts[move, False] for move in ("add_user", "next_request", "answer", "fail"))
