"""tests/snapshots holds one file per state and format. Every release must open them all."""

import json
import pickle
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal
from pathlib import Path

import attrs
import pytest
from helpers import assistant, conversation, holds, places, send, step, use, user

from advisor_fsm import AdvisorError, ConfigError, Conversation, SnapshotError, State
from advisor_fsm.conversation import snapshot
from advisor_fsm.sdk import Scope
from advisor_fsm.wire import formats

FOLDER = Path(__file__).parent / "snapshots" / "format-1"
RESUME = """
import json, sys
from advisor_fsm import Conversation
from advisor_fsm.sdk import run
from advisor_fsm.testing import FakeAPI

for saved in json.load(sys.stdin):
    chat, api = Conversation.from_dict(saved), FakeAPI()
    state = chat.state
    chat.queue_user("Resumed.")
    run(chat, api.client(), {"read_file": lambda: "Contents."})
    print(state, "Resumed." in json.dumps(api.requests[-1]), len(api.refusals))
"""


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


class Including:
    """Equal to the same data with more keys."""

    def __init__(self, data):
        self.data = data

    def __eq__(self, other):
        if isinstance(self.data, dict):
            return all(other[key] == Including(value) for key, value in self.data.items())
        return other == (list(map(Including, self.data)) if type(self.data) is list else self.data)


@pytest.mark.parametrize("state", State)
def test_a_stored_snapshot_opens_whole(state):
    saved = stored(state.lower())
    chat = Conversation.from_dict(saved)
    assert (chat.state, chat.to_dict() | {"format": 1}) == (state, Including(saved))
    newer = stored(f"../format-2/{state.lower()}")
    assert Conversation.from_dict(newer).to_dict() | {"format": 2} == Including(newer)
    assert holds(chat.messages, "Build a worker pool")


@pytest.mark.parametrize("state", State)
def test_a_stored_pickle_opens_whole(state):
    chats = pickle.loads((FOLDER / "conversations.pickle").read_bytes())
    assert chats[str(state)].to_dict() == Conversation.from_dict(stored(state.lower())).to_dict()


def test_a_new_field_in_a_live_class_changes_nothing_that_is_stored(monkeypatch):
    before = Conversation.from_dict(stored("idle")).to_dict()
    for name in ("Facts", "Ledger"):
        grown = attrs.make_class(
            name, {"novel": attrs.field(default=1)}, (getattr(snapshot, name),)
        )
        monkeypatch.setattr(snapshot, name, grown)
    assert Conversation.from_dict(stored("idle")).to_dict() == before


def test_a_migration_runs_on_older_data_only(monkeypatch):
    def count_one_more(data):
        return data | {"requests": data["requests"] + 1}

    first = Conversation.from_dict(stored("idle")).to_dict()
    monkeypatch.setitem(
        formats.MIGRATIONS,
        formats.Snapshot,
        [*formats.MIGRATIONS[formats.Snapshot], count_one_more],
    )
    second = Conversation.from_dict(first).to_dict()
    assert second == count_one_more(first) | {"format": first["format"] + 1}
    assert Conversation.from_dict(second).to_dict() == second


def test_a_stored_spend_is_kept():
    usage = Conversation.from_dict(stored("budget_exhausted")).usage
    assert (usage.advisor_calls, usage.advisor_cost > Decimal("0.07")) == (2, True)
    assert (usage.unconfirmed_cost, usage.estimated_advisor_only_cost) == (0, None)
    assert Scope.from_dict(stored("scope")).usage.advisor_calls == 1


def test_a_scope_of_each_format_opens_whole():
    first, second = stored("scope"), stored("../format-2/scope")
    third = stored("../format-3/scope")
    assert third == Including(second | {"format": 3})
    assert Scope.from_dict(first).to_dict() == third | {"name": None, "budget": None}
    assert Scope.from_dict(second).to_dict() == Scope.from_dict(third).to_dict() == third


def test_each_state_is_resumed_in_another_process():
    saved = [Conversation.from_dict(stored(state.lower())).to_dict() for state in State]
    command = [sys.executable, "-c", RESUME]
    done = subprocess.run(
        command, input=json.dumps(saved), text=True, capture_output=True, check=True
    )
    assert done.stdout.splitlines() == [f"{state} True 0" for state in State]


def test_credentials_are_left_out_and_taken_again():
    url = "https://user:secret@example.com/mcp?api_key=secret&region=eu"
    server = {"type": "url", "name": "a", "url": url, "authorization_token": "secret"}
    secrets = {"mcp_servers": [server], "extra_headers": {"X-Key": "secret"}}
    chat = conversation(**secrets, timeout=30.0)
    sent = send(chat)
    saved = chat.to_dict()
    assert not holds(saved, "secret")
    resumed = Conversation.from_dict(saved, **secrets)
    resumed.fail()
    assert send(resumed) == sent
    with pytest.raises(ConfigError, match="set_executor"):
        Conversation.from_dict(saved, model="claude-opus-5")


def test_an_oversized_result_can_be_saved_and_then_taken_back():
    chat = conversation()
    step(chat, use(), stop="tool_use")
    chat.add_tool_result("toolu_1", "x" * 2**25)
    assert len(Conversation.from_dict(chat.to_dict()).rewind()) == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved.clear(), "not a snapshot"),
        (lambda saved: saved.update(format=99), "Upgrade"),
        (lambda saved: saved.update(state="READY"), "cannot be in READY"),
        (lambda saved: saved.update(novel=1), "novel"),
        (lambda saved: saved["ledger"].pop("advisor_calls"), "advisor_calls"),
        (lambda saved: saved["ledger"].update(advisor_calls="2"), "advisor_calls"),
        (lambda saved: saved["messages"].extend([assistant(use()), user("Hi.")]), "no result"),
    ],
)
def test_a_corrupt_or_newer_snapshot_is_refused_with_its_cause(damage, cause):
    damage(saved := stored("idle"))
    with pytest.raises(SnapshotError, match=cause):
        Conversation.from_dict(saved)


@pytest.mark.parametrize("state", ["awaiting_advisor", "tool_use_pending"])
@pytest.mark.parametrize("wrong", [None, 7, "x", [], {}])
def test_a_wrong_value_anywhere_gives_only_the_librarys_errors(state, wrong):
    saved, refused = stored(state), 0
    for container, key in list(places(saved)):
        right, container[key] = container[key], deepcopy(wrong)
        try:
            chat = Conversation.from_dict(saved)
        except SnapshotError:
            refused += 1
        else:
            with suppress(AdvisorError):
                chat.interrupt()
                chat.add_user("More.")
                chat.next_request()
        container[key] = right
    assert refused > 50


def test_a_consultation_in_flight_opens_whole():
    saved = stored("../format-3/client_side")
    chat = Conversation.from_dict(saved)
    assert (chat.state, chat.advisor.client_side, chat.to_dict()) == (
        State.AWAITING_ADVISOR,
        True,
        saved,
    )


def test_json_text_is_the_same_snapshot_whatever_it_holds():
    chat = conversation(prompt="日本語 \u2028", metadata={"big": 2**80, "small": 1e-7})
    step(chat, "Half a character: \ud83c")
    for text in (chat.to_json(), chat.to_json().encode(), json.dumps(chat.to_dict(), indent=1)):
        assert (
            Conversation.from_json(text).to_dict()
            == Conversation.from_dict(chat.to_dict()).to_dict()
        )
    assert json.loads(chat.to_json()) == chat.to_dict()
    for wrong in ("", "{", b"\xff", None, "[]"):
        with pytest.raises(SnapshotError):
            Conversation.from_json(wrong)
