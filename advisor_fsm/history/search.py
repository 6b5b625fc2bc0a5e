"""Finding things in a history: the open server calls, and the messages that an edit concerns.

A server call, such as the advisor's, is *open* until a result names its id. That result may come
in a later message, so the two are paired by id and never by position.
"""

from collections.abc import Container, Iterable, Sequence

from ..errors import ProtocolError
from ..wire import At, Block, Message, blocks

Messages = Sequence[Message]
Call = tuple[Block, At]
"""A call, and where it stands."""
_PLAIN = frozenset({"text", "thinking", "tool_use", "tool_result"})
_TEXT = [{"type": "text"}]


class OpenCalls(dict[str, Call]):
    """The server calls that have no result yet, by their ids."""

    __slots__ = ()

    def see(self, block: Block, at: At = (0, 0)) -> Call | None:
        """Take the next block, and return the open call that it answers or whose id it repeats."""
        if block["type"] in blocks.SERVER_CALLS:
            earlier, self[block["id"]] = self.get(block["id"]), (block, at)
            return earlier
        return self.pop(block["tool_use_id"], None) if blocks.is_server_result(block) else None

    def after(self, content: Iterable[Block]) -> "OpenCalls":
        """Return the calls that would be open after these blocks."""
        calls = self.copy()
        for block in content:
            calls.see(block)
        return calls

    def after_response(self, content: Iterable[Block], taken: Container[str] = ()) -> "OpenCalls":
        """Return the calls open after a response. Raise if no request could carry it back.

        `taken` are the ids already used in the message that the response will merge with.
        """
        calls, seen = self.copy(), set()
        for block in content:
            kind = block["type"]
            if kind in blocks.CALLS:
                call_id, pattern = block["id"], blocks.ID_PATTERNS.get(kind)
                if call_id in seen or call_id in taken or call_id in calls:
                    raise ProtocolError(f"The response repeats the call id {call_id!r}.")
                if pattern and not pattern.fullmatch(call_id):
                    raise ProtocolError(f"The id {call_id!r} does not match {pattern.pattern}.")
                seen.add(call_id)
            elif kind == "tool_result" or kind in blocks.TOOL_CHANGES:
                raise ProtocolError(f"A response cannot hold a {kind} block.")
            is_local = kind in ("text", "tool_use")
            if not is_local and not calls.see(block) and blocks.is_server_result(block):
                raise ProtocolError(f"The result for {block['tool_use_id']!r} has no open call.")
        return calls

    @property
    def advisor_ids(self) -> list[str]:
        return [call_id for call_id, (call, _) in self.items() if blocks.is_advisor_call(call)]

    def copy(self) -> "OpenCalls":
        return OpenCalls(self)

    def to_stored(self) -> dict[str, Call]:
        return dict(self)

    @staticmethod
    def from_stored(calls: dict[str, Call]) -> "OpenCalls":
        return OpenCalls().after(call for call, _ in calls.values())


def kinds_in(messages: Messages) -> list[str]:
    """List the type of each block, in order."""
    contents = [message.get("content") or () for message in messages]
    return [b["type"] for each in contents for b in (_TEXT if isinstance(each, str) else each)]


def holding(messages: Messages, kinds: Container[str], *, inverse: bool = False) -> list[int]:
    """List the indexes of the messages with a block of these kinds, or if `inverse` of another.

    Content that is a string counts as having no blocks.
    """
    found = [
        index
        for index, message in enumerate(messages)
        if not isinstance(content := message.get("content"), str)
        for block in content or ()
        if (block["type"] in kinds) is not inverse
    ]
    return list(dict.fromkeys(found))


def unusual(messages: Messages) -> list[int]:
    """List the indexes of messages with more than text, thinking, client calls and results."""
    return holding(messages, _PLAIN, inverse=True)


def free_form(messages: Messages) -> list[object]:
    """List what may hold values of any type: each call's input, and all blocks but plain text."""
    return [
        block["input"] if kind == "tool_use" else block
        for message in messages
        if type(content := message.get("content")) is not str
        for block in content or ()
        if (kind := block["type"]) != "text"
        and (kind != "tool_result" or type(block.get("content")) is not str)
    ]


def turn_starts(messages: Messages) -> list[int]:
    """List the indexes of the messages that begin a turn. A lone result is skipped cheaply."""
    return [
        index
        for index, message in enumerate(messages)
        if message["role"] == "user" and (parts := message["content"])
        if not (len(parts) == 1 and type(parts) is list and parts[0]["type"] == "tool_result")
        if blocks.starts_turn(message)
    ]


def rounds_around(messages: Messages, first: int, last: int) -> slice:
    """Return the span from the reply before message `first` to the second after `last`.

    That second reply is not in it.
    """
    start, end = blocks.after_last(messages, "assistant", first), last + 1
    for is_reply in (True, False, True, False):
        while end < len(messages) and (messages[end]["role"] == "assistant") == is_reply:
            end += 1
    return slice(blocks.reply_start(messages, start), end)
