"""Prints LiteLLM's seconds for the request on standard input, with a mock that gives argv[1]."""

import asyncio
import json
import os
import sys
from statistics import median
from time import perf_counter

for download in (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
):
    os.environ[f"LITELLM_LOCAL_{download}"] = "True"


async def main():
    import httpx
    import litellm
    from litellm.llms.custom_httpx.http_handler import AsyncHTTPHandler

    litellm.telemetry, client, body, times = False, AsyncHTTPHandler(), sys.stdin.read(), []
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=json.loads(sys.argv[1])))
    client.client = httpx.AsyncClient(transport=transport)
    options = {"api_key": "a", "api_base": "http://127.0.0.1:9", "custom_llm_provider": "anthropic"}
    for _ in range(12):
        request, start = json.loads(body), perf_counter()
        await litellm.anthropic.messages.acreate(**request, **options, client=client)
        times.append(perf_counter() - start)
        await asyncio.sleep(0.05)  # Its logging runs afterwards, and is not counted.
    print(median(times))


asyncio.run(main())
