"""Holding back Ctrl-C, which could otherwise stop a change half-way."""

# `signal` wraps these two in conversions to enums, which take as long as a whole move.
from _signal import getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from functools import wraps
from signal import SIGINT
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uninterrupted(function: Callable[P, R]) -> Callable[P, R]:
    """Make Ctrl-C wait until the function is over. The host's own handler then runs as usual."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        handler, presses = getsignal(SIGINT), {}  # type: ignore[var-annotated]
        try:
            is_held = callable(handler) and signal(SIGINT, presses.__setitem__)
        except ValueError:  # This is not the main thread, so no handler runs in it.
            is_held = False
        try:
            return function(*args, **kwargs)
        finally:
            if is_held:
                signal(SIGINT, handler)
            if presses:
                handler(SIGINT, presses[SIGINT])

    return run
