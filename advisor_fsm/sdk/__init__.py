"""Plugging into the official `anthropic` SDK, and so into the frameworks built on it."""

from .loop import arun, run
from .middleware import AdvisorMiddleware
from .scope import Scope

__all__ = ["AdvisorMiddleware", "Scope", "arun", "run"]
