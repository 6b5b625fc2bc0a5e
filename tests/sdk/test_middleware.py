"""`AdvisorMiddleware`: budgets, repairs and streams, through the real SDK."""

import asyncio
import gzip
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import repeat

import anthropic
import httpx2
import pytest
from support.helpers import (
    BINDING,
    PLAIN,
    STRONG,
    SYSTEM,
    advice,
    assistant,
    call,
    conversation,
    holds,
    kinds,
    list_price,
    response,
    result,
    roles,
    system,
    tool,
    use,
    user,
)

from advisor_fsm import (
    Advisor,
    Budget,
    BudgetError,
    ConfigError,
    Conversation,
    RepairError,
    SnapshotError,
)
from advisor_fsm.rules import repair as repairing
from advisor_fsm.sdk import AdvisorMiddleware, Scope
from advisor_fsm.testing import FakeAPI, Reading, Reply, attack
from advisor_fsm.testing.proofs.judge import picture
from advisor_fsm.testing.simulator.composer import events_of

pytestmark = pytest.mark.usefixtures("either_store")

ADVISOR = Advisor(STRONG, max_uses=1)
ADAPTIVE = {"thinking": {"type": "adaptive"}}
BROKEN = [user("Secret question."), assistant(advice(), "Secret answer.")]


def greedy(**options):
    return FakeAPI(repeat(Reply("think", "consult", "say:Done.")), **options)


def governed(api, calls=2, **options):
    middleware = AdvisorMiddleware(ADVISOR, Budget(max_calls=calls), **options)
    return api.client(middleware=[middleware]), middleware


def talk(client, history, turns=1, model=BINDING, **params):
    for _ in range(turns):
        history.append(user("Go."))
        answer = client.beta.messages.create(model=model, max_tokens=99, messages=history, **params)
        history.append(assistant(*answer.to_dict()["content"]))
    return history


@pytest.mark.parametrize("model", [PLAIN, SYSTEM, BINDING, "claude-new"])
def test_conversations_that_say_the_same_have_a_budget_each(model):
    api = greedy()
    client, _ = governed(api)
    first, second = [], []
    for history in (first, second) * 4:
        talk(client, history, model=model)
    assert [kinds(each).count("advisor_tool_result") for each in (first, second)] == [2, 2]
    assert api.refusals == []


def test_a_restarted_process_puts_the_removal_in_the_same_place():
    api, history = greedy(), []
    for _ in range(5):
        talk(governed(api)[0], history)
    assert (api.refusals, api.advisor_calls) == ([], 2)
    assert [roles(each).index("system") for each in api.requests[2:]] == [5, 5, 5]
    assert kinds(api.requests[-1]).count("thinking") == 4


def test_a_scope_outlives_trimming_and_a_restart():
    api, scope = greedy(), Scope()
    for _ in range(4):
        with scope:
            talk(governed(api)[0], [])
        scope = Scope.from_dict(json.loads(json.dumps(scope.to_dict())))
    assert (api.advisor_calls, scope.usage.cost) == (2, list_price(api.responses))
    with pytest.raises(SnapshotError, match="ledger"):
        Scope.from_dict({"format": 1})


def test_requests_in_flight_together_cannot_overspend_their_scope():
    api, scope = greedy(), Scope()
    client = api.async_client(middleware=[AdvisorMiddleware(ADVISOR, Budget(2))])

    async def crowd():
        with scope:
            params = {"model": PLAIN, "max_tokens": 99, "messages": [user("Go.")], "stream": True}
            streams = await asyncio.gather(
                *(client.beta.messages.create(**params) for _ in range(5))
            )
        for stream in streams:
            async for _ in stream:
                pass

    asyncio.run(crowd())
    assert (api.advisor_calls, scope.usage.advisor_calls) == (2, 2)


def test_max_cost():
    api = greedy()
    client = api.client(middleware=[AdvisorMiddleware(ADVISOR, Budget(max_cost="0.05"))])
    talk(client, [], 5)
    assert (api.advisor_calls, api.refusals) == (2, [])


