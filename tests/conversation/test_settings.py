import json
from decimal import Decimal

import pytest
from support.helpers import (
    BETA,
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    SYSTEM,
    conversation,
    declared,
    send,
    step,
    tool,
)

from advisor_fsm import (
    Advisor,
    Budget,
    ConfigError,
    Conversation,
    Model,
    Rates,
    advisor_from_claude_code,
    advisors_for,
    register_model,
)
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


def test_every_field_of_the_advisor_is_sent():
    cache = {"type": "ephemeral", "ttl": "1h"}
    fields = {"max_uses": 2, "max_tokens": 2048, "caching": cache, "cache_control": cache}
    fields |= {"defer_loading": False, "strict": True, "allowed_callers": ["direct"]}
    sent = send(conversation(advisor=Advisor(STRONG, **fields)))
    assert declared(sent) == {
        "type": "advisor_20260301",
        "name": "advisor",
        "model": STRONG,
        **fields,
    }


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: conversation(STRONG, advisor=Advisor(SYSTEM)), "Use one of: claude-opus-5, "),
        (lambda: conversation(HAIKU, advisor=Advisor(HAIKU)), "Use one of: claude-sonnet-4-6"),
        (lambda: conversation("claude-sonnet-4-5"), "cannot use the advisor"),
        (lambda: conversation(fallbacks=[{"model": "claude-fable-5-2"}]), "claude-fable-5-2"),
        (lambda: Advisor(STRONG, max_tokens=1023), "1024 to 128000"),
        (lambda: Advisor(STRONG, max_tokens=128_001), "1024 to 128000"),
        (lambda: Advisor(STRONG, max_uses=0), "1 or more"),
        (lambda: Advisor(STRONG, caching={"type": "forever"}), "ephemeral"),
        (lambda: Advisor(f"anthropic/{STRONG}"), f"use '{STRONG}'"),
        (lambda: conversation(platform="bedrock"), "client_side=True"),
        (lambda: conversation("claude-sonnet-4-6@20260217"), "vertex"),
        (lambda: conversation(platform="moon"), "Use one of"),
        (lambda: conversation(tools=[tool("advisor")]), "Rename"),
        (lambda: conversation(advisor=STRONG), r"Advisor\(model\)"),
        (lambda: conversation(BINDING, max_calls=2), "max_uses=1"),
        (lambda: conversation("claude-new", max_calls=2), "max_uses=1"),
        (lambda: conversation(max_calls=2, cache_control={"type": "ephemeral"}), "prompt cache"),
        (lambda: conversation(advisor=Advisor("claude-new"), max_cost=1), "no price is known"),
        (lambda: Budget(max_calls=-1), "0 or more"),
        (lambda: Budget(max_cost="much"), "dollar"),
        (lambda: conversation(betas=["message-threads-2026-08-12"]), "threads"),
        (lambda: conversation(betas=["resumption-2026-10-08"]), "resumption"),
        (lambda: conversation(tools=[{"type": "wait_20261101", "name": "wait"}]), "async tools"),
        (lambda: conversation(messages=[]), "from_request"),
    ],
)
def test_a_bad_configuration_says_what_would_work(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()


def test_a_beta_header_cannot_displace_the_advisors():
    sent = send(conversation(extra_headers={"Anthropic-Beta": "a, b", "X": "1"}))
    assert (sent["betas"], sent["extra_headers"]) == (["a", "b", BETA], {"X": "1"})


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


@pytest.mark.parametrize(
    ("saved", "flag", "environ", "executor", "expected"),
    [
        ("opus", None, {}, PLAIN, STRONG),
        ("sonnet", None, {}, PLAIN, BINDING),
        ("opus", "fable", {}, PLAIN, "claude-fable-5-2"),
        (SYSTEM, None, {}, PLAIN, SYSTEM),
        (SYSTEM, None, {}, "opus", None),
        (None, None, {}, PLAIN, None),
        ("opus", "opus", {"CLAUDE_CODE_DISABLE_ADVISOR_TOOL": "1"}, PLAIN, None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_claude_codes_settings(tmp_path, saved, flag, environ, executor, expected, encoding):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"advisorModel": saved}), encoding)
    found = advisor_from_claude_code(executor, flag=flag, settings=path, environ=environ)
    assert found == (expected and Advisor(expected))


def test_claude_codes_flag_and_a_broken_file_are_errors(tmp_path):
    path = tmp_path / "settings.json"
    assert advisor_from_claude_code(PLAIN, settings=path, environ={}) is None
    with pytest.warns(UserWarning, match="inactive"):
        assert advisor_from_claude_code(STRONG, flag="sonnet", settings=path, environ={}) is None
    with pytest.raises(ConfigError, match="cannot advise any"):
        advisor_from_claude_code(PLAIN, flag="claude-haiku-4-5", settings=path, environ={})
    path.write_text("{")
    with pytest.raises(ConfigError, match="Cannot read"):
        advisor_from_claude_code(PLAIN, settings=path, environ={})


def test_claude_codes_files_override_each_other(tmp_path):
    names = [
        "user/settings.json",
        ".claude/settings.json",
        ".claude/settings.local.json",
        "managed",
    ]
    places = {"project": tmp_path, "managed": tmp_path / "managed"}
    places["environ"] = {"CLAUDE_CONFIG_DIR": str(tmp_path / "user")}
    for name, model in zip(names, advisors_for(PLAIN), strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"advisorModel": model}))
        assert advisor_from_claude_code(PLAIN, **places) == Advisor(model)
    with pytest.warns(UserWarning, match="inactive"):
        assert advisor_from_claude_code("claude-fable-5", flag="opus", **places) is None
    disabled = {"env": {"CLAUDE_CODE_DISABLE_ADVISOR_TOOL": "True"}}
    (tmp_path / names[0]).write_text(json.dumps(disabled))
    assert advisor_from_claude_code(PLAIN, flag="opus", **places) is None
