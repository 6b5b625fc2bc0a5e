"""The benchmark. Name any of paths, targets, sizes, stores, frameworks, hostile and footprint."""

import gc
import json
import subprocess
import sys
import tracemalloc
from contextlib import closing
from copy import copy
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import peers
import toolrepair
from anthropic._utils import prepare_request_data
from anthropic.types.beta import BetaMessage
from attrs import evolve
from sqlalchemy import create_engine, text
from workloads import (
    ADVISOR,
    MODEL,
    SHAPES,
    calls,
    consultation,
    mock_client,
    prose,
    race,
    request_of,
    response_of,
    round_of,
)

from advisor_fsm import Budget, Conversation, Scope, Store, charged, check, repair, timeline, trim
from advisor_fsm.governor import Governor
from advisor_fsm.sdk import AdvisorMiddleware, run
from advisor_fsm.testing import FakeAPI
from advisor_fsm.testing.simulator.composer import events_of

sys.path.append(str(Path(__file__).parents[1]))
from support import postgres

SIZES = (10, 100, 1_000, 10_000)
BUDGET = Budget(max_calls=100_000)
ANSWER = json.dumps(response_of([{"type": "text", "text": "Done."}], "end_turn")).encode()


def shown(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.001 else f"{seconds * 1e3:,.1f} ms"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def table(*header):
    print()
    row(*header)
    row(*["---"] * len(header))


def step_time(request, send="next_request", as_objects=False):
    """One round of three moves. Fresh copies keep the history near its stated length."""
    base, times = Conversation.from_request(request, BUDGET), []
    for _ in range(12):
        chat = copy(base)
        for _ in range(10):
            answer, result = round_of(1, 1170)
            response, (reply,) = response_of(answer["content"]), result["content"]
            response = BetaMessage.construct(**response) if as_objects else response
            start = perf_counter()
            getattr(chat, send)()
            chat.receive(response)
            chat.add_tool_result(reply["tool_use_id"], reply["content"])
            times.append(perf_counter() - start)
    return median(times)


def whole_request(request):
    client, chat = mock_client(ANSWER), Conversation.from_request(request, BUDGET)

    def as_bytes():
        encoded = chat.next_request_bytes()
        options = {"headers": encoded.headers}
        client.post("/v1/messages", cast_to=BetaMessage, content=encoded.body, options=options)
        chat.fail()

    return race(as_bytes, lambda: client.beta.messages.create(**request))


def per_event(length):
    """Seconds per event: `feed` on dicts, `feed` on SDK objects, and the SDK's `stream()`."""
    text = {"type": "text", "text": prose(16 * length)}
    events = list(events_of(response_of([text, *calls(1)])))
    sse = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
    messages = mock_client(sse.encode(), "text/event-stream").beta.messages
    base = Conversation.from_request(request_of("small rounds", 10))
    request = base.next_request()
    objects = list(messages.create(**request, stream=True))

    def feed(stream):
        chat = copy(base)
        for event in stream:
            chat.feed(event)

    def sdk():
        with messages.stream(**request) as stream:
            stream.until_done()

    return [time / len(events) for time in race(lambda: feed(events), lambda: feed(objects), sdk)]


def against_peers(shape):
    request = request_of(shape, 1000)
    name = f"{shape}, {len(json.dumps(request)) // 1000:,} KB"
    messages = request["messages"]
    (encoding,) = race(lambda: prepare_request_data(request, location="body"))
    pairs = {
        "step": (step_time(request), encoding),
        "step, SDK objects": (step_time(request, as_objects=True), encoding),
        "request as bytes": whole_request(request),
        "check": race(
            lambda: check(request), lambda: toolrepair.validate(messages, format="anthropic")
        ),
    }
    for work, (ours, peer) in pairs.items():
        row(work, name, shown(ours), shown(peer), f"{peer / ours:.1f}x faster")


def targets():
    table("Work", "Input", "Ours", "Peer", "Ratio")
    for shape in SHAPES:
        against_peers(shape)
    short, long = (step_time(request_of("small rounds", size)) for size in (100, 10_000))
    row(
        "step",
        "10,000 messages against our own 100",
        shown(long),
        shown(short),
        f"{long / short:.1f}x",
    )
    for length in (1_000, 20_000):
        *ours, peer = per_event(length)
        for kind, time in zip(("dicts", "SDK objects"), ours, strict=True):
            row(
                f"feed, {kind}",
                f"{length:,} events",
                shown(time),
                shown(peer),
                f"{time / peer:.1%}",
            )


def paths():
    table("Whole paths: ours, the peer's, and the ratio", *SHAPES)
    for name, measure in (peers.FASTER | peers.ADDED).items():
        cells = []
        for shape in SHAPES:
            ours, peer = measure(request_of(shape, 1000))
            ratio = f"{peer / ours:.1f}x" if name in peers.FASTER else f"{ours / peer - 1:+.0%}"
            cells.append(f"{shown(ours)}, {shown(peer)}, {ratio}")
        row(name, *cells)


def consulting(chat):
    """A client-side advisor's request, and its answer."""
    chat, times = copy(chat), []
    chat.set_advisor(evolve(ADVISOR, max_uses=6, client_side=True))
    for _ in range(6):
        chat.next_request()
        chat.receive(response_of([calls(1)[0] | {"name": "advisor"}]))
        advice, start = json.loads(peers.answer()), perf_counter()
        chat.next_request()
        chat.receive(advice)
        times.append(perf_counter() - start)
    return median(times)


def once(work):
    return race(work, seconds=0)[0]


def command_time(request):
    with TemporaryDirectory() as folder:
        path = Path(folder, "request.json")
        path.write_text(json.dumps(request))
        command = [sys.executable, "-m", "advisor_fsm", "check", path]
        start = perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return perf_counter() - start


def every_interface(request):
    chat = Conversation.from_request(request)
    saved, client = chat.to_json(), mock_client(peers.answer)
    tools = dict.fromkeys(("read", "write", "search"), str)
    broken = {**request, "messages": request["messages"][2:]}
    governed = mock_client(ANSWER, middleware=[AdvisorMiddleware(budget=BUDGET)]).beta.messages
    return {
        "step": step_time(request),
        "step as bytes": step_time(request, "next_request_bytes"),
        "check": once(lambda: check(request)),
        "repair": once(lambda: repair(broken)),
        "trim": once(lambda: trim(request, max_messages=6)),
        "from_request": once(lambda: Conversation.from_request(request)),
        "to_json": once(chat.to_json),
        "from_json": once(lambda: Conversation.from_json(saved)),
        "client-side consultation": consulting(chat),
        "run, one request": once(lambda: run(copy(chat), client, tools)),
        "chat.trim": once(lambda: copy(chat).trim(max_messages=6)),
        "rewind(turns=1)": once(lambda: copy(chat).rewind(turns=1)),
        "forget": once(lambda: copy(chat).forget()),
        "timeline": once(lambda: timeline(request, "svg")),
        "create with middleware": once(lambda: governed.create(**request)),
        "simulator": once(lambda: FakeAPI().create(**request)),
        "advisor-fsm check": command_time(request),
    }


def sizes():
    for shape in [each for each in SHAPES if each in sys.argv] or SHAPES:
        table(shape, *(f"{size:,} messages" for size in SIZES))
        columns = [every_interface(request_of(shape, size)) for size in SIZES]
        for work in columns[0]:
            row(work, *(shown(column[work]) for column in columns))


def bare_transactions(url):
    """Two that each update one row, on the store's driver and in its journal mode."""
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE bare (id INTEGER PRIMARY KEY, n INTEGER)"))
        connection.execute(text("INSERT INTO bare VALUES (1, 0)"))
    update = text("UPDATE bare SET n = n + 1 WHERE id = 1")

    def both():
        for _ in range(2):
            with engine.begin() as connection:
                connection.execute(update)

    return both


def on_one_store(name, url, store):
    budget = Budget(max_calls=10**9, max_total_cost=10**9)
    scopes = [Scope(each, budget=budget, store=store) for each in ("customer", "team", "job")]
    base = Conversation.from_request(request_of("small rounds", 10))
    with charged(base, *scopes):
        base.receive(response_of([{"type": "text", "text": "Well."}], "end_turn"))
    base.add_user("Go on.")
    answer = json.loads(ANSWER)

    def request(scopes=scopes[:1], is_settled=True):
        charge = charged(chat := copy(base), *scopes)
        charge.__enter__()
        if is_settled:
            chat.receive(answer)
            charge.__exit__(None, None)

    def report(work, ours):
        with_it, without, bare = race(ours, lambda: request(()), both, seconds=2, most=1000)
        ours = with_it - without
        row(name, work, shown(ours), shown(bare), f"{ours / bare:.1f}x")

    both = bare_transactions(url)
    report("reserve and settle", request)
    report("in three scopes", lambda: request(scopes))
    for number in range(10_000):
        request(is_settled=number % 10 > 0)
    report("after 10,000 requests, 1,000 never settled", request)


def middleware_on(store, size, drops):
    """What a store adds to a turn of a conversation that it has seen from the start."""
    times = []
    for kept in (store, None):
        governor, history, turns = Governor(ADVISOR, BUDGET, store=kept), [], []
        for number in range(size // 2 + 20):
            history.append({"role": "user", "content": prose(20)})
            advice = consultation() * (number % 10 == 0)
            said = [{"type": "text", "text": prose(100)}]
            start = perf_counter()
            attempt = governor.start(
                {"model": MODEL, "max_tokens": 99, "messages": history, "betas": []},
                name=f"{size} {drops}",
            )
            attempt.receive(response_of([*advice, *said], "end_turn"))
            turns.append(perf_counter() - start)
            history.append({"role": "assistant", "content": said if drops else [*advice, *said]})
        times.append(median(turns[-20:]))
    return times[0] - times[1]


def stores():
    with TemporaryDirectory() as folder, postgres.running() as server:
        urls = {"SQLite": f"sqlite:///{folder}/store.db", "PostgreSQL": server.new_database()}
        table("Database", "Work", "Ours", "Two bare transactions", "Ratio")
        for name, url in urls.items():
            with closing(Store(url)) as store:
                on_one_store(name, url, store)
        table("Added to a request by the middleware's store", "10 messages", "100", "1,000")
        for (name, url), drops in product(urls.items(), (False, True)):
            with closing(Store(url)) as store:
                times = [middleware_on(store, size, drops) for size in SIZES[:3]]
            row(f"{name}, a host that {'drops' if drops else 'keeps'} advice", *map(shown, times))


def frameworks():
    from shells import SHELLS

    table("A turn, with the library and without", *(f"{size:,} messages" for size in SIZES[:3]))
    for name, turns in SHELLS.items():
        times = [race(*turns(size), seconds=2) for size in SIZES[:3]]
        row(name, *(f"{shown(ours)}, {shown(bare)}" for ours, bare in times))


def hostile():
    def message(role, *content):
        return {"role": role, "content": list(content)}

    def use(id):
        return {"type": "tool_use", "id": id, "name": "read", "input": {"n": prose(1)}}

    def result(id):
        return {"type": "tool_result", "tool_use_id": id, "content": prose(1)}

    def consult(n):
        return {"type": "server_tool_use", "id": f"srvtoolu_{n}", "name": "advisor", "input": {}}

    go = {"role": "user", "content": "Go."}
    histories = {
        "orphan results": lambda n: [message("user", result(f"t{i}")) for i in range(n)],
        "orphans in one message": lambda n: [message("user", *(result(f"t{i}") for i in range(n)))],
        "one id for every call": lambda n: [
            go,
            *(message("assistant", use("t")) for _ in range(n)),
        ],
        "open calls": lambda n: [
            m for i in range(n // 2) for m in (message("assistant", consult(i)), go)
        ],
        "system messages": lambda n: [
            m for _ in range(n // 2) for m in ({"role": "system", "content": "Hi."}, go)
        ],
        "blank messages": lambda n: [
            go,
            *({"role": "assistant", "content": " "} for _ in range(n)),
            go,
        ],
        "empty blocks in one reply": lambda n: [
            go,
            message("assistant", *[{"type": "text", "text": ""}] * n),
            go,
        ],
        "a prompt in many messages": lambda n: [*[go] * n, *round_of(1, 9), *round_of(1, 9)],
    }
    works = {
        "repair": repair,
        "repair, then trim": lambda request: trim(repair(request).request, max_messages=5),
        "timeline": timeline,
    }

    def clocked(work, messages):
        """Without the garbage collector, whose rare full passes would hide the growth."""
        request = request_of("small rounds", 0) | {"messages": messages}
        gc.collect()
        gc.disable()
        start = perf_counter()
        work(request)
        seconds = perf_counter() - start
        gc.enable()
        return seconds

    table("At 90,000, and the growth from 9,000", *works)
    for name, build in histories.items():
        times = [[clocked(work, build(n)) for n in (9_000, 90_000)] for work in works.values()]
        row(name, *(f"{shown(long)}, {long / short:.0f}x" for short, long in times))


def retained(build):
    gc.collect()
    tracemalloc.start()
    kept = build()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del kept
    return size


def footprint():
    def empty():
        return Conversation(MODEL, 4096, advisor=ADVISOR, budget=BUDGET)

    def long(result_size):
        chat = empty()
        chat.add_user("Go.")
        for _ in range(2500):
            answer, result = round_of(1, result_size)
            chat.next_request()
            chat.receive(response_of(answer["content"]))
            chat.add_tool_result(
                result["content"][0]["tool_use_id"], result["content"][0]["content"]
            )
        return chat

    def churn():
        for _ in range(100_000):
            empty().add_user("Go.")

    clock = (
        "import time; t = time.perf_counter(); import advisor_fsm; print(time.perf_counter() - t)"
    )
    imports = [float(subprocess.check_output([sys.executable, "-c", clock])) for _ in range(7)]
    long(1)
    table("Footprint", "Measured")
    row("import advisor_fsm", shown(median(imports)))
    row(
        "an empty conversation",
        f"{retained(lambda: [empty() for _ in range(1000)]) // 1000:,} bytes",
    )
    for size in (10, 1170):
        plain = retained(lambda size=size: [round_of(1, size) for _ in range(2500)])
        ratio = retained(lambda size=size: long(size)) / plain
        row(f"5,000 messages, results of {size:,} characters", f"{ratio:.2f}x the plain messages")
    row("left by 100,000 conversations", f"{retained(churn):,} bytes")


if __name__ == "__main__":
    for part in (paths, targets, sizes, stores, frameworks, hostile, footprint):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
