"""The one tracker of open server calls.

A server call, such as the advisor's, is *open* until a result names its id. That result may come
in a later message, so the two are paired by id and never by position.
"""

from collections.abc import Container, Iterable

from ..errors import ProtocolError
from ..wire import blocks
from ..wire.blocks import SERVER_CALLS, At, Block, is_server_result

Call = tuple[Block, At]
"""A call, and where it stands."""


class OpenCalls(dict[str, Call]):
    __slots__ = ()

    def see(self, block: Block, at: At = (0, 0)) -> Call | None:
        """Take the next block, and return the open call that it answers or whose id it repeats."""
        if block["type"] in SERVER_CALLS:
            earlier, self[block["id"]] = self.get(block["id"]), (block, at)
            return earlier
        return self.pop(block["tool_use_id"], None) if is_server_result(block) else None

    def after(self, content: Iterable[Block]) -> "OpenCalls":
        calls = self.copy()
        for block in content:
            calls.see(block)
        return calls

    def after_response(self, content: Iterable[Block], taken: Container[str] = ()) -> "OpenCalls":
        """`after`, refusing what no request could carry back. `taken` are its message's ids."""
        calls, seen = self.copy(), set[str]()
        for block in content:
            kind = block["type"]
            if kind == "tool_use" or kind in SERVER_CALLS:
                call_id, pattern = block["id"], blocks.ID_PATTERNS.get(kind)
                if call_id in seen or call_id in taken or call_id in calls:
                    raise ProtocolError(f"The response repeats the call id {call_id!r}.")
                if pattern and not pattern.fullmatch(call_id):
                    raise ProtocolError(f"The id {call_id!r} does not match {pattern.pattern}.")
                seen.add(call_id)
            elif kind == "tool_result" or kind in blocks.TOOL_CHANGES:
                raise ProtocolError(f"A response cannot hold a {kind} block.")
            is_local = kind in ("text", "tool_use")
            if not is_local and not calls.see(block) and is_server_result(block):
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
