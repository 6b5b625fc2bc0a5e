"""Cutting a history down without separating a call from its result."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from .. import prompts
from ..errors import InvalidInput
from ..wire import blocks, media
from ..wire.blocks import Block, Message, blocks_of, field, starts_turn
from .attachments import attachments_in
from .edits import Messages, answered_in, removal_of

Counter = Callable[[Message], int]
_as_json = json.JSONEncoder(default=str).encode


def rough_tokens(message: Message) -> int:
    """Three bytes of JSON to a token, which is high for prose, and attachments by their weight."""
    return rough_size([message])


def rough_size(parts: Sequence[Any]) -> int:
    """`rough_tokens`, for several messages or other parts of a request."""
    size, tokens = len(_as_json(parts)) - len("[]"), 0
    for content in (field(part, "content") for part in parts):
        for block in attachments_in(content) if isinstance(content, list) else ():
            if (data := media.data_of(block)) or block["type"] == "image":
                size, tokens = size - len(data or ""), tokens + media.tokens_of(block)
    return size // 3 + tokens


def context_size(messages: Messages) -> int:
    """`rough_size` of what the model reads, which begins at the last compaction."""
    starts = (i for i in reversed(range(len(messages))) if _compactions_in(messages[i]))
    return rough_size(messages[next(starts, 0) :])


def _compactions_in(message: Message) -> list[Block]:
    return [b for b in blocks_of(message) if b["type"] == "compaction" and b.get("content")]


def cut_points(messages: Messages) -> list[int]:
    """The indexes from which the rest of the history stands on its own."""
    points, previous, busy_until = [], "", -1
    for i, (message, answered) in enumerate(zip(messages, answered_in(messages), strict=True)):
        role = message["role"]
        answers = any(block["type"] == "tool_result" for block in blocks_of(message))
        if role not in (previous, "system") and not answers and i > busy_until:
            points.append(i)
        previous, busy_until = previous if role == "system" else role, max(busy_until, answered)
    return points


def first_kept(
    messages: Messages, max_messages: int | None, max_tokens: int | None, count: Counter
) -> int:
    """The earliest cut point whose result fits, or else the last one."""
    measures: list[tuple[Any, Counter]] = [(max_messages, lambda _: 1), (max_tokens, count)]
    limits = [(limit, measure) for limit, measure in measures if limit is not None]
    if not limits or any(type(limit) is not int or limit < 1 for limit, _ in limits):
        raise InvalidInput("Give max_messages or max_tokens, as a whole number of 1 or more.")
    if not callable(count):
        raise InvalidInput("count must be a function that gives the size of one message.")
    points, carrier = cut_points(messages), _Carrier(messages)
    totals = [[0, *accumulate(map(measure, reversed(messages)))][::-1] for _, measure in limits]

    def fits(point: int) -> bool:
        return all(
            rest[point] <= limit and rest[point] + sum(map(measure, carrier.over(point))) <= limit
            for (limit, measure), rest in zip(limits, totals, strict=True)
        )

    return points[min(bisect_left(points, True, key=fits), len(points) - 1)] if points else 0


def cut(messages: Messages, start: int) -> list[Message]:
    """The messages from `start` on, behind what they still depend on."""
    return [*_Carrier(messages).over(start), *messages[start:]]


def is_summary(message: Message) -> bool:
    first = blocks_of(message)[:1] if message["role"] == "user" else ()
    return any(str(block.get("text")).startswith(prompts.SUMMARY_LABEL) for block in first)


class _Carrier:
    """What is carried over a cut: the summary, the turn's prompt, and what the system has said."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._system = [i for i, each in enumerate(messages) if each["role"] == "system"]
        self._summaries: list[tuple[int, Message]] = []
        for i, message in enumerate(messages):
            found = _compactions_in(message)
            if found or is_summary(message):
                self._summaries.append(
                    (i, {**message, "content": found[-1:]} if found else message)
                )

    def over(self, start: int) -> list[Message]:
        prompt = self._prompt(start)
        summary = [each for i, each in self._summaries[-1:] if i < start and i not in prompt]
        return [*summary, *prompt.values(), *self._system_messages(start)]

    def _prompt(self, start: int) -> dict[int, Message]:
        """The user's messages that began the turn, if the cut is inside one."""
        messages, found = self._messages, dict[int, Message]()
        is_inside = start < len(messages) and messages[start]["role"] == "assistant"
        for i in reversed(range(start if is_inside else 0)):
            if starts_turn(messages[i]):
                rest = [block for block in blocks_of(messages[i]) if block["type"] != "tool_result"]
                is_whole = len(rest) == len(blocks_of(messages[i]))
                found = {i: messages[i] if is_whole else {**messages[i], "content": rest}} | found
            elif found:
                break
        return found

    def _system_messages(self, start: int) -> list[Message]:
        """Each instruction once, the last effort, and the switches that are still in force."""
        earlier = [self._messages[i] for i in self._system if i < start]
        later = blocks.all_blocks(self._messages[i] for i in self._system if i >= start)
        overruled = {blocks.changed_tool(block)[0] for block in later} - {None}
        kept: dict[Any, list[Block]] = {}
        for block in blocks.all_blocks(earlier):
            name, definition = blocks.changed_tool(block)
            if str(block.get("text")).startswith(prompts.SWITCH_LABEL):
                continue
            if name:
                kept.pop(("switch", name), None)
            key = (
                ("definition", name)
                if definition
                else ("switch", name)
                if name
                else _as_json(block)
            )
            kept.pop(key, None)
            if definition or name not in overruled:
                kept[key] = [block]
        lines = {
            block.get("text") for block in blocks.all_blocks(earlier) if block["type"] == "text"
        }
        for key, (block, *_) in kept.items():
            if block["type"] == "tool_removal" and removal_of(key[1])[0]["text"] in lines:
                kept[key] = [removal_of(key[1])[0], block]
        content = [block for each in kept.values() for block in each]
        efforts = [each["output_config"] for each in earlier if "output_config" in each][-1:]
        directives = [{"role": "system", "content": [], "output_config": each} for each in efforts]
        return [*directives, *([{"role": "system", "content": content}] if content else [])]
