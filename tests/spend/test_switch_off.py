"""How and when the advisor leaves the requests once its budget is spent."""

import pytest
from support.helpers import (
    BETA,
    BINDING,
    PLAIN,
    SYSTEM,
    call,
    conversation,
    declared,
    holds,
    kinds,
    pair,
    removal,
    response,
    roles,
    send,
    step,
    system,
    thinking,
    use,
)

from advisor_fsm import AdvisorState, State
from advisor_fsm.testing import FakeAPIError


def spent(model, **settings):
    chat = conversation(model, max_calls=1, **settings)
    first = step(chat, thinking("a"), *pair(), thinking("b"), "A.")
    assert (chat.state, chat.advisor_state) == (State.BUDGET_EXHAUSTED, AdvisorState.OFF)
    chat.add_user("More.")
    return chat, first


@pytest.mark.parametrize("model", [SYSTEM, BINDING])
def test_with_system_messages_the_tools_stay_and_a_removal_is_appended(model):
    chat, first = spent(model)
    sent = send(chat)
    assert (sent["tools"], sent["messages"][-1]) == (first["tools"], system(*removal()))
    assert kinds(sent).count("thinking") == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"model": PLAIN},
        {"model": "claude-new"},
        {"model": BINDING, "fallbacks": [{"model": PLAIN}]},
    ],
)
def test_without_them_the_tool_and_its_pairs_go_and_the_advice_stays(settings):
    sent = send(spent(**settings)[0])
    assert (declared(sent), set(kinds(sent))) == (None, {"text"})
    assert holds(sent, "Measure first.")


def test_keep_history_keeps_the_blocks_and_the_beta_until_the_api_objects():
    chat, _ = spent(PLAIN, keep_history=True)
    sent = send(chat)
    assert (declared(sent), sent["betas"]) == (None, [BETA])
    assert "advisor_tool_result" in kinds(sent)
    assert chat.fail(FakeAPIError(400, "advisor_tool_result needs the advisor tool")) is True
    assert "advisor_tool_result" not in kinds(send(chat))


def test_a_tool_choice_that_names_the_advisor_goes_with_it():
    chat, first = spent(SYSTEM, tool_choice={"type": "tool", "name": "advisor"})
    assert "tool_choice" in first
    assert "tool_choice" not in send(chat)


def test_a_removal_moves_behind_the_next_message_and_is_repeated_after_a_compaction():
    chat, _ = spent(BINDING)
    step(chat, stop="refusal")
    chat.add_user("Other.")
    assert roles(step(chat, {"type": "compaction", "content": "S."}, "A."))[2:] == [
        "user",
        "user",
        "system",
    ]
    chat.add_user("Again.")
    assert kinds(send(chat)).count("tool_removal") == 2


@pytest.mark.parametrize("refusal", [True, False])
def test_a_removal_that_is_refused_or_ignored_falls_back_to_dropping_the_tool(refusal):
    chat, _ = spent(BINDING)
    send(chat)
    if refusal:
        assert chat.fail(FakeAPIError(400, "tool_removal is not supported for this tool")) is True
    else:
        chat.receive(response(*pair(2), "B."))
        chat.add_user("Again.")
    sent = send(chat)
    assert (declared(sent), set(kinds(sent))) == (None, {"text"})


def test_paid_advice_is_kept_to_the_end_of_its_turn():
    chat = conversation(max_calls=1)
    step(chat, *pair(), use(), stop="tool_use")
    assert chat.advisor_state is AdvisorState.DUE_OFF
    chat.add_tool_result("toolu_1", "A")
    assert "advisor_tool_result" in kinds(step(chat, "Done."))
    assert chat.advisor_state is AdvisorState.OFF


def test_switching_off_waits_for_a_pause():
    chat = conversation(BINDING, max_calls=1)
    step(chat, *pair(), call("srvtoolu_2", "web_search"), stop="pause_turn")
    assert (chat.advisor_state, roles(send(chat))) == (AdvisorState.DUE_OFF, ["user", "assistant"])
