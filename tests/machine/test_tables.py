"""The tables decide, and they decide before anything changes."""

import logging
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import BINDING, conversation, declared, kinds, pair, send, step, use

from advisor_fsm import Advisor, AdvisorError, AdvisorState, Budget, State
from advisor_fsm.machine import tables
from advisor_fsm.machine.tables import Outcome
from advisor_fsm.testing.proofs.exhaustive import scenarios
from advisor_fsm.testing.proofs.judge import Setup
from advisor_fsm.testing.proofs.referee import Referee

MOVES = list({repr(m): m for s in scenarios() if not s.setup.host for m in s.alphabet}.values())


@pytest.mark.parametrize("table", [tables.CONVERSATION, tables.ADVISOR])
def test_a_state_and_an_outcome_have_exactly_one_next_state(table):
    assert all(table.next(edge.source, outcome) is edge.dest for edge, outcome in table.rows)


def rewire(monkeypatch, name, outcome, dest):
    rows = getattr(tables, name).rows
    rows = [(e.move, (e.source,), o, dest if o is outcome else e.dest) for e, o in rows]
    monkeypatch.setattr(tables, name, tables.Table(rows))
    return getattr(tables, name)


def test_another_row_gives_another_state(monkeypatch):
    chat = conversation()
    rewire(monkeypatch, "CONVERSATION", Outcome.TURN_OVER, State.BUDGET_EXHAUSTED)
    step(chat, "A.")
    assert chat.state is State.BUDGET_EXHAUSTED


def test_the_request_follows_the_advisors_table(monkeypatch):
    chat = conversation(max_calls=1)
    table = rewire(monkeypatch, "ADVISOR", Outcome.NEEDED, AdvisorState.OFF)
    monkeypatch.setattr("advisor_fsm.machine.offer.ADVISOR", table)
    step(chat, *pair(), use(), stop="tool_use")
    chat.add_tool_result("toolu_1", "A")
    sent = send(chat)
    assert (declared(sent), "advisor_tool_result" in kinds(sent)) == (None, False)


class Asked(Exception):
    pass


class Refuses:
    def next(self, *_):
        raise Asked


@given(st.lists(st.sampled_from(MOVES), min_size=10, max_size=40))
def test_nothing_has_changed_when_the_table_is_asked(moves):
    referee = Referee(Setup(BINDING, Advisor("claude-fable-5-2", 1), Budget(2)))
    for move in moves:
        if move[0] != "stream" and referee.events is None:
            fork = referee.fork()
            with pytest.MonkeyPatch.context() as patch, suppress(Asked, AdvisorError):
                patch.setattr(tables, "CONVERSATION", Refuses())
                assert not fork.play(move), "The move was made without asking the table."
            assert fork.chat.to_dict() == referee.saved
        referee.play(move)


def test_only_the_hosts_own_machines_log():
    program = f"""
import logging, transitions
from advisor_fsm import Conversation
logging.basicConfig(level={logging.INFO})
Conversation("{BINDING}", 9).add_user("Go.")
transitions.Machine(states=["a"], initial="a", name="host").to_a()
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.splitlines()
    assert {line.split(b":")[2] for line in lines} == {b"host"}
