"""Taking back whole turns, and keeping a long conversation small."""

import inspect
import json

import anthropic
import pytest
from support.helpers import BINDING, PLAIN, conversation, send

from advisor_fsm import (
    ConfigError,
    Conversation,
    CreateParams,
    InvalidInput,
    InvalidTransition,
    State,
)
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


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_calls", "Budget"),
        ("max_call", "Budget"),
        ("max_uses", "Advisor"),
        ("sytem", "system"),
        ("tool", "tools"),
        ("adviser", "advisor"),
        ("output_format", "run"),
        ("System", "system"),
    ],
)
def test_a_near_miss_is_refused_wherever_parameters_are_given(name, meant):
    chat, wrong = conversation(), {name: 1}
    for give in (
        lambda: Conversation(PLAIN, 9, **wrong),
        lambda: chat.next_request(**wrong),
        lambda: chat.set_executor(PLAIN, **wrong),
        lambda: chat.subagent(PLAIN, **wrong),
        lambda: Conversation.from_dict(chat.to_dict(), **wrong),
    ):
        with pytest.raises(ConfigError, match=f"Did you mean .*{meant}"):
            give()


def test_a_parameter_like_no_other_passes_through():
    assert send(conversation(carbon_offset=True))["carbon_offset"] is True


def test_the_type_of_a_request_has_the_keys_that_create_and_stream_take():
    messages = anthropic.Anthropic(api_key="none").beta.messages
    create, stream = (
        inspect.signature(each).parameters for each in (messages.create, messages.stream)
    )
    refused = {"thread", "resumption", "server_timeout_minutes"}
    assert CreateParams.__annotations__.keys() <= (create.keys() & stream.keys()) - refused
    assert "stream" not in CreateParams.__annotations__


def test_only_an_error_about_a_move_lists_the_moves():
    chat = conversation()
    with pytest.raises(InvalidInput) as content:
        chat.add_user(" ")
    with pytest.raises(InvalidTransition) as move:
        chat.receive({})
    assert ["next_request" in str(each.value) for each in (content, move)] == [False, True]
    assert content.value.allowed == chat.allowed
