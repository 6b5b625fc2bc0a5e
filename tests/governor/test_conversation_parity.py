"""`Conversation` and `Governor` are one engine: one story gives the same requests and usage.

The governor's host is faithful: it keeps each response as it came. The two differ on purpose in
these ways alone, and `as_the_model_reads_it` takes each of them out:

1. Spelling. One may have a string where the other has a text block, or two neighbouring messages
   of one role where the other has one. The API reads those alike. A request to continue that
   stands beside the user's own input says nothing either.
2. Void thinking. A `Conversation` edits its history once, and leaves out the thinking that this
   voids. The governor edits each request anew, so it asks the server to choose, by `drop_block`.
   Where a model lacks that, the thinking after the edit goes each time, new thinking included.
3. A refused request. Its edits stay in a `Conversation`: an advisor that it switched off, or a
   request to continue. The governor starts again from the host's request. So a story ends at a
   refusal in the middle of a turn.
4. Estimates. Each measures a lost request in its own way, so their figures for it are only near.

Two more show only in stories that `SETUPS` and `STEPS` leave out. Each has a test below.
"""

from decimal import Decimal

import pytest
from attrs import Factory, asdict, define
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import BINDING, HAIKU, PLAIN, STRONG, SYSTEM, declared, kinds

from advisor_fsm import (
    Advisor,
    Budget,
    Conversation,
    Governor,
    Model,
    ProtocolError,
    check,
    prompts,
    repair,
)
from advisor_fsm.testing import FakeAPI, FakeAPIError, Reply, strategies
from advisor_fsm.testing.proofs.judge import Setup, picture
from advisor_fsm.testing.proofs.referee import start
from advisor_fsm.testing.proofs.stateful import setups
from advisor_fsm.wire.blocks import (
    ADVISOR_BETA,
    BINDING_BETA,
    ON_DEMAND_BETA,
    THINKING,
    all_blocks,
    runs,
    starts_turn,
)
from advisor_fsm.wire.responses import CUT_OFF, DISCARDED

IMAGES = {None: [], "many": [picture()] * 11, "large": [picture(2400, 10)]}


def as_the_model_reads_it(request, has_void_thinking):
    left_out, messages = THINKING if has_void_thinking else (), []
    for role, run in runs(each for each in request["messages"] if each["content"]):
        content = [block for block in all_blocks(run) if block["type"] not in left_out]
        messages.append(
            (role, [b for b in content if b.get("text") != prompts.CONTINUE] or content)
        )
    return {
        **{name: value for name, value in request.items() if name != "thinking"},
        "messages": messages,
        "betas": set(request.get("betas", ())) - {BINDING_BETA},
    }


def said_in(messages):
    replies = (each for each in messages if each["role"] == "assistant")
    return [block for block in all_blocks(replies) if block["type"] not in THINKING]


def with_rough_estimates(usage):
    estimates = {"estimated_cost": usage.estimated_cost, "unconfirmed_cost": usage.unconfirmed_cost}
    near = {
        name: cost and pytest.approx(cost, rel=Decimal("0.25")) for name, cost in estimates.items()
    }
    return asdict(usage) | near


@define
class Twins:
    """One conversation under both drivers, which get the same responses."""

    setup: Setup
    chat: Conversation = Factory(lambda self: start(self.setup), takes_self=True)
    governor: Governor = Factory(lambda s: Governor(s.setup.advisor, s.setup.budget), True)
    api: FakeAPI = Factory(lambda self: FakeAPI(seed=0, reading=self.setup.reading), True)
    history: list = Factory(list)
    params: dict = Factory(dict)
    cured: object = None

    def give_what_is_due(self, images):
        content = [{"type": "text", "text": f"Input {len(self.history)}."}, *IMAGES[images]]
        if calls := self.chat.pending_tool_calls:
            for call in calls:
                self.chat.add_tool_result(call.id, "Done.")
            content = [
                {"type": "tool_result", "tool_use_id": call.id, "content": "Done."}
                for call in calls
            ]
        elif self.chat.can_send:
            return
        else:
            self.chat.add_user(content)
        self.history.append({"role": "user", "content": content})

    def play(self, reply, images=None, events=None):
        """One request. With `events`, its response is a stream that breaks after so many."""
        self.give_what_is_due(images)
        asked = {"model": self.setup.model, "max_tokens": 1024, **self.setup.params, **self.params}
        attempt = self.governor.start(asked | {"messages": self.history}, self.cured, name="one")
        request = self.chat.next_request()
        may_lack_drop_block = "fallbacks" in asked or not Model.named(self.setup.model).known
        has_void_thinking = "thinking" in attempt.request or may_lack_drop_block
        has_void_thinking |= said_in(self.history) != said_in(attempt.request["messages"])
        assert as_the_model_reads_it(attempt.request, has_void_thinking) == as_the_model_reads_it(
            request, has_void_thinking
        )
        self.cured = None
        try:
            response = self.api.respond(request, reply)[1]
        except FakeAPIError as error:
            self.fail(error, attempt)
        else:
            self.deliver(response, events, attempt)
        assert attempt.conversation_usage == self.governor.usage
        assert asdict(self.governor.usage) == with_rough_estimates(self.chat.usage)
        return request

    def fail(self, error, attempt):
        is_cured = self.chat.fail(error)
        assert attempt.fail(error) == is_cured
        self.cured = attempt if is_cured else None

    def deliver(self, response, events, attempt):
        for driver in (self.chat, attempt):
            if events is None:
                driver.receive(response)
                continue
            for event in list(FakeAPI.events(Reply(), response))[:-1][:events]:
                driver.feed(event)
            driver.fail()
        if events is None and response["stop_reason"] not in DISCARDED:
            self.history.append({"role": "assistant", "content": response["content"]})
        if events is None and response["container"]:
            self.params["container"] = response["container"]["id"]


