"""The settings and parameters of a conversation: what is sent and what is refused."""

import inspect

import anthropic
import pytest
from support.helpers import (
    BETA,
    BINDING,
    HAIKU,
    PLAIN,
    STRONG,
    SYSTEM,
    conversation,
    declared,
    send,
    tool,
)

from advisor_fsm import Advisor, Budget, ConfigError, Conversation, CreateParams


def test_every_field_of_the_advisor_is_sent():
    cache = {"type": "ephemeral", "ttl": "1h"}
    fields = {"max_uses": 2, "max_tokens": 2048, "caching": cache, "cache_control": cache}
    fields |= {"defer_loading": False, "strict": True, "allowed_callers": ["direct"]}
    sent = send(conversation(advisor=Advisor(STRONG, **fields)))
    assert declared(sent) == {
        "type": "advisor_20260301",
        "name": "advisor",
        "model": STRONG,
        **fields,
    }


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: conversation(STRONG, advisor=Advisor(SYSTEM)), "Use one of: claude-opus-5, "),
        (lambda: conversation(HAIKU, advisor=Advisor(HAIKU)), "Use one of: claude-sonnet-4-6"),
        (lambda: conversation("claude-sonnet-4-5"), "cannot use the advisor"),
        (lambda: conversation(fallbacks=[{"model": "claude-fable-5-2"}]), "claude-fable-5-2"),
        (lambda: Advisor(STRONG, max_tokens=1023), "1024 to 128000"),
        (lambda: Advisor(STRONG, max_tokens=128_001), "1024 to 128000"),
        (lambda: Advisor(STRONG, max_uses=0), "1 or more"),
        (lambda: Advisor(STRONG, caching={"type": "forever"}), "ephemeral"),
        (lambda: Advisor(f"anthropic/{STRONG}"), f"use '{STRONG}'"),
        (lambda: conversation(platform="bedrock"), "client_side=True"),
        (lambda: conversation("claude-sonnet-4-6@20260217"), "vertex"),
        (lambda: conversation(platform="moon"), "Use one of"),
        (lambda: conversation(tools=[tool("advisor")]), "Rename"),
        (lambda: conversation(advisor=STRONG), r"Advisor\(model\)"),
        (lambda: conversation(BINDING, max_calls=2), "max_uses=1"),
        (lambda: conversation("claude-new", max_calls=2), "max_uses=1"),
        (lambda: conversation(max_calls=2, cache_control={"type": "ephemeral"}), "prompt cache"),
        (lambda: conversation(advisor=Advisor("claude-new"), max_cost=1), "no price is known"),
        (lambda: Budget(max_calls=-1), "0 or more"),
        (lambda: Budget(max_cost="much"), "dollar"),
        (lambda: conversation(betas=["message-threads-2026-08-12"]), "threads"),
        (lambda: conversation(betas=["resumption-2026-10-08"]), "resumption"),
        (lambda: conversation(tools=[{"type": "wait_20261101", "name": "wait"}]), "async tools"),
        (lambda: conversation(messages=[]), "from_request"),
    ],
)
def test_a_bad_configuration_says_what_would_work(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()


def test_a_beta_header_cannot_displace_the_advisors():
    sent = send(conversation(extra_headers={"Anthropic-Beta": "a, b", "X": "1"}))
    assert (sent["betas"], sent["extra_headers"]) == (["a", "b", BETA], {"X": "1"})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_calls", "Budget"),
        ("max_call", "Budget"),
        ("max_uses", "Advisor"),
        ("sytem", "system"),
        ("tool", "tools"),
        ("adviser", "advisor"),
        ("output_format", "run"),
        ("System", "system"),
    ],
)
def test_a_near_miss_is_refused_wherever_parameters_are_given(name, meant):
    chat, wrong = conversation(), {name: 1}
    for give in (
        lambda: Conversation(PLAIN, 9, **wrong),
        lambda: chat.next_request(**wrong),
        lambda: chat.set_executor(PLAIN, **wrong),
        lambda: chat.subagent(PLAIN, **wrong),
        lambda: Conversation.from_dict(chat.to_dict(), **wrong),
    ):
        with pytest.raises(ConfigError, match=f"Did you mean .*{meant}"):
            give()


def test_a_parameter_like_no_other_passes_through():
    assert send(conversation(carbon_offset=True))["carbon_offset"] is True


def test_the_type_of_a_request_has_the_keys_that_create_and_stream_take():
    messages = anthropic.Anthropic(api_key="none").beta.messages
    create, stream = (
        inspect.signature(each).parameters for each in (messages.create, messages.stream)
    )
    refused = {"thread", "resumption", "server_timeout_minutes"}
    assert CreateParams.__annotations__.keys() <= (create.keys() & stream.keys()) - refused
    assert "stream" not in CreateParams.__annotations__