def test_a_repair_is_logged_without_content_or_raises(caplog):
    with caplog.at_level(logging.DEBUG, "advisor_fsm"):
        talk(governed(greedy())[0], list(BROKEN))
    assert "orphan-server-result" in caplog.text
    assert "Secret" not in caplog.text
    with pytest.raises(RepairError, match="orphan-server-result"):
        talk(governed(greedy(), repair=False)[0], list(BROKEN))
    with pytest.raises(ConfigError, match="cannot advise"):
        talk(governed(greedy())[0], [], model="claude-fable-5-2", tools=[ADVISOR.to_tool()])


def test_where_a_repair_recurs_drop_block_keeps_the_newer_thinking():
    api = greedy()
    talk(governed(api)[0], list(BROKEN), 4, **ADAPTIVE)
    assert api.requests[-1]["thinking"]["block_binding"] == {
        "prefix_mismatch_behavior": "drop_block"
    }
    assert (kinds(api.requests[-1]).count("thinking"), api.refusals) == (3, [])


@pytest.mark.parametrize("params", [{}, ADAPTIVE])
@pytest.mark.parametrize("cause", ["account", "system prompt", "removal"])
def test_a_curable_400_is_retried_once_and_then_remembered(cause, params):
    history = talk(governed(greedy())[0], [], **params)
    api = greedy(
        account="other" if cause == "account" else "main",
        reading=Reading(advisor_removal="refused" if cause == "removal" else "honoured"),
    )
    changed = {"system": "New."} if cause == "system prompt" else {}
    talk(governed(api)[0], history, 3, **params, **changed)
    assert (len(api.refusals), api.advisor_calls) == (1, 1)


def refusing_once(words):
    """A simulator whose first answer is a 400 that no rule of `check` foresees."""
    api = FakeAPI()
    answers = iter([httpx2.Response(400, json={"error": {"message": words}})])
    transport = httpx2.MockTransport(lambda r: next(answers, None) or api.transport().handler(r))
    options = {"api_key": "none", "max_retries": 0, "middleware": [AdvisorMiddleware(ADVISOR)]}
    return api, anthropic.Anthropic(**options, http_client=httpx2.Client(transport=transport))


@pytest.mark.parametrize(
    ("model", "words", "last"),
    [
        ("claude-new", "does not support assistant message prefill", assistant("It is")),
        (PLAIN, "does not support assistant message prefill", assistant("Hm.", call())),
        (SYSTEM, "role 'system' is not supported on this model", system("Be brief.")),
    ],
)
def test_the_middleware_cures_what_a_conversation_cures(model, words, last):
    api, client = refusing_once(words)
    params = {"model": model, "max_tokens": 9, "messages": [user("Go."), last]}
    client.beta.messages.create(**params)
    chat = Conversation.from_request(params | {"tools": [ADVISOR.to_tool()]})
    chat.next_request()
    assert chat.fail(words) is True
    assert api.requests[-1]["messages"] == chat.next_request()["messages"]
    assert roles(api.requests[-1])[-1] == "user"


def test_one_requests_repair_holds_up_no_other(monkeypatch):
    client, honest = governed(greedy())[0], repairing.repair_and_scan

    def mend(*arguments, **keywords):
        with ThreadPoolExecutor() as pool:
            others.append(pool.submit(talk, client, []).result(timeout=20))
        return honest(*arguments, **keywords)

    others = []
    monkeypatch.setattr(repairing, "repair_and_scan", mend)
    talk(client, list(BROKEN))
    assert len(others) == 1


def test_another_400_is_not_retried():
    api = FakeAPI(repeat(Reply(status=400)))
    with pytest.raises(anthropic.BadRequestError):
        talk(governed(api)[0], [])
    assert len(api.requests) == 1


def test_each_of_the_sdks_retries_is_governed():
    api = FakeAPI([Reply("consult:open"), Reply(break_after=0), Reply("consult", "say")])
    client, middleware = governed(api, calls=1)
    history = talk(client, [])
    client.with_options(max_retries=1).beta.messages.create(
        model=BINDING, max_tokens=9, messages=history
    )
    assert kinds(api.requests[-1]) == ["text", "text", "tool_removal"]
    assert (middleware.usage.unconfirmed_calls, middleware.usage.advisor_calls) == (1, 0)


