"""What a request reserves, what it settles for, and who else draws on the same budget."""

import asyncio
import gc
import itertools
import json
import pickle
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from unittest.mock import MagicMock, Mock

import anthropic
import generated
import httpx2
import pytest
from starlette.responses import StreamingResponse
from support.helpers import (
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    conversation,
    declared,
    kinds,
    list_price,
    send,
    tool,
    user,
)
from support.hosts import ADVISOR, always, guarded, turn

from advisor_fsm import Advisor, Budget, BudgetError, ConfigError, Conversation, Scope, State
from advisor_fsm.sdk import AdvisorMiddleware, arun, run
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply

pytestmark = pytest.mark.usefixtures("either_store")

HTTP = httpx2.Request("POST", "https://example.com")


def caused_by(cause):
    error = anthropic.APIConnectionError(request=HTTP)
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "unconfirmed"),
    [
        (None, 2),
        (TimeoutError(), 2),
        (ConnectionResetError("bound to a different conversation"), 2),
        (caused_by(httpx2.ReadTimeout("")), 2),
        (json.JSONDecodeError("Cut off", "", 0), 2),
        (FakeAPIError(408, "Timeout"), 2),
        (FakeAPIError(504, "Timeout"), 2),
        ({"error": {"type": "timeout_error", "message": "Late."}}, 2),
        ({"message": "Endpoint request timed out"}, 2),
        ("Request timed out", 2),
        (FakeAPIError(429, "Slow down"), 0),
        (FakeAPIError(500, "Oops"), 0),
        (caused_by(httpx2.ConnectError("")), 0),
        (caused_by(httpx2.ConnectTimeout("")), 0),
        (ConnectionRefusedError(), 0),
        (socket.gaierror(), 0),
        (TypeError("unexpected keyword argument"), 0),
    ],
)
def test_unknown_means_spent(error, unconfirmed):
    chat = conversation(max_uses=2, max_calls=5)
    send(chat)
    assert (chat.fail(error), chat.usage.unconfirmed_calls) == (False, unconfirmed)


def test_a_broken_stream_counts_what_it_showed_and_stop_before_it_the_allowance():
    for events, counts in ((0, (0, 3)), (1, (0, 0)), (2, (0, 1)), (6, (1, 0))):
        chat = conversation(max_uses=3)
        for event in itertools.islice(always("consult", "say").stream(**send(chat)), events):
            chat.feed(event)
        chat.interrupt()
        assert (chat.usage.advisor_calls, chat.usage.unconfirmed_calls) == counts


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


@pytest.mark.parametrize("way", ["run", "middleware"])
@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_max_cost_is_passed_by_one_request_at_most(model, way):
    api = FakeAPI([Reply("consult", "consult:open")] * 20)
    advisor, budget = Advisor(STRONG), Budget(max_cost="0.01")
    if way == "run":
        run(conversation(model, max_cost="0.01"), api.client())
    else:
        client = api.client(middleware=[AdvisorMiddleware(advisor, budget)])
        history = turn(client, [], model=model)
        reply = client.beta.messages.create(model=model, max_tokens=9, messages=history)
        assert reply.stop_reason == "end_turn"
    assert (declared(api.requests[0])["max_uses"], api.advisor_calls, api.refusals) == (3, 1, [])


def test_max_cost_set_in_a_pause_ends_a_turn_that_has_no_limit():
    api, chat = FakeAPI([Reply("consult:open"), Reply(*["consult"] * 30, "say")]), conversation()
    chat.receive(api.create(**send(chat)))
    chat.set_budget(Budget(max_cost="0.05"))
    run(chat, api.client())
    assert (api.advisor_calls, api.refusals) == (3, [])


def open_stream(client, model=PLAIN, prompt="Go."):
    return client.beta.messages.create(
        model=model, max_tokens=9, messages=[user(prompt)], stream=True
    )


@pytest.mark.parametrize(("words", "limit"), [(1, "0.01"), (200_000, "0.5")])
def test_requests_in_flight_together_pass_max_cost_by_one_request_at_most(words, limit):
    api, scope = always("consult", "say"), Scope(budget=Budget(max_cost=limit))
    client = scope.bind(guarded(api, calls=None))
    streams = [open_stream(client, prompt="Go. " * words) for _ in range(5)]
    for stream in streams:
        list(stream)
    assert (api.advisor_calls, scope.usage.advisor_cost > Decimal(limit)) == (1, True)


