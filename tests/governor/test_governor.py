"""`Governor`, as a framework's author uses it."""

import asyncio
import json
from copy import deepcopy

import httpx2
import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    BINDING,
    PLAIN,
    STRONG,
    assistant,
    declared,
    kinds,
    list_price,
    pair,
    places,
    thinking,
    tool,
    user,
)
from support.hosts import HOST_MOVES
from support.resources import SNAPSHOTS

from advisor_fsm import (
    Advisor,
    AdvisorError,
    Budget,
    ConfigError,
    Governor,
    InvalidInput,
    Scope,
    SnapshotError,
    Store,
)
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply
from advisor_fsm.testing.proofs.judge import HostReferee, picture
from advisor_fsm.testing.proofs.stateful import setups

ADVISOR = Advisor(STRONG, max_uses=1)
ASKED = {"model": PLAIN, "max_tokens": 1024, "messages": [user("Go.")]}


class Restarting:
    """A governor for each request, which knows only the state that the last one gave."""

    def __init__(self, setup):
        self.setup, self.attempt = setup, None

    def start(self, request, after):
        if not after:
            self.governor = Governor(self.setup.advisor, self.setup.budget)
            self.state = self.attempt and json.loads(json.dumps(self.attempt.state))
        self.attempt = self.governor.start(request, after, state=self.state)
        return self.attempt

    @property
    def usage(self):
        return self.attempt.conversation_usage if self.attempt else Governor().usage


@given(setups(), st.sampled_from(["faithful", "drops", "trims"]), st.lists(HOST_MOVES, min_size=4))
def test_the_promises_hold_on_the_state_alone(setup, host, moves):
    referee = HostReferee(evolve(setup, host=host), governor=Restarting(setup))
    for move in moves:
        referee.play(move)


def turn(api, history, state, model=BINDING, keeps=lambda block: True):
    history.append(user(f"Question {len(history)}."))
    asked = ASKED | {"model": model, "messages": history}
    attempt = Governor(ADVISOR, Budget(max_calls=3)).start(asked, state=state)
    attempt.receive(response := api.create(**attempt.request))
    history.append(assistant(*filter(keeps, response["content"])))
    return attempt


def test_a_state_keeps_the_advice_that_a_host_drops():
    api, history, state = FakeAPI(lambda _: Reply("consult", "say")), [], None
    for _ in range(6):
        state = (attempt := turn(api, history, state, keeps=lambda b: b["type"] == "text")).state
    assert kinds(api.requests[-1]).count("advisor_tool_result") == api.advisor_calls == 3
    assert attempt.conversation_usage.cost == list_price(api.responses)
    assert attempt.usage.cost == list_price(api.responses[-1:])


def test_a_state_does_not_grow_and_outlasts_the_whole_history():
    api, history, state, sizes = FakeAPI(lambda _: Reply("consult", "say")), [], None, []
    for _ in range(60):
        sizes.append(len(json.dumps(state := turn(api, history, state).state)))
    assert max(sizes[5:]) < 1.1 * sizes[5] < 2_500
    turn(api, [], state)
    assert (api.advisor_calls, api.refusals) == (3, [])


def test_a_state_that_is_saved_in_flight_counts_the_request_as_lost():
    attempt = Governor(ADVISOR, Budget(max_calls=1)).start(ASKED)
    after_a_crash = Governor(ADVISOR, Budget(max_calls=1)).start(ASKED, state=attempt.state)
    assert (declared(after_a_crash.request), attempt.usage) == (None, None)
    attempt.cancel()
    assert declared(
        Governor(ADVISOR, Budget(max_calls=1)).start(ASKED, state=attempt.state).request
    )


def test_a_request_is_plain_data_in_and_out():
    before = deepcopy(ASKED)
    assert Governor().start(ASKED).request == before
    assert json.loads(json.dumps(Governor(ADVISOR).start(ASKED).request))["betas"]
    assert before == ASKED


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize("stream", [False, True])
def test_a_body_may_come_in_any_pieces(size, stream):
    api, attempt = (
        FakeAPI([Reply("consult", "say")]),
        Governor(ADVISOR).start(ASKED | {"stream": stream}),
    )
    events = (f"data: {json.dumps(each)}\r\n\r\n" for each in api.stream(**attempt.request))
    body = ("".join(events) if stream else json.dumps(api.responses[0])).encode()
    for start in range(0, len(body), size):
        attempt.feed_bytes(body[start : start + size])
    attempt.end_of_bytes()
    assert attempt.usage.estimated_cost == list_price(api.responses)


