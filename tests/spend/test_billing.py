"""Costs to bill by, and the limit on all of them."""

import json
from copy import copy
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    BINDING,
    HAIKU,
    PLAIN,
    READ,
    STRONG,
    SYSTEM,
    assistant,
    conversation,
    declared,
    list_price,
    pair,
    response,
    send,
    step,
    tool,
    user,
)

from advisor_fsm import (
    Advisor,
    AdvisorState,
    Budget,
    BudgetError,
    ConfigError,
    Conversation,
    Governor,
    Scope,
    State,
    Tokens,
    charged,
)
from advisor_fsm.sdk import AdvisorMiddleware, run
from advisor_fsm.testing import FakeAPI, Reply

ADVISOR = Advisor(SYSTEM, max_uses=2, max_tokens=2048)
ASKED = {"model": PLAIN, "max_tokens": 1024, "messages": [user("Go.")]}


def always(*parts, **options):
    return FakeAPI(lambda _: Reply(*parts, **options))


def entry(kind, model, read, written):
    return {"type": kind, "model": model, "input_tokens": read, "output_tokens": written}


def priced(*entries):
    return list_price([{"model": None, "usage": {"iterations": entries}}])


@pytest.mark.parametrize("stream", [False, True])
def test_each_consultation_has_its_model_tokens_and_cost(stream):
    api, bills = always("consult", "consult:overloaded", "say", "consult:cut", "say"), []
    chat = conversation(advisor=ADVISOR)
    middleware = AdvisorMiddleware(on_usage=lambda *bill: bills.append(bill))
    run(chat, api.client(middleware=[middleware]), stream=stream)
    first, second = [e for e in api.responses[0]["usage"]["iterations"] if e["model"] == SYSTEM]
    assert [(each.model, each.tokens, each.cost) for each in chat.consultations] == [
        (SYSTEM, Tokens(first["input_tokens"], 1600), priced(first)),
        (SYSTEM, Tokens(), 0),
        (SYSTEM, Tokens(second["input_tokens"], 1600), priced(second)),
    ]
    assert bills == [(chat.usage, chat.consultations)]
    assert Conversation.from_dict(chat.to_dict()).consultations == chat.consultations


def test_advice_whose_tokens_were_not_reported_has_no_cost_but_is_estimated():
    step(chat := conversation(advisor=ADVISOR), *pair(), "Done.")
    assert [(each.model, each.cost) for each in chat.consultations] == [(SYSTEM, None)]
    assert chat.usage.estimated_cost - chat.usage.cost == priced(entry("", SYSTEM, 1410, 1600))


def test_the_turns_add_up_with_subagents_snapshots_and_held_input():
    api = FakeAPI([Reply("consult", "call"), Reply("consult"), Reply("say"), Reply("say")])
    chat = conversation(advisor=ADVISOR)
    chat.receive(api.create(**send(chat)))
    (child := chat.subagent(HAIKU)).add_user("Look.")
    run(child, api.client())
    chat = Conversation.from_dict(chat.to_dict())
    chat.queue_user("And this.")
    run(chat, api.client(), {"read": lambda: "Contents."})
    first, sent = chat.turn_usage, len(api.responses)
    assert (first.cost, first.advisor_calls) == (list_price(api.responses), 2)
    chat.add_user(chat.rewind())
    run(chat, api.client(), [READ])
    assert chat.turn_usage.cost == list_price(api.responses[sent:])
    assert first.cost + chat.turn_usage.cost == chat.usage.cost


@pytest.mark.parametrize("context", [10, 200_000])
@pytest.mark.parametrize(
    "parts", [("consult", "say:" + "Words. " * 200), ("say:" + "Go on. " * 400,)]
)
def test_a_stopped_turn_is_estimated_near_its_true_cost(context, parts):
    api, middleware = always(*parts), AdvisorMiddleware()
    chat = conversation(prompt="a" * context, advisor=Advisor(SYSTEM))
    with api.client(middleware=[middleware]).beta.messages.create(
        **send(chat), stream=True
    ) as events:
        for event in events:
            chat.feed(event)
            if event.type == "content_block_stop" and event.index == 2 * len(parts) - 2:
                break
    chat.interrupt()
    assert chat.usage.cost < list_price(api.responses)
    assert 0.9 < chat.usage.estimated_cost / list_price(api.responses) < 1.4
    assert middleware.usage.estimated_cost == pytest.approx(
        chat.usage.estimated_cost, rel=Decimal("0.01")
    )


