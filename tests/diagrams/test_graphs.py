"""The graphs of the state machines, in each format."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from support.helpers import HOSTILE, conversation, step

from advisor_fsm import AdvisorError, State, diagram
from advisor_fsm.machine import tables


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_the_full_graph_has_every_move_and_outcome_and_the_main_one_those_of_a_turn(format):
    full, main = diagram("full", format), diagram(format=format)
    assert [
        row
        for row in tables.CONVERSATION.rows
        if not (row[0].move in full and f"({row[1]})" in full)
    ] == []
    assert all(word in main for word in (*State, "start", "(turn over, budget spent)"))
    assert "interrupt" not in main


def test_the_grid_ticks_what_is_allowed():
    rows = [line.split("|")[1:-1] for line in diagram("moves").splitlines()[2:]]
    for at, state in enumerate(State, 1):
        ticked = {row[0].strip(" `") for row in rows if "✓" in row[at]}
        assert ticked == {*tables.ALLOWED[state], "change"} - {*tables.CHANGES}


def test_the_steps_of_a_path_are_numbered():
    step(chat := conversation(), "A.")
    assert re.findall(r"\d: \w+", diagram(chat)) == ["1: add_user", "2: next_request", "3: receive"]


def test_a_long_path_stays_legible():
    chat = conversation()
    for _ in range(500):
        step(chat, "A.")
        chat.add_user("More.")
    assert len(diagram(chat)) < 2 * len(diagram())


def test_a_title_stays_text_in_mermaid():
    (coded,) = re.findall(r'^  heading\["([\w #;]*)"\]$', diagram(title=HOSTILE), re.MULTILINE)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), coded) == HOSTILE.replace("\n", "\\n")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_a_title_stays_text_in_svg():
    svg = ElementTree.fromstring(diagram(format="svg", title=HOSTILE))
    assert HOSTILE.replace("\n", "\\n") in [each.text for each in svg.findall(".//{*}text")]


def test_svg_without_graphviz_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(AdvisorError, match="Graphviz"):
        diagram(format="svg")
