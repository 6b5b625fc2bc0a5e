"""`run` and `arun`: tools, approvals, retries and stops, through the real SDK."""

import asyncio
import json
import threading
from copy import copy
from functools import partial, wraps

import anthropic
import anthropic.tools
import httpx2
import pydantic
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.helpers import (
    BINDING,
    READ,
    STRONG,
    conversation,
    holds,
    list_price,
    response,
    send,
    text,
    use,
)

from advisor_fsm import (
    Advisor,
    ConfigError,
    Conversation,
    IncompleteTurn,
    State,
    StepLimitError,
    Suspended,
)
from advisor_fsm.cli import demo
from advisor_fsm.sdk import AdvisorMiddleware, arun, run
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reading, Reply
from advisor_fsm.testing.proofs.judge import tool


def by_create(api, chat):
    for request in demo.story(chat):
        chat.receive(api.client().beta.messages.create(**request))


def by_stream(api, chat):
    for request in demo.story(chat):
        with api.client().beta.messages.stream(**request) as stream:
            for event in stream:
                chat.feed(event)


def by_final_message(api, chat):
    for request in demo.story(chat):
        with api.client().beta.messages.stream(**request) as stream:
            chat.receive(stream.get_final_message())


def by_bytes(api, chat):
    for _ in demo.story(chat):
        twin = copy(chat)
        twin.fail(FakeAPIError(529, "Overloaded"))
        encoded = twin.next_request_bytes()
        options = {"headers": encoded.headers}
        chat.receive(
            api.client().post("/v1/messages", cast_to=object, content=encoded.body, options=options)
        )


async def by_async_create(api, chat):
    for request in demo.story(chat):
        chat.receive(await api.async_client().beta.messages.create(**request))


async def by_async_stream(api, chat):
    for request in demo.story(chat):
        async with api.async_client().beta.messages.stream(**request) as stream:
            async for event in stream:
                chat.feed(event)


@pytest.mark.parametrize(
    "drive", [by_create, by_stream, by_final_message, by_bytes, by_async_create, by_async_stream]
)
def test_the_demos_story_through_the_real_sdk(drive):
    api, chat = FakeAPI(demo.SCRIPT), demo.conversation()
    if coroutine := drive(api, chat):
        asyncio.run(coroutine)
    assert (api.refusals, api.advisor_calls, chat.state) == ([], 2, State.BUDGET_EXHAUSTED)
    assert {State.PAUSED, State.AWAITING_ADVISOR, State.TOOL_USE_PENDING} <= {
        e.dest for e in chat.path
    }
    assert [holds(each, demo.INTERJECTION) for each in api.requests] == [False] * 3 + [True] * 2
    assert (chat.usage.cost, chat.text) == (
        list_price(api.responses),
        "The test is in test_pool.py.",
    )


ROWS = [{"type": "document", "name": "a.pdf"}, {"type": "image", "source": "a.png"}]


def refuses(n):
    raise anthropic.tools.ToolError([text("No such file.")])


@pytest.fixture(params=["run", "run streaming", "arun", "arun streaming"])
def drive(request):
    def go(chat, api, tools=None, max_retries=0, **options):
        options["stream"] = "streaming" in request.param
        if request.param.startswith("run"):
            return run(chat, api.client(max_retries=max_retries), tools, **options)
        return asyncio.run(arun(chat, api.async_client(max_retries=max_retries), tools, **options))

    return go


