"""The store, on SQLite and on PostgreSQL. test_workers.py has it under load."""

import asyncio
import gc
import json
import os
import pickle
import signal
import socket
import sqlite3
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import anthropic
import anyio
import httpx2
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError
from support import postgres
from support.helpers import (
    PLAIN,
    STRONG,
    SYSTEM,
    assistant,
    conversation,
    declared,
    holds,
    kinds,
    list_price,
    user,
)
from support.resources import SNAPSHOTS
from support.stores import rows

from advisor_fsm import (
    Advisor,
    Budget,
    BudgetError,
    ConfigError,
    Governor,
    Scope,
    SnapshotError,
    State,
    Store,
    charged,
)
from advisor_fsm.integrations.store import database
from advisor_fsm.sdk import AdvisorMiddleware, arun, run
from advisor_fsm.testing import FakeAPI, Reply

ADVISOR = Advisor(SYSTEM, max_uses=1, max_tokens=2048)
ASKED = {"model": PLAIN, "max_tokens": 256, "messages": [user("Go.")]}


@pytest.fixture
def opened(url):
    """Makes a new `Store` on the same database, as another worker would."""
    stores = []
    yield lambda **options: stores.append(Store(url, **options)) or stores[-1]
    for store in stores:
        store.close()


def consulting(**options):
    return FakeAPI(lambda _: Reply("consult", "say"), **options)


def governed(api, store=None, budget=None, is_async=False):
    client = api.async_client if is_async else api.client
    return client(middleware=[AdvisorMiddleware(ADVISOR, budget, store=store)])


def by_middleware(api, stream=False):
    answer = governed(api).beta.messages.create(**ASKED, stream=stream)
    return list(answer) if stream else answer


async def by_async_middleware(api, stream=False):
    answer = await governed(api, is_async=True).beta.messages.create(**ASKED, stream=stream)
    return [each async for each in answer] if stream else answer


def by_hand(api):
    with charged(chat := conversation(advisor=ADVISOR)) as request:
        chat.receive(api.create(**request))
    return chat.text


async def by_async_hand(api):
    async with charged(chat := conversation(advisor=ADVISOR)) as request:
        chat.receive(api.create(**request))
    return chat.text


ASYNC_WAYS = {
    "async middleware": by_async_middleware,
    "async stream": lambda api: by_async_middleware(api, stream=True),
    "arun": lambda api: arun(conversation(advisor=ADVISOR), api.async_client()),
    "async by hand": by_async_hand,
}
WAYS = {
    "middleware": by_middleware,
    "stream": lambda api: by_middleware(api, stream=True),
    "run": lambda api: run(conversation(advisor=ADVISOR), api.client()),
    "by hand": by_hand,
    **{name: lambda api, way=way: asyncio.run(way(api)) for name, way in ASYNC_WAYS.items()},
}
every_way = pytest.mark.parametrize("send", WAYS.values(), ids=WAYS)
every_async_way = pytest.mark.parametrize("send", ASYNC_WAYS.values(), ids=ASYNC_WAYS)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@contextmanager
def on(store, name, listener):
    event.listen(store._database._engine, name, listener)
    yield
    event.remove(store._database._engine, name, listener)


def broken(*_):
    raise OperationalError("", {}, OSError("The line is down."))


@every_way
def test_workers_share_a_scope_by_its_name(opened, send):
    api = consulting()
    for _ in range(3):
        with Scope("customer", budget=Budget(max_calls=2), store=opened()):
            send(api)
    usage = Scope("customer", store=opened()).usage
    assert (api.advisor_calls, usage.advisor_calls, usage.unconfirmed_cost) == (2, 2, 0)
    assert usage.cost == list_price(api.responses)
    assert Scope("another", store=opened()).usage.cost == 0


