"""Whole paths against their peers. Each function gives our time and the peer's, on one request."""

import asyncio
import json
import os
import subprocess
from copy import copy
from itertools import cycle
from pathlib import Path

import anthropic
import httpx2
import toolrepair
from pydantic_ai import messages as pai
from workloads import ADVISOR, calls, consultation, mock_client, prose, race, response_of

from advisor_fsm import Budget, Conversation, check, repair, trim
from advisor_fsm.integrations.proxy import proxy_app
from advisor_fsm.sdk import AdvisorMiddleware, arun, run

BUDGET, STEPS = Budget(max_calls=100_000), 40
LITELLM = Path(__file__).parents[2] / ".venv-clients" / "bin" / "python"
wait = asyncio.Runner().run


def answer():
    return json.dumps(response_of([{"type": "text", "text": prose(9)}], "end_turn")).encode()


def loop(request, is_async=False):
    def read(path: str) -> str:
        return prose(1170)

    async def aread(path: str) -> str:
        return prose(1170)

    def reply():
        return answer() if next(steps) == STEPS - 1 else json.dumps(response_of(calls(1))).encode()

    make, function = (anthropic.beta_async_tool, aread) if is_async else (anthropic.beta_tool, read)
    request = request | {"tools": [make(function, name="read"), ADVISOR.to_tool()]}
    steps, client = cycle(range(STEPS)), mock_client(reply, is_async=is_async)
    base, finish = Conversation.from_request(request, BUDGET), wait if is_async else str
    return race(
        lambda: finish((arun if is_async else run)(copy(base), client)),
        lambda: finish(client.beta.messages.tool_runner(**request, thread=False).until_done()),
        seconds=0,
    )


def with_one_fault(request):
    """In the middle, a result has no call."""
    messages, orphan = list(request["messages"]), {"type": "tool_result", "tool_use_id": "gone"}
    messages.insert(
        len(messages) // 4 * 2 + 1, {"role": "user", "content": [orphan | {"content": "A."}]}
    )
    return request | {"messages": messages}


def repairing(request):
    broken = with_one_fault(request)
    return race(
        lambda: repair(broken), lambda: toolrepair.repair(broken["messages"], format="anthropic")
    )


def trimming(request):
    return race(lambda: trim(request, max_messages=100), lambda: check(request))


def as_pydantic_ai(message):
    def part(block):
        if block["type"] == "text":
            return (pai.TextPart if message["role"] == "assistant" else pai.UserPromptPart)(
                block["text"]
            )
        if block["type"] == "thinking":
            return pai.ThinkingPart(block["thinking"], signature=block["signature"])
        if "input" in block:
            return pai.ToolCallPart(block["name"], block["input"], block["id"])
        kind = pai.ToolReturnPart if block["type"] == "tool_result" else pai.NativeToolReturnPart
        return kind("read", block["content"], block["tool_use_id"])

    content = message["content"]
    parts = list(
        map(part, [{"type": "text", "text": content}] if type(content) is str else content)
    )
    return (pai.ModelResponse if message["role"] == "assistant" else pai.ModelRequest)(parts)


def snapshots(request):
    adapter = pai.ModelMessagesTypeAdapter
    ours = Conversation.from_request(request).to_json()
    theirs = adapter.dump_json(list(map(as_pydantic_ai, request["messages"])))
    return race(
        lambda: Conversation.from_json(ours).to_json(),
        lambda: adapter.dump_json(adapter.validate_json(theirs)),
    )


def middleware(request, budget=BUDGET, **headers):
    """Each request has the last reply in its history, as in a real conversation."""
    plain = mock_client(answer).beta.messages
    governed = mock_client(answer, middleware=[AdvisorMiddleware(budget=budget)]).beta.messages
    request = request | {"extra_headers": headers}
    said = governed.create(**request).to_dict()["content"]
    more = [{"role": "assistant", "content": said}, {"role": "user", "content": "Go on."}]
    request["messages"] = [*request["messages"], *more]
    return race(lambda: governed.create(**request), lambda: plain.create(**request), seconds=1)


def spent(request, model=None):
    first, second, *rest = request["messages"]
    second = second | {"content": [*consultation(), *second["content"]]}
    request = request | {"messages": [first, second, *rest], "model": model or request["model"]}
    return middleware(request, Budget(max_calls=1))


def proxy(request):
    """LiteLLM is timed in the environment that tests/clients/install makes."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=answer()))
    app = httpx2.ASGITransport(proxy_app("http://upstream", ADVISOR, BUDGET, transport=transport))
    client = httpx2.AsyncClient(transport=app, headers={"x-api-key": "a"})
    body = json.dumps({k: v for k, v in request.items() if k != "betas"}).encode()
    (ours,) = race(
        lambda: wait(client.post("http://proxy/v1/messages", content=body)).raise_for_status()
    )
    command = [LITELLM, Path(__file__).with_name("with_litellm.py"), os.fsdecode(answer())]
    return ours, float(subprocess.check_output(command, input=body).split()[-1])


FASTER = {
    "`run`, 40 steps": loop,
    "`arun`, 40 steps": lambda request: loop(request, is_async=True),
    "`repair` of one fault": repairing,
    "A snapshot, loaded and saved": snapshots,
    "The proxy": proxy,
}
ADDED = {
    "The middleware": middleware,
    "The middleware, named": lambda r: middleware(r, **{"advisor-conversation": "a"}),
    "The middleware, a repair recurs": lambda request: middleware(with_one_fault(request)),
    "The middleware, advisor removed": spent,
    "The middleware, advisor dropped": lambda request: spent(request, "claude-sonnet-4-6"),
    "`trim`, beside `check`": trimming,
}
