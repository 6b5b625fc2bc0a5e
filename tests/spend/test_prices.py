"""The price of a response: rates, tiers, modifiers and what is free."""

from decimal import Decimal

import genai_prices
import pytest
from support.helpers import PLAIN, STRONG, SYSTEM, conversation, pair, step

from advisor_fsm.spend.ledger import price
from advisor_fsm.wire.models import MODELS
from advisor_fsm.wire.responses import Tokens


def entry(kind, tokens_in, tokens_out, **more):
    return {"type": kind, "input_tokens": tokens_in, "output_tokens": tokens_out, **more}


def usage_of(*content, model=PLAIN, stop="end_turn", **usage):
    chat = conversation()
    step(chat, *content, model=model, stop=stop, usage=usage)
    return chat.usage


def test_the_worked_example():
    iterations = [
        entry("message", 412, 89),
        entry("advisor_message", 823, 1612, model="claude-opus-5"),
        entry("message", 1348, 442, cache_read_input_tokens=412),
    ]
    usage = usage_of(
        *pair(), "A.", model="claude-sonnet-5", input_tokens=1760, iterations=iterations
    )
    assert (usage.cost, usage.advisor_cost) == (Decimal("0.0533274"), Decimal("0.044415"))
    assert (usage.advisor_calls, usage.unpriced_calls, usage.context_tokens) == (1, 0, 1760)
    assert usage.by_model["claude-sonnet-5"].output_tokens == 531


@pytest.mark.parametrize("model", [*MODELS, "claude-sonnet-4-5"])
@pytest.mark.parametrize("fresh", [7, 99_400, 99_401, 199_400, 199_401])
def test_prices_equal_those_of_genai_prices_on_both_sides_of_each_tier(model, fresh):
    counts = {"cache_read_tokens": 100, "cache_write_tokens": 500, "cache_write_1h_tokens": 200}
    usage = genai_prices.Usage(input_tokens=fresh + 600, output_tokens=33, **counts)
    name = model.replace("mythos", "fable")
    expected = genai_prices.calc_price(usage, name, provider_id="anthropic").total_price
    assert price(model, Tokens(fresh, 33, 100, 500, 200)) == expected


@pytest.mark.parametrize(
    ("modifier", "executor", "advisor"),
    [
        ({}, "4", "4"),
        ({"service_tier": "batch"}, "2", "4"),
        ({"inference_geo": "us"}, "4.4", "4.4"),
        ({"speed": "fast"}, "8", "4"),
        ({"server_tool_use": {"web_search_requests": 3}}, "4.03", "4"),
    ],
)
def test_modifiers(modifier, executor, advisor):
    iterations = [entry("advisor_message", 10**6, 0, model=STRONG), entry("message", 10**6, 0)]
    usage = usage_of(*pair(), "A.", model=STRONG, iterations=iterations, **modifier)
    assert (usage.cost - usage.advisor_cost, usage.advisor_cost) == (
        Decimal(executor),
        Decimal(advisor),
    )


def test_compaction_is_billed_but_is_not_the_context():
    usage = usage_of("A.", iterations=[entry("message", 200, 0), entry("compaction", 1000, 0)])
    assert (usage.cost, usage.context_tokens) == (Decimal("0.0036"), 200)


def test_attempts_with_no_output_are_free():
    assert usage_of(stop="refusal", input_tokens=1000, output_tokens=0).cost == 0
    hops = [
        entry("message", 1000, 0, model=STRONG),
        entry("fallback_message", 1000, 100, model=PLAIN),
    ]
    assert usage_of("A.", iterations=hops).cost == Decimal("0.0045")


def test_an_unknown_price_is_not_zero():
    usage = usage_of("A.", model="claude-new", input_tokens=5)
    assert (usage.cost, usage.advisor_cost, usage.by_model["claude-new"].input_tokens) == (
        None,
        0,
        5,
    )
    assert usage_of("A.", input_tokens=5, speed="fast").cost is None


def test_advice_counts_when_only_the_usage_shows_it():
    iterations = [entry("advisor_message", 1, 1, model=STRONG)]
    assert usage_of(stop="refusal", iterations=iterations).advisor_calls == 1


@pytest.mark.parametrize(("category", "cost"), [("bio", Decimal("0.003")), ("cyber", 0)])
def test_only_some_refusals_are_billed(category, cost):
    refused = {"type": "message", "model": PLAIN, "input_tokens": 1000, "output_tokens": 0}
    step(chat := conversation(), stop="refusal", usage=refused, stop_details={"category": category})
    assert chat.usage.cost == cost
    hop = {"type": "fallback", "from": {"model": PLAIN}, "trigger": {"category": category}}
    usage = {"iterations": [refused, {"type": "fallback_message", "model": SYSTEM}]}
    step(chat := conversation(), hop, "A.", usage=usage)
    assert chat.usage.cost == cost
