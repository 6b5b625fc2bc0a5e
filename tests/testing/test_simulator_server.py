"""The simulator over HTTP, from a fixture and from `advisor-fsm simulate`."""

import gzip
import json
import os
import subprocess
import sys

import anthropic
import httpx2
import pytest
from support.helpers import GO, PLAIN, ask, conversation, user
from support.resources import INSTALLED, SCRIPTS, lacking

from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply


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
