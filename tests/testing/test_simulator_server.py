"""The simulator over HTTP, its prompt cache, the pytest plugin and the exported state machine."""

import gzip
import json
import os
import subprocess
import sys
from itertools import count

import anthropic
import httpx2
import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from support.helpers import BINDING, GO, PLAIN, STRONG, ask, assistant, conversation, text, user
from support.resources import INSTALLED, SCRIPTS, lacking

from advisor_fsm import Advisor, Conversation
from advisor_fsm.sdk import run
from advisor_fsm.testing import ConversationMachine, FakeAPI, Reply, strategies

CACHED = {"type": "ephemeral"}


@pytest.mark.fake_api([Reply("consult:open"), Reply("say", break_after=4), Reply("say:Done.")])
def test_a_client_that_knows_nothing_reaches_the_served_simulator(fake_api, fake_api_url):
    assert run(conversation(), anthropic.Anthropic(), stream=True) == "Done."
    assert (fake_api.url, len(fake_api.requests)) == (fake_api_url, 3)
    with pytest.raises(anthropic.BadRequestError, match="non-empty"):
        anthropic.Anthropic().beta.messages.create(**ask(user("")))


def test_a_stream_waits_and_pings_while_the_advisor_thinks(monkeypatch):
    api, waits = FakeAPI([Reply("consult", "say")], wait=7, ping_every=3), []
    monkeypatch.setattr("time.sleep", waits.append)
    with api.serve() as url:
        request = ask(GO, stream=True)
        headers = {"anthropic-beta": request.pop("betas")[0], "content-encoding": "gzip"}
        chunked = iter([gzip.compress(json.dumps(request).encode())])
        body = httpx2.post(f"{url}/v1/messages?beta=true", content=chunked, headers=headers).text
        others = httpx2.head(url), httpx2.post(f"{url}/v1/messages", content=b"{")
    assert (waits, body.partition("advisor_tool_result")[0].count("event: ping")) == ([3, 3, 1], 3)
    assert [each.status_code for each in others] == [404, 400]


def test_the_typescript_sdk_runs_against_the_command(tmp_path):
    if not INSTALLED.exists():
        lacking("tests/clients/install has not been run", "ADVISOR_FSM_REQUIRE_CLIENTS")
    (script := tmp_path / "script.json").write_text('[["say", "call"], {"parts": ["say"]}]')
    command = [sys.executable, "-m", "advisor_fsm", "simulate", "--port=0", f"--script={script}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            talk = ["node", SCRIPTS / "talk.cjs", "streaming", server.stdout.readline().strip()]
            environment = os.environ | {"NODE_PATH": str(INSTALLED / "node_modules")}
            assert subprocess.run([*talk, PLAIN, "2"], env=environment).returncode == 0
        finally:
            server.terminate()


@pytest.mark.parametrize("script", [[["sing"]], [{"status": "429"}], [5], [{"stop_reason": "x"}]])
def test_the_command_refuses_a_script_that_is_none(cli, script):
    status, _, error = cli("simulate", "--script", "script", script=script)
    assert (status, "not a reply" in error) == (2, True)


def cache_use(api, *messages, **params):
    usage = api.create(**ask(*messages, **params))["usage"]
    return usage["cache_read_input_tokens"] > 0, usage["cache_creation_input_tokens"] > 0


def test_the_cache_is_hit_by_a_longer_history_and_missed_after_an_edit():
    api, longer = FakeAPI(), [GO, assistant("A."), user("More.")]
    assert cache_use(api, GO) == (False, False)
    assert cache_use(api, GO, cache_control=CACHED) == (False, True)
    assert cache_use(api, GO, cache_control=CACHED) == (True, False)
    assert cache_use(api, *longer, cache_control=CACHED) == (True, True)
    for edit in ({"system": "New."}, {"max_uses": 7}, {"model": "claude-haiku-4-5"}):
        assert cache_use(api, *longer, cache_control=CACHED, **edit) == (False, True)
    far = user(*map(str, range(30)), text() | {"cache_control": CACHED})
    assert cache_use(api, *longer, assistant("B."), far) == (False, True)


@pytest.mark.parametrize("client_side", [False, True])
def test_a_conversation_keeps_both_caches_through_the_switch_off(client_side):
    api = FakeAPI(
        Reply("consult", "say") if not client_side or n % 3 == 0 else Reply("say") for n in count()
    )
    advisor = Advisor(STRONG, 1, caching=CACHED, client_side=client_side)
    chat = conversation(BINDING, prompt=None, advisor=advisor, max_calls=2, cache_control=CACHED)
    for _ in range(3):
        chat.add_user("Go.")
        run(chat, api.client(), stream=True)
        assert chat.turn_usage.by_model[BINDING].cache_read_tokens > 0
    assert [each.tokens.cache_read > 0 for each in chat.consultations[:2]] == [False, True]


def test_the_plugin_loads_without_any_extra(tmp_path):
    blocked = ["anthropic", "httpx2", "hypothesis", "anyio", "sqlalchemy", "pydantic"]
    (tmp_path / "test_mine.py").write_text(
        "def test_it(fake_api, fake_api_url): assert fake_api.url"
    )
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked})); sys.exit(pytest.main())"
    )
    command = [sys.executable, "-c", program, "-p", "advisor_fsm.testing.plugin"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 0


class Tags:
    def __init__(self, chat):
        self.chat = chat

    def next_request(self):
        return self.chat.next_request() | {"metadata": {"user_id": "team"}}


class DropsTools(Tags):
    def next_request(self):
        request = self.chat.next_request()
        return request | {"tools": []} if len(request["messages"]) > 2 else request


class Swallows(Conversation):
    def queue_user(self, content):
        super().queue_user("Something else.")


def machine_over(wrapper, chosen=lambda _: True):
    class Machine(ConversationMachine):
        configurations = strategies.configurations().filter(chosen)

        def wrap(self, chat):
            return wrapper(chat)

    quick = settings(
        max_examples=15, stateful_step_count=15, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(Machine, settings=quick)


def test_the_machine_passes_a_right_wrapper_and_fails_wrong_ones():
    machine_over(Tags)
    with pytest.raises(AssertionError, match="Promise 1"):
        # `keep_history` opts out of the rule that this wrapper breaks.
        machine_over(DropsTools, lambda each: not each["budget"].keep_history)
    with pytest.raises(AssertionError, match="Promise 3"):
        machine_over(lambda chat: Swallows.from_dict(chat.to_dict()))
