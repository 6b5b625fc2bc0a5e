"""`trim`: a shorter history that the API still accepts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attachments import padded, pdf
from support.helpers import (
    BINDING,
    advice,
    assistant,
    call,
    change,
    conversation,
    holds,
    result,
    step,
    system,
    text,
    tool,
    use,
    user,
)

from advisor_fsm import InvalidInput, trim
from advisor_fsm.testing import FakeAPI, strategies
from advisor_fsm.wire.blocks import all_blocks, blocks_of

GO = user("Go.")
CITED = text("Cited.") | {"citations": [{"type": "web_search_result_location", "url": "a"}]}


def words_in(messages):
    found = set()
    for block in all_blocks(messages):
        parts = blocks_of(block) if block["type"] == "tool_result" else [block]
        found |= {part["text"].strip() for part in parts if part["type"] == "text"}
    return found


@given(strategies.histories(), st.integers(1, 8))
def test_a_trimmed_history_is_accepted_and_ends_as_it_did(valid, size):
    trimmed = trim(valid, max_messages=size)
    FakeAPI().judge(trimmed)
    assert len(trimmed["messages"]) <= len(valid["messages"])
    assert words_in(valid["messages"][-1:]) <= words_in(trimmed["messages"])


def rounds(count):
    return [m for n in range(count) for m in (assistant(use(f"t{n}")), user(result(f"t{n}")))]


def test_trimming_inside_one_long_turn_keeps_its_prompt():
    assert trim([GO, *rounds(10)], max_messages=6) == [GO, *rounds(10)[-4:]]
    assert trim([GO, *rounds(10)], max_tokens=35, count=lambda _: 10) == [GO, *rounds(10)[-2:]]
    assert trim([GO, *rounds(2)], max_messages=5) == [GO, *rounds(2)]


def test_trimming_never_parts_a_pair_that_spans_messages():
    spanning = [
        assistant(call(), use()),
        user(result()),
        assistant(advice(), use("b")),
        user(result("b")),
    ]
    assert trim([GO, *rounds(3), *spanning], max_messages=3) == [GO, *spanning]


def test_trimming_carries_a_removal_over():
    history = [GO, system(change()), assistant("A."), GO, assistant("B."), user("Last.")]
    assert trim(history, max_messages=2) == [user("Last."), system(change())]


@pytest.mark.parametrize("limits", [{}, {"max_messages": 0}, {"max_tokens": "9"}])
def test_trimming_needs_a_limit(limits):
    with pytest.raises(InvalidInput, match="max_messages or max_tokens"):
        trim([GO], **limits)


def test_trimming_passes_an_abandoned_call():
    assert trim([GO, assistant(call()), *[GO, assistant("A.")] * 3], max_messages=2) == [
        GO,
        assistant("A."),
    ]


SEARCH = [
    call("srvtoolu_9", "web_search"),
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_9", "content": [{"url": "a"}]},
]


def test_a_cut_renumbers_or_drops_each_citation():
    def document(words):
        return {"type": "document", "source": {"type": "text", "data": words}}

    cites = [{"type": "char_location", "document_index": index} for index in (0, 1)]
    answer = assistant(CITED, text() | {"citations": cites})
    history = [user(document("a")), assistant(*SEARCH, "A."), user(document("b")), answer, GO]
    assert trim(history, max_messages=3)[1] == assistant(
        "Cited.", text() | {"citations": cites[:1]}
    )


def test_an_attachment_has_its_real_weight():
    history = [user(padded(3_000_000), pdf(10, 2_000_000)), assistant("A."), GO]
    assert [len(trim(history, max_tokens=limit)) for limit in (31_000, 29_000)] == [3, 1]


def test_trim_keeps_the_summary_and_the_switches_in_force():
    summary = {"type": "compaction", "content": "Postgres."}
    history = [GO, assistant(summary, "A."), *[GO, assistant("A.")] * 5, GO]
    assert trim(history, max_messages=4) == [assistant(summary), *history[-3:]]
    chat = conversation(BINDING, tools=[tool("read"), tool("write")])
    step(chat, "A.")
    chat.replace_history("Postgres.")
    chat.remove_tools("write")
    for number in range(40):
        (chat.disable_advisor if number % 2 else chat.enable_advisor)()
        chat.add_user("Go.")
        step(chat, "A.")
        chat.trim(max_messages=8)
        assert len(chat.messages) <= 8
    assert (holds(chat.messages, "Postgres."), holds(chat.messages, "write is switched off")) == (
        True,
        True,
    )
