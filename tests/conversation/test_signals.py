"""Ctrl-C, as a real signal, at every moment of a turn."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from support.helpers import BINDING, READ, STRONG, conversation

from advisor_fsm import Advisor, Budget, Conversation, Scope, State, Store
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply

SCRIPT = [Reply("think", "consult:open", "call"), Reply("say", "consult"), Reply("say")]


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextmanager
def pressing(moment, event="call"):
    """Press Ctrl-C at this call or line of the library's. Gives a list that then has an entry."""
    events, pressed = count(1), []

    def trace(frame, kind, _):
        # Only a tracer can press while a generator is being discarded, which swallows any error.
        is_ours = frame.f_globals.get("__name__", "").startswith("advisor_fsm.")
        if not is_ours or frame.f_code.co_name == "<genexpr>":
            return None
        if kind == event and next(events) == moment:
            pressed.append(frame.f_code.co_qualname)
            signal.raise_signal(signal.SIGINT)
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        with suppress(KeyboardInterrupt):
            yield pressed
            assert not pressed, "Ctrl-C was swallowed."
    finally:
        sys.settrace(before)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def goes_on(chat, api, client):
    assert Conversation.from_json(chat.to_json()).state is chat.state
    chat.queue_user("Again.")
    run(chat, client)
    assert api.refusals == []
    assert api.advisor_calls <= 2


def new_chat(client_side=False):
    return conversation(BINDING, advisor=Advisor(STRONG, 1, client_side=client_side), max_calls=2)


@pytest.mark.parametrize(
    ("client_side", "stream", "event", "stride"),
    [(False, False, "line", 23), (False, True, "call", 19), (True, False, "call", 13)],
)
def test_under_run_it_is_a_stop(client_side, stream, event, stride):
    places = set()
    for moment in count(1, stride):
        api, chat = FakeAPI(SCRIPT), new_chat(client_side)
        client = api.client()
        with pressing(moment, event) as pressed:
            run(chat, client, [READ], stream=stream)
        if not pressed:
            break
        places.update(pressed)
        has_not_begun = len(chat.path) == 1
        assert has_not_begun or chat.state in (State.IDLE, State.BUDGET_EXHAUSTED), pressed
        goes_on(chat, api, client)
    assert len(places) > 30


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_under_run_it_leaves_a_scope_and_the_conversation_agreeing():
    for moment in count(1):
        api, chat = FakeAPI(SCRIPT[2:]), new_chat()
        scope = Scope("a", budget=Budget(9), store=Store("sqlite://"))
        client = scope.bind(api.client())
        with pressing(moment) as pressed:
            run(chat, client)
        if not pressed:
            break
        assert scope.usage.estimated_cost == chat.usage.estimated_cost, pressed
    assert moment > 100


def test_in_a_loop_of_your_own_each_move_is_whole_or_not_made():
    recorder, chat = FakeAPI(SCRIPT), new_chat()
    moves = [
        lambda chat: chat.next_request(),
        lambda chat: chat.receive(recorder.responses[0]),
        lambda chat: chat.add_tool_result(chat.pending_tool_calls[0].id, "Done."),
        lambda chat: chat.interrupt(),
        lambda chat: chat.rewind(turns=1),
    ]
    recorder.create(**new_chat().next_request())
    for move in moves:
        before = chat.to_dict()
        move(chat)
        for moment in count(1, 7):
            twin = Conversation.from_dict(before)
            with pressing(moment, "line") as pressed:
                move(twin)
            assert twin.to_dict() in (before, chat.to_dict()), pressed
            if not pressed:
                break
        assert moment > 20


def test_the_hosts_own_handler_runs_once_the_move_is_over():
    chat, states = new_chat(), []
    signal.signal(signal.SIGINT, lambda *_: states.append(chat.request_token))
    chat.next_request(metadata=Pressing())
    assert states == [1]


class Pressing:
    def to_dict(self):
        signal.raise_signal(signal.SIGINT)
        return {}


def test_a_move_works_in_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(new_chat().next_request).result()["messages"]
