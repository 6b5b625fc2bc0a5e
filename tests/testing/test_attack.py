"""`attack`: the faults that it finds in an agent, and how it reports them."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from support.helpers import GO, PLAIN, READ, STRONG, SYSTEM, ask, conversation, holds, result, user
from support.hosts import naive

from advisor_fsm import Advisor, Budget, ConfigError, Conversation, IncompleteTurn
from advisor_fsm.sdk import AdvisorMiddleware, arun, run
from advisor_fsm.testing import Reply, attack
from advisor_fsm.testing.proofs.judge import tool


def with_the_library(api, prompts):
    chat = Conversation(
        SYSTEM, 1024, tools=[tool("read")], advisor=Advisor(STRONG), budget=Budget(2)
    )
    for prompt in prompts:
        chat.add_user(prompt)
        with suppress(IncompleteTurn):
            run(chat, api.client(), {"read": lambda: "Contents."}, stream=True)


def test_the_attack_finds_nothing_in_the_library_or_behind_its_middleware():
    def governed(api, prompts):
        naive(api, prompts, [AdvisorMiddleware(budget=Budget(2))])

    assert attack(with_the_library, max_calls=2, outages=True, examples=100) is None
    assert (
        attack(governed, max_calls=2, awkward=False, examples=100, ignore=["pause-abandoned"])
        is None
    )


def test_the_attack_shrinks_what_it_finds():
    found = attack(naive, awkward=False)
    assert (len(found.prompts), len(found.script)) == (2, 1)
    assert found.rule in ("unanswered-call", "open-server-call")
    assert "2. user: text" in str(found)


def test_the_attack_reports_overspending_crashes_and_endless_loops():
    def spendthrift(api, prompts):
        for _ in prompts:
            api.create(**ask(GO))

    async def crashing(api, prompts):
        await arun(Conversation(PLAIN, 1), api.async_client(), unknown_option=True)

    def endless(api, prompts):
        while True:
            api.create(**ask(GO))

    found = [attack(each, max_calls=1, examples=20) for each in (spendthrift, crashing, endless)]
    assert [each.rule for each in found] == ["overspent", "crash", "endless"]


def test_an_agent_that_sends_nothing_does_not_pass():
    def never_started(api, prompts):
        yield api.create(**ask(GO))

    assert [attack(each).rule for each in (lambda *_: None, never_started)] == ["silent"] * 2


def test_an_async_agent_is_judged_inside_an_event_loop_too():
    async def agent(api, prompts):
        await arun(conversation(prompt=prompts[0]), api.async_client())

    async def in_a_notebook(**options):
        return attack(agent, examples=60, **options)

    assert asyncio.run(in_a_notebook()).error.startswith("IncompleteTurn")
    assert asyncio.run(in_a_notebook(may_raise=IncompleteTurn)) is None


def test_a_fault_that_does_not_recur_is_still_reported():
    once = iter([ValueError("Flaky.")])

    def agent(api, prompts):
        run(conversation(), api.client())
        for error in once:
            raise error

    assert attack(agent, awkward=False).error == "ValueError: Flaky."


def keeps_only_text(api, prompts):
    history = []
    for prompt in prompts:
        content = api.create(**ask(*history, user(prompt)))["content"]
        history += [
            user(prompt),
            {"role": "assistant", "content": [b for b in content if b["type"] == "text"]},
        ]


def test_every_fault_comes_with_a_test_that_reproduces_it():
    found = attack(keeps_only_text, every=True, awkward=False, max_calls=2, may_raise=KeyError)
    assert {each.rule for each in found} == {"overspent", "pause-abandoned", "advice-dropped"}
    for each in found:
        exec(each.test, namespace := {})
        with pytest.raises(AssertionError):
            namespace[name := f"test_{each.rule.replace('-', '_')}"]()
        namespace["keeps_only_text"] = with_the_library
        namespace[name]()
        assert each.test in str(each)


def test_it_plays_the_users_own_prompts_and_tool_inputs():
    def agent(api, prompts):
        chat = conversation(prompt=prompts[-1], tools=[READ, tool("divide")])
        run(chat, api.client(), {"divide": lambda by: 1 / by})
        assert not (holds(chat.messages, "ZeroDivision") and holds(chat.messages, "Rechne."))

    found = attack(
        agent,
        prompts=["Hallo.", "Rechne."],
        inputs={"divide": [{"by": 2}, {"by": 0}]},
        awkward=False,
    )
    assert (found.prompts[-1], found.script[0].input) == ("Rechne.", {"by": 0})


def test_an_agent_in_another_process_is_reached_over_http():
    program = """
import json, sys, urllib.request as web
headers = {"anthropic-beta": "advisor-tool-2026-03-01"}
web.urlopen(web.Request(sys.argv[1] + "/v1/messages", sys.argv[2].encode(), headers)).read()
"""

    def agent(api, prompts):
        subprocess.run([sys.executable, "-c", program, api.url, json.dumps(ask(GO))], check=True)

    stories = ([Reply("say")], [Reply("consult:open")])
    found = [attack(agent, port=0, script=each) for each in stories]
    assert (found[0], found[1].rule) == (None, "pause-abandoned")


@pytest.mark.parametrize(
    "wrong",
    [
        {"prompts": "Go."},
        {"ignore": "crash"},
        {"max_call": 1},
        {"script": [["say"]]},
        {"examples": 0},
        {"may_raise": "KeyError"},
        {"inputs": {"raed": {}}, "script": []},
    ],
)
def test_a_wrong_option_is_refused(wrong):
    with pytest.raises(ConfigError):
        attack(naive, **wrong)


@pytest.mark.parametrize("loop", ["pydantic_ai", "langchain", "tool_runner"])
def test_it_finds_faults_in_real_frameworks_and_none_with_the_library_added(loop):
    from benchmarks import attacks

    loop = getattr(attacks, loop)
    stories = (
        [Reply("call", "think")],
        [Reply("search", "think", "say")],
        [Reply("say", stop="pause_turn")],
    )
    assert [
        each for script in stories for each in attacks.found_in(loop, True, script=script)
    ] == []
    assert attacks.found_in(loop, True, examples=25) == []
    assert (
        attacks.found_in(loop, False, script=[Reply("consult", "say")] * 4)[0].rule == "overspent"
    )


def test_a_pause_is_judged_whatever_the_prompts_say():
    right = attack(
        with_the_library, prompts=["advisor", "ok"], script=[Reply("consult:open", "consult:cut")]
    )
    wrong = attack(keeps_only_text, prompts=["Go on"] * 2, script=[Reply("say", stop="pause_turn")])
    assert (right, wrong.rule) == (None, "pause-abandoned")


def test_one_fault_does_not_hide_the_next():
    def agent(api, prompts):
        for messages in ([user("")], [user(result())]):
            with suppress(Exception):
                api.create(**ask(*messages))
        api.create(**ask(GO))
        raise KeyError

    found = attack(agent, script=[], every=True, ignore=["empty-text"])
    assert [each.rule for each in found] == ["orphan-result", "crash"]
