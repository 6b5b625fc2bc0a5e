"""A simulator of the API, and tools to attack an agent with it.

`attack`, `ConversationMachine` and `strategies` need Hypothesis. Nothing else here needs an extra.
"""

from typing import TYPE_CHECKING, Any

from .attacks import CounterExample, attack
from .errors import FakeAPIError
from .fake_api import FakeAPI
from .script import Reading, Reply

if TYPE_CHECKING:
    from .stateful import ConversationMachine as ConversationMachine

__all__ = ["CounterExample", "FakeAPI", "FakeAPIError", "Reading", "Reply", "attack"]


def __getattr__(name: str) -> Any:
    if name != "ConversationMachine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .stateful import ConversationMachine

    return ConversationMachine
