"""The limits of a `Budget`: `max_calls`, `max_cost` and `max_total_cost`."""

from decimal import Decimal

import pytest
from support.costs import ASKED, CAPPED_ADVISOR
from support.helpers import (
    BINDING,
    PLAIN,
    STRONG,
    advice,
    assistant,
    call,
    conversation,
    declared,
    kinds,
    list_price,
    pair,
    send,
    step,
    use,
    user,
)
from support.hosts import always, turn

from advisor_fsm import Advisor, Budget, BudgetError, ConfigError, Scope, State
from advisor_fsm.sdk import AdvisorMiddleware, run
from advisor_fsm.testing import FakeAPI, Reply


def test_max_uses_is_counted_down_so_that_the_whole_budget_can_be_used():
    chat, offered = conversation(PLAIN, max_uses=2, max_calls=3), []
    for blocks in ([*pair(1), *pair(2)], pair(3)):
        offered.append(declared(step(chat, *blocks, "A."))["max_uses"])
        chat.add_user("More.")
    assert (offered, declared(send(chat))) == ([2, 1], None)


def test_on_a_binding_model_calls_stay_unspent_rather_than_the_tools_change():
    chat = conversation(BINDING, max_uses=2, max_calls=3)
    step(chat, *pair(1), *pair(2), "A.")
    assert (chat.state, chat.usage.advisor_calls) == (State.BUDGET_EXHAUSTED, 2)


@pytest.mark.parametrize(("max_uses", "expected"), [(None, 2), (5, 2), (1, 1)])
def test_max_uses_defaults_to_max_calls_and_is_never_above_it(max_uses, expected):
    assert declared(send(conversation(max_uses=max_uses, max_calls=2)))["max_uses"] == expected


def test_a_server_that_counts_per_request_gets_only_one_excess():
    chat = conversation(max_calls=1)
    step(chat, *pair(1), use("a"), stop="tool_use")
    chat.add_tool_result("a", "A")
    step(chat, *pair(2), call("srvtoolu_3"), use("b"), stop="tool_use")
    chat.add_tool_result("b", "B")
    sent = send(chat)
    assert (declared(sent), "server_tool_use" in kinds(sent)) == (None, False)


def test_an_error_result_is_free():
    chat = conversation(max_calls=1)
    step(chat, call(), advice(type="advisor_tool_result_error", error_code="overloaded"), "A.")
    assert (chat.state, chat.usage.advisor_calls) == (State.IDLE, 0)


def test_max_cost_is_a_threshold_between_requests():
    entry = {"type": "advisor_message", "model": STRONG, "input_tokens": 0, "output_tokens": 1000}
    chat, states = conversation(max_cost=0.03), []
    for number in (1, 2):
        step(chat, *pair(number), "A.", usage={"iterations": [entry]})
        states.append(chat.state)
        chat.add_user("More.")
    assert (states, str(chat.usage.advisor_cost)) == ([State.IDLE, State.BUDGET_EXHAUSTED], "0.04")
    assert declared(send(chat)) is None


def test_a_consultation_of_unknown_cost_is_not_taken_as_free():
    chat = conversation(max_cost=0.03)
    step(chat, *pair(), "A.")
    assert chat.state is State.BUDGET_EXHAUSTED


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("way", ["run", "middleware"])
@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_max_cost_is_passed_by_one_request_at_most(model, way):
    api = FakeAPI([Reply("consult", "consult:open")] * 20)
    advisor, budget = Advisor(STRONG), Budget(max_cost="0.01")
    if way == "run":
        run(conversation(model, max_cost="0.01"), api.client())
    else:
        client = api.client(middleware=[AdvisorMiddleware(advisor, budget)])
        history = turn(client, [], model=model)
        reply = client.beta.messages.create(model=model, max_tokens=9, messages=history)
        assert reply.stop_reason == "end_turn"
    assert (declared(api.requests[0])["max_uses"], api.advisor_calls, api.refusals) == (3, 1, [])


@pytest.mark.usefixtures("either_store")
def test_max_cost_set_in_a_pause_ends_a_turn_that_has_no_limit():
    api, chat = FakeAPI([Reply("consult:open"), Reply(*["consult"] * 30, "say")]), conversation()
    chat.receive(api.create(**send(chat)))
    chat.set_budget(Budget(max_cost="0.05"))
    run(chat, api.client())
    assert (api.advisor_calls, api.refusals) == (3, [])


def test_a_conversation_is_refused_at_its_total_and_loses_nothing():
    api, chat = always("consult", "say"), conversation(max_total_cost="0.05")
    for prompt in ("Two.", "Three."):
        run(chat, api.client())
        chat.add_user(prompt)
    before = chat.to_dict()
    with pytest.raises(BudgetError, match=r"this conversation is \$0.05"):
        run(chat, api.client())
    assert (chat.to_dict(), declared(api.requests[0])["max_uses"]) == (before, 3)
    assert chat.count_tokens_request()["messages"][-1]["content"] == "Three."
    chat.set_budget(Budget(max_total_cost=1))
    assert run(chat, api.client())


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("advisor", [CAPPED_ADVISOR, None])
@pytest.mark.parametrize("headers", [{}, {"advisor-conversation": "a"}])
def test_the_middleware_holds_each_conversations_total(advisor, headers):
    api, history = always("consult", "say"), []
    middleware = AdvisorMiddleware(advisor, Budget(max_total_cost="0.2"))
    messages = api.client(middleware=[middleware], default_headers=headers).beta.messages

    def talk():
        while True:
            history.append(user("a" * 20_000))
            messages.create(**ASKED | {"messages": history})
            history.append(assistant(*api.responses[-1]["content"]))

    with pytest.raises(BudgetError, match="max_total_cost"):
        talk()
    assert list_price(api.responses[:-1]) < Decimal("0.2") <= list_price(api.responses)
    assert messages.count_tokens(model=PLAIN, messages=history).input_tokens > 0
    assert messages.create(**ASKED, extra_headers={"advisor-conversation": "b"}).content


def test_a_total_needs_every_price():
    with pytest.raises(ConfigError, match=r"max_total_cost .* 'claude-novel'"):
        conversation("claude-novel", advisor=None, max_total_cost=1)
    api, scope = FakeAPI(), Scope(budget=Budget(max_total_cost=1))
    with pytest.raises(ConfigError, match="claude-novel"):
        scope.bind(api.client()).messages.create(**ASKED | {"model": "claude-novel"})
    with pytest.raises(ConfigError, match="claude-novel"):
        run(conversation("claude-novel", advisor=None), scope.bind(api.client()))
    with pytest.raises(BudgetError, match="batch"):
        scope.bind(api.client()).messages.batches.create(requests=[])
    assert api.requests == []
