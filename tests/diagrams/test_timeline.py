"""`timeline`: the picture of what happened in a conversation."""

import json
import os
import pickle
import re
import subprocess
from copy import deepcopy
from xml.etree import ElementTree

import pytest
from support.helpers import (
    HOSTILE,
    STRONG,
    advice,
    assistant,
    call,
    conversation,
    pair,
    places,
    request,
    result,
    send,
    step,
    use,
    user,
)
from support.hosts import naive
from support.resources import INSTALLED, SCRIPTS, lacking, shared

from advisor_fsm import Advisor, AdvisorError, Conversation, diagram, timeline
from advisor_fsm.cli.demo import run_demo
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply, attack

BROKEN = [user("Go."), assistant(call()), user("A command's output."), assistant(advice(), "A.")]


def steps(source, **options):
    text = timeline(source, **options).replace("<br>", " ")
    lines = re.sub(r"#(\d+);", lambda code: chr(int(code[1])), text).splitlines()
    return [line.partition(": ")[2] for line in lines[8:] if ": " in line]


def test_the_demo_is_told_in_order():
    chat = run_demo(str)
    first, second = (f"advised, encrypted, ${each.cost:.4f}" for each in chat.consultations)
    told = ["prompt", "consults", "paused", "input is held", first, "consults", "read_file"]
    told += ["result", second, "answer", "the held input", "the advisor is switched off"]
    assert steps(chat) == steps(chat.to_dict()) == [*told, "answer", "prompt", "answer"]


@pytest.mark.parametrize("client_side", [False, True])
def test_consultations_show_without_streaming(client_side):
    chat = conversation(advisor=Advisor(STRONG, 2, client_side=client_side))
    run(chat, FakeAPI([Reply(*["consult"] * 3)]).client())
    told = [each.partition(", $")[0].removesuffix(", encrypted") for each in steps(chat)]
    assert [told.count(each) for each in ("consults", "advised", "failed, max_uses_exceeded")] == [
        3,
        2,
        1,
    ]


def test_edits_and_a_switch_off_without_a_system_message_show():
    chat = conversation(max_calls=1)
    step(chat, *pair(), "A.")
    chat.add_user("More.")
    step(chat, "B.")
    chat.trim(max_messages=2)
    told = steps(chat)
    assert told.index("the advisor is switched off") < told.index(
        "Trimmed the history before message 2."
    )


def test_a_fault_is_marked_where_it_is():
    told = steps(BROKEN)
    faults = [
        (told[at - 1], each.rpartition(" ")[2]) for at, each in enumerate(told) if "Fault" in each
    ]
    assert faults == [("consults", "[open-server-call]"), ("advised", "[orphan-server-result]")]
    assert not any("Fault" in each for each in steps(request(user("Go."), assistant(use()))))


def test_a_counterexample_shows_its_own_fault():
    for found in attack(naive, every=True, awkward=False, max_calls=1, examples=25):
        assert next(each for each in steps(found) if "Fault" in each).endswith(f"[{found.rule}]")


def test_a_claude_code_transcript_has_its_cost_and_no_fault(cli):
    path = shared("files/claude-code-transcript.jsonl")
    told = steps(path)
    assert (told[2].endswith("$0.0411"), told.count("prompt"), "Fault" in str(told)) == (
        True,
        4,
        False,
    )
    assert cli("timeline", str(path)) == (0, timeline(path), "")


def rounds(count):
    return [m for i in range(count) for m in (assistant(use(f"t{i}")), user(result(f"t{i}")))]


def turns(count, *blocks):
    return [
        m for i in range(count) for m in (user("Go."), assistant(*(b(i) for b in blocks), "A."))
    ]


LONG = turns(2000, lambda i: pair(i)[0], lambda i: pair(i)[1])
LONG[2000:2000] = BROKEN


def test_long_runs_are_folded_and_a_fault_among_them_stays():
    assert steps([user("Go."), *rounds(500), assistant("A.")]) == [
        "prompt",
        "500 tool rounds: read x500",
        "answer",
    ]
    assert steps(turns(500))[1:4] == ["answer", "498 turns with no consultation", "prompt"]
    told = steps(LONG)
    folded = sum(int(n.replace(",", "")) for n in re.findall(r"with ([\d,]+) consult", str(told)))
    assert (len(told) < 300, str(told).count("Fault"), folded + told.count("advised")) == (
        True,
        2,
        2001,
    )


