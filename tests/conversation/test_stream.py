"""Feeding a stream's events to a `Conversation`, whole or broken off."""

import pytest
from hypothesis import given
from support.helpers import (
    assistant,
    conversation,
    kinds,
    pair,
    response,
    send,
    text,
    thinking,
    use,
)

from advisor_fsm import ProtocolError, State
from advisor_fsm.testing import strategies
from advisor_fsm.testing.simulator.composer import events_of

START = {"type": "message_start", "message": response(stop=None)}
STOP = {"type": "message_stop"}


def opened(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def piece(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def closed(index, **more):
    return {"type": "content_block_stop", "index": index, **more}


def ending(stop):
    return {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 9}}


def fed(*events, **settings):
    chat = conversation(**settings)
    send(chat)
    for event in events:
        chat.feed(event)
    return chat


@given(strategies.responses())
def test_a_stream_and_a_whole_response_come_to_the_same(answer):
    streamed, whole = fed(*events_of(answer)), fed()
    whole.receive(answer)
    for view in ("state", "messages", "usage", "consultations", "text", "stop_reason"):
        assert getattr(streamed, view) == getattr(whole, view)


def test_the_state_shows_the_advisor_thinking():
    chat, seen = fed(), []
    for event in events_of(response(*pair(), "A.")):
        chat.feed(event)
        seen.append((event["type"], chat.state))
    assert ("ping", State.AWAITING_ADVISOR) in seen
    assert [state for _, state in seen[-3:]] == [State.AWAITING_RESPONSE] * 2 + [State.IDLE]


def test_content_in_message_start_needs_no_message_delta():
    chat = fed({"type": "message_start", "message": response(use(), stop="tool_use")}, STOP)
    assert [pending.id for pending in chat.pending_tool_calls] == ["toolu_1"]


@pytest.mark.parametrize("mark", [{"incomplete": True}, {}])
def test_a_call_cut_in_its_json_is_not_content(mark):
    cut = [
        opened(1, use()),
        piece(1, "input_json_delta", partial_json='{"a": "b'),
        closed(1, **mark),
    ]
    chat = fed(START, opened(0, text("A.")), closed(0), *cut, ending("max_tokens"), STOP)
    assert chat.messages[1] == assistant("A.")
    assert chat.usage.by_model["claude-sonnet-4-6"].output_tokens == 9


def test_a_broken_stream_leaves_no_half_response_but_its_advice_counts():
    chat = fed(*list(events_of(response("Half.", *pair(), "More.")))[:-3], max_calls=1)
    assert chat.fail() is False
    assert (chat.state, chat.text, chat.usage.advisor_calls) == (State.READY, "", 1)
    assert (kinds(sent := send(chat)), len(sent["tools"])) == (["text"], 1)


def test_an_interrupt_keeps_the_text_so_far():
    done = [opened(0, thinking()), closed(0)]
    chat = fed(START, *done, opened(1, text("")), piece(1, "text_delta", text="Hal"))
    chat.interrupt()
    assert (chat.text, chat.messages[1]) == ("Hal", assistant(thinking(), "Hal"))


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([opened(0, text())], "before message_start"),
        ([START, START], "after message_start"),
        ([START, opened(1, text())], "0 was due"),
        ([START, piece(0, "text_delta", text="A")], "not open"),
        ([START, opened(0, text()), closed(0), closed(0)], "not open"),
        ([START, opened(0, text()), piece(0, "text_delta", text=5)], "malformed"),
        ([START, opened(0, text()), piece(0, "input_json_delta", partial_json="{")], "malformed"),
        ([START, opened(0, text()), STOP], "is open"),
        ([START, opened(0, pair()[1])], "no open call"),
        ([START, {"type": "content_block_start", "index": 0}], "no content_block"),
        ([START, {"type": "error", "error": {"type": "overloaded_error"}}], "overloaded_error"),
        (["data: {}"], "with a type"),
        (
            [
                START,
                opened(0, use()),
                piece(0, "input_json_delta", partial_json="[" * 9000),
                closed(0),
                ending("tool_use"),
                STOP,
            ],
            "not a JSON object",
        ),
    ],
)
def test_a_bad_event_is_refused_and_changes_nothing(events, cause):
    chat = fed(*events[:-1])
    before = chat.to_dict()
    with pytest.raises(ProtocolError, match=cause):
        chat.feed(events[-1])
    assert chat.to_dict() == before
    chat.fail()
    assert chat.can_send


def test_a_stream_may_hit_max_tokens_without_closing_its_block():
    cut = [opened(1, use()), piece(1, "input_json_delta", partial_json='{"a')]
    chat = fed(START, opened(0, text("A.")), closed(0), *cut, ending("max_tokens"), STOP)
    assert (chat.state, chat.messages[1]) == (State.IDLE, assistant("A."))


def test_a_repeated_stream_is_not_charged_again():
    events = list(events_of(response(*pair(), "A.")))
    chat = fed(*events)
    chat.add_user("More.")
    send(chat)
    for event in events[:-1]:
        chat.feed(event)
    with pytest.raises(ProtocolError, match="received before"):
        chat.feed(STOP)
    chat.fail()
    assert chat.usage.advisor_calls == 1
