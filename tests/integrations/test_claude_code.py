"""Reading the advisor from Claude Code's settings."""

import json

import pytest
from support.helpers import BINDING, PLAIN, STRONG, SYSTEM

from advisor_fsm import Advisor, ConfigError, advisor_from_claude_code, advisors_for


@pytest.mark.parametrize(
    ("saved", "flag", "environ", "executor", "expected"),
    [
        ("opus", None, {}, PLAIN, STRONG),
        ("sonnet", None, {}, PLAIN, BINDING),
        ("opus", "fable", {}, PLAIN, "claude-fable-5-2"),
        (SYSTEM, None, {}, PLAIN, SYSTEM),
        (SYSTEM, None, {}, "opus", None),
        (None, None, {}, PLAIN, None),
        ("opus", "opus", {"CLAUDE_CODE_DISABLE_ADVISOR_TOOL": "1"}, PLAIN, None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_claude_codes_settings(tmp_path, saved, flag, environ, executor, expected, encoding):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"advisorModel": saved}), encoding)
    found = advisor_from_claude_code(executor, flag=flag, settings=path, environ=environ)
    assert found == (expected and Advisor(expected))


def test_claude_codes_flag_and_a_broken_file_are_errors(tmp_path):
    path = tmp_path / "settings.json"
    assert advisor_from_claude_code(PLAIN, settings=path, environ={}) is None
    with pytest.warns(UserWarning, match="inactive"):
        assert advisor_from_claude_code(STRONG, flag="sonnet", settings=path, environ={}) is None
    with pytest.raises(ConfigError, match="cannot advise any"):
        advisor_from_claude_code(PLAIN, flag="claude-haiku-4-5", settings=path, environ={})
    path.write_text("{")
    with pytest.raises(ConfigError, match="Cannot read"):
        advisor_from_claude_code(PLAIN, settings=path, environ={})


def test_claude_codes_files_override_each_other(tmp_path):
    names = [
        "user/settings.json",
        ".claude/settings.json",
        ".claude/settings.local.json",
        "managed",
    ]
    places = {"project": tmp_path, "managed": tmp_path / "managed"}
    places["environ"] = {"CLAUDE_CONFIG_DIR": str(tmp_path / "user")}
    for name, model in zip(names, advisors_for(PLAIN), strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"advisorModel": model}))
        assert advisor_from_claude_code(PLAIN, **places) == Advisor(model)
    with pytest.warns(UserWarning, match="inactive"):
        assert advisor_from_claude_code("claude-fable-5", flag="opus", **places) is None
    disabled = {"env": {"CLAUDE_CODE_DISABLE_ADVISOR_TOOL": "True"}}
    (tmp_path / names[0]).write_text(json.dumps(disabled))
    assert advisor_from_claude_code(PLAIN, flag="opus", **places) is None
