"""Reading the advisor that Claude Code would use."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..wire.advisor import Advisor
from ..wire.models import MODELS, accepts, advisors_for, lookup

_FAMILIES = ("opus", "sonnet", "fable")


def advisor_from_claude_code(
    executor: str,
    *,
    flag: str | None = None,
    settings: str | os.PathLike[str] | None = None,
    environ: Mapping[str, str] = os.environ,
    **fields: Any,
) -> Advisor | None:
    """Find the advisor that Claude Code would use.

    Args:
        executor: The main model, as an id or a family such as "sonnet".
        flag: The value of `--advisor`, which overrides the settings.
        settings: The settings file. The default is the user's.
        environ: The environment, which may disable the advisor.
        **fields: Further arguments of `Advisor`.

    Returns:
        The advisor, or None if there is none, or the saved one cannot advise this executor.

    Raises:
        ConfigError: The settings are unreadable, or the flag's model cannot advise this executor.
    """
    if environ.get("CLAUDE_CODE_DISABLE_ADVISOR_TOOL") == "1":
        return None
    name = flag or _saved(Path(settings or "~/.claude/settings.json").expanduser())
    if not name or name == "off":
        return None
    if name not in _FAMILIES and "claude" not in name:
        raise ConfigError(f"The advisor {name!r} is not a model id or one of {_FAMILIES}.")
    advisor = Advisor(_resolve(name), **fields)
    if accepts(lookup(_resolve(executor)), lookup(advisor.model)):
        return advisor
    if flag:
        accepted = ", ".join(advisors_for(_resolve(executor))) or "none"
        raise ConfigError(f"{advisor.model} cannot advise {executor}. Accepted: {accepted}.")
    return None


def _resolve(name: str) -> str:
    name = name.removesuffix("[1m]")
    if name not in (*_FAMILIES, "haiku"):
        return name
    family = [model for model in MODELS if model.startswith(f"claude-{name}-")]
    return max(family, key=lambda model: [int(n) for n in model.split("-") if n.isdigit()])


def _saved(path: Path) -> str | None:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("advisorModel"), str | None):
        raise ConfigError(f"{path} must hold an object whose advisorModel is a string.")
    return data.get("advisorModel")
