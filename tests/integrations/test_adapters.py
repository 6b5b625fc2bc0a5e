"""The native adapters, on the real frameworks."""

import asyncio
import json
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from itertools import count, pairwise

import anthropic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
)
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import ConfigurableField
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel
from pydantic_ai import Agent, ModelAPIError, UsageLimitExceeded, UsageLimits
from pydantic_ai.capabilities import NativeCompaction, ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, UserPromptPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel as OtherModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from support.helpers import (
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    SYSTEM,
    declared,
    holds,
    kinds,
    list_price,
)
from support.loopback import processes, serving

from advisor_fsm import Advisor, Budget, BudgetError, ConfigError, Scope, StepLimitError, Store
from advisor_fsm.integrations.langchain import AdvisorAgentMiddleware
from advisor_fsm.integrations.pydantic_ai import AdvisorCapability
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI, Reply
from advisor_fsm.testing.simulator.view import every_block

ADVISOR, BUDGET = Advisor(STRONG, max_uses=1, max_tokens=2048), Budget(max_calls=4)
TURNS = 7


def read(path: str) -> str:
    """Read a file."""
    return "File contents."


def is_a_summary(request):
    return not any(each["name"] == "read" for each in request.get("tools", ()))


def eager():
    """It consults in each turn: in a pause, beside a call of its own, or at once."""
    turns = count()

    def reply(request):
        if is_a_summary(request):
            return Reply("consult", "say:A summary.")
        last = [each for each in request["messages"] if each["role"] != "system"][-1]
        if last["role"] == "assistant" or "tool_result" in kinds([last]):
            return Reply("think", "say")
        ways = [("say", "consult:open"), ("consult:open", "call"), ("consult", "say", "call")]
        return Reply("think", *ways[next(turns) % 3])

    return FakeAPI(reply)


def always(*parts):
    return FakeAPI(lambda _: Reply(*parts))


def in_a_new_process(work, *arguments):
    with ProcessPoolExecutor(1, processes) as pool:
        return pool.submit(work, *arguments).result()


def assert_all_held(api, cost):
    ours = [
        pair for pair in zip(api.requests, api.responses, strict=True) if not is_a_summary(pair[0])
    ]
    assert (api.refusals, api.advisor_calls) == ([], BUDGET.max_calls)
    assert cost == list_price([response for _, response in ours])
    for (_, response), (following, _) in pairwise(ours):
        if response["stop_reason"] != "end_turn":
            sent_back = every_block(following["messages"])
            assert all(
                block in sent_back for block in response["content"] if "advisor" in str(block)
            )
        assert (
            response["stop_reason"] != "pause_turn" or following["messages"][-1]["role"] != "user"
        )


def pydantic_model(client, name=PLAIN):
    return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))


def pydantic_agent(api, *capabilities, budget=BUDGET, **options):
    capability = AdvisorCapability(ADVISOR, budget, **options)
    model = pydantic_model(api.async_client())
    return Agent(model, tools=[read], capabilities=[*capabilities, capability])


def last_turn_or_a_summary(summarises, messages):
    prompts = [at for at, each in enumerate(messages) if each.parts[-1].part_kind == "user-prompt"]
    if summarises:
        return [ModelRequest([UserPromptPart("A summary.")]), *messages[prompts[-1] :]]
    return messages[prompts[-2:][0] :]


def pydantic_turn(base_url, name, way, saved):
    model = pydantic_model(anthropic.AsyncAnthropic(base_url=base_url, api_key="a"), name)
    history = ModelMessagesTypeAdapter.validate_json(saved)
    cut = ProcessHistory(partial(last_turn_or_a_summary, way == "summarised"))
    agent = Agent(model, tools=[read], capabilities=[cut, AdvisorCapability(ADVISOR, BUDGET)])

    async def turn():
        if way != "streamed":
            return await agent.run(f"Go on from {len(saved)}.", message_history=history)
        async with agent.run_stream_events(
            f"Go on from {len(saved)}.", message_history=history
        ) as events:
            return [each async for each in events][-1].result

    done = asyncio.run(turn())
    return done.all_messages_json(), done.usage.cost


