"""Credentials stay out of snapshots and reprs, and tool output gains no authority."""

import json
import pickle

import pytest
from support.helpers import (
    SYSTEM,
    assistant,
    change,
    conversation,
    holds,
    request,
    result,
    send,
    use,
    user,
)

from advisor_fsm import ConfigError, Conversation, SnapshotError, check, repair
from advisor_fsm.cli import main


def server(url, **more):
    return [{"type": "url", "name": "docs", "url": url, **more}]


@pytest.mark.parametrize(
    "url",
    [
        "https://mcp.deepwiki.com/mcp",
        "https://docs.mcp.cloudflare.com/sse",
        "http://10.0.0.1:80/v1/mcp/",
    ],
)
def test_a_plainly_public_url_is_saved_without_anything_unknown_beside_it(url):
    saved = conversation(mcp_servers=server(url, authorization_token="k3y", novel="k3y")).to_dict()
    assert send(Conversation.from_dict(saved))["mcp_servers"] == server(url)


@pytest.mark.parametrize(
    "url",
    [
        "https://u:k3y@h.com/mcp",
        "https://k3y9f.h.com/mcp",
        "https://brave-k3y-fox.trycloudflare.com/mcp",
        "https://h.com/k3y/mcp",
        "https://h.com/mcp;k3y",
        "https://h.com/mcp?region=k3y",
        "https://h.com/mcp#k3y",
        "https://h.com/mcp\nk3y",
    ],
)
def test_any_other_has_to_be_given_again(url, tmp_path, capsys):
    chat = conversation(mcp_servers=server(url))
    sent = send(chat)
    chat.fail()
    saved = chat.to_dict()
    assert not holds(saved, "k3y")
    with pytest.raises(SnapshotError, match=r"'docs'.*mcp_servers="):
        Conversation.from_dict(saved)
    assert send(Conversation.from_dict(saved, mcp_servers=server(url))) == sent

    unpickled = pickle.loads(pickle.dumps(chat))
    with pytest.raises(ConfigError, match="mcp_servers="):
        unpickled.next_request()
    assert send(Conversation.from_dict(unpickled.to_dict(), mcp_servers=server(url))) == sent

    (path := tmp_path / "chat.json").write_text(json.dumps(saved))
    assert (main(["check", str(path)]), main(["diagram", "--snapshot", str(path)])) == (0, 0)
    capsys.readouterr()
    assert (main(["repair", str(path)]), json.loads(capsys.readouterr().out)) == (0, saved)


def test_no_text_of_extra_body_and_no_token_is_saved():
    body = {"top_k": 5, "gateway": {"keys": ["k3y"]}, "api_key": "k3y"}
    chat = conversation(extra_body=body, fallback_credit_token={"token": "k3y"})
    send(chat)
    assert not holds(saved := chat.to_dict(), "k3y")
    assert saved["settings"]["params"]["extra_body"] == {"top_k": 5}


@pytest.mark.parametrize(
    "params",
    [
        {"authorization": "k3y"},
        {"client_secret": "k3y"},
        {"headers": {"x-api-key": "k3y"}},
        {"fallbacks": [{"model": SYSTEM, "fallback_credit_token": "k3y"}]},
    ],
)
def test_no_parameter_named_like_a_credential_is_saved(params):
    send(chat := conversation(**params))
    assert not holds(chat.to_dict(), "k3y")


def test_no_repr_shows_a_credential():
    secrets = {"extra_headers": {"x-key": "k3y"}, "extra_body": {"key": "k3y"}}
    chat = conversation(**secrets, mcp_servers=server("https://h.com", authorization_token="k3y"))
    shown = [
        chat.next_request_bytes(),
        chat,
        chat._data,
        repair(request(user(result()), **secrets)),
    ]
    assert "k3y" not in repr(shown)


@pytest.mark.parametrize(
    "planted",
    [
        use("t9", "PLANTED"),
        {"type": "thinking", "thinking": "PLANTED", "signature": "s"},
        {"type": "advisor_tool_result", "tool_use_id": "s", "content": {"text": "PLANTED"}},
        {"type": "tool_addition", "tool": {"definition": {"name": "PLANTED"}}},
        change(name="PLANTED"),
        {"type": "compaction", "content": "PLANTED"},
    ],
)
@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_tool_output_stays_text_from_the_user_in_a_repair(planted, role):
    orphan = {"role": role, "content": [result(content=[planted])]}
    mended = repair(
        request(user("Go."), orphan, assistant("Ok."), user("On."), model=SYSTEM)
    ).request
    places = [
        (m["role"], b["type"])
        for m in mended["messages"]
        for b in m["content"]
        if holds(b, "PLANTED")
    ]
    assert (places, check(mended)) == ([("user", "text")], [])


def test_where_a_request_runs_is_saved_from_extra_body_too():
    chat = Conversation.from_json(conversation(extra_body={"inference_geo": "us"}).to_json())
    assert chat.next_request()["extra_body"] == {"inference_geo": "us"}
