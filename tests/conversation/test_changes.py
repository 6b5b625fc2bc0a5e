"""Changing a conversation's tools, models, budget and history while it runs."""

import pytest
from support.helpers import (
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    SYSTEM,
    advice,
    call,
    change,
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
    text,
    thinking,
    tool,
    use,
)

from advisor_fsm import Advisor, AdvisorError, Budget, ConfigError, State, prompts

FORCED = {"type": "tool", "name": "advisor"}


def after_one_turn(model, **settings):
    chat = conversation(model, **settings)
    first = step(chat, thinking(), *pair(), "First answer.")
    chat.add_user("More.")
    return chat, first


def test_on_a_binding_model_changes_are_appended_and_the_thinking_stays():
    chat, first = after_one_turn(BINDING)
    chat.add_tools(tool("write"))
    chat.remove_tools("read")
    chat.add_instruction("Be brief.")
    sent = send(chat)
    assert sent["tools"] == [*first["tools"], tool("write") | {"defer_loading": True}]
    assert sent["messages"][-1] == system(
        change("tool_addition", "write"), *removal("read"), "Be brief."
    )
    assert "thinking" in kinds(sent)


@pytest.mark.parametrize(("model", "keeps_thinking"), [(PLAIN, True), ("claude-new", False)])
def test_elsewhere_they_are_edits(model, keeps_thinking):
    chat, _ = after_one_turn(model, system="Base.")
    chat.add_tools(tool("write"))
    chat.remove_tools("read")
    chat.add_instruction("Be brief.")
    sent = send(chat)
    assert [each["name"] for each in sent["tools"]] == ["write", "advisor"]
    assert sent["system"] == [text("Base."), text("Be brief.")]
    assert ("thinking" in kinds(sent)) == keeps_thinking


def test_another_advisor_is_an_edit_that_voids_bound_thinking():
    chat, _ = after_one_turn(BINDING)
    chat.set_advisor(Advisor("claude-fable-5-2"))
    sent = send(chat)
    assert (declared(sent)["model"], "thinking" in kinds(sent)) == ("claude-fable-5-2", False)


def test_off_and_on_again():
    chat, first = after_one_turn(BINDING)
    chat.disable_advisor()
    assert step(chat, "B.")["messages"][-1] == system(*removal())
    assert chat.state is State.IDLE
    chat.enable_advisor()
    chat.add_user("Again.")
    sent = send(chat)
    assert (sent["messages"][-1], sent["tools"]) == (
        system(change("tool_addition")),
        first["tools"],
    )


def test_a_larger_budget_leaves_budget_exhausted_without_an_edit():
    chat = conversation(BINDING, max_calls=1)
    first = step(chat, thinking(), *pair(), "A.")
    chat.set_budget(Budget(max_calls=5))
    assert chat.state is State.IDLE
    chat.add_user("More.")
    sent = send(chat)
    assert (sent["tools"], "thinking" in kinds(sent)) == (first["tools"], True)


def test_the_history_is_made_fit_for_a_model_without_system_messages():
    chat, _ = after_one_turn(BINDING, max_calls=1)
    chat.add_instruction("Be brief.")
    step(chat, thinking("b"), "B.")
    chat.set_executor(HAIKU, max_tokens=99)
    chat.add_user("Again.")
    sent = send(chat)
    assert (sent["model"], sent["max_tokens"], sent["system"]) == (HAIKU, 99, [text("Be brief.")])
    assert (declared(sent), set(kinds(sent)), "system" in roles(sent)) == (None, {"text"}, False)


def test_changes_wait_while_a_call_is_open():
    chat, first = after_one_turn(SYSTEM)
    step(chat, call("srvtoolu_2"), stop="pause_turn")
    chat.set_executor(PLAIN)
    chat.disable_advisor()
    chat.replace_history("A summary.")
    resumed = step(chat, advice("srvtoolu_2"), use(), stop="tool_use")
    assert (resumed["model"], resumed["tools"], holds(resumed, "First answer.")) == (
        SYSTEM,
        first["tools"],
        True,
    )
    chat.add_tool_result("toolu_1", "A result.")
    sent = send(chat)
    assert (sent["model"], declared(sent), holds(sent, "First answer.")) == (PLAIN, None, False)
    assert all(holds(sent, words) for words in ("A summary.", "More.", "A result."))