@every_way
def test_a_request_that_one_scope_refuses_reserves_in_none(opened, send):
    api, store = consulting(), opened()
    organisation, job = Scope("organisation", store=store), Scope()
    customer = Scope("customer", budget=Budget(max_total_cost="0.01"), store=opened())
    with organisation, customer, job:
        send(api)
        with pytest.raises(BudgetError, match="max_total_cost of the scope 'customer'"):
            send(api)
    assert len(api.requests) == 1
    assert organisation.usage == customer.usage == job.usage
    assert organisation.usage.unconfirmed_cost == 0


def test_one_name_twice_is_charged_once_against_both_budgets(opened):
    api, store = consulting(), opened()
    with Scope("a", budget=Budget(1), store=store), Scope("a", budget=Budget(5), store=store) as a:
        by_hand(api)
        by_middleware(api)
    assert (a.usage.advisor_calls, a.usage.cost) == (1, list_price(api.responses))


def test_threads_share_a_store(opened):
    api, scope = consulting(), Scope("customer", budget=Budget(max_calls=9), store=opened())
    client = scope.bind(governed(api, opened()))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: client.beta.messages.create(**ASKED), range(40)))
    assert (api.advisor_calls, scope.usage.cost) == (9, list_price(api.responses))


def test_copies_of_a_saved_scope_move_into_a_store_as_one(opened):
    api = consulting()
    with Scope("customer", budget=Budget(max_calls=2)) as scope:
        by_hand(api)
    for _ in range(3):
        with Scope.from_dict(scope.to_dict(), store=opened()) as moved:
            by_hand(api)
    assert (api.advisor_calls, moved.usage.cost) == (2, list_price(api.responses))
    assert Scope.from_dict(moved.to_dict(), store=opened()).usage == moved.usage
    with pytest.raises(SnapshotError, match="store="):
        Scope.from_dict(moved.to_dict())


def test_a_pickle_keeps_the_store_but_never_a_password(opened, url):
    with Scope("customer", store=opened()) as scope:
        by_hand(consulting())
    if postgres.PASSWORD in url:
        with pytest.raises(ConfigError, match="password"):
            pickle.dumps(scope)
    else:
        assert pickle.loads(pickle.dumps(scope)).usage == scope.usage


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_store_survives_a_fork(opened):
    with Scope("customer", store=(store := opened())) as scope:
        by_hand(consulting())
        if not (child := os.fork()):
            try:
                for _ in range(20):
                    by_hand(consulting())
            finally:
                os._exit(0)
        for _ in range(20):
            by_hand(consulting())
            store.close()
    os.waitpid(child, 0)
    assert scope.usage.advisor_calls == 41


def talk(api, store, history, name=None):
    """One turn, by a new worker, on a host that drops the advisor's blocks."""
    history.append(user(f"Question {len(history)} of {name}."))
    answer = governed(api, store, Budget(max_calls=2)).beta.messages.create(
        **ASKED | {"model": SYSTEM, "messages": history},
        extra_headers={"advisor-conversation": name} if name else {},
    )
    history.append(assistant(*(each.text for each in answer.content if each.type == "text")))


@pytest.mark.parametrize("name", [None, "chat-1"])
def test_a_conversation_keeps_its_budget_and_its_advice_between_workers(opened, name):
    api, history = consulting(), []
    for _ in range(4):
        talk(api, opened(), history, name)
    assert (api.advisor_calls, api.refusals) == (2, [])
    assert kinds(api.requests[-1]).count("advisor_tool_result") == 2
    assert kinds(api.requests[-1]).count("tool_removal") == 1


def test_only_advice_is_stored_as_content(opened):
    talk(api := consulting(), store := opened(), [], "chat-1")
    stored, (_, advice, answer) = str(rows(store)), api.responses[0]["content"]
    assert advice["content"]["text"] in stored
    assert answer["text"] not in stored
    assert "Question" not in stored


def test_one_conversation_is_deleted_whole(opened):
    api, store = consulting(), opened()
    with Scope("customer", budget=Budget(), store=store) as scope:
        talk(api, store, [], "kept")
        before, history = rows(store), []
        for _ in range(3):
            talk(api, store, history, "gone")
    assert (store.delete_conversation("gone"), store.delete_conversation("gone")) == (True, False)
    assert {row[0] for row in rows(store)} == {row[0] for row in before} | {b"drops".hex()}
    assert scope.usage.advisor_calls == 3
    assert (store.delete_scope("customer"), scope.usage.cost) == (True, 0)


