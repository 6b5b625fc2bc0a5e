import asyncio
from copy import copy

import anthropic
import pytest
from helpers import BINDING, conversation, holds, list_price, send, text

from advisor_fsm import ConfigError, State, StepLimitError
from advisor_fsm.cli import demo
from advisor_fsm.sdk import arun, run
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reading, Reply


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


@pytest.fixture(params=["run", "run streaming", "arun", "arun streaming"])
def drive(request):
    def go(chat, api, tools=None, **options):
        options["stream"] = "streaming" in request.param
        if request.param.startswith("run"):
            return run(chat, api.client(), tools, **options)
        return asyncio.run(arun(chat, api.async_client(), tools, **options))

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
        ({}, "LookupError: There is no tool named 'read'.", True),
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