def hostile():
    chat = Conversation(HOSTILE, 9)
    chat.add_user(HOSTILE + "\x00\x1b")
    step(chat, use(name="</text><script>"), stop="tool_use")
    return chat


def test_text_shows_only_if_asked_and_stays_text():
    assert "click" not in str(steps(hostile()))
    assert HOSTILE.replace("\n", " ") in steps(hostile(), text=True)[0]
    svg = ElementTree.fromstring(timeline(hostile(), "svg", text=True, title=HOSTILE))
    assert {each.tag.rpartition("}")[2] for each in svg.iter()} == {"svg", "rect", "path", "text"}
    assert {"</text><script>", HOSTILE.replace("\n", "\\n")} <= {each.text for each in svg.iter()}


def test_any_damage_is_drawn_or_refused():
    whole = request(*BROKEN, *rounds(1))
    for at in range(len(list(places(whole)))):
        for wrong in (None, 5, [], {}):
            holder, key = list(places(damaged := deepcopy(whole)))[at]
            holder[key] = wrong
            try:
                assert timeline(damaged, "svg", text=True).startswith("<svg")
            except AdvisorError:
                assert key == "messages"


def test_the_command_writes_svg_and_refuses_other_files(cli, tmp_path):
    assert cli("timeline", "a.json", "-o", "a.svg", **{"a.json": BROKEN})[0] == 0
    assert (tmp_path / "a.svg").read_text() == timeline(BROKEN, "svg")
    assert [cli("timeline", "b", b=each)[0] for each in ({"a": 1}, [1], b"")] == [2] * 3


def test_pictures_show_in_a_notebook_and_pickle_as_text(monkeypatch):
    monkeypatch.setenv("PATH", "")
    drawn = timeline(BROKEN)
    assert drawn._repr_mimebundle_() == {"image/svg+xml": timeline(BROKEN, "svg")}
    assert diagram()._repr_mimebundle_() == {"text/markdown": f"```mermaid\n{diagram()}```\n"}
    assert pickle.loads(pickle.dumps(drawn)) == drawn


def test_mermaids_own_parser_takes_every_picture():
    if not INSTALLED.exists():
        lacking("tests/clients/install has not been run", "ADVISOR_FSM_REQUIRE_CLIENTS")
    demo = run_demo(str)
    pictures = [diagram(each, title=HOSTILE) for each in ("conversation", "full", "advisor", demo)]
    pictures += [timeline(each, text=True, title=HOSTILE) for each in (demo, hostile(), LONG, [])]
    environment = os.environ | {"NODE_PATH": str(INSTALLED / "node_modules")}
    parsed = [
        subprocess.run(
            ["node", SCRIPTS / "mermaid.cjs"],
            input=json.dumps(each).encode(),
            env=environment,
            capture_output=True,
        ).returncode
        for each in (pictures, [timeline(demo) + "  user->>: ;\n"])
    ]
    assert parsed == [0, 1]


def test_whole_responses_are_no_fault_in_a_list_and_give_their_cost():
    client = FakeAPI([Reply("consult", "say")]).client()
    reply = client.beta.messages.create(**send(chat := conversation()))
    chat.receive(reply)
    assert steps([user("Go."), reply]) == steps(chat) == ["prompt", *steps(reply)]
    lines = shared("files/one-response-on-four-lines.jsonl").read_text().splitlines(keepends=True)
    assert [str(steps(lines)).count(each) for each in ("Fault", "consults", "$")] == [0, 1, 1]


def test_switches_and_a_broken_stream_show_where_they_happened():
    step(chat := conversation(), "A.")
    for change in (chat.disable_advisor, chat.enable_advisor):
        change()
        chat.add_user("More.")
        events = list(FakeAPI().stream(**send(chat)))
        for event in events[:3]:
            chat.feed(event)
        chat.interrupt()
    turn = ["prompt", "the advisor is switched off", "broke off"]
    assert steps(chat)[2:] == [*turn, *(each.replace("d off", "d on") for each in turn)]


def test_a_picture_format_that_it_cannot_write_is_refused(cli, tmp_path):
    status, _, error = cli("timeline", "a.json", "-o", "a.png", **{"a.json": [user("Go.")]})
    assert (status, ".svg" in error, (tmp_path / "a.png").exists()) == (2, True, False)
