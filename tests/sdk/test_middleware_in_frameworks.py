"""Real agent frameworks on the simulator, with and without the middleware."""

import asyncio

import anthropic
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage
from pydantic_ai import Agent, ModelHTTPError
from pydantic_ai import messages as pai
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.providers.anthropic import AnthropicProvider
from support.helpers import BETA, BINDING, PLAIN, STRONG, advice, assistant, holds, list_price, user

from advisor_fsm import Advisor, Budget, Scope
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI, Reply

ADVISOR = Advisor(STRONG, max_uses=1)
ORPHAN = advice("srvtoolu_gone")
BROKEN = [user("Earlier."), assistant(ORPHAN, "An earlier answer.")]
PROMPTS = ["First.", "Second.", "Third.", "Fourth."]


def read(path: str) -> str:
    """Read a file."""
    return "File contents."


def story():
    """A pause, a mixed turn, and then an executor that consults whenever it may."""
    yield Reply("think", "say", "consult:open")
    yield Reply("think", "say")
    yield Reply("think", "say", "consult:open", "call")
    yield Reply("think", "say")
    while True:
        yield Reply("think", "consult", "say", "call")
        yield Reply("think", "say")


def by_hand(api, middleware, model, declare, broken, *, stream):
    messages = api.client(middleware=middleware).beta.messages
    history = list(BROKEN) if broken else []
    tools = [anthropic.beta_tool(read).to_dict(), *[ADVISOR.to_tool()][:declare]]
    for prompt in PROMPTS:
        history.append(user(prompt))
        while True:
            params = {"model": model, "max_tokens": 1024, "tools": tools, "messages": history}
            params |= {"betas": [BETA]} if declare else {}
            if stream:
                with messages.stream(**params) as events:
                    reply = events.get_final_message()
            else:
                reply = messages.create(**params)
            history.append({"role": "assistant", "content": reply.content})
            ids = [block.id for block in reply.content if block.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": id, "content": read("")} for id in ids
            ]
            history += [user(*results)] if results else []
            if reply.stop_reason == "end_turn":
                break


def tool_runner(api, middleware, model, declare, broken, **options):
    client, history = api.client(middleware=middleware), list(BROKEN) if broken else []
    for prompt in PROMPTS:
        runner = client.beta.messages.tool_runner(
            model=model,
            max_tokens=1024,
            tools=[anthropic.beta_tool(read), *[ADVISOR.to_tool()][:declare]],
            messages=[*history, user(prompt)],
            betas=[BETA] if declare else anthropic.omit,
            **options,
        )
        runner.until_done()
        runner.set_messages_params(
            lambda params: history.__setitem__(slice(None), params["messages"]) or params
        )


def pydantic_ai(api, middleware, model, declare, broken, *, stream):
    provider = AnthropicProvider(anthropic_client=api.async_client(middleware=middleware))
    native = [NativeTool(AdvisorTool(model=STRONG, max_uses=1))][:declare]
    agent = Agent(AnthropicModel(model, provider=provider), tools=[read], capabilities=native)
    orphan = pai.NativeToolReturnPart(
        "advisor", ORPHAN["content"], ORPHAN["tool_use_id"], provider_name="anthropic"
    )
    earlier = [
        pai.ModelRequest([pai.UserPromptPart("Earlier.")]),
        pai.ModelResponse([orphan, pai.TextPart("An earlier answer.")], provider_name="anthropic"),
    ]

    async def drain(_context, events):
        async for _ in events:
            pass

    async def talk():
        history = earlier if broken else []
        for prompt in PROMPTS:
            handler = drain if stream else None
            done = await agent.run(prompt, message_history=history, event_stream_handler=handler)
            history = done.all_messages()

    asyncio.run(talk())


def langchain(api, middleware, model, declare, broken, *, stream):
    clients = {"client": api.client(middleware=middleware)}
    clients["async_client"] = api.async_client(middleware=middleware)
    chat_model = ChatAnthropic(model=model, max_tokens=1024, streaming=stream, **clients)
    agent = create_agent(chat_model, [read, *[ADVISOR.to_tool()][:declare]])
    history = [HumanMessage("Earlier."), AIMessage(BROKEN[1]["content"])] if broken else []
    for prompt in PROMPTS:
        history = agent.invoke({"messages": [*history, HumanMessage(prompt)]})["messages"]


HOSTS = {
    "create": (by_hand, {"stream": False}),
    "stream": (by_hand, {"stream": True}),
    "tool_runner with threads": (tool_runner, {}),
    "tool_runner without threads": (tool_runner, {"thread": False}),
    "tool_runner streaming": (tool_runner, {"stream": True}),
    "pydantic-ai": (pydantic_ai, {"stream": False}),
    "pydantic-ai streaming": (pydantic_ai, {"stream": True}),
    "langchain": (langchain, {"stream": False}),
    "langchain streaming": (langchain, {"stream": True}),
}
pytestmark = [
    pytest.mark.parametrize("host", HOSTS),
    pytest.mark.parametrize("model", [PLAIN, BINDING]),
]


def play(host, api, middleware, model, *, declare, broken):
    drive, options = HOSTS[host]
    drive(api, middleware, model, declare, broken, **options)


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize("declare", [False, True])
def test_the_middleware_holds_the_ceiling_and_the_cost(host, model, declare, broken, caplog):
    api = FakeAPI(story())
    middleware = AdvisorMiddleware(None if declare else ADVISOR, Budget(max_calls=3))

    play(host, api, [middleware], model, declare=declare, broken=broken)

    assert api.refusals == []
    # An orphaned result shows that the history was cut, so nobody knows what it has spent.
    assert caplog.text.count("advisor-conversation") == broken
    assert api.advisor_calls in ((0,) if broken else (2, 3))
    assert middleware.usage.advisor_calls == api.advisor_calls
    assert middleware.usage.cost == list_price(api.responses)
    assert all(holds(api.requests, words) for words in (*PROMPTS, "File contents."))


@pytest.mark.parametrize("declare", [False, True])
def test_inside_a_scope_a_broken_history_is_advised_too(host, model, declare):
    api = FakeAPI(story())
    middleware = AdvisorMiddleware(None if declare else ADVISOR, Budget(max_calls=3))
    with Scope() as scope:
        play(host, api, [middleware], model, declare=declare, broken=True)
    assert (api.refusals, scope.usage.cost) == ([], list_price(api.responses))
    assert api.advisor_calls in (2, 3)


def test_without_it_a_broken_history_is_a_400(host, model):
    api = FakeAPI(story())
    with pytest.raises((anthropic.BadRequestError, ModelHTTPError), match="advisor_tool_result"):
        play(host, api, [], model, declare=True, broken=True)


def test_without_it_nothing_caps_the_consultations(host, model):
    api = FakeAPI(Reply("consult", "say") for _ in PROMPTS)
    play(host, api, [], model, declare=True, broken=False)
    assert api.advisor_calls == 4