@pytest.mark.parametrize(
    ("tools", "content", "is_error"),
    [
        ({"read": lambda n: "é" * n}, "éé", None),
        ({"read": lambda n: {"n": n}}, '{"n": 2}', None),
        ({"read": lambda n: "a\udc80"}, "a\\udc80", None),
        ({"read": lambda n: [text("A block.")]}, [text("A block.")], None),
        ({"read": lambda n: [{"type": "text"}]}, '[{"type": "text"}]', None),
        ({"read": lambda n: n / 0}, "ZeroDivisionError: division by zero", True),
        ({"read": lambda n: ROWS}, json.dumps(ROWS), None),
        ({"read": lambda n: [text() | {"id": 1}]}, json.dumps([text() | {"id": 1}]), None),
        ({"read": lambda n: (text(w) for w in "ab")}, [text("a"), text("b")], None),
        ({"read": refuses}, [text("No such file.")], True),
    ],
)
def test_whatever_a_tool_does_becomes_its_result(drive, tools, content, is_error):
    api = FakeAPI([Reply("consult:open"), Reply("call", input={"n": 2}), Reply("say:Done.")])
    assert drive(conversation(), api, tools) == "Done."
    (sent,) = api.requests[-1]["messages"][-1]["content"]
    assert (sent["content"], sent.get("is_error")) == (content, is_error)


@pytest.mark.parametrize(("part", "limit"), [("call", "max_steps"), ("search:open", "max_pauses")])
def test_a_limit_stops_the_loop_and_it_can_go_on(drive, part, limit):
    chat, api = conversation(), FakeAPI([Reply(part)] * 4)
    with pytest.raises(StepLimitError, match=f"{limit}=2"):
        drive(chat, api, **{limit: 2})
    assert drive(chat, api).startswith("Simulated")


def test_a_cured_400_is_retried_and_an_outage_is_raised(drive):
    chat = conversation(BINDING, max_calls=1)
    script = [Reply("consult", "say"), Reply(status=529), Reply("say:Done.")]
    api = FakeAPI(script, reading=Reading(advisor_removal="refused"))
    drive(chat, api)
    chat.add_user("More.")
    with pytest.raises(anthropic.OverloadedError):
        drive(chat, api)
    assert (drive(chat, api), len(api.refusals)) == ("Done.", 1)


def test_a_conversation_saved_in_flight_is_sent_again(drive):
    chat = conversation()
    send(chat)
    assert drive(chat, FakeAPI([Reply("say:Done.")])) == "Done."


def test_ctrl_c_in_a_stream_keeps_the_text_and_can_go_on():
    def impatient(event):
        if event.type == "content_block_delta":
            raise KeyboardInterrupt

    chat, api = conversation(), FakeAPI([Reply("say:A long answer that is cut short.")])
    with pytest.raises(KeyboardInterrupt):
        run(chat, api.client(), on_event=impatient)
    assert (chat.state, chat.text) == (State.IDLE, "A long answer th")


def test_cancellation_in_an_async_tool_can_go_on():
    async def read():
        asyncio.current_task().cancel()
        await asyncio.sleep(1)

    chat, api = conversation(), FakeAPI([Reply("consult:open", "call"), Reply("say:Done.")])
    with pytest.raises(ConfigError, match="arun"):
        run(chat, api.client(), {"read": read})
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(arun(chat, api.async_client(), {"read": read}))
    chat.add_user("Never mind.")
    assert run(chat, api.client()) == "Done."


def test_the_sdks_retries_cannot_resend_an_open_call_unseen():
    api = FakeAPI(
        [Reply("say", "consult:open"), *[Reply(break_after=0)] * 2, Reply("consult", "say")]
    )
    chat = conversation(max_calls=1)
    run(chat, api.client(max_retries=2))
    assert (api.advisor_calls, chat.usage.unconfirmed_calls, chat.usage.advisor_calls) == (1, 1, 0)


def test_a_conversation_is_run_by_one_loop_at_a_time():
    chat, api = conversation(), FakeAPI([Reply("call")])
    run(chat, api.client(), {"read": lambda: run(chat, api.client())})
    assert holds(chat.messages, "being run already")


class Size(pydantic.BaseModel):
    n: int


def double(size: Size, force: bool) -> str:
    """Double a number."""
    return f"{size.n * 2} {force}"


def results_of(api):
    results = api.requests[-1]["messages"][-1]["content"]
    return [(each["content"], each.get("is_error", False)) for each in results]


class Doubler:
    def __call__(self, size: "Size", force: bool):
        return double(size, force)


def half_known(size: "Size", force: "bool", unused: "NotImported" = None) -> "NotImported":  # noqa: F821
    return double(size, force)


