"""A simulator of the API, and tools to attack an agent with it.

`attack`, `ConversationMachine` and `strategies` need Hypothesis. Nothing else here needs an extra.
"""

from typing import TYPE_CHECKING, Any

from .attacks import CounterExample, attack
from .simulator.api import FakeAPI
from .simulator.script import Reading, Reply
from .simulator.view import FakeAPIError

if TYPE_CHECKING:
    from .proofs.stateful import ConversationMachine as ConversationMachine

__all__ = ["CounterExample", "FakeAPI", "FakeAPIError", "Reading", "Reply", "attack"]


def __getattr__(name: str) -> Any:
    if name != "ConversationMachine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .proofs.stateful import ConversationMachine

    return ConversationMachine
