"""Clients that know nothing of the advisor, through `advisor-fsm proxy`."""

import os
import subprocess
import sys
from itertools import count

import pytest
from support.helpers import BINDING, PLAIN, STRONG, holds, kinds
from support.loopback import proxying, serving
from support.resources import INSTALLED, SCRIPTS, lacking

from advisor_fsm.testing import FakeAPI, Reply

TURNS, MAX_CALLS = 10, 6


def eager():
    """It consults in each turn: with the result late, between two texts, or in a pause."""
    turns = count()

    def reply(request):
        last = [each for each in request["messages"] if each["role"] != "system"][-1]
        if last["role"] == "assistant" or "tool_result" in kinds([last]):
            return Reply("think", "say")
        ways = [
            ("say", "consult:open", "call"),
            ("say", "consult", "think", "say"),
            ("consult", "say", "call"),
            ("say", "consult:open"),
        ]
        return Reply("think", *ways[next(turns) % len(ways)])

    return FakeAPI(reply)


@pytest.mark.parametrize("model", [PLAIN, BINDING])
@pytest.mark.parametrize(
    "client", ["litellm", "litellm_streaming", "strands", "typescript", "typescript_streaming"]
)
def test_a_client_holds_the_budget_with_no_400(client, model):
    if not INSTALLED.exists():
        lacking("tests/clients/install has not been run", "ADVISOR_FSM_REQUIRE_CLIENTS")
    command = [INSTALLED / "bin" / "python", SCRIPTS / "talk.py"]
    if client.startswith("typescript"):
        command = ["node", SCRIPTS / "talk.cjs"]
    api, options = eager(), f"--advisor {STRONG} --max-uses 1 --max-calls {MAX_CALLS}".split()
    with (
        serving(api.transport().handle_request) as upstream,
        proxying(upstream, *options, log=sys.stderr) as base_url,
    ):
        environment = os.environ | {"NODE_PATH": str(INSTALLED / "node_modules")}
        subprocess.run([*command, client, base_url, model, str(TURNS)], env=environment, check=True)
    assert (api.refusals, api.advisor_calls) == ([], MAX_CALLS)
    assert all(holds(api.requests, f"Question {number}.") for number in range(TURNS))
    for response, following in zip(api.responses[:6], api.requests[1:], strict=False):
        advice = [block for block in response["content"] if block["type"] == "advisor_tool_result"]
        assert all(holds(following, each["content"]["encrypted_content"]) for each in advice)