def test_a_thread_is_continued_until_the_budget_needs_its_history():
    api = greedy()
    thread = governed(api)[0].beta.messages.thread(model=BINDING, max_tokens=99, messages=[])
    for _ in range(4):
        thread.append(user("Go."))
        thread.send()
    assert [each["thread"]["type"] for each in api.requests] == ["create", "continue"] * 2
    assert (api.advisor_calls, api.refusals) == (2, [])


def test_an_unknown_thread_is_refused_only_under_a_budget():
    api = greedy()
    params = {"model": PLAIN, "max_tokens": 9, "messages": [user("Go.")]}
    first = api.client().beta.messages.create(**params, thread={"type": "create"})
    params["thread"] = {"type": "continue", "previous_message_id": first.id}
    with pytest.raises(anthropic.NotFoundError, match="budget cannot be held"):
        governed(api)[0].beta.messages.create(**params)
    assert governed(api, calls=None)[0].beta.messages.create(**params).stop_reason == "end_turn"


def test_other_endpoints_pass_untouched_and_raw_bodies_do_not():
    api = greedy()
    client, middleware = governed(api)
    with pytest.raises(anthropic.NotFoundError, match="no endpoint"):
        client.models.list()
    body = conversation(advisor=None).next_request_bytes().body
    client.post("/v1/messages", cast_to=object, content=body)
    client.messages.create(model=PLAIN, max_tokens=9, messages=[user("Go.")], tools=[tool("read")])
    assert middleware.usage.advisor_calls == 2
    with pytest.raises(BudgetError):
        client.post("/v1/messages", cast_to=object, content=iter([body]))


def test_a_stream_is_not_held_back_and_its_consultations_are_heard():
    order = []
    answer = greedy().create(**conversation().next_request())

    def chunks():
        for event in events_of(answer):
            order.append(f"sent {event['type']}")
            line = f"event: {event['type']}\r\ndata: {json.dumps(event)}\r\n\r\n".encode()
            yield from (line[:20], line[20:])

    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=chunks()))
    middleware = AdvisorMiddleware(listener=lambda event: order.append(event.status))
    client = anthropic.Anthropic(
        api_key="none", http_client=httpx2.Client(transport=transport), middleware=[middleware]
    )
    for event in client.beta.messages.create(**conversation().next_request(), stream=True):
        order.append(f"got {event.type}")
    assert order[:2] == ["sent message_start", "got message_start"]
    assert order.index("started") < order.index("sent ping") < order.index("advised")
    assert middleware.usage.cost == list_price([answer])


def test_a_compressed_body_that_is_read_late_is_still_counted():
    body = gzip.compress(json.dumps(response("A.")).encode())
    headers = {
        "content-encoding": "gzip",
        "content-type": "application/json",
        "request-id": "req_1",
    }
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=iter([body]))
    )
    middleware = AdvisorMiddleware()
    client = anthropic.Anthropic(
        api_key="none", http_client=httpx2.Client(transport=transport), middleware=[middleware]
    )
    with client.beta.messages.with_streaming_response.create(
        **conversation().next_request()
    ) as raw:
        assert (raw.parse().content[0].text, raw.headers["request-id"]) == ("A.", "req_1")
    assert middleware.usage.by_model[PLAIN].output_tokens == 5


def test_a_stream_closed_mid_consultation_counts():
    client, middleware = governed(greedy())
    with client.beta.messages.stream(model=PLAIN, max_tokens=9, messages=[user("Go.")]) as stream:
        next(
            e
            for e in stream
            if e.type == "content_block_start" and e.content_block.type == "server_tool_use"
        )
    assert middleware.usage.unconfirmed_calls == 1


@pytest.mark.parametrize("either_store", ["in memory"], indirect=True)
def test_memory_is_bounded_and_a_forgotten_conversation_keeps_its_count():
    api = greedy()
    client, middleware = governed(api, memory=10)
    first = talk(client, [], 2)
    for _ in range(20):
        talk(client, [])
    talk(client, first)
    assert len(middleware._governor._memory) == 10
    assert holds(api.requests[-1], "tool_removal")