RUNNABLE = anthropic.beta_tool(double)


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        (RUNNABLE, None),
        *((RUNNABLE.to_dict(), each) for each in ([RUNNABLE], {"double": RUNNABLE})),
        *(
            (RUNNABLE.to_dict(), {"double": each})
            for each in (
                double,
                partial(double),
                Doubler(),
                wraps(double)(lambda **k: double(**k)),
                half_known,
            )
        ),
    ],
)
def test_input_is_validated_however_the_tool_is_given(drive, declared, given):
    inputs = {"size": {"n": "21"}, "force": "false"}, {"size": 3, "force": True}
    api = FakeAPI([Reply("call", input=each) for each in inputs])
    drive(copy(conversation(tools=iter([declared]))), api, given)
    assert api.requests[1]["messages"][-1]["content"][0]["content"] == "42 False"
    assert results_of(api)[0][1]


def test_a_tool_with_no_function_is_refused_before_anything_is_sent(drive):
    api, search = FakeAPI(), {"type": "web_search_20250305", "name": "web_search"}
    for declared in (tool("write"), {"type": "bash_20250124", "name": "bash"}):
        with pytest.raises(ConfigError, match=f"'{declared['name']}' has no function"):
            drive(conversation(tools=[READ, search, declared]), api)
    assert api.requests == []
    assert drive(conversation(tools=[READ, search]), api).startswith("Simulated")


def test_a_tool_that_was_withdrawn_does_not_run(drive):
    api, chat, ran = FakeAPI(), conversation(), []
    send(chat)
    chat.receive(response(use(), stop="tool_use"))
    chat.remove_tools("read")
    drive(chat, api, {"read": lambda: ran.append(1)})
    assert (ran, results_of(api)) == ([], [("LookupError: There is no tool named 'read'.", True)])


def test_a_toolsets_actions_run_in_order_and_end_at_a_failure(drive):
    class Browser(anthropic.lib.tools.BetaRunnableToolset):
        toolset_name = "browser"

        def to_dict(self):
            return {"type": "browser_toolset_20260801"}

        def call(self, context, name, input):
            return name if name == "navigate" else 1 / 0

    api, chat = FakeAPI(), conversation(tools=[Browser()])
    send(chat)
    names = ("navigate", "click", "navigate")
    calls = [use(f"toolu_{i}", name, toolset_name="browser") for i, name in enumerate(names)]
    chat.receive(response(*calls, stop="tool_use"))
    drive(chat, api)
    assert [is_error for _, is_error in results_of(api)] == [False, True, True]


@pytest.mark.parametrize(("parallel", "most"), [(True, 3), (False, 1)])
def test_arun_runs_a_round_at_the_same_time(parallel, most):
    running, seen = [], []

    async def read():
        running.append(1)
        await asyncio.sleep(0.01)
        seen.append(len(running))
        running.pop()

    api = FakeAPI([Reply("call", "call", "call")])
    asyncio.run(arun(conversation(), api.async_client(), {"read": read}, parallel=parallel))
    assert (max(seen), len(results_of(api))) == (most, 3)


def test_calls_are_approved_denied_or_wait_for_a_person_in_a_snapshot(drive):
    api, chat, ran = FakeAPI([Reply(*["call"] * 4)]), conversation(), []
    tools, verdicts = {"read": lambda: ran.append(1) or "Read."}, iter([None, True, False, "Mine."])
    with pytest.raises(Suspended) as waiting:
        drive(chat, api, tools, approve=lambda _: next(verdicts))
    assert (waiting.value.calls, ran) == (chat.pending_tool_calls, [1])
    chat = Conversation.from_dict(json.loads(json.dumps(chat.to_dict())))
    drive(chat, api, tools, approve=lambda call: call in waiting.value.calls)
    denied = "The call was denied, and did not run."
    assert results_of(api) == [("Read.", False)] * 2 + [(denied, True), (f"{denied} Mine.", True)]


