"""Histories of several shapes, and a clock."""

import gc
import json
from base64 import b64decode, b64encode
from itertools import count
from statistics import median
from time import perf_counter

import anthropic
import httpx2

from advisor_fsm import Advisor
from advisor_fsm.testing.proofs.judge import picture

MODEL = "claude-sonnet-5-6"
ADVISOR = Advisor("claude-opus-5-6", max_uses=2)
TOOLS = [
    {"name": name, "description": "A tool.", "input_schema": {"type": "object", "properties": {}}}
    for name in ("read", "write", "search")
]
LINE = "def drain(queue):  # wait for the workers, then stop\n"
_serial = count()


def prose(size):
    return f"{next(_serial)} {(LINE * (size // len(LINE) + 1))[:size]}"


def calls(width):
    return [
        {
            "type": "tool_use",
            "id": f"toolu_{next(_serial):024}",
            "name": "read",
            "input": {"path": "a.py"},
        }
        for _ in range(width)
    ]


def round_of(width, result_size, *lead):
    uses = calls(width)
    results = [
        {"type": "tool_result", "tool_use_id": u["id"], "content": prose(result_size)} for u in uses
    ]
    return [
        {"role": "assistant", "content": [*lead, {"type": "text", "text": prose(120)}, *uses]},
        {"role": "user", "content": results},
    ]


def consultation():
    id = f"srvtoolu_{next(_serial)}"
    advice = {"type": "advisor_redacted_result", "encrypted_content": prose(900)}
    call = {"type": "server_tool_use", "id": id, "name": "advisor", "input": {}}
    return [call, {"type": "advisor_tool_result", "tool_use_id": id, "content": advice}]


def advised(number):
    thinking = {"type": "thinking", "thinking": prose(300), "signature": prose(200)}
    return round_of(1, 700, thinking, *([] if number % 10 else consultation()))


def screenshot(number):
    messages = round_of(1, 300)
    if number % 10 == 0 and number < 900:
        image = picture(1280, 800 + number)
        image["source"]["data"] = b64encode(
            b64decode(image["source"]["data"]) + bytes(60_000)
        ).decode()
        messages[1]["content"][0]["content"] = [{"type": "text", "text": prose(300)}, image]
    return messages


SHAPES = {
    "small rounds": lambda _: round_of(1, 1170),
    "thinking and advice": advised,
    "huge results": lambda number: round_of(1, 1_000_000 if number < 4 else 100),
    "wide calls": lambda _: round_of(12, 100),
    "screenshots": screenshot,
    "chat in Japanese": lambda _: [
        {
            "role": "assistant",
            "content": [{"type": "text", "text": prose(9) + "作業を止めます。" * 40}],
        },
        {"role": "user", "content": prose(9) + "続けてください。" * 10},
    ],
}


def request_of(shape, size):
    messages = [{"role": "user", "content": "Build a worker pool."}]
    for number in range(size // 2):
        messages += SHAPES[shape](number)
    tools = [*TOOLS, ADVISOR.to_tool()]
    params = {"model": MODEL, "max_tokens": 4096, "tools": tools, "messages": messages}
    return json.loads(json.dumps(params | {"betas": ["advisor-tool-2026-03-01"]}))


def response_of(content, stop="tool_use"):
    usage = {"input_tokens": 12, "output_tokens": 80, "cache_read_input_tokens": 9000}
    head = {"id": f"msg_{next(_serial)}", "type": "message", "role": "assistant", "model": MODEL}
    return {**head, "content": content, "stop_reason": stop, "usage": usage}


def mock_client(body, content_type="application/json", **options):
    """`body` may be a function that makes one."""

    def answer(_request):
        content = body() if callable(body) else body
        return httpx2.Response(200, content=content, headers={"content-type": content_type})

    if options.pop("is_async", False):
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        return anthropic.AsyncAnthropic(api_key="none", http_client=http_client, **options)
    http_client = httpx2.Client(transport=httpx2.MockTransport(answer))
    return anthropic.Anthropic(api_key="none", http_client=http_client, **options)


def race(*works, seconds=0.4, most=200):
    """The median time of each work. They take turns, so that drift touches all alike."""
    times = [[] for _ in works]
    gc.collect()
    end = perf_counter() + seconds
    while len(times[0]) < 4 or (perf_counter() < end and len(times[0]) < most):
        for work, own in zip(works, times, strict=True):
            work()
            start = perf_counter()
            work()
            own.append(perf_counter() - start)
    return [median(own) for own in times]
