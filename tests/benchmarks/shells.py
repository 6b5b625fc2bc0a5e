"""For each shell around the governor: one turn of a conversation, with it and without it."""

import asyncio
import json
import os

import anthropic
import httpx2
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from pydantic_ai import Agent
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from workloads import ADVISOR, MODEL, prose, request_of, response_of

from advisor_fsm import Budget
from advisor_fsm.integrations.langchain import AdvisorAgentMiddleware
from advisor_fsm.integrations.proxy import proxy_app
from advisor_fsm.integrations.pydantic_ai import AdvisorCapability

os.environ |= dict.fromkeys(("PYDANTIC_AI_NO_BANNER", "PYDANTIC_AI_NO_VERSION_CHECK"), "1")
os.environ["LANGSMITH_TRACING"] = "false"
BUDGET = Budget(max_calls=100_000)
TRANSPORT = httpx2.MockTransport(
    lambda _: httpx2.Response(
        200, json=response_of([{"type": "text", "text": prose(9)}], "end_turn")
    )
)
wait = asyncio.Runner().run


def pydantic_ai(size):
    client = anthropic.AsyncAnthropic(
        api_key="a", http_client=httpx2.AsyncClient(transport=TRANSPORT)
    )
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    earlier = []
    for _ in range(size // 2):
        earlier += ModelRequest([UserPromptPart(prose(800))]), ModelResponse([TextPart(prose(800))])
    for capabilities in ([AdvisorCapability(ADVISOR, BUDGET)], []):
        agent = Agent(model, capabilities=capabilities, model_settings={"max_tokens": 1024})
        history = wait(agent.run("Go.", message_history=earlier)).all_messages()
        yield lambda agent=agent, history=history: wait(agent.run("Go.", message_history=history))


def langchain(size):
    client = anthropic.Anthropic(api_key="a", http_client=httpx2.Client(transport=TRANSPORT))
    model = ChatAnthropic(model=MODEL, max_tokens=1024, client=client)
    earlier = [(role, prose(800)) for role in ("user", "assistant") * (size // 2)]
    for middleware in ([AdvisorAgentMiddleware(ADVISOR, BUDGET)], []):
        agent = create_agent(model, middleware=middleware)
        state = agent.invoke({"messages": [*earlier, "Go."]})
        state["messages"].append("Go.")
        yield lambda agent=agent, state=state: agent.invoke(state)


def proxy(size):
    body = json.dumps(request_of("small rounds", size)).encode()
    app = proxy_app("http://upstream", ADVISOR, BUDGET, transport=TRANSPORT)
    for transport in (httpx2.ASGITransport(app), TRANSPORT):
        client = httpx2.AsyncClient(transport=transport, headers={"x-api-key": "a"})
        yield lambda client=client: wait(
            client.post("http://proxy/v1/messages", content=body)
        ).raise_for_status()


SHELLS = {"pydantic-ai": pydantic_ai, "LangChain": langchain, "The proxy": proxy}