def test_a_stream_that_broke_after_its_usage_needs_no_estimate():
    api, chat = always("consult", "say"), conversation(advisor=ADVISOR)
    for event in list(api.stream(**send(chat)))[:-1]:
        chat.feed(event)
    chat.fail()
    assert chat.usage.estimated_cost == chat.usage.cost == list_price(api.responses)


@pytest.mark.parametrize("advisor", [ADVISOR, None])
def test_a_lost_request_is_estimated_and_a_refused_one_is_not(advisor):
    api, chat = (
        always("consult", "consult", "say"),
        conversation(prompt="a" * 99_999, advisor=advisor),
    )
    send(chat)
    chat.fail(ConnectionRefusedError())
    assert chat.usage.estimated_cost == 0
    api.create(**send(chat))
    chat.fail(TimeoutError())
    assert 1 < chat.usage.estimated_cost / list_price(api.responses) < 1.5
    assert chat.usage.cost == 0 < chat.usage.estimated_cost < chat.usage.unconfirmed_cost


def test_an_adopted_history_was_billed_elsewhere():
    history = [user("Go."), assistant(*pair(), "Done.")]
    chat = Conversation.from_request(ASKED | {"messages": history, "tools": [ADVISOR.to_tool()]})
    assert (chat.usage.advisor_calls, chat.usage.estimated_cost) == (1, 0)


def test_the_advisor_alone_does_the_executors_work_without_consulting_or_reading_again():
    iterations = [
        entry("message", PLAIN, 50_000, 100),
        entry("advisor_message", SYSTEM, 51_000, 1_500),
        entry("message", PLAIN, 51_000, 700),
    ]
    chat = conversation(advisor=ADVISOR, max_calls=1)
    step(chat, *pair(), "Done.", usage={"iterations": iterations})
    chat.add_user("More.")
    assert declared(step(chat, "Done.", usage=entry("message", PLAIN, 52_000, 300))) is None
    alone = priced(entry("", SYSTEM, 50_000, 800), entry("", SYSTEM, 52_000, 300))
    assert chat.usage.estimated_advisor_only_cost == alone


def test_the_middleware_compares_with_its_advisor_after_that_is_off():
    api, middleware = always("say"), AdvisorMiddleware(ADVISOR, Budget(max_calls=0))
    api.client(middleware=[middleware]).beta.messages.create(**ASKED)
    (only,) = api.responses[0]["usage"]["iterations"]
    assert middleware.usage.estimated_advisor_only_cost == priced(only | {"model": SYSTEM})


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


def test_subagents_and_their_copies_keep_to_the_parents_total():
    api, parent = always("consult", "say"), conversation(advisor=ADVISOR, max_total_cost="0.05")
    children = [parent.subagent(PLAIN) for _ in range(2)]
    for child in children:
        child.add_user("Look.")
    request = children[0].next_request()
    for refused in (parent, children[1], copy(children[1])):
        with pytest.raises(BudgetError):
            refused.next_request()
    children[0].receive(api.create(**request))
    assert children[1].budget.max_total_cost == Decimal("0.05") - parent.usage.cost > 0


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("advisor", [ADVISOR, None])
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


@given(
    st.sampled_from([PLAIN, BINDING]),
    st.integers(1, 3),
    st.lists(st.sampled_from(["consult", "say", "think", "search", "call"]), max_size=6),
    st.lists(st.text(min_size=1, max_size=20).map(lambda text: f"a{text}" * 300), max_size=3),
)
def test_a_reservation_is_never_less_than_the_cost(model, max_uses, parts, prompts):
    api, scope = always(*parts, "say"), Scope()
    tools = [tool("read"), {"type": "web_search_20250305", "name": "web_search"}]
    chat = conversation(model, prompt=None, tools=tools, advisor=Advisor(STRONG, max_uses, 1024))
    for prompt in prompts:
        chat.queue_user(prompt)
        with charged(chat, scope) as request:
            reserved = Scope.from_dict(scope.to_dict()).usage.unconfirmed_cost
            chat.receive(api.create(**request))
        assert reserved >= list_price(api.responses[-1:])
        for each in chat.pending_tool_calls:
            chat.add_tool_result(each.id, prompt)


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


