"""Estimates of what was not reported, and of what the advisor alone would have cost."""

from decimal import Decimal

import pytest
from support.costs import ASKED, CAPPED_ADVISOR, entry, priced
from support.helpers import PLAIN, SYSTEM, conversation, declared, list_price, pair, send, step
from support.hosts import always

from advisor_fsm import Advisor, Budget
from advisor_fsm.sdk import AdvisorMiddleware


def test_advice_whose_tokens_were_not_reported_has_no_cost_but_is_estimated():
    step(chat := conversation(advisor=CAPPED_ADVISOR), *pair(), "Done.")
    assert [(each.model, each.cost) for each in chat.consultations] == [(SYSTEM, None)]
    assert chat.usage.estimated_cost - chat.usage.cost == priced(entry("", SYSTEM, 1410, 1600))


@pytest.mark.parametrize("context", [10, 200_000])
@pytest.mark.parametrize(
    "parts", [("consult", "say:" + "Words. " * 200), ("say:" + "Go on. " * 400,)]
)
def test_a_stopped_turn_is_estimated_near_its_true_cost(context, parts):
    api, middleware = always(*parts), AdvisorMiddleware()
    chat = conversation(prompt="a" * context, advisor=Advisor(SYSTEM))
    with api.client(middleware=[middleware]).beta.messages.create(
        **send(chat), stream=True
    ) as events:
        for event in events:
            chat.feed(event)
            if event.type == "content_block_stop" and event.index == 2 * len(parts) - 2:
                break
    chat.interrupt()
    assert chat.usage.cost < list_price(api.responses)
    assert 0.9 < chat.usage.estimated_cost / list_price(api.responses) < 1.4
    assert middleware.usage.estimated_cost == pytest.approx(
        chat.usage.estimated_cost, rel=Decimal("0.01")
    )


def test_a_stream_that_broke_after_its_usage_needs_no_estimate():
    api, chat = always("consult", "say"), conversation(advisor=CAPPED_ADVISOR)
    for event in list(api.stream(**send(chat)))[:-1]:
        chat.feed(event)
    chat.fail()
    assert chat.usage.estimated_cost == chat.usage.cost == list_price(api.responses)


@pytest.mark.parametrize("advisor", [CAPPED_ADVISOR, None])
def test_a_lost_request_is_estimated_and_a_refused_one_is_not(advisor):
    api, chat = (
        always("consult", "consult", "say"),
        conversation(prompt="a" * 99_999, advisor=advisor),
    )
    send(chat)
    chat.fail(ConnectionRefusedError())
    assert chat.usage.estimated_cost == 0
    api.create(**send(chat))
    chat.fail(TimeoutError())
    assert 1 < chat.usage.estimated_cost / list_price(api.responses) < 1.5
    assert chat.usage.cost == 0 < chat.usage.estimated_cost < chat.usage.unconfirmed_cost


def test_the_advisor_alone_does_the_executors_work_without_consulting_or_reading_again():
    iterations = [
        entry("message", PLAIN, 50_000, 100),
        entry("advisor_message", SYSTEM, 51_000, 1_500),
        entry("message", PLAIN, 51_000, 700),
    ]
    chat = conversation(advisor=CAPPED_ADVISOR, max_calls=1)
    step(chat, *pair(), "Done.", usage={"iterations": iterations})
    chat.add_user("More.")
    assert declared(step(chat, "Done.", usage=entry("message", PLAIN, 52_000, 300))) is None
    alone = priced(entry("", SYSTEM, 50_000, 800), entry("", SYSTEM, 52_000, 300))
    assert chat.usage.estimated_advisor_only_cost == alone


def test_the_middleware_compares_with_its_advisor_after_that_is_off():
    api, middleware = always("say"), AdvisorMiddleware(CAPPED_ADVISOR, Budget(max_calls=0))
    api.client(middleware=[middleware]).beta.messages.create(**ASKED)
    (only,) = api.responses[0]["usage"]["iterations"]
    assert middleware.usage.estimated_advisor_only_cost == priced(only | {"model": SYSTEM})


def test_an_image_is_not_priced_as_text():
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA" * 800_000}
    send(chat := conversation(prompt=[{"type": "image", "source": source}], advisor=None))
    chat.fail()
    assert chat.usage.estimated_cost < chat.usage.unconfirmed_cost < Decimal("0.1")
