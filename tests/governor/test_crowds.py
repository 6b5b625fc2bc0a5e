"""Several users share one governor, on a host that edits their histories.

Judged by the simulator's own count: nobody gets another's content, nobody exceeds the budget, and
nobody is denied it without a reason. The model below knows who is who, which the governor does not.
"""

import json
from collections import Counter
from itertools import count
from typing import ClassVar

import pytest
from attrs import Factory, define
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)
from support.helpers import BINDING, PLAIN, STRONG, SYSTEM

from advisor_fsm import Advisor, Budget
from advisor_fsm.governor import Governor
from advisor_fsm.testing import FakeAPI, Reading, Reply
from advisor_fsm.testing.simulator.view import ServerView, count_advice, every_block

pytestmark = pytest.mark.usefixtures("either_store")

LIMIT = 2
HABITS = ("drops", "merges", "trims", "summarises", "has a clock")
TURN = {
    "who": st.integers(0, 3),
    "consults": st.sampled_from([True, True, False]),
    "is_common": st.booleans(),
    "losses": st.sampled_from([0, 0, 0, 0, 1, 2]),
}


@define
class User:
    name: str | None
    history: list
    said: tuple = ()
    """Every question and answer on the way here, whatever the host has cut."""
    on_branch: int = 0
    """The simulator's consultations on the way here."""
    in_all: int = 0
    """Those on every branch since the conversation could be told from any other."""
    charged: int = 0
    """The most that there is a reason to charge it with."""
    is_certain: bool = False
    shares_primer: bool = False
    before_last_turn: tuple | None = None
    own_ids: set = Factory(set)


def text_of(message):
    return "".join(block.get("text", "") for block in every_block([message])).replace("\n", "")


def ids_in(messages):
    return {b["id"] for b in every_block(messages) if b["type"] == "server_tool_use"}


def is_marked(messages):
    return any(block["type"] != "text" for block in every_block(messages))