def test_a_response_with_no_price_counts_as_its_reservation():
    chat = conversation(advisor=None, max_total_cost="0.01")
    step(chat, "Done.", model="claude-novel")
    chat.add_user("More.")
    with pytest.raises(BudgetError):
        chat.next_request()


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_a_scope_switches_a_conversations_advisor_off_only_while_it_lasts(model):
    api, chat = always("think", "consult", "say"), conversation(model, max_uses=1, prompt=None)
    january, february = (Scope(budget=Budget(max_calls=1)) for _ in range(2))
    states = []
    for scope in (january, january, february, february):
        chat.add_user("Go.")
        run(chat, scope.bind(api.client()))
        states.append((api.advisor_calls, chat.advisor_state is AdvisorState.OFF, chat.state))
    assert states == [(calls, True, State.IDLE) for calls in (1, 1, 2, 2)]
    chat.add_user("Go.")
    run(chat, api.client())
    assert (api.advisor_calls, api.refusals, len(chat.consultations)) == (3, [], 3)
    assert january.usage.cost == list_price(api.responses[:2])


@pytest.mark.parametrize("middleware", [[], [AdvisorMiddleware()]])
def test_run_charges_each_scope_once(middleware):
    api, outer, inner = always("consult", "say"), Scope(), Scope()
    with outer:
        run(chat := conversation(advisor=ADVISOR), inner.bind(api.client(middleware=middleware)))
    assert outer.usage == inner.usage == chat.usage


def test_a_request_is_never_charged_twice():
    api, chat, scope = FakeAPI(), conversation(), Scope()
    client = scope.bind(api.client())
    with charged(chat, scope) as request:
        client.messages.create(**ASKED | {"messages": [user("Another matter.")]})
        with pytest.raises(ConfigError, match="twice"):
            client.beta.messages.create(**request)
        chat.receive(api.create(**request))
    assert scope.usage.cost == list_price(api.responses)


def test_a_block_that_is_left_in_flight_has_failed():
    chat, scope = conversation(advisor=ADVISOR), Scope()
    with pytest.raises(ConnectionRefusedError), charged(chat, scope):
        raise ConnectionRefusedError
    assert (chat.state, scope.usage.unconfirmed_calls) == (State.READY, 0)
    with charged(chat, scope, as_bytes=True, max_tokens=7) as encoded:
        assert json.loads(encoded.body)["max_tokens"] == 7
        copy(chat).receive(response("A copy charges nobody."))
    assert (chat.state, scope.usage.unconfirmed_calls, scope.usage.cost) == (State.READY, 2, 0)


def test_one_charge_is_for_one_request():
    with (charge := charged(chat := conversation(), Scope())):
        chat.fail()
    with pytest.raises(ConfigError, match="anew"):
        charge.__enter__()


def test_an_earlier_message_that_grew_is_reserved_for():
    governor, api = Governor(ADVISOR, Budget(max_total_cost=9)), always("consult", "say")
    first = governor.start(ASKED)
    first.receive(answer := api.create(**first.request))
    history = [user("Documents. " * 50_000), assistant(*answer["content"]), user("More.")]
    second = governor.start(ASKED | {"messages": history})
    assert second.conversation_usage.unconfirmed_cost > list_price([api.create(**second.request)])


def test_an_image_is_not_priced_as_text():
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA" * 800_000}
    send(chat := conversation(prompt=[{"type": "image", "source": source}], advisor=None))
    chat.fail()
    assert chat.usage.estimated_cost < chat.usage.unconfirmed_cost < Decimal("0.1")


def test_a_name_keeps_its_own_ceiling_inside_a_scope():
    api, governor = always("consult", "say"), Governor(ADVISOR, Budget(max_calls=2))
    history = [user("Hi."), assistant("Hello."), user("Go.")]
    with Scope(budget=Budget()):
        attempts = [governor.start(ASKED | {"messages": history}, name="a") for _ in range(5)]
    for attempt in attempts:
        attempt.receive(api.create(**attempt.request))
    assert api.advisor_calls == 1
