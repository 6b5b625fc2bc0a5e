"""Whose conversation a request is, through the real SDK."""

import gc
import json
import tracemalloc
from contextlib import suppress
from itertools import chain, count
from operator import itemgetter

import anthropic
import httpx2
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from support.helpers import (
    BINDING,
    HAIKU,
    PLAIN,
    SYSTEM,
    assistant,
    declared,
    kinds,
    pair,
    response,
    result,
    text,
    tool,
    use,
    user,
)
from support.hosts import ADVISOR, always, guarded, turn

from advisor_fsm import Budget, ConfigError, Scope, trim
from advisor_fsm.governor import Governor
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI, Reply

pytestmark = pytest.mark.usefixtures("either_store")

NAMED = {"extra_headers": {"advisor-conversation": "a"}}


def advice_in(sent):
    return kinds(sent).count("advisor_tool_result")


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("model", [PLAIN, BINDING])
def test_a_crowd_that_says_the_very_same_has_a_budget_each(model, drops):
    api = always("consult", "say:Hello.")
    client, histories = guarded(api), [[]] * 30
    for _ in range(4):
        histories = [turn(client, each, "Hi", model=model, drops=drops) for each in histories]
    assert (api.advisor_calls, api.refusals) == (60, [])


@pytest.mark.parametrize("window", [2, 4])
def test_a_window_on_a_conversation_that_repeats_itself_keeps_the_count(window):
    api, history = always("consult", "say:Done."), []
    client = guarded(api, calls=5)
    for _ in range(12):
        history = turn(client, history, drops=True)[-window:]
    assert api.advisor_calls == 5


@pytest.mark.parametrize("edit", ["trims", "clock", "merges"])
@pytest.mark.parametrize("drops", [False, True])
def test_a_host_that_voids_bound_thinking_meets_no_400(edit, drops):
    api, history = always("think", "say", "consult", "think", "say"), []
    client = guarded(api)
    for number in range(6):
        system = f"It is {number if edit == 'clock' else 0}."
        history = turn(client, history, model=BINDING, drops=drops, system=system)
        history = history[-4:] if edit == "trims" else history
        if edit == "merges":
            blocks = history[-1]["content"]
            merged = "\n".join(b["text"] for b in blocks if b["type"] == "text")
            history[-1] = assistant(*(b for b in blocks if b["type"] != "text"), merged)
    assert (api.advisor_calls, api.refusals) == (2, [])


@pytest.mark.parametrize("keep", ["\n".join, "".join, itemgetter(0), itemgetter(-1)])
@pytest.mark.parametrize("work", [[], ["call"]])
def test_a_host_that_keeps_only_some_of_a_turns_text_keeps_the_count(work, keep):
    def script(request):
        is_result = kinds(request)[-1] == "tool_result"
        first, last = (f"say:Part {next(serial)}." for _ in range(2))
        return Reply(last) if is_result else Reply(first, "consult", last, *work)

    api, serial, history = FakeAPI(script), count(), []
    client, params = guarded(api), {"tools": [tool("read")]}
    for number in range(6):
        whole = turn(client, history, f"Q{number}", **params)
        if work:
            whole = turn(client, whole, user(result(whole[-1]["content"][-1]["id"])), **params)
        blocks = [block for reply in whole[len(history) + 1 :: 2] for block in reply["content"]]
        kept = keep([block["text"] for block in blocks if block["type"] == "text"])
        history += [user(f"Q{number}"), assistant(kept)]
    assert (api.advisor_calls, api.refusals) == (2, [])


@pytest.mark.parametrize("window", [2, 6])
@pytest.mark.parametrize("pinned", [1, 3])
def test_a_pinned_opening_before_a_window_keeps_the_count(pinned, window):
    consulting = (Reply("consult", f"say:A{number}") for number in count())
    api, opening, history = FakeAPI(chain([Reply("say")] * pinned, consulting)), [], []
    client = guarded(api)
    for number in range(pinned):
        opening = turn(client, opening, f"Easy {number}")
    for number in range(12):
        shown = opening + history[-window:]
        history = turn(client, shown, f"Hard {number}", drops=True)[len(opening) :]
    assert api.advisor_calls == 2


@pytest.mark.parametrize("differs", ["document", "user_id", "scope"])
def test_a_lost_request_is_charged_to_its_retry_and_not_to_a_stranger(differs):
    api = FakeAPI([Reply("consult", "say", break_after=0), *[Reply("consult", "say")] * 2])
    client, scopes = guarded(api, calls=1), {"a": Scope("a"), "b": Scope("b")}

    def consultations_for(who):
        own = {"document": "a", "user_id": "a", "scope": "a", differs: who}
        source = {"type": "text", "media_type": "text/plain", "data": own["document"]}
        prompt, before = user({"type": "document", "source": source}, "Sum up."), api.advisor_calls
        sender = scopes[own["scope"]].bind(client) if differs == "scope" else client
        with suppress(anthropic.APIConnectionError):
            turn(sender, [], prompt, metadata={"user_id": own["user_id"]})
        return api.advisor_calls - before

    assert list(map(consultations_for, "aba")) == [1, 1, 0]


