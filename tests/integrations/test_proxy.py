"""The proxy: as an app on a mock transport, and as the command on loopback."""

import asyncio
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx2
import pytest
from support.helpers import (
    BETA,
    PLAIN,
    STRONG,
    SYSTEM,
    advice,
    assistant,
    call,
    declared,
    holds,
    user,
)
from support.loopback import proxying, serving
from support.stores import rows

from advisor_fsm import Advisor, Budget, Governor, Scope, Store
from advisor_fsm.cli import main
from advisor_fsm.integrations.proxy import proxy_app
from advisor_fsm.testing import FakeAPI, Reply

ADVISOR = Advisor(SYSTEM, max_uses=1)
ASKED = {"model": PLAIN, "max_tokens": 1024, "messages": [user("Go.")]}
ARGUMENTS = ["--advisor", SYSTEM, "--max-uses", "1"]


def consulting():
    return FakeAPI(lambda _: Reply("consult", "say:Done."))


def through(answer, budget=None, upstream="https://upstream.test", **options):
    """A function that sends one request through the app."""
    transport = answer.transport() if isinstance(answer, FakeAPI) else httpx2.MockTransport(answer)
    app = proxy_app(upstream, ADVISOR, budget, transport=transport, **options)

    def send(path="/v1/messages", method="POST", **request):
        async def exchange():
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
                return await client.request(method, f"http://proxy{path}", **request)

        return asyncio.run(exchange())

    return send


def recording(seen, *responses):
    def answer(request):
        seen.append(request)
        return responses[0] if responses else consulting().transport().handle_request(request)

    return answer


def test_a_request_gets_the_advisor_and_keeps_its_headers():
    send = through(recording(seen := []), upstream="https://upstream.test/base/")
    headers = {"x-api-key": "a", "anthropic-beta": "own", "advisor-conversation": "1", "te": "x"}
    answer = send("/v1/messages?beta=true", json=ASKED, headers=headers)
    assert answer.json()["content"][1]["type"] == "advisor_tool_result"
    assert str(seen[0].url) == "https://upstream.test/base/v1/messages?beta=true"
    sent = {name: seen[0].headers.get(name) for name in (*headers, "host")}
    assert list(sent.values()) == ["a", f"own,{BETA}", None, None, "upstream.test"]
    send(json=ASKED, headers={"advisor-use": "off"})
    assert json.loads(seen[1].content) == ASKED


def test_a_body_does_not_grow_on_its_way():
    body = json.dumps(ASKED | {"messages": [user("你好" * 9999)]}, ensure_ascii=False).encode()
    through(recording(seen := []))(content=body)
    assert len(seen[0].content) < 1.01 * len(body)


def test_a_400_is_cured_before_the_client_sees_it():
    foreign = advice(type="advisor_redacted_result", encrypted_content="fake.other.1")
    messages = [user("Go."), assistant(call(), foreign, "Done."), user("More.")]
    answer = through(api := consulting())(json=ASKED | {"messages": messages})
    assert (answer.status_code, [each.rule for each in api.refusals]) == (200, ["foreign-advice"])


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("name", [{}, {"advisor-conversation": "same"}])
@pytest.mark.parametrize("header", ["x-api-key", "authorization"])
def test_callers_share_neither_budget_nor_advice(name, header):
    api = FakeAPI(lambda _: Reply("think", "consult", "say:Done."))
    send, ann, bob = (
        through(api, Budget(max_calls=1)),
        {header: "ann"} | name,
        {header: "bob"} | name,
    )
    thinking, _, given, text = send(json=ASKED, headers=ann).json()["content"]
    later = ASKED | {"messages": [user("Go."), assistant(thinking, text), user("More.")]}
    for headers in (bob, ann):
        send(json=later, headers=headers)
    assert [holds(each, given["content"]["text"]) for each in api.requests] == [False, False, True]
    assert [bool(declared(each)) for each in api.requests] == [True, True, False]


@pytest.mark.parametrize("path", ["/v1/messages/", "//v1//messages", "/v1/%6Dessages"])
def test_no_spelling_of_the_path_escapes_the_budget(path):
    answer = through(recording(seen := []), Budget(max_total_cost=0))(path, json=ASKED)
    assert (answer.status_code, seen) == (402, [])


@pytest.mark.parametrize(
    ("method", "content"), [("GET", b""), ("POST", b"\xff file"), ("DELETE", b"")]
)
def test_another_path_passes_untouched_and_no_redirect_is_followed(method, content):
    headers = {
        "location": "https://elsewhere.test",
        "content-encoding": "gzip",
        "set-cookie": "a=1",
    }
    seen = []

    def answer(request):
        seen.append(request)
        return httpx2.Response(307, headers=headers, stream=httpx2.ByteStream(gzip.compress(b"Hi")))

    send = through(answer, Budget(max_calls=0))
    for _ in range(2):
        got = send("/v1/files/a%2Fb?x=%20", method, content=content)
    assert (got.status_code, got.content, dict(got.headers)) == (307, b"Hi", headers)
    assert [(each.method, each.url.raw_path, each.content) for each in seen] == [
        (method, b"/v1/files/a%2Fb?x=%20", content)
    ] * 2
    assert not {"cookie", "transfer-encoding"} & set(seen[1].headers)


def raising(error):
    def answer(_request):
        raise error

    return answer


async def endless():
    while True:
        yield b" " * 2**20


