"""What the simulator is told to do, and how it reads the disputed rules."""

from collections.abc import Mapping
from random import Random
from typing import Any, Literal

import attrs

from ... import ConfigError

TEXT_PARTS = ("say", "think", "empty")
PARTS = (*TEXT_PARTS, "call", "consult", "search", "program", "compact", "fallback", "cite")


@attrs.frozen(init=False, repr=False)
class Reply:
    """One answer of the simulator.

    Args:
        *parts: Its content, such as "think", "consult:open" or "say:Hello". A part that the request
            does not allow is skipped, so any script suits any request.
        stop: A stop reason in place of the natural one.
        status: An error status in place of the response.
        break_after: The number of events after which the connection breaks.
        error_event: Whether it breaks with an `error` event.
        input: The input of its tool calls. By default one is made from the schema.

    Raises:
        ConfigError: A part is unknown.
    """

    parts: tuple[str, ...]
    stop: str | None
    status: int
    break_after: int | None
    error_event: bool
    input: Mapping[str, Any] | None = attrs.field(hash=False)

    def __init__(
        self,
        *parts: str,
        stop: str | None = None,
        status: int = 200,
        break_after: int | None = None,
        error_event: bool = False,
        input: Mapping[str, Any] | None = None,
    ) -> None:
        for part in parts:
            if part.partition(":")[0] not in PARTS:
                raise ConfigError(f"Unknown part {part!r}. Use one of: {', '.join(PARTS)}.")
        if type(status) is not int or not isinstance(break_after, int | None):
            raise ConfigError("A reply's status and break_after must be whole numbers.")
        self.__attrs_init__(parts, stop, status, break_after, error_event, input)

    def __repr__(self) -> str:
        given = attrs.asdict(self, recurse=False)
        defaults = attrs.asdict(Reply(*self.parts), recurse=False)
        options = [f"{name}={value!r}" for name, value in given.items() if value != defaults[name]]
        return f"Reply({', '.join([*map(repr, self.parts), *options])})"


@attrs.frozen
class Reading:
    """A switch for each disputed rule. The defaults refuse the most that the documents allow."""

    sticky_history: bool = True
    """Advisor blocks without the tool are a 400."""
    max_uses_per: Literal["turn", "request"] = "turn"
    zero_max_uses_refused: bool = True
    advisor_removal: Literal["honoured", "refused", "ignored"] = "honoured"
    system_while_open_refused: bool = True
    text_pause_is_prefill: bool = True
    always_binds: bool = True
    """The models that only possibly enforce bound thinking do enforce it."""
    same_tools_on_resume: bool = True
    compaction_resets: bool = True
    """A compaction undoes tool changes and starts the count of `max_uses` again."""


COMMON_PARTS = ("say", "think", "consult", "call", "consult:open")
RARE_PARTS = (
    *("consult:cut", "consult:overloaded", "search", "search:open"),
    *("program", "empty", "compact", "fallback", "cite", "consult:declined"),
)
ODD_STOPS = (
    *("pause_turn", "end_turn", "max_tokens", "refusal", "stop_sequence", "tool_use"),
    *("model_context_window_exceeded", "schema_enforcement_failed", "not_yet_invented"),
)


def random_reply(random: Random) -> Reply:
    """Draw a reply for a seeded simulator. It needs no Hypothesis, unlike `strategies.replies`."""
    if random.random() < 0.05:
        return Reply(status=random.choice((429, 529)))
    parts = random.choices(COMMON_PARTS * 3 + RARE_PARTS, k=random.randint(1, 5))
    stop = random.choice(ODD_STOPS) if random.random() < 0.2 else None
    breaks = random.random() < 0.05
    return Reply(*parts, stop=stop, break_after=random.randint(0, 12) if breaks else None)