@pytest.mark.parametrize("ending", ["read", "abandoned"])
@pytest.mark.parametrize("model", [PLAIN, BINDING, "claude-new"])
def test_a_switch_off_that_a_reservation_caused_ends_with_it(model, ending):
    api = FakeAPI([Reply("say"), *[Reply("think", "consult", "say")] * 9])
    client = Scope().bind(guarded(api, calls=1))
    stream = open_stream(client)
    next(stream)
    history = turn(client, [], model=model)
    assert api.advisor_calls == 0
    if ending == "read":
        list(stream)
    del stream
    gc.collect()
    turn(client, turn(client, history, model=model), model=model)
    assert (api.advisor_calls, api.refusals) == (1, [])


def test_a_request_must_fit_its_scopes_own_budgets_and_its_conversations():
    api = always("consult", "say")
    team, job = Scope("team", budget=Budget(5)), Scope("job", budget=Budget(3))
    client, history = team.bind(guarded(api, calls=2)), []
    for _ in range(3):
        history = turn(client, history)
    assert api.advisor_calls == 2
    with job:
        for _ in range(5):
            turn(client, [])
    assert [each.usage.advisor_calls for each in (team, job)] == [5, 3]


def test_a_scopes_budget_holds_where_the_middleware_has_none():
    api = always("consult", "consult", "say")
    client = api.client(middleware=[AdvisorMiddleware(Advisor(STRONG))])
    with ThreadPoolExecutor(8) as pool:
        bound = Scope(budget=Budget(3)).bind(client)
        list(pool.map(lambda number: turn(bound, [], str(number)), range(40)))
    turn(bound, [])
    assert api.advisor_calls == 3
    turn(client, [])
    assert api.advisor_calls == 5


def test_a_saved_scope_keeps_its_name_its_budget_and_what_is_in_flight():
    scope = Scope("job", budget=Budget(2, "1.5"))
    stream = open_stream(scope.bind(guarded(always("say"))))
    for twin in (
        Scope.from_dict(json.loads(json.dumps(scope.to_dict()))),
        pickle.loads(pickle.dumps(scope)),
    ):
        assert (twin.name, twin.budget, twin.usage.unconfirmed_calls) == ("job", scope.budget, 1)
    stream.close()


def test_a_client_without_the_middleware_is_charged_too():
    api, scope = FakeAPI(), Scope()
    scope.bind(api.client()).messages.create(model=PLAIN, max_tokens=9, messages=[user("Go.")])
    assert (scope.usage.cost, declared(api.requests[0])) == (list_price(api.responses), None)
    with pytest.raises(ConfigError, match="client of the anthropic SDK"):
        scope.bind(object())


def served_by_starlette(chunks):
    async def discard(_):
        pass

    asyncio.run(StreamingResponse(chunks).stream_response(discard))


def test_a_scope_that_loses_its_context_is_refused_before_it_spends_and_bind_works():
    api, scope = always("consult", "say"), Scope()
    client = guarded(api, calls=9)

    def entering():
        with scope:
            for _ in range(5):
                yield "Thinking..."
                turn(client, [])

    with pytest.raises(BudgetError, match=r"scope\.bind\(client\)"):
        served_by_starlette(entering())
    assert api.requests == []
    served_by_starlette(str(turn(scope.bind(client), [])) for _ in range(5))
    assert scope.usage.advisor_calls == 5


@pytest.mark.parametrize("lengths", [(1, 1), (3, 2)])
def test_interleaved_generators_are_refused_and_leave_no_scope_behind(lengths):
    client, scopes = guarded(always("consult", "say"), calls=9), (Scope(), Scope())

    def replies(scope, length):
        with scope:
            for _ in range(length):
                yield turn(client, [])

    with pytest.raises(BudgetError, match="bind"):
        list(itertools.zip_longest(*map(replies, scopes, lengths)))
    gc.collect()
    before = [each.usage for each in scopes]
    turn(client, [])
    assert [each.usage for each in scopes] == before