@pytest.mark.parametrize(
    ("options", "request_", "status", "kind"),
    [
        ({"budget": Budget(max_total_cost=0)}, {"json": ASKED}, 402, "billing_error"),
        (
            {"budget": Budget(max_total_cost=9)},
            {"path": "/v1/messages/batches"},
            402,
            "billing_error",
        ),
        ({"budget": Budget(1)}, {"content": b"{"}, 400, "invalid_request_error"),
        ({}, {"json": ASKED | {"messages": 7}}, 400, "invalid_request_error"),
        ({}, {"json": ASKED, "headers": {"advisor-use": "no"}}, 400, "invalid_request_error"),
        ({}, {"path": "/v1/%2E%2E/admin"}, 400, "invalid_request_error"),
        ({"platform": "aws"}, {"content": b" " * (2**25 + 1)}, 413, "request_too_large"),
        ({}, {"content": endless()}, 413, "request_too_large"),
        ({"store": Store("sqlite:////absent/a.db")}, {"json": ASKED}, 503, "api_error"),
        ({"answer": raising(httpx2.ConnectError(""))}, {"json": ASKED}, 502, "api_error"),
        ({"answer": raising(httpx2.ReadError(""))}, {"json": ASKED}, 504, "timeout_error"),
        (
            {"budget": Budget(1)},
            {"json": ASKED | {"thread": {"type": "continue", "previous_message_id": "a"}}},
            404,
            "not_found_error",
        ),
    ],
)
def test_its_own_errors_have_the_apis_shape(options, request_, status, kind):
    answer = through(**{"answer": (api := FakeAPI())} | options)(**request_)
    assert (answer.status_code, answer.json()["type"]) == (status, "error")
    assert (answer.json()["error"]["type"], api.requests) == (kind, [])
    assert "absent" not in answer.text


def test_the_apis_errors_pass_as_they_are():
    answer = through(FakeAPI([Reply(status=429)]))(json=ASKED)
    assert (answer.status_code, answer.headers["retry-after-ms"]) == (429, "1")
    assert answer.json()["error"]["message"] == "Simulated error 429"


def test_a_scope_around_the_app_is_charged():
    with Scope() as scope:
        through(consulting())(json=ASKED)
    assert scope.usage.advisor_calls == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_closes_the_upstream_and_is_settled(stream, tmp_path):
    events = FakeAPI([Reply("consult", "say")]).stream(
        **ASKED, tools=[ADVISOR.to_tool()], betas=[BETA]
    )
    opening = b""
    while stream and b"ping" not in opening:
        opening += f"data: {json.dumps(next(events))}\n\n".encode()
    body = json.dumps(ASKED | {"stream": stream}).encode()
    head = "POST /v1/messages HTTP/1.1\r\nhost: a\r\nadvisor-conversation: a"
    store = ["--store", f"sqlite:///{tmp_path}/a.db", "--max-calls", "1"]
    with (
        socket.create_server(("127.0.0.1", 0)) as upstream,
        proxying(f"http://127.0.0.1:{upstream.getsockname()[1]}", *ARGUMENTS, *store) as base_url,
        socket.create_connection(("127.0.0.1", httpx2.URL(base_url).port), 30) as client,
    ):
        client.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        with upstream.accept()[0] as connection:
            connection.settimeout(30)
            connection.recv(2**16)
            if stream:
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + opening)
                with client.makefile("rb") as lines:
                    next(line for line in lines if b"ping" in line)  # While the upstream is silent.
            client.close()
            while connection.recv(2**16):
                pass
    with closing(Store(store[1])) as opened:
        governor = Governor(ADVISOR, Budget(max_calls=1), store=opened)
        usage = governor.start(ASKED, name="a", counts_tokens=True).conversation_usage
    assert (usage.unconfirmed_calls, usage.cost > 0) == (1, stream)


def test_workers_share_a_store_that_holds_no_credential(url, tmp_path):
    api, lock = consulting(), threading.Lock()

    def answer(request):
        with lock:
            return api.transport().handle_request(request)

    options = [*ARGUMENTS, "--max-calls", "5", "--workers", "2", "--store", url]
    with (
        serving(answer) as upstream,
        (tmp_path / "log").open("w") as log,
        proxying(upstream, *options, log=log) as base_url,
    ):

        def ask(_):
            headers, query = {"advisor-conversation": "a"}, {"key": "sk-secret"}
            with anthropic.Anthropic(base_url=base_url, api_key="sk-secret") as client:
                return client.messages.create(**ASKED, extra_headers=headers, extra_query=query)

        with ThreadPoolExecutor(4) as pool:
            assert len(list(pool.map(ask, range(20)))) == 20
    with closing(Store(url)) as store:
        assert "sk-secret" not in str([rows(store), (tmp_path / "log").read_text()])
        assert not store.delete_conversation("a")
        assert store.delete_conversation("a", caller="sk-secret")
    assert (api.advisor_calls, api.refusals) == (5, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--upstream", "api.example.com"], "http or https URL"),
        (["--upstream", "https://user:secret@example.com"], "no password"),
        (["--workers", "2"], "--store"),
        (["--workers", "2", "--store", "sqlite://"], "--store"),
        (["--max-uses", "1"], "need an --advisor"),
        (["--advisor", STRONG, "--max-calls", "3"], "--max-uses"),
        (["--max-cost", "much"], "dollar amount"),
        (["--store", "budgets.db"], "URL is like"),
    ],
)
def test_the_command_names_a_wrong_setting(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    assert main(["proxy", "--upstream", "http://127.0.0.1:1", *arguments]) == 2
    assert cause in capsys.readouterr().err
