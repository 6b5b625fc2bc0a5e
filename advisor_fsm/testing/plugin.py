"""Fixtures for pytest, which loads this by itself. Only the two clients need an extra."""

from collections.abc import Iterator
from typing import Any

import pytest

from .simulator.api import FakeAPI


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fake_api(script, **options): the arguments of FakeAPI")


@pytest.fixture
def fake_api(request: pytest.FixtureRequest) -> FakeAPI:
    """A simulator of Claude's API. Script it with `play`, or with the marker `fake_api`."""
    marker = request.node.get_closest_marker("fake_api")
    return FakeAPI(*marker.args, **marker.kwargs) if marker else FakeAPI()


@pytest.fixture
def fake_api_url(fake_api: FakeAPI, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """The URL at which `fake_api` is served. New SDK clients and child processes use it."""
    with fake_api.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "simulated")
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        yield url


@pytest.fixture
def fake_client(fake_api: FakeAPI) -> Any:
    """A real `anthropic.Anthropic` on `fake_api`."""
    return fake_api.client()


@pytest.fixture
def fake_async_client(fake_api: FakeAPI) -> Any:
    """A real `anthropic.AsyncAnthropic` on `fake_api`."""
    return fake_api.async_client()
