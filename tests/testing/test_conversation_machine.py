"""`ConversationMachine`, as the author of a wrapper uses it."""

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from advisor_fsm import Conversation
from advisor_fsm.testing import ConversationMachine, strategies


class Tags:
    def __init__(self, chat):
        self.chat = chat

    def next_request(self):
        return self.chat.next_request() | {"metadata": {"user_id": "team"}}


class DropsTools(Tags):
    def next_request(self):
        request = self.chat.next_request()
        return request | {"tools": []} if len(request["messages"]) > 2 else request


class Swallows(Conversation):
    def queue_user(self, content):
        super().queue_user("Something else.")


def machine_over(wrapper, chosen=lambda _: True):
    class Machine(ConversationMachine):
        configurations = strategies.configurations().filter(chosen)

        def wrap(self, chat):
            return wrapper(chat)

    quick = settings(
        max_examples=15, stateful_step_count=15, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(Machine, settings=quick)


def test_the_machine_passes_a_right_wrapper_and_fails_wrong_ones():
    machine_over(Tags)
    with pytest.raises(AssertionError, match="Promise 1"):
        # `keep_history` opts out of the rule that this wrapper breaks.
        machine_over(DropsTools, lambda each: not each["budget"].keep_history)
    with pytest.raises(AssertionError, match="Promise 3"):
        machine_over(lambda chat: Swallows.from_dict(chat.to_dict()))
