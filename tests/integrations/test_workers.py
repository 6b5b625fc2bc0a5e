"""Eight processes spend one budget, while some are killed and the database goes down."""

import asyncio
import os
import signal
import sqlite3
import threading
import time
from contextlib import closing
from decimal import Decimal

import anthropic
import httpx2
from support.helpers import BINDING, STRONG, list_price, user
from support.loopback import processes, serving

from advisor_fsm import Advisor, Budget, BudgetError, Conversation, Scope, Store, charged
from advisor_fsm.sdk import AdvisorMiddleware, arun, run
from advisor_fsm.testing import FakeAPI, Reply
from advisor_fsm.testing.simulator.view import count_advice, every_block

BUDGET = Budget(max_calls=60, max_total_cost=14)
ADVISOR = Advisor(STRONG, max_uses=2, max_tokens=2048)
KILLS, OUTAGE = {6, 11, 16, 21, 26, 70, 80}, 32
"""The requests, by number, during which their worker is killed, and the database goes down."""


def work(number, url, base_url):
    """Send requests, in one of five ways, until the money is gone."""
    store = Store(url, timeout=2)
    customer, job = Scope("customer", budget=BUDGET, store=store), Scope(f"{number}", store=store)
    options = {"base_url": base_url, "api_key": "simulated", "max_retries": 0}
    options["default_headers"] = {"worker": str(os.getpid())}
    middleware = [AdvisorMiddleware(ADVISOR, store=store)]
    client, prompt = anthropic.Anthropic(**options), "Review this. " * 4000
    asked = {"model": BINDING, "max_tokens": 256, "messages": [user(prompt)]}

    def chat():
        chat = Conversation(BINDING, 256, advisor=ADVISOR)
        chat.add_user(prompt)
        return chat

    def by_hand():
        with charged(own := chat()) as request:
            own.receive(client.beta.messages.create(**request))

    async def streamed():
        async with anthropic.AsyncAnthropic(**options, middleware=middleware) as governed:
            async for _ in await governed.beta.messages.create(**asked, stream=True):
                pass

    async def in_a_loop():
        async with anthropic.AsyncAnthropic(**options) as plain:
            await arun(chat(), plain)

    send = [
        lambda: client.with_options(middleware=middleware).beta.messages.create(**asked),
        lambda: run(chat(), client, stream=True),
        by_hand,
        lambda: asyncio.run(streamed()),
        lambda: asyncio.run(in_a_loop()),
    ][number % 5]
    # Each takes the scopes in its own order.
    outer, inner = (customer, job)[:: (-1) ** number]
    while True:
        try:
            with outer, inner:
                send()
        except BudgetError as error:
            if "max_total_cost" in str(error):
                return store.close()
            time.sleep(0.05)


def take_down(url, request):
    """Returns what brings it back. SQLite has no server, so its file is locked for too long."""
    if url.startswith("sqlite"):
        holder = sqlite3.connect(url.removeprefix("sqlite:///"), 30, check_same_thread=False)
        holder.execute("BEGIN IMMEDIATE")
        return threading.Timer(3, holder.close)
    server = request.getfixturevalue("server")
    server.crash()
    return threading.Timer(1, server.start)


def test_eight_workers_hold_one_budget(url, request):
    api = FakeAPI(lambda _: Reply("consult", "consult", "consult", "say"))
    workers, undelivered, recoveries, lock = [], [], [], threading.Lock()

    def add_worker():
        worker = processes.Process(target=work, args=(len(workers), url, base_url), daemon=True)
        worker.start()
        workers.append(worker)

    def answer(asked):
        with lock:
            (response := api.transport().handle_request(asked)).read()
            sabotage(int(asked.headers["worker"]))
        return httpx2.Response(200, headers=response.headers, content=response.content)

    def sabotage(worker):
        if len(api.responses) in KILLS:
            os.kill(worker, signal.SIGKILL)
            undelivered.append(api.responses[-1])
            add_worker()
        if len(api.responses) == OUTAGE:
            recoveries.append(take_down(url, request))
            recoveries[0].start()

    with serving(answer) as base_url:
        for _ in range(8):
            add_worker()
        for worker in workers:
            worker.join(120)
    recoveries[0].join()

    assert sorted(each.exitcode for each in workers) == [-signal.SIGKILL] * len(KILLS) + [0] * 8
    assert api.refusals == []
    assert BUDGET.max_calls - 2 * 16 <= api.advisor_calls <= BUDGET.max_calls
    dearest = max(list_price([each]) for each in api.responses)
    assert list_price(api.responses) <= BUDGET.max_total_cost + dearest
    with closing(Store(url)) as store:
        usage = Scope("customer", store=store).usage
        jobs = [Scope(f"{number}", store=store).usage for number in range(len(workers))]
    lost_advice = count_advice(every_block(undelivered))
    assert usage.cost == list_price(api.responses) - list_price(undelivered)
    assert usage.advisor_calls == api.advisor_calls - lost_advice
    assert 0 < lost_advice <= usage.unconfirmed_calls
    assert list_price(undelivered) <= usage.unconfirmed_cost
    assert usage.cost + usage.unconfirmed_cost >= BUDGET.max_total_cost
    assert sum((each.cost for each in jobs), Decimal(0)) == usage.cost
    assert sum(each.unconfirmed_cost for each in jobs) == usage.unconfirmed_cost