def test_sdk_objects_may_stand_in_for_data():
    api, governor = FakeAPI(lambda _: Reply("consult", "say")), Governor(ADVISOR)
    attempt = governor.start(ASKED)
    with api.client().beta.messages.stream(**attempt.request) as events:
        for event in events:
            attempt.feed(event)
        reply = {"role": "assistant", "content": events.get_final_message().content}
    second = governor.start(ASKED | {"messages": [user("Go."), reply, user("More.")]})
    assert second.conversation_usage.cost == list_price(api.responses)


def stored():
    return json.loads((SNAPSHOTS / "state-1.json").read_bytes())


def test_a_state_of_format_1_opens_whole():
    case = stored()
    attempt = Governor(ADVISOR, Budget(max_calls=3)).start(case["asked"], state=case["state"])
    assert (attempt.request, attempt.conversation_usage.advisor_calls) == (case["sent"], 3)


@pytest.mark.parametrize("wrong", [None, -7, "x", [], {}])
def test_a_wrong_value_anywhere_in_a_state_gives_only_the_librarys_errors(wrong):
    case, refused = stored(), 0
    for container, key in list(places(case["state"])):
        right, container[key] = container[key], deepcopy(wrong)
        try:
            Governor(ADVISOR, Budget(max_calls=3)).start(case["asked"], state=case["state"]).fail()
        except AdvisorError:
            refused += 1
        container[key] = right
    assert refused > 10


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"request": "Go."}, InvalidInput, "mapping"),
        ({"request": ASKED | {"betas": "a-beta"}}, AdvisorError, "betas"),
        ({"name": 7}, ConfigError, "name"),
        ({"budget": None}, ConfigError, "no option 'budget'"),
        ({"scopes": ["customer"]}, ConfigError, "Scope"),
        ({"state": '{"format": 1}'}, SnapshotError, "no format number"),
        ({"state": {"format": 2}}, SnapshotError, "Upgrade"),
        ({"state": {"format": 1}}, SnapshotError, "corrupt"),
    ],
)
def test_a_wrong_argument_is_named(options, error, cause):
    with pytest.raises(error, match=cause):
        Governor(ADVISOR).start(**{"request": ASKED} | options)


def test_tools_may_be_a_tuple():
    sent = {"model": PLAIN, "max_tokens": 9, "messages": [user("Go.")], "tools": (tool("read"),)}
    assert declared(Governor(Advisor(STRONG)).start(sent).request)


def test_an_attempt_that_is_over_announces_nothing_more():
    heard, api = [], FakeAPI([Reply("consult", "say")])
    sent = {"model": PLAIN, "max_tokens": 9, "messages": [user("Go.")]}
    attempt = Governor(Advisor(STRONG), listener=heard.append).start(sent)
    attempt.fail()
    for event in FakeAPI.events(Reply(), api.create(**attempt.request)):
        attempt.feed(event)
    assert (api.advisor_calls, heard) == (1, [])


def refusing(*errors):
    """A sender that raises each error for as long as the request has the block that it is about."""
    sent = []

    def send(request):
        sent.append(request)
        for kind, words in errors:
            if kind in kinds(request):
                raise FakeAPIError(400, words)
        return FakeAPI().create(**request)

    return send, sent


FAULTS = [
    ("advisor_tool_result", "Advisor tool result content could not be processed"),
    ("image", "Could not process image"),
    ("thinking", "Invalid `data` in `redacted_thinking` block"),
]
FAULTY = ASKED | {
    "messages": [user(picture()), assistant(thinking(), *pair(), "A."), user("More.")]
}


@pytest.mark.parametrize("is_async", [False, True])
def test_the_loop_repairs_one_fault_after_another(is_async):
    (send, sent), attempts = refusing(*FAULTS), Governor(ADVISOR).attempts(FAULTY)

    async def drive():
        async for attempt in attempts:
            async with attempt:
                attempt.receive(send(attempt.request))

    if is_async:
        asyncio.run(drive())
    for attempt in attempts:
        with attempt:
            attempt.receive(send(attempt.request))
    assert (len(sent), set(kinds(sent[-1]))) == (4, {"text"})


