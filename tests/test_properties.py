"""The first four promises, over all moves, legal and illegal. `Referee` holds the invariants."""

from collections import Counter
from typing import ClassVar

import pytest
from attrs import evolve
from helpers import READ, kinds
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from advisor_fsm import Advisor, Budget, ConfigError, Conversation, State
from advisor_fsm.machine import tables
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply, strategies
from advisor_fsm.testing.host import HostReferee
from advisor_fsm.testing.judge import Setup, tool
from advisor_fsm.testing.referee import Referee, start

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
OPENINGS = st.lists(
    st.sampled_from(
        [
            Reply("call"),
            Reply("consult", "call"),
            Reply("consult:open"),
            Reply("search:open"),
            Reply(stop="refusal"),
        ]
    ),
    max_size=3,
)
"""A few answers that take a conversation quickly to the states that are otherwise rare."""
ANY_ADVISOR = st.builds(
    Advisor, strategies.executors(), st.sampled_from([1, 2, None]), client_side=st.booleans()
)


def named(name, *arguments):
    return st.tuples(st.just(name), *arguments)


SEND = named("next_request", st.sampled_from(["dict", "bytes", "previewed"] * 4 + ["compact"]))
ANSWER = named("answer", REPLIES) | named("stream", REPLIES, st.integers(1, 12))
INPUT = named("add_user", st.booleans())
RESULT = named("add_tool_result", st.integers(0, 3), st.booleans())
UPSET = st.one_of(
    named("queue_user"),
    named("fail", st.sampled_from([None, 429, 529])),
    named("interrupt"),
    named("rewind", st.sampled_from([None, None, 1, 2])),
    named("reload"),
    named("lose", REPLIES),
    named("subagent"),
    named("compact"),
    named("add_images", st.sampled_from(["many", "many", "large"])),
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
    named("forget"),
    named("trim", st.integers(1, 6)),
    named("replace_history", st.just("A summary.")),
)


PROBES = [
    [("interrupt",)],
    [("rewind",)],
    [("fail",)],
    [("queue_user",), ("interrupt",)],
    [("queue_user",), ("answer", Reply("say"))],
]


@st.composite
def setups(draw):
    model = draw(EXECUTORS)
    advisor = draw(strategies.advisors(model))
    rest = draw(strategies.budgets()), draw(strategies.readings()), draw(PARAMS)
    try:
        setup = Setup(model, draw(st.sampled_from([advisor, Advisor(advisor.model)])), *rest)
        start(setup)
    except ConfigError:
        return Setup(model, advisor, *rest)
    return setup


class Conversations(RuleBasedStateMachine):
    edges: ClassVar = set()
    counts: ClassVar = Counter()

    @initialize(setup=setups(), opening=OPENINGS, side=st.sampled_from([False, False, True]))
    def start(self, setup, opening, side):
        setup = evolve(setup, advisor=evolve(setup.advisor, client_side=side))
        self.referee = Referee(setup)
        self.referee.edges = self.edges
        for reply in opening:
            while not self.referee.chat.can_send:
                self.play(
                    ("add_tool_result",) if self.referee.chat.pending_tool_calls else ("add_user",)
                )
            self.play(("next_request",))
            self.play(("answer", reply))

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
        for moves in PROBES:
            fork = self.referee.fork()
            if all(map(fork.play, moves)) and fork.chat.can_send:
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


def test_the_promises_hold_on_every_edge():
    edges, counts = Conversations.edges, Conversations.counts
    every_edge = {*tables.CONVERSATION.edges.values(), *tables.ADVISOR_EDGES.values()}
    run_state_machine_as_test(Conversations)
    # What one seed reaches varies with Hypothesis's version, so further ones may be needed.
    for number in range(10):
        if edges == every_edge:
            break
        run_state_machine_as_test(seed(number)(Conversations), settings=settings(max_examples=100))

    print(f"{counts['steps']:,} steps")
    assert {edge.dest for edge in edges} >= set(State)
    assert every_edge - edges == set()
    assert all(counts[move, True] for move in tables.CHANGES)
    assert all(counts[move, False] for move in ("add_user", "next_request", "answer", "fail"))


HOST_MOVES = st.one_of(
    named("answer", REPLIES), named("answer", REPLIES, st.integers(0, 12)), named("add_user")
)


@pytest.mark.parametrize("host", ["faithful", "drops"])
@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-sonnet-5-6"])
@pytest.mark.parametrize("pause", [("consult:open", "think"), ("think", "call")])
def test_the_repair_of_a_pause_recurs_after_the_reply_has_gone_on(pause, model, host):
    referee = HostReferee(Setup(model, Advisor("claude-opus-5-6", 1), Budget(2), host=host))
    for reply in (Reply(*pause, stop="pause_turn"), Reply("think", "say", "call"), Reply("say")):
        referee.play(("answer", reply))
    assert referee.refusal is None


def test_a_cut_call_between_thinking_blocks_takes_them_with_it():
    setup = Setup("claude-sonnet-4-6", Advisor("claude-opus-5-6", 1), Budget(2), host="faithful")
    referee = HostReferee(setup)
    for reply in (Reply("think", "call", "think", "say", stop="max_tokens"), Reply("say")):
        referee.play(("answer", reply))
    assert kinds(referee.request) == ["text"] * 3


def test_a_refusal_of_kept_history_is_cured_in_a_pause_too():
    budget = Budget(2, keep_history=True)
    setup = Setup("claude-sonnet-4-6", Advisor("claude-opus-5-6", 1), budget, host="faithful")
    referee, pause = HostReferee(setup), Reply(stop="pause_turn")
    for move in ((Reply("consult"), 0), (Reply("consult"), 6), (pause,), (Reply("say"),)):
        referee.play(("answer", *move))
    assert (referee.stop_reason, referee.refusal) == ("end_turn", None)


@given(setups(), st.sampled_from(["faithful", "drops", "trims"]), st.lists(HOST_MOVES, min_size=4))
def test_the_promises_hold_through_the_governor(setup, host, moves):
    referee = HostReferee(evolve(setup, host=host))
    for move in moves:
        referee.play(move)


@given(strategies.histories(), strategies.budgets(), st.booleans())
def test_an_adopted_history_goes_on_under_any_budget(valid, budget, rewound):
    assume(not budget.keep_history)
    chat = Conversation.from_request(valid, budget)
    if rewound and "rewind" in chat.allowed:
        chat.rewind()
    api = FakeAPI([Reply("think", *["consult"] * 3, "say")] * 2)
    earlier = chat.usage.advisor_calls
    for _ in range(2):
        chat.queue_user("More.")
        run(chat, api.client(), [READ])
    assert api.refusals == []
    assert budget.max_calls is None or api.advisor_calls <= max(0, budget.max_calls - earlier)


def test_a_subagent_may_spend_a_budget_that_was_raised_in_flight():
    referee = Referee(Setup("claude-haiku-4-5", Advisor("claude-sonnet-4-6", 1), Budget(1)))
    turn = [("add_user",), ("next_request",)]
    raised = [("set_budget", Budget(2)), ("subagent",), ("answer", Reply("consult", "say"))]
    assert all(map(referee.play, [*turn, *raised]))
    assert referee.chat.usage.advisor_calls == 2