def test_a_consultation_is_forced_by_tool_choice_for_one_answered_request():
    chat = conversation()
    chat.force_consultation()
    send(chat)
    chat.fail()
    assert send(chat)["tool_choice"] == FORCED
    chat.receive(response(*pair(), use(), stop="tool_use"))
    chat.add_tool_result("toolu_1", "A")
    assert "tool_choice" not in send(chat)


@pytest.mark.parametrize(
    "settings", [{"model": BINDING}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}]
)
def test_or_else_by_a_reminder(settings):
    chat = conversation(**settings)
    chat.force_consultation()
    sent = step(chat, "A.")
    assert ("tool_choice" in sent, sent["messages"][-1]["content"]) == (False, prompts.CONSULT_NOW)
    assert chat.rewind() == "Go."


@pytest.mark.parametrize("model", [PLAIN, BINDING])
@pytest.mark.parametrize(
    "cut", [lambda chat: chat.trim(max_messages=2), lambda chat: chat.replace_history("S.")]
)
def test_a_cut_keeps_the_spend_and_the_advisor_off(model, cut):
    chat, _ = after_one_turn(model, max_calls=1)
    step(chat, thinking("b"), "B.")
    cut(chat)
    assert (chat.state, chat.usage.advisor_calls) == (State.BUDGET_EXHAUSTED, 1)
    chat.add_user("Again.")
    sent = send(chat)
    assert not holds(sent, "First answer.")
    assert declared(sent) is None or kinds(sent).count("tool_removal") == 1
    assert holds(chat.transcript, "First answer.")


def test_a_subagent_inherits_the_advisor_and_what_is_left():
    chat, _ = after_one_turn(PLAIN, max_uses=1, max_calls=3)
    child = chat.subagent(HAIKU, system=prompts.HAIKU_EXECUTOR)
    assert (child.advisor, child.budget.max_calls, child.messages) == (chat.advisor, 2, [])
    assert chat.subagent("claude-fable-5-2", advisor=False).advisor is None
    with pytest.raises(ConfigError, match="cannot advise"):
        chat.subagent("claude-fable-5-2")


@pytest.mark.parametrize(
    ("move", "argument", "cause"),
    [
        ("set_executor", ["claude-fable-5-2"], "cannot advise"),
        ("set_advisor", [Advisor(HAIKU)], "cannot advise"),
        ("set_budget", [5], "Budget"),
        ("add_tools", [tool("read")], "Two tools"),
        ("add_tools", [tool("advisor")], "Rename"),
        ("add_tools", [Advisor(STRONG).to_tool()], "set_advisor"),
        ("remove_tools", ["write"], "no tool named"),
        ("add_instruction", [" "], "blank"),
        ("replace_history", [""], "blank"),
        ("trim", [], "max_messages"),
        ("force_consultation", [], "set_budget"),
        ("enable_advisor", [], "set_budget"),
    ],
)
def test_an_impossible_change_leaves_all_as_it_was(move, argument, cause):
    chat, _ = after_one_turn(PLAIN, max_calls=1)
    before = chat.to_dict()
    with pytest.raises(AdvisorError, match=cause):
        getattr(chat, move)(*argument)
    assert chat.to_dict() == before


def test_a_new_summary_replaces_the_old_one():
    chat = conversation()
    for number in range(3):
        step(chat, use(f"t{number}"), stop="tool_use")
        chat.add_tool_result(f"t{number}", "A")
        chat.replace_history(f"Summary {number}.")
    assert [holds(chat.messages, f"Summary {number}.") for number in range(3)] == [
        False,
        False,
        True,
    ]


def test_an_instruction_given_again_overrules_those_in_between():
    chat = conversation(BINDING)
    for language in ("French.", "English.", "French."):
        chat.add_instruction(language)
        assert step(chat, "A.")["messages"][-1] == system(language)
        chat.add_user("More.")


@pytest.mark.parametrize("carried", [False, True])
def test_a_signed_compaction_does_not_switch_the_advisor_back_on(carried):
    summary = {"type": "compaction", "content": "S.", "signature": "s"}
    chat, _ = after_one_turn(BINDING)
    chat.disable_advisor()
    step(chat, summary | ({"tool_changes": [change()]} if carried else {}), stop="compaction")
    assert roles(step(chat, "A.")) == ["assistant"] + ["user", "system"] * (not carried)
    chat.enable_advisor()
    chat.add_user("Again.")
    assert send(chat)["messages"][-1] == system(change("tool_addition"))