@pytest.mark.parametrize("name", [PLAIN, BINDING])
@pytest.mark.parametrize("way", ["trimmed", "summarised", "streamed"])
def test_pydantic_ai_with_a_new_process_for_each_turn(name, way):
    api, saved, total = eager(), b"[]", 0
    with serving(api.transport().handle_request) as base_url:
        for _ in range(TURNS):
            saved, cost = in_a_new_process(pydantic_turn, base_url, name, way, saved)
            total += cost
    assert_all_held(api, total)
    assert max(len(each["messages"]) for each in api.requests) < 10


def test_pydantic_ais_cost_limit_sees_the_advisor():
    api = always("consult", "call")
    with pytest.raises(UsageLimitExceeded, match="cost_limit"):
        pydantic_agent(api).run_sync("Go.", usage_limits=UsageLimits(cost_limit=Decimal("0.03")))
    assert len(api.requests) == 1


def test_pydantic_ais_run_stream_has_the_cost_and_the_state():
    api = always("consult", "say")

    async def talk(history=None):
        for _ in range(3):
            agent = pydantic_agent(api, budget=Budget(max_calls=2))
            async with agent.run_stream("Go.", message_history=history) as run:
                await run.get_output()
            assert run.usage.cost == list_price(api.responses[-1:])
            history = run.all_messages()[-2:]

    asyncio.run(talk())
    assert api.advisor_calls == 2


def test_a_request_that_pydantic_ai_lost_counts_when_the_run_is_repeated():
    api = FakeAPI([Reply("say"), *[Reply("consult", "say", break_after=0)] * 3])
    agent = pydantic_agent(api, budget=Budget(max_calls=2))
    history = agent.run_sync("Hi.").all_messages()
    for _ in range(3):
        with pytest.raises(ModelAPIError):
            agent.run_sync("Go.", message_history=history)
    assert api.advisor_calls == 2


def test_pydantic_ai_governs_each_fallback_and_leaves_other_providers_alone():
    api = FakeAPI([Reply(status=529), Reply("consult", "say")] * 2)
    models = [pydantic_model(api.async_client(), name) for name in (PLAIN, HAIKU)]
    agent = Agent(FallbackModel(*models), capabilities=[AdvisorCapability(ADVISOR, Budget(1))])
    history = agent.run_sync("Go.").all_messages()
    history = agent.run_sync("Go.", message_history=history, model=OtherModel()).all_messages()
    agent.run_sync("Go.", message_history=history)
    assert [bool(declared(each)) for each in api.requests] == [True, True, False, False]
    assert api.refusals == []


def test_pydantic_ai_counts_the_tokens_of_the_governed_request():
    api, limits = always("consult", "say"), UsageLimits(count_tokens_before_request=True)
    done = pydantic_agent(api).run_sync("Go.", usage_limits=limits)
    assert (done.usage.cost, api.advisor_calls) == (list_price(api.responses), 1)


def test_pydantic_ais_own_compaction_is_governed_and_charged():
    api, history = always("consult", "say"), None
    agent = pydantic_agent(api, NativeCompaction())
    with Scope() as scope:
        for compact in (False, False, True):
            history = agent.run_sync("Go.", message_history=history, compact=compact).all_messages()
    assert "compaction" in api.requests[2]
    assert kinds(api.requests[2]).count("advisor_tool_result") == 2
    assert (api.refusals, scope.usage.cost) == ([], list_price(api.responses))


def test_pydantic_ai_knows_a_conversation_before_a_reply_is_kept_and_bills_what_it_lost():
    api = FakeAPI(
        lambda each: Reply("consult", "say", break_after=0 if each["model"] == PLAIN else None)
    )
    models = FallbackModel(*(pydantic_model(api.async_client(), name) for name in (PLAIN, HAIKU)))
    agent = Agent(models, capabilities=[AdvisorCapability(ADVISOR, Budget(max_calls=1))])
    costs = [agent.run_sync(prompt, conversation_id="a").usage.cost for prompt in ("Go.", "Hi.")]
    assert (api.advisor_calls, costs[0] > list_price(api.responses[:2])) == (1, True)


def test_a_runs_own_capability_replaces_the_agents():
    own = [AdvisorCapability(Advisor(SYSTEM))]
    pydantic_agent(api := always("consult", "say")).run_sync("Go.", capabilities=own)
    assert declared(api.requests[0])["model"] == SYSTEM


