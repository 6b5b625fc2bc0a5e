"""Short names for the blocks and conversations that tests are made of."""

import json
from decimal import Decimal
from itertools import count

import anthropic
import genai_prices

from advisor_fsm import Advisor, Budget, Conversation, check, prompts
from advisor_fsm.testing.proofs.judge import tool
from advisor_fsm.wire.blocks import all_blocks

HAIKU, PLAIN, SYSTEM = "claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-4-8"
BINDING, STRONG = "claude-sonnet-5-6", "claude-opus-5-6"
ADVISOR_TOOL = Advisor(SYSTEM).to_tool()
BETA = "advisor-tool-2026-03-01"
READ = anthropic.beta_tool(lambda **_: "Contents.", **tool("read"))
BETAS = [BETA, "mid-conversation-tool-changes-2026-07-01"]
HOSTILE = 'a"]; x -> y [label=<b> \\N &amp; `c` %%{init}%%\nclick'
_ids = count(1)


def text(words="Some text."):
    return {"type": "text", "text": words}


def thinking(signature="sig"):
    return {"type": "thinking", "thinking": "Hm.", "signature": signature}


def use(id="toolu_1", name="read", **more):
    return {"type": "tool_use", "id": id, "name": name, "input": {}, **more}


def result(id="toolu_1", content="Contents.", **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def call(id="srvtoolu_1", name="advisor"):
    return {"type": "server_tool_use", "id": id, "name": name, "input": {}}


def advice(id="srvtoolu_1", **content):
    content = content or {"type": "advisor_result", "text": "Measure first."}
    return {"type": "advisor_tool_result", "tool_use_id": id, "content": content}


def pair(number=1):
    return [call(f"srvtoolu_{number}"), advice(f"srvtoolu_{number}")]


def message(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def user(*blocks):
    return message("user", *blocks)


GO = user("Go.")


def assistant(*blocks):
    return message("assistant", *blocks)


def system(*blocks):
    return message("system", *blocks)


def change(kind="tool_removal", name="advisor"):
    return {"type": kind, "tool": {"type": "tool_reference", "name": name}}


def removal(name="advisor"):
    return [prompts.SWITCHED_OFF.format(name=name), change(name=name)]


def request(*messages, **params):
    defaults = {"model": PLAIN, "max_tokens": 1024, "tools": [tool("read"), ADVISOR_TOOL]}
    return {**defaults, "messages": list(messages), **params}


def ask(*messages, model=BINDING, max_uses=2, **params):
    tools = [tool("read"), Advisor(STRONG, max_uses).to_tool()]
    return request(*messages, **{"model": model, "tools": tools, "betas": BETAS, **params})


def response(*blocks, stop="end_turn", **more):
    usage = {"input_tokens": 10, "output_tokens": 5}
    fields = {"id": f"msg_{next(_ids)}", "type": "message", "model": PLAIN, "usage": usage}
    return {**assistant(*blocks), **fields, "stop_reason": stop, **more}


def conversation(model=PLAIN, max_uses=None, prompt="Go.", **settings):
    budget = {name: settings.pop(name) for name in list(settings) if hasattr(Budget, name)}
    defaults = {"tools": [READ], "advisor": Advisor(STRONG, max_uses)}
    chat = Conversation(model, 1024, budget=Budget(**budget), **defaults | settings)
    if prompt:
        chat.add_user(prompt)
    return chat


def send(chat, **overrides):
    """The next request, which must pass the strictest check."""
    sent = chat.next_request(**overrides)
    allowed = {"sticky-history"} if chat.budget.keep_history else set()
    problems = check({"betas": [], **sent}, strict=True)
    assert [p for p in problems if p.severity == "error" and p.rule not in allowed] == []
    return sent


def step(chat, *blocks, stop="end_turn", **more):
    sent = send(chat)
    chat.receive(response(*blocks, stop=stop, **more))
    return sent


def kinds(sent):
    messages = sent["messages"] if isinstance(sent, dict) else sent
    return [block["type"] for block in all_blocks(messages)]


def roles(sent):
    return [each["role"] for each in sent["messages"]]


def declared(sent):
    return next((each for each in sent.get("tools", ()) if each.get("name") == "advisor"), None)


def holds(data, words):
    return json.dumps(words)[1:-1] in json.dumps(data)


def list_price(responses):
    """What `genai-prices` itself says, entry by entry."""
    return sum(
        (
            genai_prices.calc_price(
                genai_prices.Usage(
                    input_tokens=e["input_tokens"], output_tokens=e["output_tokens"]
                ),
                e.get("model", each["model"]),
                provider_id="anthropic",
            ).total_price
            for each in responses
            for e in each["usage"]["iterations"]
        ),
        Decimal(0),
    )


def places(value):
    """Each container in JSON data, with each of its keys."""
    for key in (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    ):
        yield value, key
        yield from places(value[key])


def lines(*values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values).encode()
