"""`repair`: a damaged request is made valid, with nothing lost."""

import re
from copy import deepcopy

import pytest
from hypothesis import given, settings
from support.helpers import (
    BETA,
    BINDING,
    HAIKU,
    STRONG,
    advice,
    assistant,
    call,
    change,
    declared,
    holds,
    kinds,
    pair,
    request,
    result,
    roles,
    system,
    text,
    thinking,
    tool,
    use,
    user,
)

from advisor_fsm import Advisor, RepairError, check, repair
from advisor_fsm.testing import strategies
from advisor_fsm.wire.blocks import all_blocks, blocks_of

GO = user("Go.")
ENCRYPTED = {"type": "advisor_redacted_result", "encrypted_content": "blob"}


def errors(sent):
    return [problem for problem in check(sent, strict=True) if problem.severity == "error"]


def words_in(messages):
    found = set()
    for block in all_blocks(messages):
        parts = blocks_of(block) if block["type"] == "tool_result" else [block]
        found |= {part["text"].strip() for part in parts if part["type"] == "text"}
    return found


@settings(max_examples=settings.default.max_examples * 3)
@given(strategies.broken_histories())
def test_any_damage_is_repaired_with_nothing_lost(damaged):
    untouched = deepcopy(damaged)
    mended = repair(damaged)
    assert damaged == untouched
    assert errors(mended.request) == []
    assert all(holds(mended.request, words) for words in words_in(damaged["messages"]))
    assert bool(mended.changes) == bool(errors(damaged))
    again = repair(mended.request)
    assert (again.request, again.changes) == (mended.request, [])


def test_spliced_text_moves_behind_the_server_result():
    broken = request(GO, assistant(call()), user("Spliced."), assistant(advice(), "A."))
    assert repair(broken).request["messages"] == [
        GO,
        assistant(call()),
        assistant(advice(), "A."),
        user("Spliced."),
    ]


def test_a_late_client_result_moves_up_to_its_call():
    broken = request(GO, assistant(use()), user("Hi?"), assistant("Wait."), user(result(), "Now."))
    assert repair(broken).request["messages"][2:] == [
        user(result(), "Hi?"),
        assistant("Wait."),
        user("Now."),
    ]


def test_an_orphaned_result_becomes_labelled_text_and_a_missing_one_an_error():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    broken = request(user(result("old", [text("Kept."), image])), assistant(use()), GO)
    first, _, last = repair(broken).request["messages"]
    assert first == user("[Result of the tool call old]", "Kept.", image)
    assert last["content"][0]["is_error"] is True


def test_two_calls_with_one_id_keep_their_own_results():
    twins = assistant(use("a.1"), use("a.1", "write"))
    _, calls, results = repair([GO, twins, user(result("a.1", "R"), result("a.1", "W"))]).request
    answers = {block["tool_use_id"]: block["content"] for block in results["content"]}
    assert {b["name"]: answers[b["id"]] for b in calls["content"]} == {"read": "R", "write": "W"}


def test_only_the_thinking_after_an_edit_goes():
    first, second = (assistant(thinking(name), "A.") for name in "ab")
    messages = [GO, first, GO, assistant(advice(), "B."), GO, second, GO]
    bound = repair(request(*messages, model=BINDING, tools=[Advisor(STRONG).to_tool()]))
    assert [b["signature"] for b in all_blocks(bound.request["messages"]) if "signature" in b] == [
        "a"
    ]
    assert kinds(repair(request(*messages)).request).count("thinking") == 2


def test_a_cut_pause_leaves_no_prefill():
    mended = repair(request(GO, assistant("Hm.", call()), tools=[], model=HAIKU)).request
    assert roles(mended) == ["user", "assistant", "user"]


def test_the_error_cures_foreign_advice_and_spares_readable_advice():
    foreign = [call("srvtoolu_2"), advice("srvtoolu_2", **ENCRYPTED)]
    sent = request(GO, assistant(*pair(), *foreign, "A."), GO)
    mended = repair(sent, "Advisor tool result content could not be processed.")
    assert mended.request["messages"][1] == assistant(*pair(), "A.")
    with pytest.raises(RepairError, match="not cured"):
        repair(sent, "Overloaded")


def test_the_error_cures_bound_thinking():
    sent = request(GO, assistant(thinking(), "A."), GO)
    error = {"error": {"message": "The block is bound to a different conversation."}}
    assert "thinking" not in kinds(repair(sent, error).request)


def test_failover_leaves_nothing_that_points_at_the_advisor():
    choice = {"type": "tool", "name": "advisor"}
    sent = request(GO, assistant(*pair(), "A."), GO, betas=[BETA, "other"], tool_choice=choice)
    mended = repair(sent, platform="bedrock").request
    assert (declared(mended), mended["betas"], mended.get("tool_choice")) == (None, ["other"], None)
    assert holds(mended, "Measure first.")
    assert check(mended, strict=True, platform="bedrock") == []


def test_a_removed_tool_stays_off_on_a_model_without_system_messages():
    mended = repair(request(GO, system(change(), "Be brief."), assistant("A."), GO)).request
    assert mended["tools"] == [tool("read")]
    assert holds(mended, "Be brief.")


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (request(GO, model=STRONG), "cannot advise"),
        (request(GO, tools=[tool("a"), tool("a") | {"description": "Other."}]), "Two tools"),
        (request({"role": "robot", "content": "Hi."}), "messages.0.role"),
        (request(user("")), "one or more messages"),
        (None, "a request"),
    ],
)
def test_what_cannot_be_mended_is_a_clear_error(sent, cause):
    with pytest.raises(RepairError, match=re.escape(cause)):
        repair(sent)


def test_failover_does_not_mind_the_pair_of_an_advisor_that_is_leaving():
    sent = request(GO, model="claude-sonnet-4-5", betas=[f"other,{BETA}"])
    mended = repair(sent, platform="vertex").request
    assert (mended["tools"], mended["betas"]) == ([tool("read")], ["other"])


def test_an_unrelated_repair_leaves_a_split_message_alone():
    sent = request(
        GO, assistant(thinking()), assistant(" "), assistant(use()), user(result()), betas=[]
    )
    assert repair(sent).request == sent | {"betas": [BETA]}


def test_a_limit_that_check_accepts_is_not_lowered():
    advisor = Advisor("claude-new", max_tokens=200_000).to_tool()
    mended = repair(request(GO, tools=[advisor | {"name": "sage"}]))
    assert mended.request["tools"] == [advisor]


def test_a_change_is_listed_once():
    assert len(repair(request(system("Be brief."), GO, model=BINDING, tools=[])).changes) == 1