def test_a_conversation_that_is_deleted_in_flight_stays_deleted(opened):
    store = opened()
    api = FakeAPI(lambda _: store.delete_conversation("gone") and Reply("consult", "say"))
    talk(api, store, [], "gone")
    assert (api.advisor_calls, rows(store)) == (1, [])


def test_only_idle_conversations_expire(opened):
    api, store, active = consulting(), opened(), []
    with Scope("customer", budget=Budget(), store=store) as scope:
        for history, name in (([], None), ([], "idle"), (active, "active")):
            talk(api, store, history, name)
    with store._database.transaction() as connection:
        connection.execute(database.accounts.update().values(used=database.accounts.c.used - 7200))
    talk(api, store, active, "active")
    assert (store.expire(timedelta(hours=3)), store.expire(timedelta(hours=1))) == (0, 2)
    advice = [each["content"][1]["content"]["text"] for each in api.responses]
    assert [holds(rows(store), each) for each in advice] == [False, False, True, True]
    assert scope.usage.advisor_calls == 3


@every_way
@pytest.mark.parametrize(
    "kind", ["sqlite:///{folder}/absent/a.db", "postgresql://127.0.0.1:{port}"]
)
def test_nothing_is_sent_if_the_store_cannot_be_reached(tmp_path, kind, send):
    api, store = consulting(), Store(kind.format(folder=tmp_path, port=postgres.free_port()))
    with Scope("a", store=store), pytest.raises(BudgetError, match=r"unable to open|refused"):
        send(api)
    assert api.requests == []


def test_a_server_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = Store(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/a", timeout=0.1)
        with pytest.raises(BudgetError, match="timeout"):
            governed(consulting(), store).beta.messages.create(**ASKED)


def test_a_server_that_stalls_does_not_withhold_a_response(server):
    with closing(store := Store(server.new_database(), timeout=1)):
        with store._database.transaction() as connection:
            backend = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        api = FakeAPI(lambda _: os.kill(backend, signal.SIGSTOP) or Reply("say"))
        try:
            with Scope("a", store=store) as scope:
                assert by_hand(api)
        finally:
            os.kill(backend, signal.SIGCONT)
        assert scope.usage.cost == list_price(api.responses)


def test_deleting_under_load_never_fails(opened, caplog):
    store, api = opened(), consulting()
    client = Scope("a", store=store).bind(api.client())
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(client.beta.messages.create, **ASKED) for _ in range(100)]
        while not sent[-1].done():
            store.delete_scope("a")
    assert (len([each.result() for each in sent]), caplog.text) == (100, "")


@on_sqlite
def test_a_cancelled_stream_is_closed_upstream(opened):
    closed, transport = [], consulting().transport()

    class Body(httpx2.AsyncByteStream):
        async def __aiter__(self):
            yield b": ping\n\n"

        async def aclose(self):
            closed.append(True)

    transport.handler = lambda _: httpx2.Response(200, stream=Body())
    client = anthropic.AsyncAnthropic(
        api_key="a", http_client=httpx2.AsyncClient(transport=transport)
    )

    async def main():
        with anyio.CancelScope() as cancel_scope:
            async with await scope.bind(client).beta.messages.create(**ASKED, stream=True):
                cancel_scope.cancel()
                await anyio.sleep(1)
        assert closed

    scope = Scope("a", store=opened())
    asyncio.run(main())
    assert not [row for row in rows(opened()) if len(row) == 2]  # No claim is left open.


def test_a_request_whose_reservation_is_not_committed_is_still_due(opened):
    store, chat, in_memory = opened(), conversation(advisor=ADVISOR), Scope(budget=Budget(1))
    scope = Scope("customer", store=store)
    assert scope.usage.cost == 0
    with on(store, "commit", broken), pytest.raises(BudgetError, match="line is down"):
        charged(chat, scope, in_memory).__enter__()
    assert (chat.state, chat.usage.unconfirmed_calls) == (State.READY, 0)
    with charged(chat, scope, in_memory) as request:
        chat.receive(consulting().create(**request))
    assert scope.usage == in_memory.usage == chat.usage
    assert chat.usage.advisor_calls == 1


