"""The benchmark: `python tests/benchmarks/run.py [targets] [sizes] [hostile] [footprint]`."""

import gc
import json
import subprocess
import sys
import tracemalloc
from copy import copy
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import toolrepair
from anthropic._utils import prepare_request_data
from anthropic.types.beta import BetaMessage
from workloads import (
    ADVISOR,
    MODEL,
    SHAPES,
    calls,
    mock_client,
    prose,
    race,
    request_of,
    response_of,
    round_of,
)

from advisor_fsm import Budget, Conversation, check, repair, trim
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI
from advisor_fsm.testing.events import events_of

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


def with_middleware(request):
    plain = mock_client(ANSWER).beta.messages
    governed = mock_client(ANSWER, middleware=[AdvisorMiddleware(budget=BUDGET)]).beta.messages
    return race(lambda: governed.create(**request), lambda: plain.create(**request), seconds=2)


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
    ours, peer = with_middleware(request)
    row("middleware", name, shown(ours), shown(peer), f"{ours / peer - 1:.0%} added")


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
    saved = chat.to_dict()
    broken = {**request, "messages": request["messages"][2:]}
    governed = mock_client(ANSWER, middleware=[AdvisorMiddleware(budget=BUDGET)]).beta.messages
    return {
        "step": step_time(request),
        "step as bytes": step_time(request, "next_request_bytes"),
        "check": once(lambda: check(request)),
        "repair": once(lambda: repair(broken)),
        "trim": once(lambda: trim(request, max_messages=6)),
        "from_request": once(lambda: Conversation.from_request(request)),
        "to_dict": once(chat.to_dict),
        "from_dict": once(lambda: Conversation.from_dict(saved)),
        "create with middleware": once(lambda: governed.create(**request)),
        "simulator": once(lambda: FakeAPI().create(**request)),
        "advisor-fsm check": command_time(request),
    }


def sizes():
    for shape in SHAPES:
        table(shape, *(f"{size:,} messages" for size in SIZES))
        columns = [every_interface(request_of(shape, size)) for size in SIZES]
        for work in columns[0]:
            row(work, *(shown(column[work]) for column in columns))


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
    }
    table("repair of", "9,000 faults", "90,000 faults", "Growth")
    for name, build in histories.items():
        times = []
        for size in (9_000, 90_000):
            request = request_of("small rounds", 0) | {"messages": build(size)}
            start = perf_counter()
            repair(request)
            times.append(perf_counter() - start)
        row(name, *map(shown, times), f"{times[1] / times[0]:.0f}x")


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
    for part in (targets, sizes, hostile, footprint):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
