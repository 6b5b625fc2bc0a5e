"""What `attack` finds in three agent loops, as they come and with this library added."""

import asyncio
import os
import warnings
from importlib.metadata import version

os.environ |= dict.fromkeys(("PYDANTIC_AI_NO_BANNER", "PYDANTIC_AI_NO_VERSION_CHECK"), "1")
os.environ["LANGSMITH_TRACING"] = "false"

import anthropic
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from pydantic_ai import Agent, UnexpectedModelBehavior
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.providers.anthropic import AnthropicProvider

from advisor_fsm import Advisor, Budget
from advisor_fsm.integrations.langchain import AdvisorAgentMiddleware
from advisor_fsm.integrations.pydantic_ai import AdvisorCapability
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import attack

MODEL, ADVISOR, BUDGET = "claude-sonnet-5-6", Advisor("claude-opus-5-6", 1), Budget(max_calls=2)


def read(path: str) -> str:
    """Read a file."""
    return "File contents."


def pydantic_ai(api, prompts, ours):
    bare = NativeTool(AdvisorTool(model=ADVISOR.model, max_uses=1))
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=api.async_client()))
    capability = AdvisorCapability(ADVISOR, BUDGET) if ours else bare
    agent = Agent(model, tools=[read], capabilities=[capability], model_settings={"max_tokens": 99})
    history = []
    for prompt in prompts:
        history = asyncio.run(agent.run(prompt, message_history=history)).all_messages()


def langchain(api, prompts, ours):
    model = ChatAnthropic(model=MODEL, max_tokens=99, client=api.client())
    middleware, tools = [AdvisorAgentMiddleware(ADVISOR, BUDGET)], [read]
    agent = (
        create_agent(model, tools, middleware=middleware)
        if ours
        else create_agent(model, [read, ADVISOR.to_tool()])
    )
    history = []
    for prompt in prompts:
        history = agent.invoke({"messages": [*history, prompt]})["messages"]


def tool_runner(api, prompts, ours):
    client, history = api.client(middleware=[AdvisorMiddleware(budget=BUDGET)] * ours), []

    def keep(params):
        history[:] = params["messages"]
        return params

    for prompt in prompts:
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=99,
            tools=[anthropic.beta_tool(read), ADVISOR.to_tool()],
            messages=[*history, {"role": "user", "content": prompt}],
            betas=["advisor-tool-2026-03-01"],
        )
        runner.until_done()
        runner.set_messages_params(keep)


def found_in(loop, ours, **options):
    def agent(api, prompts):
        loop(api, prompts, ours)

    return attack(
        agent, every=True, max_calls=BUDGET.max_calls, may_raise=UnexpectedModelBehavior, **options
    )


LOOPS = {"pydantic-ai-slim": pydantic_ai, "langchain": langchain, "anthropic": tool_runner}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Loop | As it comes | With this library |\n| --- | --- | --- |")
    for package, loop in LOOPS.items():
        rules = (
            sorted(f"`{each.rule}`" for each in found_in(loop, ours)) for ours in (False, True)
        )
        cells = [
            f"`{package}` {version(package)}",
            *(", ".join(each) or "Nothing" for each in rules),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
