"""Noticing the host's own edits that void thinking, before the API refuses the request.

Hosts trim histories, put the time in the system prompt and merge text blocks. Reading the whole
history again would cost too much, so the governor compares how a request begins, and its last
reply, with what it saw before. An edit in between is found by the API, and cured.
"""

from collections.abc import Sequence

from ..history import edits, voiding
from ..wire import blocks
from ..wire.blocks import THINKING, Block, mark_of
from ..wire.models import traits_of
from .outgoing import Outgoing
from .rounds import Rounds, canonical, digest


def shape_of(content: Sequence[Block]) -> bytes:
    """A digest that changes if a reply's blocks are merged, dropped or rewritten."""
    kept = (block for block in content if block["type"] not in THINKING)
    return digest(*(f"{block['type']} {len(block.get('text') or '')}" for block in kept))


def void_all_thinking(out: Outgoing) -> None:
    out.note(thinking_from=out.lineage.depth + bool(out.begun))


def leave_out_void_thinking(out: Outgoing, restored: Rounds) -> None:
    """`restored` is the host's history, with the blocks that it dropped."""
    lineage, record, binds = out.lineage, out.lineage.record, traits_of(out.request).binds
    frame = _frame(out) if binds else None
    if record and not blocks.drops_invalid_thinking(out.request):
        reply = restored[record.depth - lineage.shift].content
        # On any model, what stands between a reply's thinking blocks must stay as it was.
        is_signed = binds or sum(block["type"] in THINKING for block in reply) > 1
        is_reshaped = is_signed and record.shape and record.shape != shape_of(reply)
        if is_reshaped or (frame and out.edits.frame not in (None, frame)):
            void_all_thinking(out)
    out.note(frame=frame or out.edits.frame)
    # A reply that is continued by a token must go back as it came.
    end = len(restored) - bool(blocks.token_of(out.request))
    earlier = map(restored.__getitem__, range(min(out.edits.thinking_from - lineage.shift, end)))
    if void := {
        str(mark_of(b)) for shown in earlier for b in shown.content if b["type"] in THINKING
    }:
        after = out.request | {"messages": edits.leave_out_ids(out.request["messages"], void)}
        out.request = voiding.finish(out.request, after, bound=False)


def _frame(out: Outgoing) -> bytes:
    head = [each for each in voiding.signed_head(out.request) if not each.get("defer_loading")]
    opening = [b.get("text") or b["type"] for b in blocks.blocks_of(out.asked["messages"][0])]
    return digest(canonical(head), str(out.lineage.shift), *opening)
