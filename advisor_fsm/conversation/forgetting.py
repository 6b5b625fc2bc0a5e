"""Handing over the part of the record that the history no longer needs."""

from collections import Counter

from ..wire.blocks import THINKING, Message, blocks_of, mark_of
from ..wire.encoding import encode
from .facts import Facts


def forget(facts: Facts) -> list[Message]:
    """An edit makes new messages, so an entry is known by its blocks, and stays while one does."""
    present = Counter(key for each in (*facts.history.messages, *facts.held) for key in _keys(each))
    marks = {mark for _, mark in present}
    kept, forgotten = list[Message](), list[Message]()
    for entry in reversed(facts.transcript):
        keys = [key for key in _keys(entry) if present[key] > 0]
        present.subtract(keys)
        (kept if keys else forgotten).append(entry)
    facts.transcript = kept[::-1]
    ids = {entry.get("id") for entry in kept}
    facts.responses = {id: content for id, content in facts.responses.items() if id in ids}
    facts.consultations = [each for each in facts.consultations if each.id in marks]
    # `rewind` and `run` need to know the last move.
    facts.path = [edge for edge in facts.path if edge.move != "change"][-1:]
    return forgotten[::-1]


def _keys(message: Message) -> list[tuple[str, str | bytes]]:
    return [
        (message["role"], block.get("text") or mark_of(block) or encode(block))
        for block in blocks_of(message)
        if block["type"] not in THINKING
    ]
