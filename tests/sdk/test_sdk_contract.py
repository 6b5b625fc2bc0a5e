"""The middleware beside the SDK's other clients, middlewares and helpers."""

import asyncio
import json
from functools import partial
from itertools import repeat

import anthropic
import httpx2
import pytest
from anthropic.lib.middleware import BetaAutoResumeMiddleware, BetaRefusalFallbackMiddleware
from anthropic.types import ThreadNotFoundError
from support.helpers import BETA, BINDING, PLAIN, STRONG, SYSTEM, declared, kinds, tool, user
from support.hosts import ADVISOR, always, guarded, turn

from advisor_fsm import Budget, ConfigError, prompts
from advisor_fsm.machine.exchange import warn_once
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply
from advisor_fsm.testing.simulator.composer import events_of

CLIENTS = {
    "AnthropicVertex": {"region": "us", "project_id": "p", "access_token": "none"},
    "AnthropicFoundry": {"api_key": "none", "base_url": "https://gateway.example.com"},
    "AnthropicBedrock": {"aws_region": "us-east-1", "api_key": "none"},
    "Anthropic": {"api_key": "none", "base_url": "https://r.services.ai.azure.com/anthropic"},
    "AnthropicAWS": {"aws_region": "us-east-1", "api_key": "none", "workspace_id": "w"},
}
GO = {"model": PLAIN, "max_tokens": 9, "messages": [user("Go.")]}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", CLIENTS)
def test_the_advisor_goes_only_to_platforms_that_have_it(name, is_async):
    def answer(request):
        sent.append(request.content.decode() + request.headers.get("anthropic-beta", ""))
        return httpx2.Response(200, json=FakeAPI().create(**GO))

    def after_ours(request, call_next):
        return call_next(request)

    sent, ours = [], AdvisorMiddleware(ADVISOR)
    http = (httpx2.AsyncClient if is_async else httpx2.Client)(
        transport=httpx2.MockTransport(answer)
    )
    kind = getattr(anthropic, "Async" * is_async + name)
    client = kind(
        **CLIENTS[name], http_client=http, middleware=[ours, *[after_ours] * (not is_async)]
    )
    done = client.beta.messages.create(**GO, extra_headers={"User-Agent": "a-framework"})
    if is_async:
        asyncio.run(done)
    assert ("advisor" in sent[0]) == (name == "AnthropicAWS")


@pytest.mark.parametrize(
    "params",
    [
        {"model": "claude-fable-5-2"},
        {"model": "claude-sonnet-4-5"},
        {"fallbacks": [{"model": "claude-fable-5-2"}]},
        {"tools": [tool("advisor")]},
    ],
)
def test_a_call_that_it_cannot_advise_passes_as_it_is(params):
    api = FakeAPI()
    guarded(api).beta.messages.create(**GO | params)
    assert api.requests == [GO | params | {"betas": []}]


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_count_tokens_sees_the_request_and_spends_nothing(model):
    api, history, counted = always("think", "consult", "say"), [], []
    client, honest = guarded(api), api.count_tokens
    api.count_tokens = lambda **request: counted.append(request) or honest(**request)
    for _ in range(4):
        for _ in range(3):
            client.beta.messages.count_tokens(model=model, messages=[*history, user("Go.")])
        history = turn(client, history, model=model)
        betas = [beta for beta in counted[-1]["betas"] if not beta.startswith("token-counting")]
        assert counted[-1] | {"max_tokens": 99, "betas": betas} == api.requests[-1]
    assert (api.advisor_calls, BETA in counted[0]["betas"]) == (2, True)


def test_a_removal_tells_the_executor():
    api = always("consult", "say")
    client = guarded(api, calls=1)
    turn(client, turn(client, [], model=BINDING), model=BINDING)
    line, removal = api.requests[-1]["messages"][-1]["content"]
    assert line["text"] == prompts.SWITCHED_OFF.format(name="advisor")
    assert removal["type"] == "tool_removal"


def test_elapsed_works_on_a_stream():
    with guarded(FakeAPI()).beta.messages.with_streaming_response.create(**GO, stream=True) as raw:
        list(raw.iter_bytes())
    assert raw.elapsed.total_seconds() > 0


def test_a_lost_thread_raises_the_sdks_own_error():
    with pytest.raises(ThreadNotFoundError) as caught:
        guarded(FakeAPI()).beta.messages.create(
            **GO, thread={"type": "continue", "previous_message_id": "m"}
        )
    assert caught.value.error_code == "thread_not_found"


def test_the_simulator_holds_a_thread_to_its_tool_choice():
    api, tools = FakeAPI(), {"tools": [tool("read")], "tool_choice": {"type": "auto"}}
    first = api.create(**GO, **tools, thread={"type": "create"})
    with pytest.raises(FakeAPIError, match="tool_choice"):
        api.create(**GO, thread={"type": "continue", "previous_message_id": first["id"]})