def test_only_true_approves():
    async def asks(_):
        return False

    for hook in (asks, lambda _: 1):
        with pytest.raises(ConfigError):
            run(
                conversation(),
                FakeAPI([Reply("call")]).client(),
                {"read": pytest.fail},
                approve=hook,
            )


def shown_by(events):
    pieces = []
    for event in events:
        if event.type == "discard":
            pieces.clear()
        elif event.type == "content_block_delta":
            pieces.append(event.delta.text)
    return "".join(pieces)


@pytest.mark.parametrize("error_event", [True, False])
def test_a_broken_stream_is_retried_and_what_it_showed_is_discarded(drive, error_event, waits):
    broken = Reply("say:Hello there", break_after=3, error_event=error_event)
    api, events = FakeAPI([broken, broken, Reply("say:Ok.")]), []
    assert drive(conversation(), api, max_retries=2, on_event=events.append) == "Ok."
    assert (shown_by(events), len(waits)) == ("Ok.", 2)
    api, events = FakeAPI([broken] * 3), []
    with pytest.raises((anthropic.APIError, httpx2.TransportError)):
        drive(conversation(), api, max_retries=1, on_event=events.append)
    assert (shown_by(events), len(api.requests)) == ("", 2)


def test_an_error_of_the_hosts_own_is_not_retried(drive):
    api, chat = FakeAPI(), conversation()
    with pytest.raises(ZeroDivisionError):
        drive(chat, api, max_retries=2, on_event=lambda _: 1 / 0)
    assert (len(api.requests), chat.state) == (1, State.READY)


@pytest.mark.parametrize(
    ("stop", "kept"), [("refusal", ""), ("max_tokens", "Half"), ("not_yet_invented", "Half")]
)
def test_a_refusal_or_a_cut_is_no_answer(drive, stop, kept):
    chat, events = conversation(), []
    with pytest.raises(IncompleteTurn) as caught:
        drive(chat, FakeAPI([Reply("say:Half", stop=stop)]), on_event=events.append)
    assert (caught.value.stop_reason, caught.value.text, shown_by(events)) == (stop, kept, kept)
    with pytest.raises(IncompleteTurn, match=stop):
        drive(chat, FakeAPI())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("client_side", [True, False])
