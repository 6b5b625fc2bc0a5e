"""`Conversation.compact`, and a compaction that fails or is refused."""

import pytest
from support.helpers import BINDING, PLAIN, READ, conversation, kinds, roles, step

from advisor_fsm import Conversation, InvalidTransition, State
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_compact_is_a_move_of_the_users(model):
    api, chat = (
        FakeAPI(lambda _: Reply("think", "consult", "say")),
        conversation(model, 1, max_calls=1),
    )
    with pytest.raises(InvalidTransition):
        chat.compact()
    run(chat, api.client())
    chat.compact("Keep the names.")
    chat.add_user("Verbatim.")
    chat = Conversation.from_dict(chat.to_dict())
    run(chat, api.client(), [READ])
    _, asked, after = api.requests
    assert (asked["compaction"]["instructions"], roles(asked)[-1]) == (
        "Keep the names.",
        "assistant",
    )
    assert (kinds(after)[:2], after["messages"][1]["content"]) == (
        ["compaction", "text"],
        "Verbatim.",
    )
    assert "compact-2026-09-04" in set(asked["betas"]) & set(after["betas"])
    chat.compact()
    run(chat, api.client(), [READ])
    assert (chat.state, kinds(chat.messages), api.advisor_calls) == (
        State.BUDGET_EXHAUSTED,
        ["compaction"],
        1,
    )


def test_a_compaction_that_fails_leaves_the_history():
    step(chat := conversation(), "A.")
    before = chat.messages
    chat.compact()
    step(chat, {"type": "compaction", "content": None}, stop="max_tokens")
    assert (chat.state, chat.messages) == (State.IDLE, before)


def test_rewind_takes_back_a_refused_compaction_and_no_more():
    chat, api = Conversation(PLAIN, 100), FakeAPI()
    chat.add_user("Go.")
    chat.receive(api.create(**chat.next_request()))
    chat.compact("Briefly.")
    chat.queue_user("Wait.")
    assert (chat.rewind(), chat.state) == ("Wait.", State.READY)
    chat.next_request()
    assert not chat.fail("compaction: Extra inputs are not permitted")
    assert (chat.rewind(), chat.state, len(chat.messages)) == ("Briefly.", State.IDLE, 2)
