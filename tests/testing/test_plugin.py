"""The pytest plugin."""

import os
import subprocess
import sys


def test_the_plugin_loads_without_any_extra(tmp_path):
    blocked = ["anthropic", "httpx2", "hypothesis", "anyio", "sqlalchemy", "pydantic"]
    (tmp_path / "test_mine.py").write_text(
        "def test_it(fake_api, fake_api_url): assert fake_api.url"
    )
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked})); sys.exit(pytest.main())"
    )
    command = [sys.executable, "-c", program, "-p", "advisor_fsm.testing.plugin"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 0
