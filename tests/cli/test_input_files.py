"""The files that users bring to the command line."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest
from support.helpers import PLAIN, assistant, lines, list_price, request, result, user
from support.resources import shared

from advisor_fsm.integrations.files import foreign_format
from advisor_fsm.testing import FakeAPI, Reply

ASKED = request(user("Go."), betas=["advisor-tool-2026-03-01"])


def answers(count):
    api = FakeAPI(lambda _: Reply("say", "consult", "say"))
    return [api.create(**ASKED) for _ in range(count)]


def transcript(*responses):
    """As Claude Code writes it: a line for each block, of which only the last has the usage."""
    yield {"type": "summary", "leafUuid": "1"}
    yield {"type": "novel"}
    for each in responses:
        for block in each["content"]:
            usage = each["usage"] if block is each["content"][-1] else {"input_tokens": 1}
            message = each | {"content": [block], "usage": usage}
            yield {"type": "assistant", "sessionId": "s", "message": message}
            yield {"type": "api-request-blob", "sessionId": "s", "message": message | {"id": "x"}}


def total(cli, *arguments, **files):
    status, out, err = cli("usage", "--json", *arguments, **files)
    assert (status, err) == (0, "")
    return Decimal(json.loads(out)["cost"]), json.loads(out)["advisor_calls"]


@pytest.mark.parametrize(
    ("name", "cost", "calls"),
    [
        ("claude-code-transcript.jsonl", "0.059744", 1),
        ("claude-code-stream.jsonl", "0.00021", 0),
        ("one-response-on-four-lines.jsonl", "0.278506", 1),
        ("captured-stream.sse", "0.048628", 1),
    ],
)
def test_the_usage_of_a_real_file(cli, name, cost, calls):
    assert total(cli, str(shared("files") / name)) == (Decimal(cost), calls)


def test_a_folder_counts_each_response_once(cli, tmp_path):
    first, second, third = responses = answers(3)
    (tmp_path / "p" / "subagents").mkdir(parents=True)
    files = {
        "p/a.jsonl": (first,),
        "p/resumed.jsonl": (first, second),
        "p/subagents/a.jsonl": (third,),
    }
    saved = {name: lines(*transcript(*held)) for name, held in files.items()}
    assert total(cli, "p", **saved) == (list_price(responses), 3)


def test_streams_one_after_another(cli):
    responses = answers(2)
    events = [event for each in responses for event in FakeAPI.events(Reply(), each)]
    raw = "".join(f"event: {e['type']}\r\ndata: {json.dumps(e)}\r\n\r\n" for e in events).encode()
    assert total(cli, "a", a=raw) == total(cli, "a", a=lines(*events)) == (list_price(responses), 2)
    status, _, err = cli("usage", "a", a=lines(*events[:-3]))
    assert (status, "breaks off" in err) == (2, True)


def test_the_results_of_one_run_are_totals_so_far(cli):
    def so_far(cost):
        row = {"inputTokens": 1, "outputTokens": 1, "costUSD": cost}
        return {"type": "result", "session_id": "s", "modelUsage": {PLAIN: row}}

    line = {"type": "assistant", "session_id": "s", "message": answers(1)[0]}
    assert total(cli, "a", a=lines(line, so_far(0.1), so_far(0.3), so_far(0.2)))[0] == Decimal(
        "0.5"
    )
    assert cli("usage", "a", a=lines(line, line))[0] == 2


FOREIGN = {
    "OpenAI": {"model": "a", "messages": [user("Go."), {"role": "tool", "content": "1"}]},
    "LangChain": [{"type": "human", "data": {"content": "Go."}}] * 3,
    "pydantic-ai": [{"kind": "request", "parts": []}] * 3,
    "Gemini": {"contents": [{"role": "user", "parts": [{"text": "Go."}]}]},
    "Bedrock": {"messages": [{"role": "user", "content": [{"text": "Go."}]}]},
    "Vercel": lines(*[{"role": "user", "parts": [{"type": "text", "text": "Go."}]}] * 3),
}


@pytest.mark.parametrize(
    "command", [["check"], ["repair"], ["usage"], ["trim", "--max-messages=1"]]
)
@pytest.mark.parametrize("maker", FOREIGN)
def test_another_tools_format_gets_one_line(cli, command, maker):
    status, out, err = cli(*command, "a", a=FOREIGN[maker])
    assert (status, out, err.count("\n"), maker in err) == (2, "", 1, True)


@pytest.mark.parametrize("command", ["check", "repair"])
def test_a_transcript_is_no_request(cli, command):
    status, out, err = cli(command, "a", a=lines(*transcript(*answers(2))))
    assert (status, out, err.count("\n"), "not a request" in err) == (2, "", 1, True)


@pytest.mark.parametrize(
    "value", [[], [user("Go.")], {"usage": {"tokens": 9}}, lines(*transcript()), b": ping\n", ASKED]
)
def test_what_was_not_understood_never_costs_nothing(cli, value):
    assert cli("usage", "a", a=value)[:2] == (2, "")


def test_responses_among_messages_are_read_as_in_a_list(cli):
    values = [user("Go."), *answers(1), user("More.")]
    assert cli("check", "a", a=lines(*values)) == cli("check", "a", a=values)
    assert total(cli, "a") == (list_price(values[1:2]), 1)


def test_an_error_that_was_not_cured_exits_1(cli):
    error = ["--error", "prompt is too long: 3 tokens > 2 maximum"]
    status, out, err = cli("repair", "a", *error, a=ASKED)
    assert (status, out, "trim" in err) == (1, "", True)
    status, out, err = cli("repair", "a", *error, a=request(user(result())))
    assert (status, "orphan-result" in err, bool(json.loads(out))) == (1, True, True)


def test_trim(cli):
    sent = request(*[user("Go."), assistant("A.")] * 4, user("Last."))
    status, out, err = cli("trim", "a", "--max-messages", "3", a=sent)
    assert (status, json.loads(out)) == (0, sent | {"messages": sent["messages"][-3:]})
    assert ("Kept 3 of 9" in err, cli("trim", "a")[0]) == (True, 2)


def test_a_closed_standard_output_gives_no_traceback():
    done = subprocess.run(
        ["sh", "-c", '"$0" -m advisor_fsm models >&-', sys.executable], capture_output=True
    )
    assert (done.returncode, b"Traceback" in done.stderr) == (2, False)


def test_a_plain_request_for_openai_is_named():
    asked = {"model": "gpt-4o", "messages": [{"role": "system", "content": "Hi."}, user("Go.")]}
    assert foreign_format(asked) == "OpenAI"
    assert foreign_format(asked | {"messages": [user("Go.")]}) is None


def test_results_with_no_session_id_are_each_a_run_of_their_own(cli):
    totals = {"claude-sonnet-4-6": {"inputTokens": 1, "outputTokens": 1, "costUSD": 0.1}}
    line = {"type": "result", "subtype": "success", "modelUsage": totals}
    files = {f"run{number}": line for number in range(6)}
    assert "Total: $0.6\n" in cli("usage", *files, **files)[1]
