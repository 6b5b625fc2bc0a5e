"""Quick searches of a history. Most of a long one is plain tool rounds, which edits pass over."""

from collections.abc import Container, Sequence

from ..wire.blocks import Message, reply_start, starts_turn

_PLAIN = frozenset({"text", "thinking", "tool_use", "tool_result"})
_TEXT = [{"type": "text"}]


def kinds_in(messages: Sequence[Message]) -> list[str]:
    """The type of each block, in order."""
    contents = [message.get("content") or () for message in messages]
    return [
        block["type"] for each in contents for block in (_TEXT if isinstance(each, str) else each)
    ]


def holding(
    messages: Sequence[Message], kinds: Container[str], *, inverse: bool = False
) -> list[int]:
    """The indexes of the messages with a block of these kinds, or of another. Strings have none."""
    found = [
        index
        for index, message in enumerate(messages)
        if not isinstance(content := message.get("content"), str)
        for block in content or ()
        if (block["type"] in kinds) is not inverse
    ]
    return list(dict.fromkeys(found))


def unusual(messages: Sequence[Message]) -> list[int]:
    """The indexes of the messages that hold more than text, thinking, client calls and results."""
    return holding(messages, _PLAIN, inverse=True)


def free_form(messages: Sequence[Message]) -> list[object]:
    """What may hold values of any type: the input of each call, and all blocks but plain text."""
    return [
        block["input"] if kind == "tool_use" else block
        for message in messages
        if type(content := message.get("content")) is not str
        for block in content or ()
        if (kind := block["type"]) != "text"
        and (kind != "tool_result" or type(block.get("content")) is not str)
    ]


def turn_starts(messages: Sequence[Message]) -> list[int]:
    return [
        index
        for index, message in enumerate(messages)
        if message["role"] == "user"
        and not (
            len(content := message["content"]) == 1
            and type(content) is list
            and content[0]["type"] == "tool_result"
        )
        and starts_turn(message)
    ]


def rounds_around(messages: Sequence[Message], first: int, last: int) -> slice:
    """From the reply before message `first`, up to the second reply after message `last`."""
    start, end = first, last + 1
    while start and messages[start - 1]["role"] != "assistant":
        start -= 1
    for is_reply in (True, False, True, False):
        while end < len(messages) and (messages[end]["role"] == "assistant") == is_reply:
            end += 1
    return slice(reply_start(messages, start), end)
