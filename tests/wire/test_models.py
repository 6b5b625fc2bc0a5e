"""The model table: its pairs, its ids and models that it does not know."""

from decimal import Decimal

import pytest
from support.helpers import HAIKU, conversation, step

from advisor_fsm import Conversation, Model, Rates, advisors_for, register_model
from advisor_fsm.wire import models


def test_the_table_has_184_pairs():
    assert (len(models.MODELS), sum(len(advisors_for(name)) for name in models.MODELS)) == (18, 184)


@pytest.mark.parametrize(
    "name",
    [
        "claude-haiku-4-5-20251001",
        "anthropic/claude-haiku-4-5",
        "claude-haiku-4-5@20251001",
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
    ],
)
def test_a_model_is_known_under_each_of_its_ids(name):
    assert models.lookup(name).id == HAIKU


def test_an_unknown_model_gets_a_warning_until_it_is_described(monkeypatch):
    with pytest.warns(UserWarning, match="claude-new is not in the model table"):
        Conversation("claude-new", 10)
    monkeypatch.setitem(models.MODELS, "claude-later", None)
    register_model(Model("claude-later", 3, binds_thinking="no", rates=Rates(1, 2, 0.1, 1.25, 2)))
    chat = conversation("claude-later", max_calls=2)
    sent = chat.next_request()
    chat.fail()
    step(chat, "A.", model=sent["model"])
    assert chat.usage.cost == Decimal("0.00002")
