"""Putting back the advisor's blocks, for a host that drops what it does not know.

Without them the executor would forget its advice, a pause could not resume, and the thinking around
them would be refused. But advice is content, so a likeness is not enough. It goes back only

- beside an id or a signature from that very response,
- under the same name, or
- where the system prompt, the tools and the whole history before it are identical.
"""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import islice

from ..history.cleanup import signed
from ..wire import Block, Message, Request, blocks
from ..wire.blocks import is_advisor_block, is_advisor_tool, is_blank
from .identify import Lineage
from .records import Dropped, Record
from .rounds import Round, Rounds, canonical, digest, words_of


def dropped_from(content: Sequence[Block]) -> Dropped | None:
    """Return what to keep of a reply, in case the host drops it."""
    content = [block for block in content if not is_blank(block)]
    ours = tuple((index, block) for index, block in enumerate(content) if is_advisor_block(block))
    others = tuple(block["type"] for block in content if not is_advisor_block(block))
    return Dropped(ours, others, digest(words_of(content))) if ours else None


def keys_to(
    dropped: Dropped, ids: list[bytes], request: Request | None, lineage: Lineage
) -> list[bytes]:
    """Return the keys that `restored` looks for, so that it need read no record without advice.

    `request` is None where it does not hold the whole history.
    """
    keys = [digest("advised", server_id) for server_id in ids]
    if not request or lineage.name or "tool_use" in dropped.others:
        return keys
    # It may come back with neither a server id nor a name.
    *_, before = _histories(request, lineage.rounds)
    return [*keys, digest("advised", dropped.words), digest(before, dropped.words)]


def restored(request: Request, lineage: Lineage) -> list[Message]:
    """Return the messages, with each dropped block back where there is proof of its place."""
    records, rounds, named = lineage.records, lineage.rounds, _named_ancestors(lineage)
    wordings = [digest(words_of(shown.content)) for shown in rounds]
    advised = _may_be_advised(lineage, wordings)
    histories, hashed = _histories(request, rounds), 0
    messages: list[Message] = []
    for index, (shown, words) in enumerate(zip(rounds, wordings, strict=True)):
        source = (records.owner(shown) if index in advised else None) or named.get(index)
        is_wanted = index in advised and shown.reply and not (lineage.name or shown.is_signed)
        if not source and is_wanted:
            before = next(islice(histories, index - hashed, None))
            source, hashed = records.by_key(digest(before, words)), index + 1
        messages += shown.question
        # Of a reply that broke off or was refused, the host may have kept only what came before.
        is_same = source and (source.shape or source.said == shown.said)
        if source and is_same and source.dropped and source.dropped.words == words:
            messages += _with_blocks(shown, source.dropped)
            records.use(source.id)
        else:
            messages += shown.reply
    return messages


def _may_be_advised(lineage: Lineage, wordings: list[bytes]) -> set[int]:
    """Find the rounds that have a server id, or the words, of a reply with advice."""
    store, rounds = lineage.records.store, lineage.rounds
    keys = [
        (index, digest("advised", sign))
        for index, shown in enumerate(rounds)
        for sign in [*shown.server_ids, *([] if lineage.name else [wordings[index]])]
    ]
    store.expect(key for _, key in keys)
    found = {index: record_id for index, key in keys if (record_id := store.get(key)) is not None}
    store.expect([*found.values(), *(key for index in found for key in rounds[index].server_ids)])
    return set(found)


def _named_ancestors(lineage: Lineage) -> dict[int, Record]:
    """Return the records with advice under the request's name, by the index of their round."""
    found, record = {}, lineage.record if lineage.name else None
    if record:
        lineage.records.expect_advice(lineage.name)
    while record and record.name == lineage.name and record.depth - lineage.shift >= lineage.start:
        found[record.depth - lineage.shift] = record
        record = lineage.records.use(record.last_advised)
    return found


def _histories(request: Request, rounds: Rounds) -> Iterator[bytes]:
    """Yield for each round a digest of all that the request holds before its reply."""
    so_far = blake2b(digest_size=16)

    def add(role: str, content: Sequence[Block]) -> None:
        text = "".join(block["text"] for block in content if block["type"] == "text")
        others = [signed(block) for block in content if block["type"] != "text"]
        so_far.update(digest(role, text, canonical(others) if others else None))

    add(str(blocks.field(request, "metadata", "user_id")), blocks.as_blocks(request.get("system")))
    tools = [signed(tool) for tool in request.get("tools") or () if not is_advisor_tool(tool)]
    so_far.update(digest(canonical([tools, request.get("mcp_servers")])))
    for shown in rounds:
        for role, run in blocks.runs(shown.question):
            add(role, list(blocks.all_blocks(run)))
        yield so_far.digest()
        add("assistant", shown.content)


def _with_blocks(shown: Round, dropped: Dropped) -> Sequence[Message]:
    """Return a round's reply with the advisor's blocks, in their old places where possible."""
    if sum(map(is_advisor_block, shown.content)) == len(dropped.blocks):
        return shown.reply
    content = [block for block in shown.content if not (is_blank(block) or is_advisor_block(block))]
    if tuple(block["type"] for block in content) == dropped.others:
        for index, block in dropped.blocks:
            content.insert(index, block)
    else:
        # The host has merged or dropped other blocks too, so the old places are gone.
        start = sum(block["type"] in blocks.THINKING for block in content[:1])
        content[start:start] = [block for _, block in dropped.blocks]
    return [{**shown.reply[0], "content": content}]