@pytest.mark.parametrize("is_async", [True, False])
def test_stop_from_another_thread_does_not_wait_for_the_advisor(is_async, client_side, stream):
    api, released = FakeAPI([Reply("say:Let me ask.", "consult")]), threading.Event()
    chat = conversation(advisor=Advisor(STRONG, 1, client_side=client_side))

    def press_stop():
        threading.Thread(target=chat.interrupt).start()

    class Hangs(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
        def handle_request(self, request):
            if len(api.requests) < client_side:
                return api.transport().handle_request(request)
            press_stop()
            released.wait()
            raise httpx2.ReadError("Too late.")

        async def handle_async_request(self, request):
            if len(api.requests) < client_side:
                return await api.transport().handle_async_request(request)
            press_stop()
            return await asyncio.Future()

    kinds = (anthropic.Anthropic, httpx2.Client), (anthropic.AsyncAnthropic, httpx2.AsyncClient)
    client = kinds[is_async][0](api_key="a", http_client=kinds[is_async][1](transport=Hangs()))
    with pytest.raises(IncompleteTurn, match="interrupt"):
        asyncio.run(arun(chat, client, stream=stream)) if is_async else run(
            chat, client, stream=stream
        )
    chat.add_user("Never mind.")
    released.set()
    assert run(chat, api.client()).startswith(("Simulated", "Let me"))
    assert (chat.usage.unconfirmed_calls, api.refusals) == (1, [])


def test_a_tool_that_outlives_a_stop_does_not_touch_the_next_turn(drive):
    api, chat = FakeAPI([Reply("call", "call")]), conversation()

    def read():
        chat.interrupt()
        chat.add_user("Something else.")
        return "Late."

    with pytest.raises(IncompleteTurn):
        drive(chat, api, {"read": read})
    assert (chat.state, len(api.requests), holds(chat.messages, "Late.")) == (State.READY, 1, False)


@pytest.mark.parametrize("client_side", [True, False])
def test_structured_output_is_the_text_after_the_advice(drive, client_side):
    parts = [["say:Let me ask.", "consult"], ["say:Say 7."], ['say:{"n": "7"}']]
    api = FakeAPI(Reply(*each) for each in (parts if client_side else [parts[0] + parts[2]]))
    chat = conversation(
        advisor=Advisor(STRONG, client_side=client_side), output_config={"effort": "low"}
    )
    assert drive(chat, api, output_format=Size) == Size(n=7)
    configs = [each.get("output_config") for each in api.requests]
    assert (configs[0]["effort"], configs[0]["format"]["schema"]["required"]) == ("low", ["n"])
    assert configs[1:] == [None, configs[0]] * client_side


def test_a_stop_before_the_run_has_begun_is_no_answer(drive):
    (chat := conversation()).interrupt()
    with pytest.raises(IncompleteTurn, match="interrupt"):
        drive(chat, FakeAPI())


def test_the_model_cannot_replace_what_the_host_has_bound(drive):
    api = FakeAPI([Reply("call", input={"user": "ben"})])
    drive(conversation(), api, {"read": partial(lambda user, **_: user, user="ann")})
    assert results_of(api) == [("ann", False)]


def test_a_subagents_call_that_waits_suspends_its_parent(drive):
    def read():
        return run(conversation(), FakeAPI([Reply("call")]).client(), approve=lambda _: None)

    with pytest.raises(Suspended) as waiting:
        drive(chat := conversation(), FakeAPI([Reply("call")]), {"read": read})
    assert (len(waiting.value.calls), chat.state) == (1, State.TOOL_USE_PENDING)


def test_a_client_that_cannot_work_is_refused_before_anything_is_sent():
    api = FakeAPI()
    with pytest.raises(ConfigError, match="async"):
        asyncio.run(arun(conversation(), api.client()))
    with pytest.raises(ConfigError, match="async"):
        run(conversation(), api.async_client())
    http = httpx2.Client(transport=api.transport())
    with pytest.raises(ConfigError, match="client_side=True"):
        run(conversation(), anthropic.AnthropicFoundry(api_key="a", resource="r", http_client=http))
    assert api.requests == []


def test_bytes_are_sent_only_where_nothing_would_notice():
    seen, sent = [], []

    def hosts(request, call_next):
        seen.append(request.json["messages"])
        return call_next(request)

    for middleware in ([], [hosts], [AdvisorMiddleware()], [AdvisorMiddleware(), hosts]):
        api = FakeAPI([Reply("say", "call")], seed=0)
        chat = conversation(prompt="Grüße", extra_body={"novel": 1}, extra_headers={"x-a": "b"})
        run(chat, api.client(middleware=middleware))
        sent.append(api.requests)
    assert sent[1:] == sent[:1] * 3
    assert seen == [each["messages"] for each in sent[0]] * 2


@pytest.mark.parametrize("middleware", [[], [AdvisorMiddleware()]])
def test_tracing_that_records_content_still_sees_it(middleware):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = {"tracer_provider": provider, "traces": {"content_mode": "content"}}
    run(
        conversation(prompt="A marked prompt."),
        FakeAPI().client(open_telemetry=tracing, middleware=middleware),
    )
    assert "A marked prompt." in "".join(span.to_json() for span in exporter.get_finished_spans())


def test_a_conversation_that_asks_for_streams_gets_them():
    api = FakeAPI()
    run(conversation(stream=True), api.client(), [READ])
    assert api.requests[0]["stream"] is True


def test_runnable_tools_are_adopted_from_an_iterator():
    sent = {"model": "claude-sonnet-4-6", "max_tokens": 9, "tools": iter([READ])}
    chat = Conversation.from_request(sent | {"messages": [{"role": "user", "content": "Go."}]})
    run(chat, FakeAPI([Reply("call"), Reply("say")]).client())
    assert "Contents." in str(chat.messages)
