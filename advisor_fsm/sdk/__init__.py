"""Plugging into the official `anthropic` SDK, and so into the frameworks built on it."""

from ..spend.scope import Scope
from .loop import arun, run
from .middleware import AdvisorMiddleware

__all__ = ["AdvisorMiddleware", "Scope", "arun", "run"]
