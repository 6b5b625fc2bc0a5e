"""What a request reserves, and what it settles for if its response is lost."""

import gc
import itertools
import json
import socket
from decimal import Decimal

import anthropic
import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.costs import ASKED, CAPPED_ADVISOR
from support.helpers import (
    BINDING,
    PLAIN,
    STRONG,
    assistant,
    call,
    conversation,
    kinds,
    list_price,
    roles,
    send,
    step,
    tool,
    user,
)
from support.hosts import always, guarded, open_stream, turn

from advisor_fsm import Advisor, Budget, BudgetError, Conversation, Governor, Scope, charged
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply

HTTP = httpx2.Request("POST", "https://example.com")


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


def test_a_response_with_no_price_counts_as_its_reservation():
    chat = conversation(advisor=None, max_total_cost="0.01")
    step(chat, "Done.", model="claude-novel")
    chat.add_user("More.")
    with pytest.raises(BudgetError):
        chat.next_request()


def test_an_earlier_message_that_grew_is_reserved_for():
    governor, api = Governor(CAPPED_ADVISOR, Budget(max_total_cost=9)), always("consult", "say")
    first = governor.start(ASKED)
    first.receive(answer := api.create(**first.request))
    history = [user("Documents. " * 50_000), assistant(*answer["content"]), user("More.")]
    second = governor.start(ASKED | {"messages": history})
    assert second.conversation_usage.unconfirmed_cost > list_price([api.create(**second.request)])


def caused_by(cause):
    error = anthropic.APIConnectionError(request=HTTP)
    error.__cause__ = cause
    return error


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize(
    ("error", "unconfirmed"),
    [
        (None, 2),
        (TimeoutError(), 2),
        (ConnectionResetError("bound to a different conversation"), 2),
        (caused_by(httpx2.ReadTimeout("")), 2),
        (json.JSONDecodeError("Cut off", "", 0), 2),
        (FakeAPIError(408, "Timeout"), 2),
        (FakeAPIError(504, "Timeout"), 2),
        ({"error": {"type": "timeout_error", "message": "Late."}}, 2),
        ({"message": "Endpoint request timed out"}, 2),
        ("Request timed out", 2),
        (FakeAPIError(429, "Slow down"), 0),
        (FakeAPIError(500, "Oops"), 0),
        (caused_by(httpx2.ConnectError("")), 0),
        (caused_by(httpx2.ConnectTimeout("")), 0),
        (ConnectionRefusedError(), 0),
        (socket.gaierror(), 0),
        (TypeError("unexpected keyword argument"), 0),
    ],
)
def test_unknown_means_spent(error, unconfirmed):
    chat = conversation(max_uses=2, max_calls=5)
    send(chat)
    assert (chat.fail(error), chat.usage.unconfirmed_calls) == (False, unconfirmed)


@pytest.mark.usefixtures("either_store")
def test_a_broken_stream_counts_what_it_showed_and_stop_before_it_the_allowance():
    for events, counts in ((0, (0, 3)), (1, (0, 0)), (2, (0, 1)), (6, (1, 0))):
        chat = conversation(max_uses=3)
        for event in itertools.islice(always("consult", "say").stream(**send(chat)), events):
            chat.feed(event)
        chat.interrupt()
        assert (chat.usage.advisor_calls, chat.usage.unconfirmed_calls) == counts


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize(("words", "limit"), [(1, "0.01"), (200_000, "0.5")])
def test_requests_in_flight_together_pass_max_cost_by_one_request_at_most(words, limit):
    api, scope = always("consult", "say"), Scope(budget=Budget(max_cost=limit))
    client = scope.bind(guarded(api, calls=None))
    streams = [open_stream(client, prompt="Go. " * words) for _ in range(5)]
    for stream in streams:
        list(stream)
    assert (api.advisor_calls, scope.usage.advisor_cost > Decimal(limit)) == (1, True)


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("ending", ["read", "abandoned"])
@pytest.mark.parametrize("model", [PLAIN, BINDING, "claude-new"])
def test_a_switch_off_that_a_reservation_caused_ends_with_it(model, ending):
    api = FakeAPI([Reply("say"), *[Reply("think", "consult", "say")] * 9])
    client = Scope().bind(guarded(api, calls=1))
    stream = open_stream(client)
    next(stream)
    history = turn(client, [], model=model)
    assert api.advisor_calls == 0
    if ending == "read":
        list(stream)
    del stream
    gc.collect()
    turn(client, turn(client, history, model=model), model=model)
    assert (api.advisor_calls, api.refusals) == (1, [])


@pytest.mark.usefixtures("either_store")
def test_a_lost_request_with_no_max_uses_is_taken_to_have_consulted_once():
    chat = Conversation(PLAIN, 99, advisor=Advisor(STRONG))
    chat.add_user("Go.")
    chat.next_request()
    chat.interrupt()
    assert chat.usage.unconfirmed_calls == 1


@pytest.mark.usefixtures("either_store")
def test_a_budget_that_losses_used_up_says_so():
    chat = Conversation(PLAIN, 99, advisor=Advisor(STRONG), budget=Budget(max_total_cost=1))
    chat.add_user("Go.")
    chat.next_request()
    chat.fail()
    with pytest.raises(BudgetError, match=f"{chat.usage.unconfirmed_cost:.4f} is the most that"):
        chat.next_request()


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_a_call_in_a_request_that_broke_off_counts_and_is_not_resent(model):
    chat = conversation(model, max_calls=1)
    step(chat, "Hm.", call(), stop="pause_turn")
    send(chat)
    chat.fail(TimeoutError())
    usage, sent = chat.usage, send(chat)
    assert (usage.advisor_calls, usage.unconfirmed_calls, usage.unpriced_calls) == (0, 1, 1)
    assert "server_tool_use" not in kinds(sent)
    assert roles(sent)[:3] == ["user", "assistant", "user"]