@every_way
def test_a_response_outlives_the_store_and_is_charged_later(opened, send, caplog):
    store, outage = opened(), []
    api = FakeAPI(lambda _: outage.append(True) or Reply("consult", "say"))
    with on(store, "commit", lambda _: outage and broken()), Scope("a", store=store) as scope:
        assert send(api)
    assert "unconfirmed until it is back" in caplog.text
    elsewhere = Scope("a", store=opened())
    assert (elsewhere.usage.unconfirmed_calls, elsewhere.usage.cost) == (1, 0)
    assert (scope.usage.unconfirmed_calls, elsewhere.usage.cost) == (0, list_price(api.responses))


def test_a_commit_that_was_never_confirmed_is_not_counted_twice(opened):
    store, answered = opened(), []

    def commit_and_break(connection):
        if answered:
            connection.connection.commit()
            broken()

    api = FakeAPI(lambda _: answered.append(True) or Reply("consult", "say"))
    with on(store, "commit", commit_and_break), Scope("a", store=store) as scope:
        by_middleware(api)
    assert store._database._backlog
    assert (scope.usage.cost, scope.usage.unconfirmed_cost) == (list_price(api.responses), 0)


def test_a_silent_worker_keeps_its_reservation_and_may_still_settle_it(opened):
    api, chat = consulting(), conversation(advisor=ADVISOR)
    scope = Scope("a", budget=Budget(max_calls=1), store=opened())
    with charged(chat, Scope("a", store=opened())) as request:
        assert scope.usage.unconfirmed_calls == 1
        with scope:
            by_hand(api)
        assert declared(api.requests[0]) is None
        chat.receive(api.create(**request))
    usage = scope.usage
    assert (usage.advisor_calls, usage.unconfirmed_calls, usage.unconfirmed_cost) == (1, 0, 0)
    assert usage.cost == usage.estimated_cost == list_price(api.responses)


@on_sqlite
def test_a_stream_that_is_collected_inside_a_transaction_is_settled_afterwards(opened, caplog):
    store = opened(timeout=5)
    with Scope("a", store=store) as scope:
        stream = governed(consulting()).beta.messages.create(**ASKED, stream=True)
    next(stream)
    stream.cycle = stream
    with store._database.transaction():
        del stream
        gc.collect()
    assert "failed" not in caplog.text
    assert (scope.usage.unconfirmed_calls, scope.usage.cost > 0) == (0, True)


@on_sqlite
@every_async_way
def test_async_code_uses_the_store_from_other_threads_only(opened, send):
    store, threads = opened(), []
    with on(store, "begin", lambda _: threads.append(threading.current_thread())):  # noqa: SIM117
        with Scope("a", store=store):
            asyncio.run(send(consulting()))
    assert len(threads) == 3  # To create the tables, to reserve and to settle.
    assert threading.current_thread() not in threads


@on_sqlite
def test_an_async_conversations_listener_stays_on_the_event_loop(opened):
    threads = set()
    chat = conversation(advisor=ADVISOR, listener=lambda _: threads.add(threading.current_thread()))
    with Scope("a", store=opened()):
        asyncio.run(arun(chat, consulting().async_client()))
    assert threads == {threading.current_thread()}