def test_a_pause_of_text_alone_is_known_after_a_summary():
    api = FakeAPI([Reply("consult", "say"), Reply("say", stop="pause_turn")])
    client = guarded(api, calls=1)
    *_, paused = turn(client, turn(client, []), model=HAIKU)
    client.beta.messages.create(model=HAIKU, max_tokens=99, messages=[user("Summary."), paused])
    assert (declared(api.requests[-1]), api.refusals) == (None, [])


def test_the_advice_of_a_broken_stream_is_not_put_into_an_empty_reply():
    governor, params = Governor(ADVISOR, Budget(5)), {"model": PLAIN, "max_tokens": 9, "betas": []}
    broken = governor.start(params | {"messages": [user("Go.")]})
    for event in list(always("consult").stream(**broken.request))[:-2]:
        broken.feed(event)
    broken.fail()
    governor.start(params | {"messages": [user("Go.")]}).receive(response())
    later = governor.start(params | {"messages": [user("Go."), assistant(), user("More.")]})
    assert advice_in(later.request) == 0


def test_a_name_holds_the_budget_through_a_summary_of_everything_and_is_not_sent_on():
    api, headers = always("consult", "say"), []

    def note(request):
        headers.extend(request.headers)
        return api.transport().handler(request)

    http = httpx2.Client(transport=httpx2.MockTransport(note))
    middleware = [AdvisorMiddleware(ADVISOR, Budget(2))]
    client = anthropic.Anthropic(api_key="none", http_client=http, middleware=middleware)
    named = client.with_options(default_headers={"Advisor-Conversation": "a"})
    for number in range(4):
        turn(named, [], f"Summary {number}")
        turn(client, [], f"Summary {number}", **NAMED)
    with pytest.raises(anthropic.NotFoundError):
        named.models.list()
    assert (api.advisor_calls, [name for name in headers if "advisor" in name]) == (2, [])


def test_two_names_share_nothing_even_with_one_signed_primer():
    api = FakeAPI([Reply("think", "say"), *[Reply("consult", "say:Same.")] * 9])
    client = guarded(api, calls=2)
    primer = turn(client, [], drops=True)
    for name in "ab":
        named = {"extra_headers": {"advisor-conversation": name}, "drops": True}
        first = len(api.responses)
        turn(client, turn(client, primer, **named), **named)
        assert api.requests[-1]["messages"][3]["content"] == api.responses[first]["content"]
    assert api.advisor_calls == 4


@pytest.mark.parametrize(
    ("proof", "restored"), [("name", 1), ("signature", 1), ("call", 1), ("wording alone", 0)]
)
def test_dropped_advice_needs_proof_once_the_system_prompt_differs(proof, restored):
    parts = {"signature": ["think", "consult", "say"], "call": ["consult", "say", "call"]}
    api = FakeAPI([Reply(*parts.get(proof, ["consult", "say"]))])
    client, params = guarded(api), {"tools": [tool("read")], **(NAMED if proof == "name" else {})}
    history = turn(client, [], drops=True, system="Noon.", **params)
    prompt = user(result(history[-1]["content"][-1]["id"])) if proof == "call" else "More."
    turn(client, history, prompt, system="Night.", **params)
    assert advice_in(api.requests[-1]) == restored


@pytest.mark.parametrize("secret", ["image", "tool result", "user_id"])
def test_histories_that_differ_in_anything_but_their_words_share_no_advice(secret):
    def opening(who):
        source = {"type": "url", "url": f"https://example.com/{who if secret == 'image' else 1}"}
        shown = result(content=who if secret == "tool result" else "Same.")
        return [user({"type": "image", "source": source}), assistant(use()), user(shown)]

    api = FakeAPI([Reply("say:Fine."), Reply("consult", "say:Fine.")])
    client = guarded(api)
    params = {w: {"metadata": {"user_id": w if secret == "user_id" else "u"}} for w in ("a", "b")}
    histories = {who: turn(client, opening(who), drops=True, **params[who]) for who in "ab"}
    for who, restored in (("a", 0), ("b", 1)):
        turn(client, histories[who], **params[who])
        assert advice_in(api.requests[-1]) == restored


def test_an_id_that_came_in_two_responses_proves_nothing():
    governor, histories = Governor(ADVISOR, Budget(5)), {}
    params = {"model": PLAIN, "max_tokens": 9, "betas": [], "tools": [tool("read")]}
    for who, consultation in (("Ann", []), ("Ben", pair())):
        attempt = governor.start(params | {"messages": [user(who)]})
        attempt.receive(response(*consultation, use("call_0"), stop="tool_use"))
        histories[who] = [user(who), assistant(use("call_0")), user(result("call_0"))]
    assert advice_in(governor.start(params | {"messages": histories["Ann"]}).request) == 0