@pytest.mark.parametrize(
    ("words", "requests"), [("Upstream error 1210.", 1), ("bound to a different conversation", 2)]
)
def test_the_loop_ends_with_an_error_that_it_cannot_repair(words, requests):
    send, sent = refusing(("text", words))

    def drive():
        for attempt in Governor(ADVISOR).attempts(FAULTY):
            with attempt:
                send(attempt.request)

    with pytest.raises(FakeAPIError, match=words):
        drive()
    assert len(sent) == requests


def test_the_loop_ends_although_each_refusal_has_a_new_repair():
    images = [picture(side, side) for side in range(1, 81)]
    for number, attempt in enumerate(Governor().attempts(ASKED | {"messages": [user(*images)]})):
        attempt.fail(f"messages.0.content.{number}.image.source: Could not process image")
    assert kinds(attempt.request).count("image") == 80 - 49


def test_an_error_event_ends_the_attempt():
    api = FakeAPI([Reply("say", "consult", break_after=2, error_event=True)])
    governor, scope = Governor(ADVISOR), Scope(budget=Budget(1))
    attempt = governor.start(ASKED, scopes=[scope])
    for event in api.stream(**attempt.request):
        attempt.feed(event)
    assert attempt.is_over
    assert governor.start(ASKED, scopes=[scope]).request["tools"] == [ADVISOR.to_tool()]


def refusing_foreign_advice():
    """An HTTP client, and a request that it is refused once, for a fault that does not show."""
    first = ASKED | {"tools": [ADVISOR.to_tool()], "betas": ["advisor-tool-2026-03-01"]}
    said = FakeAPI([Reply("consult", "say")], account="other").create(**first)["content"]
    api = FakeAPI(lambda _: Reply("consult", "say"))
    client = httpx2.Client(transport=api.transport(), base_url="http://simulated")
    return api, client, ASKED | {"messages": [user("Go."), assistant(*said), user("Go on.")]}


def send_over_http(governor, client, request, **options):
    for attempt in governor.attempts(request, **options):
        with attempt:
            body = dict(attempt.request)
            headers = {"anthropic-beta": ",".join(body.pop("betas", ()))}
            response = client.post("/v1/messages", json=body, headers=headers)
            attempt.receive(response.raise_for_status().json())


def test_the_error_of_raise_for_status_is_read_for_a_repair():
    api, client, request = refusing_foreign_advice()
    send_over_http(Governor(ADVISOR), client, request)
    assert [each.rule for each in api.refusals] == ["foreign-advice"]
    assert len(api.responses) == 1


def test_scopes_given_as_an_iterator_hold_for_every_attempt():
    (_, client, request), governor, scope = refusing_foreign_advice(), Governor(ADVISOR), Scope()
    send_over_http(governor, client, request, scopes=iter([scope]))
    assert scope.usage.cost == governor.usage.cost > 0


def test_a_plain_with_in_an_async_loop_still_writes_to_the_store():
    scope = Scope("a", store=Store("sqlite://"))

    async def call():
        async for attempt in Governor(ADVISOR).attempts(ASKED, scopes=[scope]):
            with attempt:
                attempt.receive(FakeAPI([Reply("consult", "say")]).create(**attempt.request))

    asyncio.run(call())
    assert (scope.usage.advisor_calls, scope.usage.unconfirmed_calls) == (1, 0)


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_thinking_that_was_left_out_stays_out(model):
    script = [Reply("think", "call"), Reply("consult", "call", stop="max_tokens")]
    script += [Reply("think", "consult:open"), Reply("call"), Reply("say"), Reply("say")]
    api, governor, history = FakeAPI(script), Governor(ADVISOR, Budget(9)), [user("Go.")]
    for _ in script:
        request = ASKED | {"model": model, "tools": [tool("read")], "messages": list(history)}
        attempt = governor.start(request)
        attempt.receive(response := api.create(**attempt.request))
        history.append(assistant(*response["content"]))
        ids = [block["id"] for block in response["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": "Done."} for id in ids]
        if response["stop_reason"] != "pause_turn":
            history.append({"role": "user", "content": results or "More."})
    signature = api.responses[0]["content"][0]["signature"]
    is_sent = [signature in json.dumps(each) for each in api.requests]
    assert is_sent == [False, True, True, False, False, False]
