"""Reading the advisor that Claude Code would use."""

import json
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..wire import Advisor, models

File = str | os.PathLike[str]
_FAMILIES = ("opus", "sonnet", "fable")
_DISABLE = "CLAUDE_CODE_DISABLE_ADVISOR_TOOL"
_MANAGED_FOLDER = {
    "darwin": "/Library/Application Support/ClaudeCode",
    "win32": "C:/Program Files/ClaudeCode",
}.get(sys.platform, "/etc/claude-code")


def advisor_from_claude_code(
    executor: str,
    *,
    flag: str | None = None,
    settings: File | None = None,
    project: File = ".",
    managed: File = f"{_MANAGED_FOLDER}/managed-settings.json",
    environ: Mapping[str, str] = os.environ,
    **fields: Any,
) -> Advisor | None:
    """Find the advisor that Claude Code would use.

    Args:
        executor: The main model, as an id or a family such as "sonnet".
        flag: The value of `--advisor`, which overrides every settings file.
        settings: The user's settings file. By default it is in `CLAUDE_CONFIG_DIR` or `~/.claude`.
        project: The folder whose `.claude` has settings that override the user's.
        managed: The settings file that overrides all others.
        environ: The environment. It may disable the advisor, as may any file's `env`.
        **fields: Further arguments of `Advisor`.

    Returns:
        The advisor, or None if there is none, or it is not one for this executor. If that came by
        the flag, there is a warning.

    Raises:
        ConfigError: A file is unreadable, or the flag names a model that cannot advise at all.
    """
    user = settings or Path(environ.get("CLAUDE_CONFIG_DIR") or "~/.claude", "settings.json")
    local = [Path(project, ".claude", name) for name in ("settings.local.json", "settings.json")]
    if _is_disabled(environ):
        return None
    files = [_read_settings(Path(path).expanduser()) for path in (managed, *local, user)]
    if any(_is_disabled(each.get("env") or {}) for each in files):
        return None
    name = flag or next((each["advisorModel"] for each in files if each.get("advisorModel")), None)
    if not name or name == "off":
        return None
    if name == "haiku" or "claude" not in (model := _model_id(name)):
        raise ConfigError(f"The advisor {name!r} is not a model id or one of {_FAMILIES}.")
    main, advisor = models.lookup(_model_id(executor)), models.lookup(model)
    if flag and not models.accepts(models.lookup("claude-haiku-4-5"), advisor):
        raise ConfigError(f"{model} cannot advise any model.")
    if models.accepts(main, advisor) and ("fable" in advisor.id or "fable" not in main.id):
        return Advisor(model, **fields)
    if flag:
        warnings.warn(f"{model} cannot advise {executor}, so it stays inactive.", stacklevel=2)
    return None


def _is_disabled(environ: Mapping[str, Any]) -> bool:
    """Return whether these environment variables switch Claude Code's advisor off."""
    return str(environ.get(_DISABLE)).strip().lower() in ("1", "true")


def _model_id(name: str) -> str:
    """Turn a family such as "opus" into the id of its newest model, and drop a "[1m]" suffix."""
    name = name.removesuffix("[1m]")
    if name not in (*_FAMILIES, "haiku"):
        return name
    family = [model for model in models.MODELS if model.startswith(f"claude-{name}-")]
    return max(family, key=lambda model: [int(n) for n in model.split("-") if n.isdigit()])


def _read_settings(path: Path) -> dict[str, Any]:
    """Read and check one settings file. A missing or empty file has no settings."""
    try:
        data = json.loads(path.read_bytes() or b"{}")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the settings in {path}: {error}") from None
    kinds = {"advisorModel": str | None, "env": dict | None}
    if not isinstance(data, dict) or not all(isinstance(data.get(k), kinds[k]) for k in kinds):
        raise ConfigError(f"{path} must hold an object: advisorModel is text, and env an object.")
    return data
