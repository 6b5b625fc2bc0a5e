"""A simulator of the API, and tools to attack an agent with it.

`attack` and the module `strategies` need Hypothesis; nothing else here needs an extra.
"""

from .attacks import CounterExample, attack
from .fake_api import FakeAPI, FakeAPIError
from .script import Reading, Reply

__all__ = ["CounterExample", "FakeAPI", "FakeAPIError", "Reading", "Reply", "attack"]
