"""tests/snapshots holds one file per state and format. Every release must open them all."""

import json
import pickle
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from decimal import Decimal

import attrs
import pytest
from support.helpers import assistant, conversation, holds, places, request, send, step, use, user
from support.resources import SNAPSHOTS

from advisor_fsm import (
    AdvisorError,
    ConfigError,
    Conversation,
    Governor,
    SnapshotError,
    State,
    Store,
    StoreError,
    timeline,
)
from advisor_fsm.integrations.store.database import accounts
from advisor_fsm.sdk import Scope
from advisor_fsm.wire import storage
from advisor_fsm.wire.blocks import without

FOLDER = SNAPSHOTS / "format-1"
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


def still_stored(saved):
    """An older snapshot without its number, and two keys that follow from the rest."""
    flight = saved["flight"] and without(saved["flight"], "open_calls")
    return without(saved, "format", "failed") | {"flight": flight}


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
    assert (chat.state, chat.to_dict()) == (state, Including(still_stored(saved)))
    newer = stored(f"../format-2/{state.lower()}")
    assert Conversation.from_dict(newer).to_dict() == Including(still_stored(newer))
    assert holds(chat.messages, "Build a worker pool")


@pytest.mark.parametrize("state", State)
def test_a_stored_pickle_opens_whole(state):
    chats = pickle.loads((FOLDER / "conversations.pickle").read_bytes())
    assert chats[str(state)].to_dict() == Conversation.from_dict(stored(state.lower())).to_dict()


@storage.stored("count", words="text")
@attrs.frozen
class Grown:
    """It was stored with `count` and `text`. One has been renamed since, and one is new."""

    count: int
    words: str = ""
    novel: int = 1


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_new_or_renamed_field_changes_nothing_that_is_stored(is_sparse):
    form, data = storage.Format("thing", Grown, [], is_sparse), {"count": 2, "text": "A."}
    assert form.write(Grown(2, "A.", novel=7)) == {"format": 1, **data}
    with form.reading({"format": 1, **data}) as value:
        assert value == Grown(2, "A.")


def test_a_migration_runs_on_older_data_only():
    form = storage.Format("thing", Grown, [lambda data: data | {"count": data["count"] + 1}])
    with form.reading({"format": 1, "count": 2, "text": ""}) as first:
        saved = form.write(first)
    with form.reading(saved) as second:
        assert (saved["format"], first.count, second.count) == (2, 3, 3)


def with_ledger_in_a_snapshot(change):
    saved = Conversation.from_dict(stored("idle")).to_dict()
    Conversation.from_dict(saved | {"ledger": saved["ledger"] | change})


def with_ledger_in_a_scope(change):
    saved = Scope().to_dict()
    Scope.from_dict(saved | {"ledger": saved["ledger"] | change})


def with_ledger_in_a_state(change):
    state = Governor().start(asked := request(user("Go."))).state
    Governor().start(asked, state=state | {"ledger": change})


def with_ledger_in_a_store(change):
    scope = Scope.from_dict(Scope("a").to_dict(), store=(store := Store("sqlite://")))
    with store._database.transaction() as connection:
        connection.execute(accounts.update().values(ledger=json.dumps(change)))
    return scope.usage


@pytest.mark.parametrize(
    "load",
    [
        with_ledger_in_a_snapshot,
        with_ledger_in_a_scope,
        with_ledger_in_a_state,
        with_ledger_in_a_store,
    ],
)
@pytest.mark.parametrize(
    "change",
    [
        *({"advisor_calls": wrong} for wrong in (-3, "2", 1.5, True, None)),
        *({"budgeted_total": wrong} for wrong in ("-0.1", "NaN", "Infinity", 0.1, "lots")),
        {
            "advisors": {
                "a": {"input": -1, "output": 0, "cache_read": 0, "cache_write": 0, "cost": "0"}
            }
        },
        {"novel": 1},
    ],
    ids=str,
)
def test_a_corrupt_ledger_is_refused_wherever_it_is_stored(load, change):
    load({})
    with pytest.raises((SnapshotError, StoreError), match=f"corrupt.*{next(iter(change))}"):
        load(change)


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
        still_stored(saved) | {"format": 4},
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


def test_the_log_of_an_older_snapshot_gets_its_kinds():
    """It holds an interrupt, a rewind, and an advisor that was switched off and on."""
    chat = Conversation.from_dict(stored("../format-3/log"))
    kinds = [entry["kind"] for entry in chat.transcript if "kind" in entry]
    assert kinds == ["abandoned", "abandoned", "advisor_off", "advisor_on"]
    assert "no result" in timeline(chat)
    assert chat.to_dict() == stored("../format-4/log")
