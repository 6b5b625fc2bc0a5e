"""Plugging into the official `anthropic` SDK, and so into the frameworks built on it."""

from .loop import arun, run
from .memory import Scope
from .middleware import AdvisorMiddleware

__all__ = ["AdvisorMiddleware", "Scope", "arun", "run"]