def runs_or_cuts_its_calls(reply):
    has_calls = not {"call", "program"}.isdisjoint(reply.parts)
    return not has_calls or reply.stop in (None, "tool_use", *CUT_OFF, *DISCARDED)


SETUPS = st.one_of(
    setups().filter(lambda setup: setup.budget.max_calls != 0),
    st.builds(
        Setup,
        st.sampled_from([HAIKU, PLAIN, SYSTEM, BINDING]),
        st.builds(Advisor, st.just(STRONG), st.integers(1, 2)),
        st.builds(Budget, st.integers(1, 4)),
    ),
)
STEPS = st.tuples(
    strategies.replies(outages=True).filter(runs_or_cuts_its_calls),
    st.sampled_from([None, None, None, "many", "large"]),
    st.sampled_from([None] * 9 + [0, 3, 6]),
)


@given(SETUPS, st.lists(STEPS, min_size=3, max_size=12))
def test_one_story_gives_the_same_requests_and_usage(setup, steps):
    twins = Twins(setup)
    for step in steps:
        twins.play(*step)
        if twins.cured and not starts_turn(twins.history[-1]):
            break


def twins_on(model, max_uses=1, max_calls=2):
    return Twins(Setup(model, Advisor(STRONG, max_uses), Budget(max_calls)))


def both_requests(twins):
    twins.give_what_is_due(None)
    asked = {"model": twins.setup.model, "max_tokens": 1024, "messages": twins.history}
    attempt = twins.governor.start(asked | twins.setup.params, name="one")
    return twins.chat.next_request(), attempt


def test_they_differ_on_a_call_in_a_reply_that_did_not_stop_for_it():
    """Only the host knows whether it ran the call, so the governor says that this is not known."""
    twins = twins_on(PLAIN)
    twins.play(Reply("say", "call", stop="end_turn"))
    own, attempt = both_requests(twins)
    assert kinds(own) == ["text"] * 3
    assert kinds(attempt.request) == ["text", "text", "tool_use", "tool_result", "text"]


def test_they_differ_on_an_advisor_that_was_never_affordable():
    """The governor declares and removes it, as it must in a history that it meets half-way."""
    own, attempt = both_requests(twins_on(BINDING, max_calls=0))
    assert (declared(own), kinds(own)) == (None, ["text"])
    assert declared(attempt.request)
    assert kinds(attempt.request) == ["text", "text", "tool_removal"]


def test_a_large_new_image_is_kept_and_the_same_old_ones_stay_out():
    twins = twins_on(PLAIN)
    sent = [twins.play(Reply("say"), images) for images in ("many", "many", "large", None)]
    assert sent[2]["messages"][-1]["content"][-1] == IMAGES["large"][0]
    assert sent[3]["messages"][:-2] == sent[2]["messages"]
    mended = repair(twins.history[:5]).request
    assert (mended[-1]["content"][-1], kinds(mended).count("image")) == (IMAGES["large"][0], 20)


def test_a_citation_of_an_earlier_turn_survives_an_edit_to_its_response():
    twins = twins_on(PLAIN)
    for reply in (Reply("search", "say"), Reply("cite", "empty"), Reply("say")):
        sent = twins.play(reply)
    assert sent["messages"][3]["content"][0]["citations"]


@pytest.mark.parametrize("model", [PLAIN, "claude-unknown"])
@pytest.mark.parametrize("parts", [(), ("think",), ("say",)])
def test_a_pause_with_no_server_call_goes_on_alike(model, parts):
    twins = twins_on(model)
    twins.play(Reply(*parts, stop="pause_turn"))
    assert len(twins.play(Reply("say"))["messages"]) == (3 if "say" in parts else 1)


@pytest.mark.parametrize("ending", [{"events": 3}, {}], ids=["broken", "refused"])
def test_a_resume_that_the_host_does_not_keep_costs_no_thinking(ending):
    twins = twins_on("claude-unknown", max_calls=5)
    twins.play(Reply("think", "say", "consult:open"))
    twins.play(Reply(stop="refusal"), **ending)
    assert "thinking" in kinds(both_requests(twins)[1].request)


def test_a_request_with_no_max_uses_reserves_one_call():
    _, attempt = both_requests(twins := twins_on(PLAIN, None, None))
    twins.chat.fail()
    assert attempt.conversation_usage.unconfirmed_calls == twins.chat.usage.unconfirmed_calls == 1


def test_a_response_with_no_stop_reason_counts_as_a_stream_that_broke_off():
    request, attempt = both_requests(twins := twins_on(PLAIN, max_uses=2))
    response = FakeAPI([Reply("consult", "consult:open")]).create(**request) | {"stop_reason": None}
    attempt.receive(response)
    with pytest.raises(ProtocolError, match="stop_reason") as refused:
        twins.chat.receive(response)
    twins.chat.fail(refused.value)
    assert attempt.usage == twins.chat.usage
    assert (attempt.usage.advisor_calls, attempt.usage.unconfirmed_calls) == (1, 1)


def test_a_signed_summary_gets_its_beta_by_every_way_in():
    chat = twins_on(PLAIN).chat
    for prepare in (lambda: chat.add_user("Go."), chat.compact):
        prepare()
        chat.receive(FakeAPI().create(**chat.next_request()))
    chat.add_user("More.")
    bare = dict(chat.next_request()) | {"betas": [ADVISOR_BETA]}
    assert [each.rule for each in check(bare)] == ["missing-beta"]
    for sent in (repair(bare).request, Governor().start(bare).request):
        assert sent["betas"] == [ADVISOR_BETA, ON_DEMAND_BETA]
