"""The head of a request: its tools and system prompt, over which bound thinking is signed.

Every change of mind comes down to making what the model sees match what the host wants.
Where the executor takes system messages, the declared tools stay and the difference is appended.
Otherwise the head of the request is edited, and the history is made to fit it.
"""

from typing import Any

import attrs

from ..wire import blocks
from ..wire.blocks import Block, Request
from ..wire.frozen import freeze, given
from .settings import Settings


@attrs.frozen
class Head:
    settings: Settings
    tools: tuple[Block, ...]
    system: Any
    advisor: Block | None = attrs.field(init=False, eq=False, repr=False)

    @advisor.default
    def _declared_advisor(self) -> Block | None:
        return blocks.advisor_in(self.tools)

    @classmethod
    def of(cls, settings: Settings, request: Request) -> "Head":
        return cls(settings, tuple(freeze(request.get("tools", ()))), freeze(request.get("system")))

    def request(self) -> Request:
        """All of the request but its messages."""
        own = {"system": self.system, "tools": list(self.tools) or None}
        return given({**self.settings.params, **own})
