"""Where the tests' files are, and what happens to a test when one is absent."""

import os
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SNAPSHOTS = TESTS / "snapshots"
SCRIPTS = TESTS / "clients"
INSTALLED = TESTS.parent / ".venv-clients"
SHARED = TESTS.parents[1] / "shared"


def lacking(reason, unless_required_by):
    (pytest.fail if os.environ.get(unless_required_by) else pytest.skip)(reason)


def shared(name):
    path = SHARED / name
    if not path.exists():
        reason = f"../shared/{name} is absent; it is not part of the repository"
        lacking(reason, "ADVISOR_FSM_REQUIRE_SHARED")
    return path