def test_a_scope_inside_a_context_manager_or_one_generator_is_no_fault():
    client, scope = guarded(always("consult", "say"), calls=9), Scope()

    @contextmanager
    def billed():
        with scope:
            yield

    def replies():
        with scope:
            yield turn(client, [])
            yield turn(client, [])

    with billed():
        turn(client, [])
    list(replies())
    assert scope.usage.advisor_calls == 3


def child_of(parent, **settings):
    child = parent.subagent(HAIKU, **settings)
    child.add_user("Go.")
    return child


def test_subagents_in_threads_share_their_parents_budget_and_show_in_its_usage():
    api, parent = always("consult", "say"), conversation(max_uses=1, max_calls=3, prompt=None)
    middle = parent.subagent(PLAIN, budget=Budget())
    children = [child_of(each) for each in (parent, middle) * 6]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda child: run(child, api.client()), children))
    assert (api.advisor_calls, parent.usage.advisor_calls) == (3, 3)
    assert parent.usage.cost == sum(child.usage.cost for child in children)
    assert (parent.state, parent.usage.context_tokens) == (State.BUDGET_EXHAUSTED, 0)


def test_a_subagent_leaves_its_parents_request_what_that_reserved_until_it_ends():
    api, parent = always("say"), conversation(max_uses=1, max_calls=1)
    sent = send(parent)
    child = child_of(parent)
    child.receive(api.create(**(first := send(child))))
    parent.receive(api.create(**sent))
    child.add_user("More.")
    assert (declared(first), declared(send(child))["max_uses"]) == (None, 1)


def test_a_subagents_reservation_costs_its_parent_no_advice():
    api, parent = FakeAPI([Reply("consult", "say")]), conversation(max_calls=10)
    run(parent, api.client())
    sent = send(child := child_of(parent))
    parent.add_user("Meanwhile.")
    run(parent, api.client())
    child.receive(api.create(**sent))
    parent.add_user("After.")
    assert ("advisor_tool_result" in kinds(send(parent)), api.refusals) == (True, [])


def test_a_subagent_follows_its_parents_budget_when_that_is_raised():
    api, parent = always("consult", "say"), conversation(max_uses=1, max_calls=1)
    run(child := child_of(parent), api.client())
    parent.set_budget(Budget(2))
    for _ in range(3):
        child.add_user("More.")
        run(child, api.client())
    assert api.advisor_calls == 2


@pytest.mark.parametrize("own", [{}, {"budget": Budget(max_cost=5)}])
def test_a_subagent_loaded_alone_has_only_what_was_left(own):
    api, parent = always("consult", "consult", "say"), conversation(max_calls=3)
    run(parent, api.client())
    child = Conversation.from_dict(parent.subagent(PLAIN).subagent(PLAIN, **own).to_dict())
    for _ in range(3):
        child.add_user("Go.")
        run(child, api.client())
    assert api.advisor_calls == 3


def test_a_subagents_request_that_nobody_will_settle_is_unconfirmed():
    parent = conversation(max_uses=2, max_calls=5)
    send(child := child_of(parent))
    assert Conversation.from_dict(parent.to_dict()).usage.unconfirmed_calls == 2
    del child
    gc.collect()
    assert parent.usage.unconfirmed_calls == 2


def test_a_subagent_runs_where_its_parent_does_and_on_its_bill():
    billing = {"inference_geo": "us", "workspace_id": "w", "extra_headers": {"x-team": "a"}}
    sent = send(child_of(conversation(**billing, system="Mine.", tools=[tool("read")])))
    assert ({name: sent[name] for name in billing}, "system" in sent) == (billing, False)
    assert kinds(sent) == ["text"]


def test_a_lost_request_with_no_max_uses_is_taken_to_have_consulted_once():
    chat = Conversation(PLAIN, 99, advisor=Advisor(STRONG))
    chat.add_user("Go.")
    chat.next_request()
    chat.interrupt()
    assert chat.usage.unconfirmed_calls == 1


def test_a_budget_that_losses_used_up_says_so():
    chat = Conversation(PLAIN, 99, advisor=Advisor(STRONG), budget=Budget(max_total_cost=1))
    chat.add_user("Go.")
    chat.next_request()
    chat.fail()
    with pytest.raises(BudgetError, match=f"{chat.usage.unconfirmed_cost:.4f} is the most that"):
        chat.next_request()
