"""Taking back whole turns, and keeping a long conversation small."""

import json

import pytest
from support.helpers import BINDING, PLAIN, conversation

from advisor_fsm import InvalidInput, State
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply


def busy(request):
    is_prompt = "tool_result" not in str(request["messages"][-1])
    return Reply("think", "consult", "call") if is_prompt else Reply("think", "say")


def talk(chat, api, *prompts):
    for prompt in prompts:
        chat.add_user(prompt)
        run(chat, api.client())
    return chat


def test_regenerate_and_edit_work_after_tool_use():
    api = FakeAPI(busy)
    chat = talk(conversation(BINDING, prompt=None), api, "One.", "Two.", "Three.")
    talk(chat, api, chat.rewind(turns=1))
    assert api.requests[-2]["messages"] == api.requests[-4]["messages"]
    chat.queue_user("Four.")
    assert (chat.rewind(turns=3), chat.state, len(chat.messages)) == ("Two.", State.IDLE, 4)
    assert (chat.usage.advisor_calls, api.refusals) == (4, [])


@pytest.mark.parametrize("turns", [0, -1, 2, True, "1"])
def test_turns_that_are_not_there_are_refused(turns):
    chat = talk(conversation(prompt=None), FakeAPI(busy), "One.")
    before = chat.to_dict()
    with pytest.raises(InvalidInput):
        chat.rewind(turns=turns)
    assert chat.to_dict() == before


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_forget_keeps_a_window_small_and_hands_over_the_rest(model):
    api, chat, sizes, archive = FakeAPI(busy), conversation(model, prompt=None), [], []
    for _ in range(60):
        talk(chat, api, "The same prompt.")
        chat.trim(max_messages=8)
        archive += chat.forget()
        sizes.append(len(json.dumps(chat.to_dict())))
    said = [each for each in archive + chat.transcript if each["role"] != "log"]
    assert [each["content"] for each in said[1::2]] == [each["content"] for each in api.responses]
    assert (len(said), len(chat.transcript), len(chat.consultations)) == (240, 8, 2)
    assert sizes[-1] < sizes[10] * 1.02
    assert (chat.usage.advisor_calls, api.refusals) == (60, [])


@pytest.mark.parametrize("cut", ["trim", "replace_history", "compact", "rewind"])
def test_context_tokens_follow_a_cut(cut):
    api = FakeAPI()
    chat = talk(conversation(prompt=None), api, *["Words. " * 500] * 10)
    before = chat.usage.context_tokens
    {
        "trim": lambda: chat.trim(max_messages=4),
        "replace_history": lambda: chat.replace_history("Summary. " * 200),
        "compact": lambda: (chat.compact(), run(chat, api.client())),
        "rewind": lambda: chat.rewind(turns=7),
    }[cut]()
    estimate = chat.usage.context_tokens
    assert abs(estimate - talk(chat, api, "Hi.").usage.context_tokens) < before * 0.02