@pytest.mark.parametrize("choice", [{"type": "auto"}, {"type": "tool", "name": "advisor"}])
@pytest.mark.parametrize("model", [PLAIN, SYSTEM])
def test_a_threads_fixed_parameters_stay_fixed(model, choice):
    api = always("consult", "say")
    params = {"model": model, "max_tokens": 9, "messages": [], "tool_choice": choice}
    thread = guarded(api).beta.messages.thread(**params)
    for _ in range(5):
        thread.append(user("Go."))
        thread.send()
    assert [each["thread"]["type"] for each in api.requests] == ["create", "continue"] * 2 + [
        "continue"
    ]
    assert (api.advisor_calls, api.refusals) == (2, [])


def with_tokens(api, *middleware):
    """A client on a simulator that also hands out the tokens which the SDK's middlewares use."""

    def answer(request):
        body = json.loads(request.content)
        message = api.create(**body, betas=request.headers.get("anthropic-beta", "").split(","))
        credit = {
            "type": "refusal",
            "fallback_credit_token": "t",
            "fallback_has_prefill_claim": True,
        }
        resumption = {"resumption": {"type": "available", "token": "t"}}
        details = {"refusal": credit, "max_tokens": resumption, "pause_turn": resumption}
        ending = {"stop_details": details.get(message["stop_reason"])}
        if not body.get("stream"):
            return httpx2.Response(200, json=message | ending)
        events = list(events_of(message))
        events[-2]["delta"] |= ending
        lines = (f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events)
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=lines)

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    return anthropic.Anthropic(
        api_key="none", max_retries=0, http_client=http, middleware=middleware
    )


def talk(client, model, stream, turns):
    history = []
    for _ in range(turns):
        params = {"model": model, "max_tokens": 9, "messages": [*history, user("Go.")]}
        if stream:
            with client.beta.messages.stream(**params) as events:
                reply = events.get_final_message()
        else:
            reply = client.beta.messages.create(**params)
        history = [*params["messages"], {"role": "assistant", "content": reply.content}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("calls", [1, 2, 9])
@pytest.mark.parametrize("fallback", [SYSTEM, PLAIN])
def test_behind_the_fallback_middleware_every_consultation_counts(fallback, calls, stream, caplog):
    refusal, answer = Reply("consult", "say", stop="refusal"), Reply("consult", "say")
    api, ours = FakeAPI([refusal, *[answer] * 9]), AdvisorMiddleware(ADVISOR, Budget(calls))
    client = with_tokens(api, BetaRefusalFallbackMiddleware([{"model": fallback}]), ours)
    talk(client, BINDING, stream, 3)
    # A streamed hop goes on in the same turn, whose `max_uses` is used up.
    assert api.advisor_calls == ours.usage.advisor_calls <= calls
    assert api.advisor_calls >= min(calls, 3)
    assert api.refusals == []
    refused, hop = api.requests[:2]
    if calls > 1:
        assert (hop["tools"], hop["messages"][:1]) == (refused["tools"], refused["messages"])
        assert "fallback_credit_token" in hop
        assert len(hop["messages"]) == 1 + stream
        assert "Repaired" not in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", [PLAIN, BINDING, "claude-new"])
def test_behind_the_auto_resume_middleware_each_resume_is_the_same_request(model, stream, caplog):
    legs = [Reply("think", "say", "consult:open"), Reply("say", "think", stop="max_tokens")]
    api = FakeAPI(leg for _ in repeat(0) for leg in (*legs, Reply("say")))
    ours = AdvisorMiddleware(ADVISOR, Budget(2))
    talk(with_tokens(api, BetaAutoResumeMiddleware(max_resumes=5), ours), model, stream, 4)
    assert (api.advisor_calls, ours.usage.advisor_calls, api.refusals) == (2, 2, [])
    for before, sent, cut in zip(api.requests, api.requests[1:], api.responses, strict=False):
        if "token" in sent["resumption"]:
            assert sent.get("tools") == before.get("tools")
            assert kinds(sent) == kinds(before) + kinds([cut])
    assert "Repaired" not in caplog.text
    assert declared(api.requests[0])


@pytest.mark.parametrize(
    "theirs",
    [BetaAutoResumeMiddleware(max_resumes=1), BetaRefusalFallbackMiddleware([{"model": STRONG}])],
)
def test_the_other_order_is_refused_with_the_one_that_works(theirs):
    api = FakeAPI()
    with pytest.raises(
        ConfigError, match=rf"middleware=\[{type(theirs).__name__}.*AdvisorMiddleware"
    ):
        turn(api.client(middleware=[AdvisorMiddleware(ADVISOR), theirs]), [])
    assert api.requests == []


def test_a_chain_that_hides_its_client_is_warned_of_once(caplog):
    class Wrapping(anthropic.Middleware):
        def handle(self, request, call_next):
            return guard.handle(request, partial(call_next))

    guard, api = AdvisorMiddleware(), FakeAPI()
    warn_once.cache_clear()
    for _ in range(2):
        api.client(middleware=[Wrapping()]).beta.messages.create(
            model="claude-sonnet-4-6", max_tokens=9, messages=[{"role": "user", "content": "Go."}]
        )
    assert (len(api.requests), caplog.text.count("cannot be found")) == (2, 1)
