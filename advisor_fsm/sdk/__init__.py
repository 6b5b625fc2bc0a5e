"""Plugging into the official `anthropic` SDK, and so into the frameworks built on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .scope import Scope

if TYPE_CHECKING:
    from .loop import arun, run
    from .middleware import AdvisorMiddleware

__all__ = ["AdvisorMiddleware", "Scope", "arun", "run"]
_NEED_THE_SDK = {"AdvisorMiddleware": ".middleware", "arun": ".loop", "run": ".loop"}


def __getattr__(name: str) -> Any:
    """Import these names on first use, so that `Scope` and `charged` work without the SDK."""
    if name not in _NEED_THE_SDK:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_NEED_THE_SDK[name], __name__), name)
