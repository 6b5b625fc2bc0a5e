"""Putting back the advisor's blocks, for a framework that drops what it did not ask for.

pydantic-ai does, when it is the middleware that adds the tool. Without the blocks the executor
would forget its advice, a pause could not resume, and the thinking around them would be refused.
"""

from collections.abc import Sequence

from attrs import Factory, define

from ..wire import blocks
from ..wire.blocks import Block, Message, all_blocks, is_advisor_block, is_blank, mark_of


def _key(before: Sequence[Block], visible: Sequence[Block]) -> int:
    return hash(tuple(mark_of(b) or b.get("text") or b["type"] for b in (*before[-1:], *visible)))


@define
class Hidden:
    by_message: dict[int, list[tuple[int, Block]]] = Factory(dict)
    """For each assistant message as the framework will show it, what is missing and where."""

    def copy(self) -> "Hidden":
        return Hidden(dict(self.by_message))

    def keep(self, messages: Sequence[Message], content: Sequence[Block]) -> None:
        start = blocks.reply_start(messages, len(messages))
        whole = [b for b in (*all_blocks(messages[start:]), *content) if not is_blank(b)]
        if missing := [(at, block) for at, block in enumerate(whole) if is_advisor_block(block)]:
            visible = [block for block in whole if not is_advisor_block(block)]
            self.by_message[_key(list(all_blocks(messages[:start][-1:])), visible)] = missing

    def restore(self, messages: Sequence[Message]) -> list[Message]:
        result: list[Message] = []
        for role, run in blocks.runs(messages):
            if role == "assistant":
                content = [block for block in all_blocks(run) if not is_blank(block)]
                if missing := self.by_message.get(_key(list(all_blocks(result[-1:])), content)):
                    for at, block in missing:
                        content.insert(at, block)
                    run = [{**run[0], "content": content}]
            result += run
        return result
