"""Real recorded traffic, replayed through the machine and judged by `check`."""

import json
import re
from collections import Counter
from copy import copy
from itertools import groupby, pairwise

import anthropic
import httpx2
import pytest
from support.helpers import ADVISOR_TOOL, PLAIN, request, user

from advisor_fsm import Conversation, ProtocolError, check, repair
from advisor_fsm.wire.blocks import all_blocks, blocks_of, runs


def recorded(exchange):
    betas = {} if exchange["betas"] is None else {"betas": exchange["betas"]}
    return exchange["request"] | betas


def events(exchange):
    lines = exchange["sse"].splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def deliver(chat, exchange):
    chat.next_request()
    if exchange.get("sse"):
        for event in events(exchange):
            chat.feed(event)
    else:
        chat.receive(exchange["response"])
    assert chat.request_token is None


def last_response(chat):
    return next(entry for entry in reversed(chat.transcript) if entry["role"] == "assistant")


def go_on(chat):
    for call in chat.pending_tool_calls:
        chat.add_tool_result(call.id, "A result.")
    if not chat.can_send:
        chat.add_user("Go on.")
    assert [p for p in check(copy(chat).next_request(), True) if p.severity == "error"] == []


def stub():
    return Conversation.from_request(request(user("Hello."), model=PLAIN, tools=[ADVISOR_TOOL]))


def recording(exchange):
    return exchange["id"].rpartition("-")[0]


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@pytest.fixture(scope="module")
def accepted(exchanges):
    return [each for each in exchanges if each["status"] == 200]


def test_every_response_is_taken_by_the_conversation_adopted_from_its_request(accepted):
    with_request = [each for each in accepted if each["request"]]
    assert len(with_request) > 1500
    for exchange in with_request:
        chat = Conversation.from_request(recorded(exchange))
        assert chat.messages == exchange["request"]["messages"], exchange["id"]
        deliver(chat, exchange)
        assert chat.usage.cost is not None, exchange["id"]
        servers = {k: v for k, v in exchange["request"].items() if k == "mcp_servers"}
        go_on(Conversation.from_json(chat.to_json(), **servers))


def test_responses_with_no_recorded_request_are_chained_from_a_stub(accepted):
    refused = {}
    for _, chain in groupby((each for each in accepted if not each["request"]), recording):
        chat = stub()
        for exchange in chain:
            try:
                deliver(chat, exchange)
            except ProtocolError as error:
                refused[exchange["id"]] = str(error)
                chat.fail()
            go_on(chat)
    # These two recordings begin with the result of a call that was not recorded.
    assert set(refused) == {"vercel-c96387-0", "vercel-321d48-0"}
    assert all("has no open call" in reason for reason in refused.values())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_streams_give_what_the_sdk_accumulates(accepted):
    streams = [each for each in accepted if each.get("sse")]
    assert len(streams) > 400
    body = {}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=body["sse"]))
    client = anthropic.Anthropic(api_key="none", http_client=httpx2.Client(transport=transport))
    for _, chain in groupby(streams, recording):
        chat = stub()
        for exchange in chain:
            # Some recorders dropped the blank line that ends the last event.
            body["sse"] = exchange["sse"] + "\n\n"
            chat = Conversation.from_request(recorded(exchange)) if exchange["request"] else chat
            from_dicts = copy(chat)
            if exchange["id"] in ("vercel-c96387-0", "vercel-321d48-0"):
                continue
            deliver(from_dicts, exchange)
            chat.next_request()
            with client.beta.messages.stream(model=PLAIN, max_tokens=1, messages=[]) as stream:
                for event in stream:
                    chat.feed(event)
                final = stream.get_final_message().to_dict(mode="json", warnings=False)
            for each in (chat, from_dicts):
                assert without_nulls(last_response(each)["content"]) == without_nulls(
                    final["content"]
                )
                assert each.stop_reason == final["stop_reason"]
            assert chat.usage == from_dicts.usage
            go_on(chat)


def comparable(messages):
    """Without what the recording clients changed: `caller`, nulls and punctuation."""

    def clean(value):
        if isinstance(value, dict):
            skipped = ("caller",) if value.get("is_error") else ("caller", "is_error")
            return {k: clean(v) for k, v in without_nulls(value).items() if k not in skipped}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return re.sub(r"[^A-Za-z0-9]", "", value) if isinstance(value, str) else value

    return [(role, clean(list(all_blocks(run)))) for role, run in runs(messages)]


@pytest.mark.parametrize(
    "name", ["pai-e8d396", "pai-5af1a4", "pai-8d83df", "pai-0584f9", "sdkpy-db945d", "pai-f67c52"]
)
def test_the_machine_builds_the_messages_that_the_api_accepted(accepted, name):
    chain = [each for each in accepted if recording(each) == name]
    assert len(chain) > 1
    chat = Conversation.from_request(recorded(chain[0]))
    for exchange, following in pairwise(chain):
        deliver(chat, exchange)
        last = following["request"]["messages"][-1]
        if chat.pending_tool_calls:
            for block in blocks_of(last):
                chat.add_tool_result(block["tool_use_id"], block["content"])
        elif not chat.can_send:
            chat.add_user(last["content"])
        assert comparable(chat.messages) == comparable(following["request"]["messages"])


def test_no_accepted_request_is_an_error_or_is_changed_by_repair(accepted):
    for exchange in filter(lambda each: each["request"], accepted):
        assert [p for p in check(recorded(exchange)) if p.severity == "error"] == [], exchange["id"]
        assert repair(recorded(exchange)).request == recorded(exchange)


def test_every_recorded_history_400_is_predicted(exchanges):
    words = "tool_use|prefill|role 'system'|valid list|tool_choice"
    rules = Counter()
    for exchange in exchanges:
        refused = exchange["status"] == 400 and exchange["request"]
        if refused and re.search(words, exchange["response"]["error"]["message"]):
            found = [problem.rule for problem in check(recorded(exchange))]
            assert found, exchange["id"]
            rules.update(found)
    assert {"prefill", "orphan-result", "text-after-call"} <= set(rules)
