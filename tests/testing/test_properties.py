"""The first four promises, over all moves, legal and illegal. `Referee` holds the invariants."""

from collections import Counter
from typing import ClassVar

import pytest
from attrs import evolve
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    run_state_machine_as_test,
)
from support.helpers import READ, kinds
from support.hosts import HOST_MOVES

from advisor_fsm import Advisor, Budget, Conversation, State
from advisor_fsm.machine import tables
from advisor_fsm.sdk import run
from advisor_fsm.testing import ConversationMachine, FakeAPI, Reply, strategies
from advisor_fsm.testing.proofs.judge import HostReferee, Setup
from advisor_fsm.testing.proofs.referee import Referee
from advisor_fsm.testing.proofs.stateful import setups


class Conversations(ConversationMachine):
    edges: ClassVar = set()
    counts: ClassVar = Counter()

    def _play(self, move):
        self.referee.edges = self.edges
        self.counts.update(["steps", (move[0], super()._play(move))])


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


@pytest.mark.parametrize("host", ["faithful", "drops"])
@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "claude-sonnet-5-6"])
@pytest.mark.parametrize("pause", [("consult:open", "think"), ("think", "call")])
def test_the_repair_of_a_pause_recurs_after_the_reply_has_gone_on(pause, model, host):
    referee = HostReferee(Setup(model, Advisor("claude-opus-5-6", 1), Budget(2), host=host))
    for reply in (Reply(*pause, stop="pause_turn"), Reply("think", "say", "call"), Reply("say")):
        referee.play(("answer", reply))
    assert referee.refusal is None


@pytest.mark.parametrize("host", ["faithful", "drops"])
def test_code_that_lost_its_container_stays_out(host):
    setup = Setup("claude-unknown", Advisor("claude-opus-5-6", 1), Budget(2), host=host)
    referee = HostReferee(setup)
    for reply in (Reply("program"), Reply("think", "search:open"), Reply("say")):
        referee.play(("answer", reply))
    assert kinds(referee.request)[:3] == ["text", "tool_use", "tool_result"]


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-sonnet-4-6"])
@pytest.mark.parametrize("before", ["consult", "call"])
def test_a_window_with_only_wordless_replies_keeps_the_count(model, before):
    referee = HostReferee(Setup(model, Advisor("claude-opus-5-6", 1), Budget(1), host="trims"))
    wordless = [
        Reply(before),
        Reply("fallback", stop="pause_turn" if before == "consult" else None),
    ]
    for reply in (Reply("consult", "say"), *wordless, Reply("consult")):
        referee.play(("answer", reply))
    assert (referee.advice, "fallback" in kinds(referee.request)) == (1, True)


@pytest.mark.parametrize(
    "first", [Reply(stop="pause_turn"), Reply("consult", "call", stop="refusal")]
)
def test_an_odd_reply_that_a_dropping_host_keeps_goes_back(first):
    setup = Setup("claude-unknown", Advisor("claude-opus-5-6", 2), Budget(4), host="drops")
    referee = HostReferee(setup)
    for move in (
        ("answer", first),
        ("answer", Reply(status=429)),
        ("add_user",),
        ("answer", Reply()),
    ):
        referee.play(move)
    assert kinds(referee.request).count("advisor_tool_result") == len(first.parts) // 2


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