def text_only(client, history, turns=1, keep=100, **params):
    """A host that stores nothing of an answer but its text, and only the last few messages."""
    for _ in range(turns):
        history.append(user("Go."))
        sent = history[-keep:]
        answer = client.beta.messages.create(model=PLAIN, max_tokens=99, messages=sent, **params)
        history.append(assistant(answer.content[-1].text))
    return history


@pytest.mark.parametrize("keep", [100, 3])
def test_the_ceiling_holds_for_a_host_that_drops_the_advisors_blocks(keep):
    api = FakeAPI(repeat(Reply("consult", "say")))
    text_only(governed(api)[0], [], 6, keep)
    assert api.advisor_calls == 2


def test_dropped_advice_comes_back_only_to_its_own_conversation():
    api = FakeAPI(repeat(Reply("consult", "say:Approved.")))
    client, _ = governed(api)
    histories = {name: text_only(client, [], system=name) for name in ("first", "second")}
    for own, (name, history) in zip(api.responses[:2], histories.items(), strict=True):
        text_only(client, history, 3, system=name)
        assert api.requests[-3]["messages"][1]["content"] == own["content"]
    assert api.advisor_calls == 4


def test_an_outer_scope_is_charged_and_held_too():
    api = greedy()
    client, _ = governed(api)
    with Scope() as outer:
        for _ in range(3):
            with Scope():
                talk(client, [])
    assert (api.advisor_calls, outer.usage.advisor_calls) == (2, 2)


def test_a_cut_tool_call_is_not_sent_back():
    api = FakeAPI([Reply("say", "call", stop="max_tokens")])
    talk(governed(api)[0], [], 2, tools=[tool("read")])
    assert ("tool_use" in kinds(api.requests[-1]), api.refusals) == (False, [])


@pytest.mark.parametrize("model", [PLAIN, BINDING, "claude-new"])
@pytest.mark.parametrize("params", [{}, ADAPTIVE])
def test_a_careless_host_meets_no_400_whatever_the_server_does(model, params):
    def careless(api, prompts):
        client, history = governed(api)[0], []
        for prompt in prompts:
            for _ in range(3):
                talk(client, history, model=model, tools=[tool("read")], **params)
                history.append(user(prompt))

    assert attack(careless, max_calls=2, examples=25, ignore=["pause-abandoned"]) is None


@pytest.mark.parametrize(
    "value", [b"aGk=", float("nan"), Decimal(1), {1}, {200: "a", "default": "b"}, (1, 2), 10**30]
)
@pytest.mark.parametrize("place", ["schema", "input"])
def test_what_is_not_plain_json_is_sent_or_refused_as_the_sdk_would(place, value):
    odd = {place: value}.get
    read = tool("read") | {"input_schema": {"type": "object", "default": odd("schema")}}
    history = [user("Go."), assistant(use(input={"a": odd("input")})), user(result())]

    def outcome(*middleware):
        api = FakeAPI()
        try:
            talk(api.client(middleware=middleware), list(history), tools=[read])
        except (TypeError, ValueError) as error:
            return type(error)
        return api.requests[0]["tools"], api.requests[0]["messages"]

    assert outcome(AdvisorMiddleware()) == outcome()


@pytest.mark.parametrize(("name", "is_restored"), [("private", True), ("other", False)])
def test_advice_goes_back_by_text_alone_only_where_the_tools_are_the_same(name, is_restored):
    api = FakeAPI([Reply("consult", "say:Hello!")])
    client, _ = governed(api)
    talk(client, [], model=PLAIN, tools=[tool("private")])
    talk(client, [user("Go."), assistant("Hello!")], model=PLAIN, tools=[tool(name)])
    assert ("advisor_tool_result" in kinds(api.requests[-1])) == is_restored


def test_an_image_whose_data_is_bytes_is_not_encoded_twice():
    api, image = FakeAPI(), picture()
    image["source"]["data"] = image["source"]["data"].encode()
    with pytest.raises(TypeError, match="bytes"):
        talk(governed(api)[0], [user(image)])
    assert api.requests == []