class Crowd(RuleBasedStateMachine):
    seen: ClassVar = Counter()

    @initialize(
        habits=st.sets(st.sampled_from(HABITS)),
        model=st.sampled_from([PLAIN, SYSTEM, BINDING]),
        thinks=st.sampled_from([False, False, True]),
        named=st.sets(st.integers(0, 3), max_size=2),
        primed=st.sets(st.integers(0, 3)),
    )
    def start(self, habits, model, thinks, named, primed):
        self.habits, self.model, self.thinks, self.serial = habits, model, thinks, count()
        self.governor = Governor(Advisor(STRONG, max_uses=1), Budget(LIMIT))
        self.api = FakeAPI(seed=0)
        self.asked_with, self.charges, self.primer_charged = {}, [], 0
        primer = User(None, [])
        self.turn(primer, "Read the policy.", Reply(*["think"] * thinks, "say:Ready."), 0)
        self.users = [
            User(f"user {who}" if who in named else None, list(primer.history) * (who in primed))
            for who in range(4)
        ]
        for user in self.users:
            user.said = primer.said * bool(user.history)
            user.shares_primer = is_marked(user.history) and not user.name

    @rule(**TURN)
    def speak(self, who, consults, is_common, losses):
        user, number = self.users[who], next(self.serial)
        prompt, answer = ("Yes", "Done.") if is_common else (f"Question {number}", f"No. {number}")
        user.before_last_turn = user.history, user.said, user.on_branch, prompt
        self.turn(user, prompt, self.reply(consults, answer), losses)

    @rule(**TURN)
    def regenerate(self, who, consults, is_common, losses):
        user = self.users[who]
        if user.before_last_turn:
            user.history, user.said, user.on_branch, prompt = user.before_last_turn
            if not (user.name or is_marked(user.history)):
                # Nothing tells this from a stranger who has said the same so far.
                user.in_all, user.is_certain = user.on_branch, False
            answer = "Done." if is_common else f"No. {next(self.serial)}"
            self.turn(user, prompt, self.reply(consults, answer), losses)
            self.seen["regenerated"] += 1

    def reply(self, consults, answer):
        parts = ["think"] * self.thinks + ["say:Well. "] + ["consult"] * consults
        return Reply(*parts, f"say:{answer}")

    def turn(self, user, prompt, reply, losses):
        user.history = [*self.cut(user.history), {"role": "user", "content": prompt}]
        for _ in range(losses):
            self.send(user, reply)[0].fail(TimeoutError())
        attempt, response = self.send(user, reply, arrives=True)
        attempt.receive(response)
        content = response["content"]
        if "drops" in self.habits:
            content = [block for block in content if block["type"] in ("text", "thinking")]
        if "merges" in self.habits:
            text = "\n".join(block["text"] for block in content if block["type"] == "text")
            content = [*(b for b in content if b["type"] != "text"), {"type": "text", "text": text}]
        user.history = [*user.history, {"role": "assistant", "content": content}]
        user.said += (prompt, text_of(user.history[-1]))
        if not user.name:
            self.charges.append((user.said, user.charged))

    def cut(self, history):
        if "summarises" in self.habits and len(history) > 6:
            self.seen["summarised"] += 1
            return [{"role": "user", "content": f"Summary {next(self.serial)}"}, *history[-3:]]
        self.seen["trimmed"] += "trims" in self.habits and len(history) > 4
        return history[-4:] if "trims" in self.habits else history

    def send(self, user, reply, arrives=False):
        system = f"It is {next(self.serial)}." if "has a clock" in self.habits else "Be kind."
        asked = {"model": self.model, "max_tokens": 99, "system": system, "messages": user.history}
        attempt = self.governor.start(asked | {"betas": []}, name=user.name)
        response = self.api.respond(attempt.request, reply)[1]  # A 400 raises.
        self.nothing_crosses(user, asked, attempt.request)
        is_offered = "advisor" in ServerView(attempt.request, Reading()).offered()
        self.allow_for_what_cannot_be_told_apart(user)
        assert is_offered or user.charged >= LIMIT, "Denied without a reason."
        self.seen["denied"] += not is_offered

        advice = count_advice(response["content"])
        user.on_branch, user.in_all = user.on_branch + advice, user.in_all + advice
        assert not advice or max(user.on_branch, user.in_all) <= LIMIT, "Over the budget."
        charge = advice if arrives else is_offered
        user.charged += charge
        self.primer_charged += charge * user.shares_primer
        for call_id in ids_in([response]):
            user.own_ids.add(call_id)
            self.asked_with[call_id] = json.dumps([system, *map(text_of, user.history)])
        return attempt, response

    def nothing_crosses(self, user, asked, sent):
        texts = [asked["system"], *map(text_of, asked["messages"])]
        identical = {json.dumps(texts[:end]) for end in range(len(texts))}
        for call_id in ids_in(sent["messages"]) - ids_in(asked["messages"]):
            is_proved = not user.name and self.asked_with[call_id] in identical
            assert call_id in user.own_ids or is_proved, "Another user's advice."
            self.seen["restored"] += 1

    def allow_for_what_cannot_be_told_apart(self, user):
        if user.shares_primer:
            user.charged = max(user.charged, self.primer_charged)
        if not user.name and not is_marked(user.history):
            shown = [text_of(each) for each in user.history[:-1]]
            shown = tuple(text for text in shown if not text.startswith("Summary"))
            alike = (charged for said, charged in self.charges if said[-len(shown) :] == shown)
            user.charged = max([user.charged, *alike])


def test_the_first_window_that_a_host_cuts_is_not_taken_for_a_strangers_whole_history():
    crowd = Crowd()
    crowd.start({"drops", "trims", "merges"}, PLAIN, False, set(), set())
    story = [(2, True, False), (0, True, True), *[(2, True, True)] * 2, (0, False, True)]
    for who, consults, is_common in [*story, (2, True, False)]:
        crowd.speak(who, consults, is_common, losses=0)
    assert crowd.users[2].in_all == LIMIT


def test_a_crowd_is_kept_apart_and_within_budget():
    run_state_machine_as_test(Crowd, settings=settings(stateful_step_count=40))
    assert min(Crowd.seen[what] for what in Crowd.seen) > 50, Crowd.seen
    assert Crowd.seen.keys() == {"regenerated", "summarised", "trimmed", "denied", "restored"}