def langchain_model(api, name=PLAIN, **options):
    clients = {"client": api.client(), "async_client": api.async_client()}
    return ChatAnthropic(model=name, max_tokens=1024, **clients | options)


def langchain_turn(base_url, name, way, path):
    model = ChatAnthropic(model=name, max_tokens=1024, base_url=base_url, api_key="a")
    summaries = SummarizationMiddleware(model, trigger=("messages", 7), keep=("messages", 3))
    middleware = [summaries, AdvisorAgentMiddleware(ADVISOR, BUDGET)]
    arguments = {"messages": ["Go on."]}, {"configurable": {"thread_id": "1"}}

    async def turn():
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            agent = create_agent(model, [read], middleware=middleware, checkpointer=saver)
            if way == "async":
                return await agent.ainvoke(*arguments)
            assert (
                len([each async for each in agent.astream(*arguments, stream_mode="messages")]) > 5
            )
            return (await agent.aget_state(arguments[1])).values

    if way.startswith("async"):
        return asyncio.run(turn())["advisor_usage"]
    with SqliteSaver.from_conn_string(path) as saver:
        agent = create_agent(model, [read], middleware=middleware, checkpointer=saver)
        list(agent.stream(*arguments, stream_mode="messages" if way == "streamed" else "values"))
        return agent.get_state(arguments[1]).values["advisor_usage"]


@pytest.mark.parametrize("name", [PLAIN, BINDING])
@pytest.mark.parametrize("way", ["sync", "streamed", "async", "async streamed"])
def test_langchain_with_a_new_process_for_each_turn(name, way, tmp_path):
    api = eager()
    with serving(api.transport().handle_request) as base_url:
        for _ in range(TURNS):
            usage = in_a_new_process(langchain_turn, base_url, name, way, str(tmp_path / "a.db"))
    assert_all_held(api, usage["cost"])
    assert usage["advisor_calls"] == BUDGET.max_calls
    assert {declared(each) for each in api.requests if is_a_summary(each)} == {None}


@pytest.mark.parametrize("streaming", [False, True])
def test_langchain_without_tools_or_a_checkpointer(streaming):
    api, messages = always("consult", "say"), []
    for _ in range(4):
        middleware = [AdvisorAgentMiddleware(Advisor(SYSTEM, max_uses=1), Budget(max_calls=2))]
        agent = create_agent(langchain_model(api, streaming=streaming), middleware=middleware)
        messages = agent.invoke({"messages": [*messages[-2:], "Go."]})["messages"]
    assert (api.advisor_calls, api.refusals) == (2, [])
    assert "advisor_tool_result" in kinds(api.requests[1])
    assert holds(api.requests[2], api.responses[1]["content"][1]["content"]["text"])


def test_langchain_finishes_a_pause_before_it_reads_structured_output():
    class Answer(BaseModel):
        n: int

    api = FakeAPI([Reply("consult:open"), Reply('say:{"n": 2}')])
    options = {
        "middleware": [AdvisorAgentMiddleware(ADVISOR)],
        "response_format": ProviderStrategy(Answer),
    }
    done = create_agent(langchain_model(api), **options).invoke({"messages": ["Go."]})
    assert (done["structured_response"], api.advisor_calls) == (Answer(n=2), 1)


def test_langchain_gives_up_on_endless_pauses():
    api = always("search:open")
    agent = create_agent(langchain_model(api), middleware=[AdvisorAgentMiddleware(ADVISOR)])
    with pytest.raises(StepLimitError, match="paused 11 times"):
        agent.invoke({"messages": ["Go."]})
    assert len(api.requests) == 11


def test_langchain_counts_lost_requests_behind_its_retries_and_fallbacks():
    api = FakeAPI(
        lambda each: Reply("consult", "say", break_after=0 if each["model"] == PLAIN else None)
    )
    middleware = [
        ModelFallbackMiddleware(langchain_model(api, HAIKU)),
        ModelRetryMiddleware(max_retries=3, initial_delay=0, on_failure="error"),
        AdvisorAgentMiddleware(ADVISOR, Budget(max_calls=2)),
    ]
    agent = create_agent(langchain_model(api), middleware=middleware, checkpointer=InMemorySaver())
    for _ in range(2):
        done = agent.invoke({"messages": ["Go."]}, {"configurable": {"thread_id": "1"}})
    assert api.advisor_calls == done["advisor_usage"]["unconfirmed_calls"] == 2


