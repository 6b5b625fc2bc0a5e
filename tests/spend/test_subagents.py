"""Subagents draw on their parent's budget and show in its usage."""

import gc
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from decimal import Decimal

import pytest
from support.costs import CAPPED_ADVISOR
from support.helpers import HAIKU, PLAIN, conversation, declared, kinds, send, tool
from support.hosts import always

from advisor_fsm import Budget, BudgetError, Conversation, State
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI, Reply


def child_of(parent, **settings):
    child = parent.subagent(HAIKU, **settings)
    child.add_user("Go.")
    return child


@pytest.mark.usefixtures("either_store")
def test_subagents_in_threads_share_their_parents_budget_and_show_in_its_usage():
    api, parent = always("consult", "say"), conversation(max_uses=1, max_calls=3, prompt=None)
    middle = parent.subagent(PLAIN, budget=Budget())
    children = [child_of(each) for each in (parent, middle) * 6]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda child: run(child, api.client()), children))
    assert (api.advisor_calls, parent.usage.advisor_calls) == (3, 3)
    assert parent.usage.cost == sum(child.usage.cost for child in children)
    assert (parent.state, parent.usage.context_tokens) == (State.BUDGET_EXHAUSTED, 0)


@pytest.mark.usefixtures("either_store")
def test_a_subagent_leaves_its_parents_request_what_that_reserved_until_it_ends():
    api, parent = always("say"), conversation(max_uses=1, max_calls=1)
    sent = send(parent)
    child = child_of(parent)
    child.receive(api.create(**(first := send(child))))
    parent.receive(api.create(**sent))
    child.add_user("More.")
    assert (declared(first), declared(send(child))["max_uses"]) == (None, 1)


@pytest.mark.usefixtures("either_store")
def test_a_subagents_reservation_costs_its_parent_no_advice():
    api, parent = FakeAPI([Reply("consult", "say")]), conversation(max_calls=10)
    run(parent, api.client())
    sent = send(child := child_of(parent))
    parent.add_user("Meanwhile.")
    run(parent, api.client())
    child.receive(api.create(**sent))
    parent.add_user("After.")
    assert ("advisor_tool_result" in kinds(send(parent)), api.refusals) == (True, [])


@pytest.mark.usefixtures("either_store")
def test_a_subagent_follows_its_parents_budget_when_that_is_raised():
    api, parent = always("consult", "say"), conversation(max_uses=1, max_calls=1)
    run(child := child_of(parent), api.client())
    parent.set_budget(Budget(2))
    for _ in range(3):
        child.add_user("More.")
        run(child, api.client())
    assert api.advisor_calls == 2


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("own", [{}, {"budget": Budget(max_cost=5)}])
def test_a_subagent_loaded_alone_has_only_what_was_left(own):
    api, parent = always("consult", "consult", "say"), conversation(max_calls=3)
    run(parent, api.client())
    child = Conversation.from_dict(parent.subagent(PLAIN).subagent(PLAIN, **own).to_dict())
    for _ in range(3):
        child.add_user("Go.")
        run(child, api.client())
    assert api.advisor_calls == 3


@pytest.mark.usefixtures("either_store")
def test_a_subagents_request_that_nobody_will_settle_is_unconfirmed():
    parent = conversation(max_uses=2, max_calls=5)
    send(child := child_of(parent))
    assert Conversation.from_dict(parent.to_dict()).usage.unconfirmed_calls == 2
    del child
    gc.collect()
    assert parent.usage.unconfirmed_calls == 2


@pytest.mark.usefixtures("either_store")
def test_a_subagent_runs_where_its_parent_does_and_on_its_bill():
    billing = {"inference_geo": "us", "workspace_id": "w", "extra_headers": {"x-team": "a"}}
    sent = send(child_of(conversation(**billing, system="Mine.", tools=[tool("read")])))
    assert ({name: sent[name] for name in billing}, "system" in sent) == (billing, False)
    assert kinds(sent) == ["text"]


def test_subagents_and_their_copies_keep_to_the_parents_total():
    api, parent = (
        always("consult", "say"),
        conversation(advisor=CAPPED_ADVISOR, max_total_cost="0.05"),
    )
    children = [parent.subagent(PLAIN) for _ in range(2)]
    for child in children:
        child.add_user("Look.")
    request = children[0].next_request()
    for refused in (parent, children[1], copy(children[1])):
        with pytest.raises(BudgetError):
            refused.next_request()
    children[0].receive(api.create(**request))
    assert children[1].budget.max_total_cost == Decimal("0.05") - parent.usage.cost > 0
