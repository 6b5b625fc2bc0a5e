"""Cutting a history down without separating a call from its result."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from ..errors import InvalidInput
from ..wire.blocks import Block, Message, blocks_of, field, starts_turn
from .edits import Messages, answered_in

Counter = Callable[[Message], int]
_as_json = json.JSONEncoder(default=str).encode
_LARGEST_IMAGE = 4_800
"""In tokens. The API scales an image down to at most this."""


def rough_tokens(message: Message) -> int:
    """About three bytes of JSON to a token, which errs on the high side for prose."""
    return rough_size([message])


def rough_size(parts: Sequence[Any]) -> int:
    """`rough_tokens`, for several messages or other parts of a request."""
    images = list(_images_in(parts))
    encoded = sum(len(str(field(image, "source", "data") or "")) for image in images)
    return (len(_as_json(parts)) - len("[]") - encoded) // 3 + len(images) * _LARGEST_IMAGE


def _images_in(parts: Sequence[Any]) -> Iterator[Block]:
    for part in parts:
        if isinstance(part, dict):
            if part.get("type") == "image":
                yield part
            elif isinstance(content := part.get("content"), list):
                yield from _images_in(content)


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
    points, prompts = cut_points(messages), _prompts(messages)
    best = 0
    for limit, measure in limits:
        sizes = [measure(message) for message in messages]
        cuttable = (0 if m["role"] == "system" else n for m, n in zip(messages, sizes, strict=True))
        saved, total = [0, *accumulate(cuttable)], sum(sizes)
        for point in points:
            best = max(best, point)
            prompt = prompts[point]
            if total - saved[point] + saved[prompt.stop] - saved[prompt.start] <= limit:
                break
    return best


def _prompts(messages: Messages) -> list[range]:
    """For each message, the user's messages that must stay if the history is cut just before it."""
    result, prompt = [], range(0)
    for i, message in enumerate(messages):
        result.append(prompt if message["role"] == "assistant" else range(0))
        if starts_turn(message):
            prompt = range(prompt.start if prompt.stop == i else i, i + 1)
    return result


def cut(messages: Messages, start: int) -> list[Message]:
    """The messages from `start` on, behind the prompt of their turn.

    System messages are carried over, since a lost `tool_removal` would switch its tool on again.
    """
    lead = []
    if start < len(messages):
        for i in _prompts(messages)[start]:
            rest = [block for block in blocks_of(messages[i]) if block["type"] != "tool_result"]
            whole = len(rest) == len(blocks_of(messages[i]))
            lead.append(messages[i] if whole else {**messages[i], "content": rest})
    carried = [message for message in messages[:start] if message["role"] == "system"]
    return [*lead, *carried, *messages[start:]]
