"""`FakeAPI`: what it answers and what it refuses."""

from contextlib import nullcontext
from copy import deepcopy

import anthropic
import httpx2
import pytest
from hypothesis import given
from support.helpers import (
    GO,
    PLAIN,
    STRONG,
    ask,
    assistant,
    call,
    change,
    kinds,
    pair,
    result,
    system,
    tool,
    use,
    user,
)

from advisor_fsm import Advisor, ConfigError, Conversation
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reading, Reply, strategies


def carried_on(api, sent, *more):
    answer = api.create(**sent)
    return sent | {"messages": [*sent["messages"], assistant(*answer["content"]), *more]}


def test_a_refusal_reaches_the_sdk_in_the_apis_shape():
    with pytest.raises(anthropic.BadRequestError) as caught:
        FakeAPI().client().beta.messages.create(**ask(user(result())))
    error = caught.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith("messages.0.content.0: unexpected `tool_use_id` found in")


@pytest.mark.parametrize(
    ("tamper", "refused"),
    [
        (lambda sent: sent.update(system="New."), True),
        (lambda sent: sent["tools"][1].update(max_uses=1), True),
        (lambda sent: sent["messages"][0]["content"][0].update(text="Other."), True),
        (lambda sent: sent["messages"][3]["content"].pop(0), True),
        (lambda sent: sent["messages"][1]["content"].pop(0), False),
        (lambda sent: sent["messages"][5]["content"].pop(0), False),
        (lambda sent: sent["messages"][0].update(content="Go."), False),
        (lambda sent: sent["tools"][0].update(cache_control={"type": "ephemeral"}), False),
        (lambda sent: sent["tools"].append(tool("late") | {"defer_loading": True}), False),
        (lambda sent: sent.update(system="New.", model=PLAIN), False),
    ],
)
def test_signatures_cover_what_the_protocol_says(tamper, refused):
    api, sent = FakeAPI([Reply("think", "say")] * 3), ask(GO)
    for _ in range(3):
        sent = carried_on(api, sent, user("More."))
    tamper(sent := deepcopy(sent))
    with pytest.raises(FakeAPIError, match="bound to a different") if refused else nullcontext():
        FakeAPI().create(**sent)


def test_a_pair_removed_from_between_thinking_is_refused_on_any_model():
    api = FakeAPI([Reply("think", "consult", "think", "say")])
    sent = carried_on(api, ask(GO, model=PLAIN), GO)
    del sent["messages"][1]["content"][1:3]
    with pytest.raises(FakeAPIError, match="cannot be modified"):
        api.create(**sent)


@pytest.mark.parametrize(("per", "calls"), [("turn", 2), ("request", 3)])
def test_max_uses(per, calls):
    api = FakeAPI(
        [Reply("consult", "call"), Reply(*["consult"] * 3)], reading=Reading(max_uses_per=per)
    )
    sent = carried_on(api, ask(GO))
    sent["messages"].append(user(result(sent["messages"][1]["content"][-1]["id"])))
    answer = api.create(**sent)
    assert api.advisor_calls == calls
    assert answer["content"][-1]["content"]["error_code"] == "max_uses_exceeded"


@pytest.mark.parametrize(
    ("reading", "calls"),
    [
        (Reading(), 1),
        (Reading(compaction_resets=False), 0),
        (Reading(advisor_removal="ignored"), 2),
    ],
)
def test_tool_removal_and_compaction(reading, calls):
    api = FakeAPI([Reply("consult", "compact", "consult", "say")], reading=reading)
    api.create(**ask(GO, system(change())))
    assert api.advisor_calls == calls


@pytest.mark.parametrize(
    ("switch", "sent"),
    [
        ("sticky_history", ask(GO, assistant(*pair()), GO, tools=[])),
        ("zero_max_uses_refused", ask(GO, tools=[Advisor(STRONG).to_tool() | {"max_uses": 0}])),
        (
            "system_while_open_refused",
            ask(GO, assistant(call(), use()), user(result()), system("Hi.")),
        ),
    ],
)
def test_a_disputed_rule_is_enforced_until_it_is_switched_off(switch, sent):
    with pytest.raises(FakeAPIError):
        FakeAPI().create(**sent)
    assert FakeAPI(reading=Reading(**{switch: False})).create(**sent)["stop_reason"] == "end_turn"


@pytest.mark.parametrize(
    ("switch", "reply", "more", "edit"),
    [
        ("text_pause_is_prefill", Reply("say", stop="pause_turn"), [], {}),
        ("same_tools_on_resume", Reply("search:open"), [], {"tools": []}),
        ("always_binds", Reply("think", "say"), [GO], {"system": "New."}),
    ],
)
def test_so_is_one_that_needs_the_servers_memory(switch, reply, more, edit):
    for strict in (True, False):
        api = FakeAPI([reply], reading=Reading(**{switch: strict}))
        sent = carried_on(api, ask(GO, model="claude-opus-5-5"), *more) | edit
        with pytest.raises(FakeAPIError) if strict else nullcontext():
            api.create(**sent)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(status=429), anthropic.RateLimitError),
        (Reply(status=529), anthropic.OverloadedError),
        (Reply("say", break_after=2), (anthropic.APIConnectionError, httpx2.ReadError)),
        (Reply("say", break_after=2, error_event=True), anthropic.APIStatusError),
    ],
)
def test_outages(reply, error):
    with pytest.raises(error):
        list(FakeAPI([reply]).client().beta.messages.create(**ask(GO), stream=True))


def test_a_seed_repeats_itself_and_a_typo_is_refused():
    first, second = (
        [api.create(**ask(GO)) for _ in range(3)] for api in (FakeAPI(seed=1), FakeAPI(seed=1))
    )
    assert first == second
    assert len({tuple(kinds([each])) for each in first}) > 1
    with pytest.raises(ConfigError, match="Use one of"):
        Reply("consul")


@given(strategies.configurations(), strategies.event_streams())
def test_the_strategies_give_what_a_conversation_takes(settings, events):
    chat = Conversation(**settings)
    chat.add_user("Go.")
    chat.next_request()
    for event in events:
        chat.feed(event)
    assert chat.request_token is None
