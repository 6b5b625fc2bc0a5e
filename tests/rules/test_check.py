"""`check`: an example of each rule, and input of any shape."""

import json
from contextlib import suppress

import pytest
from anthropic.types.beta import BetaTextBlock, BetaToolUseBlock
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import (
    ADVISOR_TOOL,
    BETA,
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    SYSTEM,
    advice,
    assistant,
    call,
    change,
    pair,
    places,
    request,
    result,
    system,
    text,
    thinking,
    tool,
    use,
    user,
)

from advisor_fsm import AdvisorError, check, repair
from advisor_fsm.history.cursor import Cursor
from advisor_fsm.rules.catalog import RULES
from advisor_fsm.rules.check import survey
from advisor_fsm.testing import strategies
from advisor_fsm.testing.proofs.judge import picture

GO = user("Go.")
SHORT, LONG = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
PROGRAM = [
    call(name="code_execution"),
    use(caller={"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}),
]


def advised(**fields):
    return request(GO, tools=[ADVISOR_TOOL | fields])


def edited(kind, **fields):
    return advised(**fields) | {"context_management": {"edits": [{"type": kind}]}}


def cached(mark):
    return text() | {"cache_control": mark}


def dropped(model):
    return request(GO, assistant(thinking(), *pair(), "Done."), GO, tools=[], model=model)


def answered(*blocks, **fields):
    return request(GO, assistant(use()), user(result(content=list(blocks), **fields)))


CODE = call(name="code_execution"), use(caller={"type": "code", "tool_id": "srvtoolu_1"})
CITATION = {"type": "web_search_result_location", "url": "a"}
VERSION = {"anthropic-version": "2026-10-21"}
HEAVY = {"type": "document", "source": {"type": "base64", "data": "AAAA" * 2**23}}
FAULTS = {
    "unknown-field": (request(user(text() | {"novel": 1})), "messages.0.content.0.novel"),
    "stray-field": (request(GO | {"id": "msg_1"}), "messages.0.id"),
    "lone-surrogate": (request(user("a\ud83c")), "messages.0.content.0.text"),
    "api-version": (request(GO, top_k=5, extra_headers=VERSION), "top_k"),
    "call-input": (
        request(GO, assistant(use(input="{}")), user(result())),
        "messages.1.content.0.input",
    ),
    "call-name": (
        request(GO, assistant(use(name="n" * 201)), user(result())),
        "messages.1.content.0.name",
    ),
    "empty-error": (answered(is_error=True), "messages.2.content.0"),
    "error-not-text": (answered(picture(), is_error=True), "messages.2.content.0"),
    "mixed-reference": (
        answered({"type": "tool_reference", "tool_name": "read"}, text()),
        "messages.2.content.0",
    ),
    "unsigned-thinking": (request(GO, assistant(thinking(""), "A."), GO), "messages.1.content.0"),
    "empty-compaction": (
        request(GO, assistant({"type": "compaction", "content": ""}, "A."), GO),
        "messages.1.content.0",
    ),
    "compaction-strategy": (
        request(GO, assistant({"type": "compaction", "content": "S."}), GO),
        "messages.1.content.0",
    ),
    "media-type": (answered(picture(label="image/jpeg")), "messages.2.content.0.content.0"),
    "unusable-image": (request(user(picture(1, 8001))), "messages.0.content.0"),
    "many-images": (request(user(*[picture()] * 101), model=HAIKU), "messages.0.content.0"),
    "large-among-many": (request(user(*[picture()] * 20, picture(2001))), "messages.0.content.20"),
    "heavy-attachments": (request(user(HEAVY), model=f"anthropic.{PLAIN}", tools=[]), "messages"),
    "stranded-citation": (
        request(GO, assistant(text() | {"citations": [CITATION]}), GO),
        "messages.1.content.0",
    ),
    "container-missing": (request(GO, assistant(*CODE), user(result())), "container"),
    "shape": (request(user({"type": "text", "text": 5})), "messages.0.content.0.text"),
    "too-large": (request(user("x" * 2**27, "y")), "messages"),
    "unknown-model": (request(GO, model="claude-new"), "model"),
    "advisor-definition": (advised(max_tokens=100), "tools.0.max_tokens"),
    "max-uses": (advised(max_uses=0), "tools.0.max_uses"),
    "advisor-pair": (request(GO, fallbacks=[{"model": STRONG}]), "tools.1.model"),
    "platform": (request(GO, model="us.anthropic.claude-sonnet-4-6-v1:0"), "tools.1"),
    "missing-beta": (request(GO, betas=[]), "betas"),
    "duplicate-tool": (request(GO, tools=[tool("a"), tool("a")]), "tools.1.name"),
    "all-deferred": (advised(defer_loading=True), "tools"),
    "deferred-cache": (advised(defer_loading=True, cache_control=SHORT), "tools.0.cache_control"),
    "forced-choice": (
        request(GO, model=BINDING, tools=[tool("a")], tool_choice={"type": "any"}),
        "tool_choice",
    ),
    "forced-choice-risk": (
        request(GO, model=SYSTEM, thinking={"type": "adaptive"}, tool_choice={"type": "any"}),
        "tool_choice",
    ),
    "choice-without-tool": (
        request(GO, tool_choice={"type": "tool", "name": "x"}),
        "tool_choice.name",
    ),
    "thinking-mode": (
        request(GO, model=SYSTEM, thinking={"type": "enabled", "budget_tokens": 1024}),
        "thinking.type",
    ),
    "advisor-cache-lost": (
        edited("clear_thinking_20251015", caching=SHORT),
        "context_management.edits.0",
    ),
    "clear-tool-uses": (edited("clear_tool_uses_20250919"), "context_management.edits.0"),
    "cache-limit": (
        request(user(*[cached(SHORT)] * 4), cache_control=SHORT),
        "messages.0.content.0",
    ),
    "cache-order": (request(user(cached(SHORT), cached(LONG))), "messages.0.content.1"),
    "sticky-history": (request(GO, assistant(*pair()), GO, tools=[]), "messages.1.content.0"),
    "open-call-without-tool": (
        request(GO, assistant("Hm.", call()), tools=[]),
        "messages.1.content.1",
    ),
    "open-server-call": (request(GO, GO, assistant(call()), GO), "messages.2.content.0"),
    "orphan-server-result": (request(GO, assistant(advice()), GO), "messages.1.content.0"),
    "unanswered-call": (request(GO, assistant(use()), GO), "messages.1.content.0"),
    "results-first": (request(GO, assistant(use()), GO, user(result())), "messages.3.content.0"),
    "text-after-call": (
        request(GO, assistant(use(), "Late."), user(result()), model=HAIKU),
        "messages.1.content.1",
    ),
    "text-after-call-risk": (
        request(GO, assistant(use(), "Late."), user(result())),
        "messages.1.content.1",
    ),
    "orphan-result": (request(user(result())), "messages.0.content.0"),
    "duplicate-result": (
        request(GO, assistant(use()), user(result(), result(content="B"))),
        "messages.2.content.1",
    ),
    "duplicate-call-id": (
        request(GO, assistant(use()), assistant(use()), user(result())),
        "messages.2.content.0",
    ),
    "id-pattern": (
        request(GO, assistant(use("a.b:1")), user(result("a.b:1"))),
        "messages.1.content.0",
    ),
    "programmatic-result": (
        request(GO, assistant(*PROGRAM), user(result(content=[IMAGE]))),
        "messages.2.content.0",
    ),
    "misplaced-block": (request(GO, assistant(use(), result())), "messages.1.content.1"),
    "empty-message": (request(GO, assistant(), GO), "messages.1"),
    "empty-text": (
        request(GO, assistant(use()), user(result(content=[text("")]))),
        "messages.2.content.0.content.0",
    ),
    "blank-message": (request(GO, assistant(" \n"), GO), "messages.1"),
    "trailing-thinking": (request(GO, assistant("A.", thinking()), GO), "messages.1.content.1"),
    "prefill": (request(GO, assistant("The answer is")), "messages.1"),
    "prefill-whitespace": (request(GO, assistant("It is "), model=HAIKU), "messages.1"),
    "parsed-output": (
        request(GO, assistant(text() | {"parsed_output": None}), GO),
        "messages.1.content.0",
    ),
    "before-fallback": (
        request(GO, assistant(thinking(), {"type": "fallback"}, "A."), GO),
        "messages.1.content.0",
    ),
    "unknown-reference": (
        request(GO, system(change(name="x")), model=SYSTEM),
        "messages.1.content.0",
    ),
    "system-unsupported": (request(GO, system("Be brief.")), "messages.1"),
    "system-placement": (request(GO, system("Be brief."), GO, model=SYSTEM), "messages.1"),
    "system-while-open": (
        request(GO, assistant(call(), use()), user(result()), system("Hi."), model=SYSTEM),
        "messages.3",
    ),
    "bound-thinking": (dropped(BINDING), "messages.1.content.0"),
    "bound-thinking-risk": (dropped("claude-opus-5-5"), "messages.1.content.0"),
}

FINE = {
    "neighbours of one role": request(GO, GO, assistant("A."), assistant("B."), GO),
    "an assistant message first": request(assistant("Hello."), GO),
    "no tools": request(GO, assistant(use("call_1")), user(result("call_1")), tools=[], system=""),
    "one id in two rounds": request(GO, *[assistant(use()), user(result())] * 2),
    "results in two messages": request(
        GO, assistant(use(), use("b")), user(result("b")), user(result())
    ),
    "blank text beside other text": request(user(" ", "Go."), assistant(" "), assistant("A."), GO),
    "nulls": request(user(text() | {"cache_control": None}), tool_choice=None, thinking=None),
    "a client tool named advisor": request(
        GO, assistant(use(name="advisor")), user(result()), tools=[tool("advisor")]
    ),
    "a pause": request(GO, assistant("Hm.", call())),
    "a pause with no open call": request(GO, assistant(*pair(), "So far. ")),
    "a compaction": request(
        GO,
        assistant({"type": "compaction", "content": "Summary."}),
        context_management={"edits": [{"type": "compact_20260112"}]},
    ),
    "a compaction on demand": request(GO, assistant("A."), compaction={"type": "summarize"}),
    "an effort message anywhere": request(
        {"role": "system", "content": [], "output_config": {"effort": "low"}}, GO, model=SYSTEM
    ),
    "a system message after a server result": request(
        GO, assistant(*pair()), system("Hi."), model=SYSTEM
    ),
    "an unknown block": request(GO, assistant({"type": "hologram"}), GO),
    "a continued thread": {
        "model": BINDING,
        "messages": [user(result())],
        "thread": {"type": "continue"},
    },
    "async tools": request(
        GO,
        assistant(use()),
        user(result(), result()),
        tools=[{"type": "wait_20261101", "name": "wait"}],
    ),
    "betas in one string": request(GO, betas=[f"other, {BETA}"]),
    "a bare list": [GO, assistant(*pair(), "A."), GO],
}


def test_every_rule_has_an_example():
    assert FAULTS.keys() == {name for name, rule in RULES.items() if rule.level != "hidden"}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_is_found_at_its_path(rule):
    faulty, path = FAULTS[rule]
    expected = {
        "error": ("error",) * 2,
        "disputed": ("warning", "error"),
        "warning": ("warning",) * 2,
    }
    for strict in (False, True):
        found = [(p.path, p.severity) for p in check(faulty, strict) if p.rule == rule]
        assert found == [(path, expected[RULES[rule].level][strict])]


@pytest.mark.parametrize("rule", sorted(FAULTS.keys() - {"shape", "too-large", "advisor-pair"}))
def test_a_fault_is_repaired(rule):
    mended = repair(FAULTS[rule][0])
    assert [p for p in check(mended.request, strict=True) if p.severity == "error"] == []
    assert (rule in {each.rule for each in mended.changes}) == (RULES[rule].level != "warning")


@pytest.mark.parametrize("name", FINE)
def test_what_only_looks_wrong_passes(name):
    assert check(FINE[name], strict=True) == []


def test_drop_block_excuses_bound_thinking():
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert [p.rule for p in check(dropped(BINDING) | {"thinking": binding})] == ["sticky-history"]


def test_sdk_objects_are_read():
    blocks = [BetaTextBlock(type="text", text="A."), BetaToolUseBlock(**use())]
    assert check(request(GO, {"role": "assistant", "content": blocks}, user(result()))) == []
    (problem,) = check(request(GO, {"role": "assistant", "content": blocks}, GO))
    assert (problem.rule, problem.path) == ("unanswered-call", "messages.1.content.1")


def test_a_message_holds_no_control_characters():
    (problem,) = check(request(user(result("\x1b[2J\n"))))
    assert problem.message.isprintable()


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "text", "user", "tool_result"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "id", "name", "messages"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=4,
)


@given(JSON)
def test_any_json_value_gets_problems_and_never_an_exception(value):
    assert all(problem.rule in RULES for problem in check(value))


@settings(max_examples=settings.default.max_examples * 5)
@given(
    st.sampled_from(sorted(FAULTS.keys() - {"too-large", "heavy-attachments", "many-images"})),
    st.data(),
)
def test_any_value_in_any_place_is_judged_and_then_mended_or_refused(rule, data):
    mutant = json.loads(json.dumps(FAULTS[rule][0]))
    container, key = data.draw(st.sampled_from(list(places(mutant))))
    container[key] = data.draw(JSON)
    check(mutant)
    with suppress(AdvisorError):
        assert [p for p in check(repair(mutant).request, True) if p.severity == "error"] == []


@given(strategies.histories())
def test_the_outline_gives_the_same_state_as_the_whole_history(valid):
    problems, scan = survey(valid, None)
    problems = [problem for problem in problems if problem.severity == "error"]
    whole, outline = Cursor().see(*valid["messages"]), scan.cursor()
    assert problems == []
    for name in ("role", "open_calls", "owed", "used", "advice", "resumes", "offered"):
        assert getattr(outline, name) == getattr(whole, name)