def test_langchain_keeps_threads_apart_and_other_providers_as_they_are():
    api, middleware = always("consult", "say:Hello."), [AdvisorAgentMiddleware(ADVISOR, Budget(1))]
    agent = create_agent(langchain_model(api), middleware=middleware, checkpointer=InMemorySaver())
    for thread in "abab":
        agent.invoke({"messages": ["Hi."]}, {"configurable": {"thread_id": thread}})
    assert [bool(declared(each)) for each in api.requests] == [True, True, False, False]
    other = create_agent(FakeListChatModel(responses=["Hello."]), middleware=middleware)
    assert not other.invoke({"messages": ["Hi."]})["advisor_usage"]


def test_a_langchain_agent_in_a_graph_that_keeps_only_messages():
    api = always("consult", "say")
    summaries = SummarizationMiddleware(
        langchain_model(api), trigger=("messages", 3), keep=("messages", 1)
    )
    for _ in range(2):
        middleware = [summaries, AdvisorAgentMiddleware(ADVISOR, Budget(max_calls=2))]
        graph = StateGraph(MessagesState).add_node(
            "agent", create_agent(langchain_model(api), middleware=middleware)
        )
        parent = graph.add_edge(START, "agent").compile(InMemorySaver())
        for _ in range(4):
            parent.invoke({"messages": ["Go."]}, {"configurable": {"thread_id": "1"}})
    assert api.advisor_calls == 4


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.with_fallbacks([model]),
        lambda model: model.configurable_fields(max_tokens=ConfigurableField("size")),
    ],
)
def test_langchain_governs_a_wrapped_model(wrap):
    model = wrap(langchain_model(api := always("consult", "say")))
    done = create_agent(model, [read], middleware=[AdvisorAgentMiddleware(ADVISOR)]).invoke(
        {"messages": ["Go."]}
    )
    assert done["advisor_usage"]["advisor_calls"] == api.advisor_calls == 1


def test_langchains_cache_shares_no_state_and_a_state_is_plain_data():
    model = langchain_model(always("consult", "say"), cache=InMemoryCache())
    agent = create_agent(model, middleware=[AdvisorAgentMiddleware(ADVISOR)])
    first, second = (agent.invoke({"messages": ["Hi."]})["advisor_state"] for _ in range(2))
    assert first["id"] != second["id"]
    assert repr(json.loads(json.dumps(first))) == repr(first)


def by_pydantic_ai(client, advisor=ADVISOR, name=PLAIN):
    agent = Agent(pydantic_model(client, name), capabilities=[AdvisorCapability(advisor)])
    return agent.run_sync("Go.")


def by_langchain(client, advisor=ADVISOR, name=PLAIN):
    model = ChatAnthropic(model=name, max_tokens=1024, async_client=client).bind(stop=["END"])
    agent = create_agent(model, middleware=[AdvisorAgentMiddleware(advisor)])
    return asyncio.run(agent.ainvoke({"messages": ["Go."]}))


either_adapter = pytest.mark.parametrize("ask", [by_pydantic_ai, by_langchain])


@either_adapter
@pytest.mark.parametrize("binds", [False, True])
def test_an_adapter_honours_scopes(ask, binds):
    api = always("consult", "say")
    scope = Scope("a", budget=Budget(max_calls=2, max_total_cost=9), store=Store("sqlite://"))
    with nullcontext() if binds else scope:
        for _ in range(3):
            ask(scope.bind(api.async_client()) if binds else api.async_client())
    assert (api.advisor_calls, scope.usage.cost) == (2, list_price(api.responses))
    with Scope(budget=Budget(max_total_cost=0)), pytest.raises(BudgetError):
        ask(api.async_client())


@either_adapter
def test_an_adapter_adds_no_advisor_that_cannot_advise(ask):
    ask((api := always("consult", "say")).async_client(), Advisor(SYSTEM), STRONG)
    assert "advisor" not in json.dumps(api.requests)


@either_adapter
def test_an_adapter_is_not_stacked_on_the_middleware(ask):
    with pytest.raises(ConfigError, match="replaces AdvisorMiddleware"):
        ask(FakeAPI().async_client(middleware=[AdvisorMiddleware(ADVISOR)]))
