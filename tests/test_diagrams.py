import re
import shutil
from xml.etree import ElementTree

import pytest
from helpers import conversation, step

from advisor_fsm import AdvisorError, State, diagram
from advisor_fsm.cli.demo import run_demo
from advisor_fsm.machine import tables

HOSTILE = 'a"]; x -> y [label=<b> \\N &amp; `c` %%{init}%%\nclick'


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_every_state_and_every_move_that_leads_somewhere_is_shown(format):
    drawn = diagram(format=format)
    assert [
        word
        for word in (*State, *(e.move for e in tables.CONVERSATION.edges.values()))
        if word not in drawn
    ] == []


def test_every_step_of_a_path_is_numbered():
    chat = run_demo(str)
    numbers = re.findall(r"\d+(?=[,:] )", diagram(chat))
    assert set(map(int, numbers)) == set(range(1, len(chat.path) + 1))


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
