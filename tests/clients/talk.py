"""`talk.py CLIENT BASE_URL MODEL TURNS`: a conversation whose history is kept short."""

import asyncio
import json
import os
import sys

for download in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS"):
    os.environ[f"LITELLM_LOCAL_{download}"] = "True"
os.environ |= {"LITELLM_LOCAL_POLICY_TEMPLATES": "True", "OTEL_SDK_DISABLED": "true"}


def with_litellm(base_url, model, prompts, stream=False):
    import litellm

    litellm.telemetry = False
    schema = {"type": "object", "properties": {}}
    tools, turns = [{"type": "function", "function": {"name": "read", "parameters": schema}}], []
    options = {"api_base": base_url, "api_key": "a", "max_tokens": 1024, "stream": stream}
    for prompt in prompts:
        turns = [*turns[-2:], [{"role": "user", "content": prompt}]]
        while turns[-1][-1]["role"] != "assistant":
            messages = [message for turn in turns for message in turn]
            answer = litellm.completion(f"anthropic/{model}", messages, tools=tools, **options)
            answer = litellm.stream_chunk_builder(list(answer)) if stream else answer
            reply = answer.choices[0].message
            turns[-1].append(json.loads(reply.model_dump_json()))
            for call in reply.tool_calls or ():
                if call.function.name == "read":
                    turns[-1].append({"role": "tool", "tool_call_id": call.id, "content": "Text."})


def with_litellm_streaming(*arguments):
    with_litellm(*arguments, stream=True)


def with_strands(base_url, model, prompts):
    from strands import Agent, tool
    from strands.agent.conversation_manager import SlidingWindowConversationManager
    from strands.models.anthropic import AnthropicModel

    @tool
    def read() -> str:
        """Read a file."""
        return "Text."

    client = {"api_key": "a", "base_url": base_url}
    agent = Agent(
        model=AnthropicModel(client_args=client, model_id=model, max_tokens=1024),
        tools=[read],
        conversation_manager=SlidingWindowConversationManager(window_size=8),
        callback_handler=None,
    )

    async def talk():
        for prompt in prompts:
            await agent.invoke_async(prompt)

    asyncio.run(talk())


client, base_url, model, turns = sys.argv[1:]
globals()[f"with_{client}"](base_url, model, [f"Question {n}." for n in range(int(turns))])
