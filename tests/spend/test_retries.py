"""A budget holds when a lost request is sent again."""

import asyncio
import re
from unittest.mock import MagicMock, Mock

import anthropic
import generated
import httpx2
import pytest
from support.helpers import BINDING, PLAIN, STRONG, conversation
from support.hosts import ADVISOR, always, turn

from advisor_fsm import Budget, ConfigError, State
from advisor_fsm.sdk import AdvisorMiddleware, arun, run

pytestmark = pytest.mark.usefixtures("either_store")


def losing(api, how, times):
    """Client options for a network that loses the first few responses."""
    losses = iter(range(times))

    def handle(request):
        answer = api.transport().handler(request)
        if next(losses, None) is None:
            return answer
        if how == "gateway":
            return httpx2.Response(504, json={}, headers={"retry-after-ms": "1"})
        raise httpx2.ReadTimeout("Lost.")

    return httpx2.MockTransport(handle)


@pytest.mark.parametrize("how", ["timeout", "gateway"])
@pytest.mark.parametrize("way", ["run", "arun", "middleware"])
@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_retries_of_a_lost_request_stay_within_the_budget(model, way, how, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("anyio.sleep", lambda _: asyncio.sleep(0))
    api, chat = always("consult", "say:Done."), conversation(model, max_uses=1, max_calls=2)
    options, transport = {"api_key": "none", "max_retries": 4}, losing(api, how, 4)
    client = anthropic.Anthropic(**options, http_client=httpx2.Client(transport=transport))
    if way == "run":
        assert run(chat, client) == "Done."
    elif way == "arun":
        http = httpx2.AsyncClient(transport=transport)
        asyncio.run(arun(chat, anthropic.AsyncAnthropic(**options, http_client=http)))
    else:
        client = client.with_middleware(AdvisorMiddleware(ADVISOR, Budget(2)))
        turn(client, turn(client, [], model=model), model=model)
    assert (api.advisor_calls, api.refusals) == (2, [])


def test_run_waits_longer_each_time_and_gives_up_with_the_sdks_error(waits):
    api, chat = always("say"), conversation(max_uses=1)
    http = httpx2.Client(transport=losing(api, "gateway", 9))
    with pytest.raises(anthropic.APIStatusError) as caught:
        run(chat, anthropic.Anthropic(api_key="none", max_retries=2, http_client=http))
    assert (caught.value.status_code, len(api.requests), chat.state) == (504, 3, State.READY)
    assert 0.3 < waits[-2] < waits[-1] <= 1


def test_run_refuses_a_client_whose_requests_a_budget_would_miss():
    api = always("say")
    patched = api.client().with_options(max_retries=2)
    patched.beta.messages.create = Mock(wraps=patched.beta.messages.create)
    fallback = anthropic.BetaRefusalFallbackMiddleware([{"model": STRONG}])
    for client, cure in ((patched, "max_retries=0"), (api.client(middleware=[fallback]), "Leave")):
        with pytest.raises(ConfigError, match=cure):
            run(conversation(max_calls=1), client)
    assert api.requests == []
    run(conversation(), patched)
    assert patched.beta.messages.create.call_count == 1


def test_run_takes_a_stand_in_for_the_client():
    client = MagicMock()
    client.beta.messages.create.side_effect = always("say:Done.").create
    assert run(conversation(max_calls=1), client) == "Done."


def test_the_readmes_first_example_holds_its_ceiling(monkeypatch):
    api = always("consult", "consult", "call")
    lossy = losing(api, "timeout", 99)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", lambda _, r: lossy.handler(r))
    readme, names = (generated.ROOT / "README.md").read_text("utf-8"), {}
    with pytest.raises(anthropic.APITimeoutError):
        exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert api.advisor_calls == names["chat"].usage.unconfirmed_calls == 4
