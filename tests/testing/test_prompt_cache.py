"""The simulator's prompt cache, and a conversation's use of it."""

from itertools import count

import pytest
from support.helpers import BINDING, GO, STRONG, ask, assistant, conversation, text, user

from advisor_fsm import Advisor
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply

CACHED = {"type": "ephemeral"}


def cache_use(api, *messages, **params):
    usage = api.create(**ask(*messages, **params))["usage"]
    return usage["cache_read_input_tokens"] > 0, usage["cache_creation_input_tokens"] > 0


def test_the_cache_is_hit_by_a_longer_history_and_missed_after_an_edit():
    api, longer = FakeAPI(), [GO, assistant("A."), user("More.")]
    assert cache_use(api, GO) == (False, False)
    assert cache_use(api, GO, cache_control=CACHED) == (False, True)
    assert cache_use(api, GO, cache_control=CACHED) == (True, False)
    assert cache_use(api, *longer, cache_control=CACHED) == (True, True)
    for edit in ({"system": "New."}, {"max_uses": 7}, {"model": "claude-haiku-4-5"}):
        assert cache_use(api, *longer, cache_control=CACHED, **edit) == (False, True)
    far = user(*map(str, range(30)), text() | {"cache_control": CACHED})
    assert cache_use(api, *longer, assistant("B."), far) == (False, True)


@pytest.mark.parametrize("client_side", [False, True])
def test_a_conversation_keeps_both_caches_through_the_switch_off(client_side):
    api = FakeAPI(
        Reply("consult", "say") if not client_side or n % 3 == 0 else Reply("say") for n in count()
    )
    advisor = Advisor(STRONG, 1, caching=CACHED, client_side=client_side)
    chat = conversation(BINDING, prompt=None, advisor=advisor, max_calls=2, cache_control=CACHED)
    for _ in range(3):
        chat.add_user("Go.")
        run(chat, api.client(), stream=True)
        assert chat.turn_usage.by_model[BINDING].cache_read_tokens > 0
    assert [each.tokens.cache_read > 0 for each in chat.consultations[:2]] == [False, True]