@on_sqlite
@every_async_way
@pytest.mark.parametrize("canceller", ["asyncio", "anyio"])
def test_a_task_that_is_cancelled_while_it_reserves_spends_nothing(opened, send, canceller):
    api, store = consulting(), opened()
    scope, is_reserving, may_go_on = Scope("a", store=store), threading.Event(), threading.Event()
    assert scope.usage.cost == 0

    async def main():
        cancel_scope = anyio.CancelScope()

        async def request():
            with scope, cancel_scope:
                await send(api)

        task = asyncio.create_task(request())
        await asyncio.to_thread(is_reserving.wait)
        (task if canceller == "asyncio" else cancel_scope).cancel()
        await asyncio.sleep(0.01)
        may_go_on.set()
        with suppress(asyncio.CancelledError):
            await task

    with on(store, "commit", lambda _: (is_reserving.set(), may_go_on.wait())):
        asyncio.run(main())
    assert (api.requests, Scope("a", store=opened()).usage.unconfirmed_cost) == ([], 0)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres",
        "postgres://tester:hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://tester@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://hunter2:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester:a@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester:a?b@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://tester:hunter2/postgres",
        "postgresql://tester:a@hunter2?b@127.0.0.1/postgres",
        "postgresql://tester@127.0.0.1/postgres?port=hunter2",
        "postgresql//tester:hunter2@127.0.0.1/postgres",
        "host=127.0.0.1 password=hunter2",
        "mysql://tester:hunter2@127.0.0.1/a",
        "sqlite://tester:hunter2@/a.db",
    ],
)
def test_no_error_or_log_shows_the_password(server, url, caplog):
    caplog.set_level("DEBUG", "advisor_fsm")
    shown = []

    def use():
        store = Store(url.format(port=server.port, closed=postgres.free_port()))
        shown.append(repr(store))
        return Scope("a", store=store).usage

    with pytest.raises((BudgetError, ConfigError)) as caught:
        use()
    assert "hunter2" not in str([shown, caplog.text, traceback.format_exception(caught.value)])


def test_a_newer_or_corrupt_store_is_refused(opened):
    with Scope("a", store=(store := opened())):
        by_hand(consulting())
        with store._database.transaction() as connection:
            connection.execute(database.accounts.update().values(ledger='{"advisor_calls": []}'))
            connection.execute(database.versions.update().values(version=2))
        with pytest.raises(BudgetError, match="ledger is corrupt"):
            by_hand(consulting())
    with pytest.raises(BudgetError, match=r"version 2\. Upgrade"):
        _ = Scope("a", store=opened()).usage


def test_a_migration_runs_once(opened, monkeypatch):
    assert Scope("a", store=opened()).usage.cost == 0
    monkeypatch.setattr(database, "MIGRATIONS", [(migrated := []).append])
    assert [Scope("a", store=opened()).usage.cost for _ in range(2)] == [0, 0]
    assert len(migrated) == 1


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: Scope(store=Store("sqlite://")), "needs a name"),
        (lambda: Scope("a\0", store=Store("sqlite://")), "printable"),
        (lambda: Scope("a", store="sqlite://"), r"Store\(url\)"),
        (lambda: AdvisorMiddleware(store="sqlite://"), r"Store\(url\)"),
        (lambda: Store(None), "URL is like"),
        (lambda: Store("budgets.db"), "URL is like"),
        (lambda: Store("sqlite://", timeout=0), "timeout"),
        (lambda: Store("sqlite://").expire(30), "timedelta"),
        (lambda: Store("sqlite://").delete_conversation(7), "name"),
        (
            lambda: charged(conversation(), *(Scope(n, store=Store("sqlite://")) for n in "ab")),
            "two stores",
        ),
    ],
)
def test_a_wrong_argument_is_named(use, cause):
    with pytest.raises(ConfigError, match=cause):
        use()


def test_a_store_of_version_1_opens_whole(tmp_path):
    """tests/snapshots/store-1 has a database, with the next request of each conversation in it."""
    folder = SNAPSHOTS / "store-1"
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.executescript((folder / "store.sql").read_text("utf-8"))
    with closing(Store(f"sqlite:///{tmp_path / 'store.db'}")) as store:
        usage = Scope("customer", store=store).usage
        assert (usage.advisor_calls, usage.unconfirmed_calls) == (4, 2)
        governor = Governor(Advisor(STRONG, max_uses=1), Budget(max_calls=2), store=store)
        for case in json.loads((folder / "requests.json").read_bytes()):
            assert governor.start(case["asked"], name=case["name"]).request == case["sent"]
