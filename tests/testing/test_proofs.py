"""The exhaustive check closes, and it catches each fault that is planted in the library."""

import json
import sys

import pytest

from advisor_fsm.cli import main
from advisor_fsm.conversation import Conversation, inputs, send
from advisor_fsm.conversation.data import ConversationData
from advisor_fsm.governor import prepare as governor_building
from advisor_fsm.governor.prepare import Draft
from advisor_fsm.history import edits
from advisor_fsm.history.messages import History
from advisor_fsm.machine import offer, tables
from advisor_fsm.spend.accounts import Account
from advisor_fsm.spend.budget import Budget
from advisor_fsm.testing.proofs.exhaustive import scenarios, verify
from advisor_fsm.testing.proofs.judge import BrokenPromise
from advisor_fsm.wire import blocks


def test_the_exhaustive_check_closes_having_taken_every_edge(capsys):
    assert main(["verify", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts["edges_taken"] == len(tables.CONVERSATION.edges.values()) + len(
        tables.ADVISOR_EDGES.values()
    )
    assert counts["requests_judged"] > 5000


def test_its_alphabets_hold_every_move():
    used = {move[0] for scenario in scenarios() for move in scenario.alphabet}
    names = {
        {"receive": "answer", "feed": "stream"}.get(n, n)
        for each in tables.ALLOWED.values()
        for n in each
    }
    assert names <= used


def keep_the_blocks(patch):
    patch.setattr(edits, "leave_out_advisor", list)


def strip_results_only(patch):
    def strip(messages):
        return edits.edit_blocks(
            messages, lambda b, _: None if b["type"] == blocks.ADVISOR_RESULT else b
        )

    patch.setattr(edits, "leave_out_advisor", strip)


def drop_the_tool_mid_call(patch):
    off = offer.Offer(tables.OFF, offer.Action.UNDECLARE)
    patch.setattr(send, "_resume", lambda data, _: send._declare(data, off))


def count_down_under_bound_thinking(patch):
    patch.setattr(offer, "_can_be_declared", lambda terms, *_: terms.advisor is not None)
    patch.setattr(edits, "leave_out_thinking", lambda messages, *_: list(messages))


def release_text_mid_call(patch):
    honest = Conversation._add_input

    def add_input(chat, move, content):
        honest(chat, move, content)
        if chat.state is tables.READY:
            chat._data.release()

    patch.setattr(Conversation, "_add_input", add_input)


def leave_the_system_message(patch):
    patch.setattr(
        History, "_insert_before_system", lambda self, message: self.messages.append(message)
    )


def resend_a_cut_call(patch):
    patch.setattr(edits, "leave_out_client_calls", list)


def ignore_the_budget(patch):
    patch.setattr(Budget, "left", lambda *_, **__: 5)


def overlook_encrypted_advice(patch):
    honest = blocks.is_advice

    def is_advice(block):
        return honest(block) and "encrypted_content" not in block["content"]

    for module in list(sys.modules.values()):
        if vars(module).get("is_advice") is honest:
            patch.setattr(module, "is_advice", is_advice)


def forget_held_text(patch):
    patch.setattr(
        ConversationData, "leave_out_open_calls", lambda data, _: data.pending.take_held()
    )


def change_before_refusing(patch):
    patch.setattr(inputs, "has_input", lambda data: data.journal.log("Looked."))


def forget_the_removal(patch):
    patch.setattr(governor_building, "with_insertions", lambda messages, *_: list(messages))


def lose_dropped_advice(patch):
    patch.setattr(governor_building, "restored", lambda request, _: request["messages"])


def charge_no_conversation(patch):
    patch.setattr(Account, "settle", lambda self, *_: setattr(self, "reserved", Account().reserved))


def send_without_repair(patch):
    patch.setattr(Draft, "repair", lambda *_, **__: None)


FAITHFUL, DROPS = "faithful host on claude-sonnet-5-6", "drops host on claude-sonnet-5-6"
PLAIN, BINDING = "turns on claude-sonnet-4-6", "turns on claude-sonnet-5-6"


@pytest.mark.parametrize(
    ("plant", "scenario", "verdict"),
    [
        (keep_the_blocks, PLAIN, "Promise 1.*require the advisor tool to be declared"),
        (strip_results_only, PLAIN, "Promise 1.*without a corresponding `advisor_tool_result`"),
        (drop_the_tool_mid_call, "keep_history", "Promise 1.*pending `server_tool_use`"),
        (count_down_under_bound_thinking, BINDING, "Promise 1.*bound to a different conversation"),
        (release_text_mid_call, PLAIN, "Promise 1.*without a corresponding `advisor_tool_result`"),
        (leave_the_system_message, BINDING, "Promise 1.*comes before a user message"),
        (resend_a_cut_call, PLAIN, "Promise 1.*`tool_use`"),
        (change_before_refusing, PLAIN, "Promise 2"),
        (forget_held_text, PLAIN, "Promise 3"),
        (overlook_encrypted_advice, BINDING, "Promise 4"),
        (overlook_encrypted_advice, FAITHFUL, "Promise 4"),
        (forget_the_removal, FAITHFUL, "Promise 1.*bound to a different conversation"),
        (lose_dropped_advice, DROPS, "Promise 3: advice did not go back"),
        (charge_no_conversation, FAITHFUL, "Promise 4: 3 consultations"),
        (send_without_repair, FAITHFUL, "Promise 1"),
        (ignore_the_budget, PLAIN, "Promise 4"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, plant, scenario, verdict):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=verdict):
        verify(each for each in scenarios() if each.name == scenario)
