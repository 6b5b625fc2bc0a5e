"""Cutting a history down without separating a call from its result."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from operator import ge
from typing import Any

from .. import prompts
from ..errors import InvalidInput
from ..wire import Block, Message, blocks
from . import attachments, search
from .edits import Messages, answered_in, removal_of

Counter = Callable[[Message], int]
_as_json = json.JSONEncoder(default=str).encode


def rough_tokens(message: Message) -> int:
    """Estimate a message's tokens, at three bytes of JSON each, which is high for prose.

    Images and PDFs count by their pixels and pages, and not by their bytes.
    """
    return rough_size([message])


def rough_size(parts: Sequence[Any]) -> int:
    """Estimate the tokens of several messages or other parts of a request, as `rough_tokens`."""
    size, tokens = len(_as_json(parts)) - len("[]"), 0
    for content in (blocks.field(part, "content") for part in parts):
        for block in attachments.attachments_in(content) if isinstance(content, list) else ():
            if (data := attachments.data_of(block)) or block["type"] == "image":
                size, tokens = size - len(data or ""), tokens + attachments.tokens_of(block)
    return size // 3 + tokens


def context_size(messages: Messages) -> int:
    """Estimate the tokens that the model reads, which begin at the last compaction."""
    starts = (i for i in reversed(range(len(messages))) if _compactions_in(messages[i]))
    return rough_size(messages[next(starts, 0) :])


def _compactions_in(message: Message) -> list[Block]:
    return [b for b in blocks.blocks_of(message) if b["type"] == "compaction" and b.get("content")]


def cut_points(messages: Messages, first: int = 0) -> list[int]:
    """List the indexes, from `first` on, from which the rest of the history stands alone."""
    answered = answered_in(messages)
    roles = (messages[i]["role"] for i in reversed(range(first)))
    previous = next((role for role in roles if role != "system"), "")
    points, busy_until = [], max(answered[:first], default=-1)
    for i in range(first, len(messages)):
        role = messages[i]["role"]
        answers = "tool_result" in [block["type"] for block in blocks.blocks_of(messages[i])]
        if role not in (previous, "system") and not answers and i > busy_until:
            points.append(i)
        previous, busy_until = previous if role == "system" else role, max(busy_until, answered[i])
    return points


def first_kept(
    messages: Messages, max_messages: int | None, max_tokens: int | None, count: Counter
) -> tuple[int, list[Message]]:
    """Find the earliest cut point whose result fits the limits, or else the last one.

    Returns that index, and the messages that the cut leaves.
    """
    measures: list[tuple[Any, Counter]] = [(max_messages, lambda _: 1), (max_tokens, count)]
    limits = [(limit, measure) for limit, measure in measures if limit is not None]
    if not limits or any(type(limit) is not int or limit < 1 for limit, _ in limits):
        raise InvalidInput("Give max_messages or max_tokens, as a whole number of 1 or more.")
    if not callable(count):
        raise InvalidInput("count must be a function that gives the size of one message.")
    # For each limit, the size of the last 0, 1, 2... messages, for as long as they fit.
    totals = [
        list(takewhile(partial(ge, limit), accumulate(map(measure, reversed(messages)), initial=0)))
        for limit, measure in limits
    ]
    carrier = _Carrier(messages)

    def fits(point: int) -> bool:
        return all(
            total[len(messages) - point] + sum(map(measure, carrier.over(point))) <= limit
            for (limit, measure), total in zip(limits, totals, strict=True)
        )

    if points := cut_points(messages, len(messages) + 1 - min(map(len, totals))):
        start = points[min(bisect_left(points, True, key=fits), len(points) - 1)]
    else:
        start = max(cut_points(messages), default=0)
    return start, [*carrier.over(start), *messages[start:]]


def cut(messages: Messages, start: int) -> list[Message]:
    """Return the messages from `start` on, behind the earlier ones that they still depend on."""
    return [*_Carrier(messages).over(start), *messages[start:]]


def is_summary(message: Message) -> bool:
    """Whether this is the user message that stands in for the history before a cut."""
    first = blocks.blocks_of(message)[:1] if message["role"] == "user" else ()
    return any(str(block.get("text")).startswith(prompts.SUMMARY_LABEL) for block in first)


class _Carrier:
    """Finds what is carried over a cut: the summary, the turn's prompt and system messages.

    It reads the history once, so that many cut points can be tried cheaply.
    """

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._system = [i for i, each in enumerate(messages) if each["role"] == "system"]
        self._starts = search.turn_starts(messages)
        summaries = {i: messages[i] for i in self._starts if is_summary(messages[i])}
        for i in search.holding(messages, ["compaction"]):
            if found := _compactions_in(messages[i]):
                summaries[i] = {**messages[i], "content": found[-1:]}
        self._summaries = sorted(summaries.items())

    def over(self, start: int) -> list[Message]:
        """Return the messages that must go in front if the history is cut at `start`."""
        prompt = self._prompt(start)
        summary = [each for i, each in self._summaries[-1:] if i < start and i not in prompt]
        return [*summary, *prompt.values(), *self._system_messages(start)]

    def _prompt(self, start: int) -> dict[int, Message]:
        """Return the user's messages that began the turn, by index, if the cut is in one."""
        messages, found = self._messages, dict[int, Message]()
        is_inside = start < len(messages) and messages[start]["role"] == "assistant"
        for at in reversed(range(bisect_left(self._starts, start) if is_inside else 0)):
            if found and self._starts[at] + 1 not in found:
                break
            message = messages[i := self._starts[at]]
            rest = [block for block in blocks.blocks_of(message) if block["type"] != "tool_result"]
            is_whole = len(rest) == len(blocks.blocks_of(message))
            found[i] = message if is_whole else {**message, "content": rest}
        return dict(reversed(found.items()))

    def _system_messages(self, start: int) -> list[Message]:
        """Condense the system messages before a cut into at most two.

        They keep each instruction once, the last effort, and the tool changes still in force.
        """
        if not (earlier := [self._messages[i] for i in self._system if i < start]):
            return []
        later = blocks.all_blocks(self._messages[i] for i in self._system if i >= start)
        overruled = {blocks.changed_tool(block)[0] for block in later} - {None}
        kept: dict[Any, Block] = {}
        for block in blocks.all_blocks(earlier):
            if str(block.get("text")).startswith(prompts.SWITCH_LABEL):
                continue
            name, definition = blocks.changed_tool(block)
            kind = "definition" if definition else "switch"
            key = (kind, name) if name or definition else _as_json(block)
            kept.pop(("switch", name), None)
            kept.pop(key, None)
            if definition or name not in overruled:
                kept[key] = block
        lines = {b.get("text") for b in blocks.all_blocks(earlier) if b["type"] == "text"}
        content = []
        for key, block in kept.items():
            if block["type"] == "tool_removal" and (line := removal_of(key[1])[0])["text"] in lines:
                content.append(line)
            content.append(block)
        efforts = [each["output_config"] for each in earlier if "output_config" in each][-1:]
        directives = [{"role": "system", "content": [], "output_config": each} for each in efforts]
        return [*directives, *([{"role": "system", "content": content}] if content else [])]