def test_a_hand_written_primer_gives_each_user_a_budget():
    api, primer = always("consult", "say"), [user("Example."), assistant(use()), user(result())]
    client = guarded(api, calls=1)
    for who in ("Ann", "Ben", "Cy"):
        turn(client, turn(client, [*primer, assistant("OK.")], who), "More.")
    assert api.advisor_calls == 3


def test_regenerating_shares_the_budget_where_the_history_proves_whose_it_is():
    api = always("consult", "say")
    client = guarded(api)
    history = turn(client, [])
    for _ in range(4):
        turn(client, history)
    assert api.advisor_calls == 2
    restarted = guarded(api)
    for _ in range(4):
        turn(restarted, history)
    assert api.advisor_calls == 3


def test_an_answer_that_the_host_wrote_itself_loses_no_count():
    api, history = always("consult", "say"), []
    client = guarded(api)
    for _ in range(5):
        history = [*turn(client, history, drops=True), user("/help"), assistant("Type a question.")]
    assert api.advisor_calls == 2


COMPACTED = [assistant({"type": "compaction", "content": "So far."}, "Done.")]
ORPHANED = [user(result()), assistant("Done.")]


@pytest.mark.parametrize("history", [COMPACTED, ORPHANED, "dropped", "trimmed"])
def test_an_unknown_history_that_is_evidently_incomplete_needs_a_name_or_a_scope(history, caplog):
    api = always("consult", "say")
    client = guarded(api, calls=3)
    if isinstance(history, str):
        known = turn(client, turn(client, [], drops=history == "dropped"), "Again.")
        turn(client, known[-2:] if history == "trimmed" else known)
        history = [user("Before the restart."), assistant("An old answer.")]
    before = api.advisor_calls
    turn(client, turn(client, history))
    assert (api.advisor_calls - before, caplog.text.count("advisor-conversation")) == (0, 1)
    turn(client, history, **NAMED)
    turn(Scope().bind(client), history)
    turn(client, [], "A new conversation.")
    assert api.advisor_calls - before == 3


def test_a_request_with_the_advisor_off_gets_none_and_disturbs_nothing():
    api = always("think", "consult", "say")
    client, off = guarded(api), {"extra_headers": {"advisor-use": "off"}}
    history = turn(client, [], model=BINDING)
    turn(client, history, "A title, please.", model=BINDING, **off)
    assert (declared(api.requests[-1]), advice_in(api.requests[-1])) == (None, 0)
    turn(client, history, model=BINDING)
    assert (api.advisor_calls, kinds(api.requests[-1]).count("thinking")) == (2, 1)
    for headers in ({"advisor-use": "never"}, {"advisor-conversation": ""}):
        with pytest.raises(ConfigError, match="header"):
            turn(client, [], extra_headers=headers)


@pytest.mark.parametrize("keep", [2, 3])
@pytest.mark.parametrize("model", [SYSTEM, PLAIN, BINDING])
def test_the_count_survives_langchains_summariser(model, keep):
    def script(request):
        is_summary = request["max_tokens"] == 77
        return Reply("say") if is_summary or next(turns) % 4 else Reply("consult", "say")

    api, turns, history = FakeAPI(script), count(), []
    options = {"client": guarded(api), "async_client": api.async_client(), "model": model}
    options["betas"] = ["advisor-tool-2026-03-01"]
    summariser = ChatAnthropic(**options, max_tokens=77)
    summaries = SummarizationMiddleware(
        summariser, trigger=("messages", 6), keep=("messages", keep)
    )
    agent = create_agent(ChatAnthropic(**options, max_tokens=99), [], middleware=[summaries])
    for number in range(24):
        history = agent.invoke({"messages": [*history, HumanMessage(f"Q{number}")]})["messages"]
    assert len(history) < 8
    assert (api.advisor_calls, api.refusals) == (2, [])


def retained_by(governor, turns, users=1, size=100):
    params, serial = {"model": PLAIN, "max_tokens": 9, "betas": []}, count()
    gc.collect()
    tracemalloc.start()
    for _ in range(users):
        history = []
        for _ in range(turns):
            history = trim([*history, user("Go.")], max_messages=5)
            number = next(serial)
            call, advice = json.loads(json.dumps(pair(number)))
            advice["content"]["text"] = f"{number} " + "x" * size
            governor.start(params | {"messages": history}).receive(
                response(call, advice, str(number))
            )
            history.append(assistant(text(str(number))))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held


@pytest.mark.parametrize("either_store", ["in memory"], indirect=True)
def test_memory_is_linear_and_within_what_the_governor_reckons():
    retained_by(Governor(ADVISOR, Budget(9999)), 2)
    governors = [Governor(ADVISOR, Budget(9999)) for _ in range(2)]
    short, long = map(retained_by, governors, (100, 400))
    assert long < 4.5 * short
    assert long < governors[1]._memory.size


@pytest.mark.parametrize("either_store", ["in memory"], indirect=True)
def test_memory_is_bounded_in_bytes():
    governor = Governor(ADVISOR, Budget(9999), memory_bytes=1_000_000)
    assert 500_000 < retained_by(governor, turns=3, users=100, size=20_000) < 1_000_000
