"""`Scope` and `charged`: one bill and one budget for many conversations."""

import asyncio
import gc
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy

import pytest
from starlette.responses import StreamingResponse
from support.costs import ASKED, CAPPED_ADVISOR
from support.helpers import (
    BINDING,
    PLAIN,
    STRONG,
    assistant,
    conversation,
    declared,
    list_price,
    response,
    user,
)
from support.hosts import always, guarded, open_stream, turn

from advisor_fsm import (
    Advisor,
    AdvisorState,
    Budget,
    BudgetError,
    ConfigError,
    Governor,
    Scope,
    State,
    charged,
)
from advisor_fsm.sdk import AdvisorMiddleware, run
from advisor_fsm.testing import FakeAPI


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.usefixtures("either_store")
def test_a_saved_scope_keeps_its_name_its_budget_and_what_is_in_flight():
    scope = Scope("job", budget=Budget(2, "1.5"))
    stream = open_stream(scope.bind(guarded(always("say"))))
    for twin in (
        Scope.from_dict(json.loads(json.dumps(scope.to_dict()))),
        pickle.loads(pickle.dumps(scope)),
    ):
        assert (twin.name, twin.budget, twin.usage.unconfirmed_calls) == ("job", scope.budget, 1)
    stream.close()


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.usefixtures("either_store")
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


@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_a_scope_switches_a_conversations_advisor_off_only_while_it_lasts(model):
    api, chat = always("think", "consult", "say"), conversation(model, max_uses=1, prompt=None)
    january, february = (Scope(budget=Budget(max_calls=1)) for _ in range(2))
    states = []
    for scope in (january, january, february, february):
        chat.add_user("Go.")
        run(chat, scope.bind(api.client()))
        states.append((api.advisor_calls, chat.advisor_state is AdvisorState.OFF, chat.state))
    assert states == [(calls, True, State.IDLE) for calls in (1, 1, 2, 2)]
    chat.add_user("Go.")
    run(chat, api.client())
    assert (api.advisor_calls, api.refusals, len(chat.consultations)) == (3, [], 3)
    assert january.usage.cost == list_price(api.responses[:2])


@pytest.mark.parametrize("middleware", [[], [AdvisorMiddleware()]])
def test_run_charges_each_scope_once(middleware):
    api, outer, inner = always("consult", "say"), Scope(), Scope()
    with outer:
        run(
            chat := conversation(advisor=CAPPED_ADVISOR),
            inner.bind(api.client(middleware=middleware)),
        )
    assert outer.usage == inner.usage == chat.usage


def test_a_request_is_never_charged_twice():
    api, chat, scope = FakeAPI(), conversation(), Scope()
    client = scope.bind(api.client())
    with charged(chat, scope) as request:
        client.messages.create(**ASKED | {"messages": [user("Another matter.")]})
        with pytest.raises(ConfigError, match="twice"):
            client.beta.messages.create(**request)
        chat.receive(api.create(**request))
    assert scope.usage.cost == list_price(api.responses)


def test_a_block_that_is_left_in_flight_has_failed():
    chat, scope = conversation(advisor=CAPPED_ADVISOR), Scope()
    with pytest.raises(ConnectionRefusedError), charged(chat, scope):
        raise ConnectionRefusedError
    assert (chat.state, scope.usage.unconfirmed_calls) == (State.READY, 0)
    with charged(chat, scope, as_bytes=True, max_tokens=7) as encoded:
        assert json.loads(encoded.body)["max_tokens"] == 7
        copy(chat).receive(response("A copy charges nobody."))
    assert (chat.state, scope.usage.unconfirmed_calls, scope.usage.cost) == (State.READY, 2, 0)


def test_one_charge_is_for_one_request():
    with (charge := charged(chat := conversation(), Scope())):
        chat.fail()
    with pytest.raises(ConfigError, match="anew"):
        charge.__enter__()


def test_a_name_keeps_its_own_ceiling_inside_a_scope():
    api, governor = always("consult", "say"), Governor(CAPPED_ADVISOR, Budget(max_calls=2))
    history = [user("Hi."), assistant("Hello."), user("Go.")]
    with Scope(budget=Budget()):
        attempts = [governor.start(ASKED | {"messages": history}, name="a") for _ in range(5)]
    for attempt in attempts:
        attempt.receive(api.create(**attempt.request))
    assert api.advisor_calls == 1
