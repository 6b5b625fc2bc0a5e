import json
import os

import pytest
from hypothesis import HealthCheck, settings
from support import postgres
from support.resources import lacking, shared

from advisor_fsm import Governor, Store
from advisor_fsm.cli import main
from advisor_fsm.sdk.transport import Awaiting, Blocking

# No framework may report on the tests, or fetch anything.
os.environ |= dict.fromkeys(("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"), "false")
os.environ |= dict.fromkeys(("PYDANTIC_AI_NO_BANNER", "PYDANTIC_AI_NO_VERSION_CHECK"), "1")


_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=200, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=2000, derandomize=False, **_COMMON)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def exchanges():
    with shared("traffic/exchanges.jsonl").open("rb") as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="session")
def cases():
    return {path.stem: json.loads(path.read_bytes()) for path in shared("cases").glob("*.json")}


@pytest.fixture(params=["in memory", "in a store"])
def either_store(request, monkeypatch):
    """Each governor must behave the same if it keeps nothing in the process."""
    if request.param == "in a store":
        start = Governor.__init__

        def start_with_a_store(self, *args, **kwargs):
            start(self, *args, **kwargs)
            self._store = Store("sqlite://")

        monkeypatch.setattr(Governor, "__init__", start_with_a_store)


@pytest.fixture(scope="session")
def server():
    if not postgres.programs():
        lacking("No PostgreSQL server is installed", "ADVISOR_FSM_REQUIRE_POSTGRESQL")
    with postgres.running() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """Of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue("server").new_database()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds for which `run` or `arun` would have backed off."""
    waits = []

    async def note(_, seconds):
        waits.append(seconds)

    for waiter in (Blocking, Awaiting):
        monkeypatch.setattr(waiter, "sleep", note)
    return waits


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, **contents):
        for name, value in contents.items():
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            (tmp_path / name).write_bytes(data)
        return main(arguments), *capsys.readouterr()

    return call
