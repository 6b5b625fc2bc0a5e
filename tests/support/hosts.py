"""Hosts that keep a history of their own, and the simulated API that they talk to."""

from itertools import repeat

from hypothesis import strategies as st

from advisor_fsm import Advisor, Budget
from advisor_fsm.sdk import AdvisorMiddleware
from advisor_fsm.testing import FakeAPI, Reply, strategies
from advisor_fsm.testing.proofs.stateful import named
from support.helpers import PLAIN, STRONG, ask, assistant, user

ADVISOR = Advisor(STRONG, max_uses=1)
REPLIES = strategies.replies(outages=True)
HOST_MOVES = st.one_of(
    named("answer", REPLIES), named("answer", REPLIES, st.integers(0, 12)), named("add_user")
)


def guarded(api, calls=2, **options):
    return api.client(middleware=[AdvisorMiddleware(ADVISOR, Budget(calls), **options)])


def always(*parts):
    return FakeAPI(repeat(Reply(*parts)))


def turn(client, history, prompt="Go.", *, model=PLAIN, drops=False, **params):
    history = [*history, user(prompt) if isinstance(prompt, str) else prompt]
    reply = client.beta.messages.create(model=model, max_tokens=99, messages=history, **params)
    content = reply.to_dict()["content"]
    kept = [b for b in content if not drops or b["type"] in ("text", "thinking", "tool_use")]
    return [*history, assistant(*kept)]


def open_stream(client, model=PLAIN, prompt="Go."):
    return client.beta.messages.create(
        model=model, max_tokens=9, messages=[user(prompt)], stream=True
    )


def naive(api, prompts, middleware=()):
    client, history = api.client(middleware=middleware), []
    for prompt in prompts:
        history.append(user(prompt))
        answer = client.beta.messages.create(**ask(*history, max_uses=1))
        history.append({"role": "assistant", "content": answer.content})
