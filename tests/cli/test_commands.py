"""The commands: their input, their output and their exit status."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest
from support.helpers import (
    HAIKU,
    STRONG,
    advice,
    assistant,
    conversation,
    holds,
    lines,
    request,
    result,
    user,
)

from advisor_fsm import check
from advisor_fsm.integrations import files
from advisor_fsm.testing import FakeAPI, Reply

CLEAN = request(user("Déjà vu ☃ \u2028"))
BROKEN = request(user("Déjà vu ☃"), assistant(advice(), "A."), user("More."))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(cli, encoding, indent, newline):
    saved = f"\n{json.dumps(BROKEN, indent=indent, ensure_ascii=False)}\n\n".replace("\n", newline)
    for command in ("check", "repair"):
        assert cli(command, "a", a=saved.encode(encoding)) == cli(command, "a", a=BROKEN)


@pytest.mark.parametrize(
    "content",
    [
        BROKEN,
        BROKEN["messages"],
        lines(*BROKEN["messages"]),
        lines(CLEAN, BROKEN),
        [CLEAN, {"custom_id": "job", "params": BROKEN}],
        lines({"custom_id": "job", "params": BROKEN}),
        {"requests": [{"custom_id": "job", "params": BROKEN}], "betas": []},
    ],
)
def test_each_kind_of_file_is_checked_and_repaired(cli, content):
    status, out, _ = cli("check", "a", a=content)
    assert (status, "messages.1.content.0" in out, "[orphan-server-result]" in out) == (
        1,
        True,
        True,
    )
    status, _, changes = cli("repair", "a", "-o", "b")
    assert (status, "orphan-server-result" in changes) == (0, True)
    assert cli("check", "--strict", "b")[0] == 0


def test_json_output_and_a_bad_line_among_good_ones(cli):
    status, out, err = cli(
        "check", "--json", "a", "gone", a=lines(CLEAN) + b"{oops\n" + lines(BROKEN)
    )
    found = [(each["source"], len(each["problems"])) for each in json.loads(out)]
    assert (status, found) == (2, [("a:1", 0), ("a:3", 1)])
    assert err.splitlines()[0].startswith("a:2:2: not JSON")
    assert "gone: No such file" in err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xff\xff\xff", "decode"),
        (b'{\n"a":\n}', "a:3:1: not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"5", "found: other value"),
        ({"format": 9, "transcript": []}, "Upgrade"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("command", ["check", "repair", "usage"])
def test_an_unreadable_file_names_the_cause(cli, command, content, cause):
    status, out, err = cli(command, "a", a=content)
    assert (status, out, cause in err) == (2, "", True)


def test_a_value_over_the_limit_is_refused_but_a_long_file_is_not(cli, monkeypatch):
    monkeypatch.setattr(files, "MAX_VALUE_CHARS", 1000)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "is over" in cli("check", "a", a=request(user("x" * 1000)))[2]
    status, out, err = cli("check", "a", a=lines(*[CLEAN] * 250))
    assert (status, out.split()[0], "200 lines read\r" in err) == (0, "250", True)


def test_repair_never_overwrites_its_input_or_leaves_half_a_file(cli, tmp_path):
    cli("models", a=BROKEN, b=lines(BROKEN, BROKEN | {"model": STRONG}))
    (tmp_path / "link").symlink_to("a")
    assert cli("repair", "a", "-o", "link")[0] == 2
    assert json.loads((tmp_path / "a").read_text()) == BROKEN
    assert cli("repair", "b", "-o", "c")[0] == 1
    assert not (tmp_path / "c").exists()


def test_a_file_cannot_write_to_the_terminal(cli):
    evil = "\x1b]0;x\x07\x9b2J\u202e"
    priced = {"model": evil, "usage": {"input_tokens": 1}}
    said = cli(
        "check", "a", a={"custom_id": evil, "params": request(user(result(evil)), model=evil)}
    )
    said += cli("repair", "a") + cli("usage", "b", b=priced) + cli("models", evil)
    text = "".join(part for part in said if isinstance(part, str))
    assert "\\x1b" in text
    assert text.replace("\n", "").isprintable()


def test_usage_of_responses_batch_results_and_snapshots(cli):
    chat = conversation()
    answer = FakeAPI([Reply("consult", "say")]).create(**chat.next_request())
    chat.receive(answer)
    results = [{"custom_id": "1", "result": {"type": "succeeded", "message": answer | {"id": "b"}}}]
    results.append({"custom_id": "2", "result": {"type": "expired"}})
    status, out, _ = cli(
        "usage", "--json", "a", "b", "c", a=answer, b=lines(*results), c=chat.to_dict()
    )
    total = json.loads(out)
    assert (status, total["advisor_calls"], Decimal(total["cost"])) == (0, 3, 3 * chat.usage.cost)
    assert f"Total: ${chat.usage.cost.normalize()}" in cli("usage", "a")[1]
    assert cli("check", "c")[0] == 0


def test_models(cli):
    assert cli("models", "claude-fable-5-2")[:2] == (0, "claude-fable-5-2\nclaude-mythos-5-2\n")
    assert cli("models", "claude-sonnet-4-5")[0] == 1
    assert HAIKU in cli("models")[1]
    assert len(json.loads(cli("models", "--json")[1])) == 18


def test_diagram(cli, tmp_path):
    assert cli("diagram", "--snapshot", "a", "-o", "b.dot", a=conversation().to_dict())[0] == 0
    assert "1: add_user" in (tmp_path / "b.dot").read_text()
    assert "DUE_OFF" in cli("diagram", "advisor")[1]


def test_the_demo_tells_its_story(cli):
    status, out, _ = cli("demo")
    told = (
        "simulated",
        "PAUSED",
        "is typed mid-consultation",
        "tool_removal",
        "BUDGET_EXHAUSTED",
        "Naive cost",
    )
    assert (status, [words for words in told if words not in out]) == (0, [])


def test_standard_input():
    command = [sys.executable, "-m", "advisor_fsm", "repair", "-"]
    done = subprocess.run(
        command, input=json.dumps(BROKEN).encode("utf-16"), capture_output=True, check=True
    )
    assert check(mended := json.loads(done.stdout)) == []
    assert holds(mended, "Déjà vu ☃")
