"""The usage that is reported for each consultation, turn and conversation."""

import logging

import pytest
from support.costs import ASKED, CAPPED_ADVISOR, priced
from support.helpers import (
    HAIKU,
    READ,
    SYSTEM,
    advice,
    assistant,
    call,
    conversation,
    declared,
    holds,
    list_price,
    pair,
    send,
    step,
    user,
)
from support.hosts import always

from advisor_fsm import Advisor, Conversation, Tokens
from advisor_fsm.sdk import AdvisorMiddleware, run
from advisor_fsm.testing import FakeAPI, Reply


@pytest.mark.parametrize("stream", [False, True])
def test_each_consultation_has_its_model_tokens_and_cost(stream):
    api, bills = always("consult", "consult:overloaded", "say", "consult:cut", "say"), []
    chat = conversation(advisor=CAPPED_ADVISOR)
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


def test_the_turns_add_up_with_subagents_snapshots_and_held_input():
    api = FakeAPI([Reply("consult", "call"), Reply("consult"), Reply("say"), Reply("say")])
    chat = conversation(advisor=CAPPED_ADVISOR)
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


def test_an_adopted_history_was_billed_elsewhere():
    history = [user("Go."), assistant(*pair(), "Done.")]
    chat = Conversation.from_request(
        ASKED | {"messages": history, "tools": [CAPPED_ADVISOR.to_tool()]}
    )
    assert (chat.usage.advisor_calls, chat.usage.estimated_cost) == (1, 0)


def test_each_consultation_says_how_it_ended(caplog):
    contents = [
        {"type": "advisor_result", "text": "Secret plan.", "stop_reason": "max_tokens"},
        {"type": "advisor_redacted_result", "encrypted_content": "blob"},
        *(
            {"type": "advisor_tool_result_error", "error_code": code}
            for code in ("max_uses_exceeded", "model_not_found", "new")
        ),
    ]
    chat = conversation()
    blocks = [
        b
        for n, each in enumerate(contents)
        for b in (call(f"srvtoolu_{n}"), advice(f"srvtoolu_{n}", **each))
    ]
    with caplog.at_level(logging.DEBUG):
        step(chat, *blocks, "A.")
    cut, encrypted, _, missing, unknown = chat.consultations
    assert (cut.advice, cut.cut, encrypted.advice, encrypted.encrypted) == (
        "Secret plan.",
        True,
        None,
        True,
    )
    assert (missing.error_code, missing.reaction) == (
        "model_not_found",
        "Fix the advisor's model id.",
    )
    assert "transient" in unknown.reaction
    assert [r.levelname for r in caplog.records if "failed" in r.message] == [
        "DEBUG",
        "ERROR",
        "INFO",
    ]
    assert "Secret" not in caplog.text


def test_declined_advice_is_billed_and_is_no_advice():
    api, chat = (
        FakeAPI([Reply("consult:declined", "say")]),
        conversation(advisor=Advisor(SYSTEM), max_calls=1),
    )
    run(chat, api.client())
    (declined,) = chat.consultations
    assert (declined.status, declined.advice, declined.cost > 0) == ("declined", None, True)
    chat.add_user("More.")
    assert (declared(sent := send(chat)), holds(sent, "Simulated advice")) == (None, False)
