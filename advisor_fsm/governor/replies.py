"""Making a record of a response."""

from ..wire import blocks
from ..wire.responses import CUT_OFF, DISCARDED, PAUSES, Response
from . import restoring, thinking, threads
from .outgoing import Outgoing
from .records import Record, Standing, bytes_of
from .rounds import Round, TurnText, marks_in
from .shelf import ENTRY_BYTES


class Reply:
    """Reading the content takes time, so it is done here, and only `remember` needs the shelf."""

    def __init__(self, out: Outgoing, response: Response) -> None:
        self._out, self._response, content = out, response, list(response.content)
        current, stop = out.lineage.rounds[-1], response.stop_reason
        if stop in CUT_OFF and blocks.field(out.request, "resumption", "type") != "enabled":
            cut = {block["id"] for block in content if block["type"] == "tool_use"}
            out.note(left_out=out.edits.left_out | cut)
            content = [block for block in content if block["type"] != "tool_use"]
        if stop not in (None, *DISCARDED):
            out.note(has_paused=stop in PAUSES)
        reply = [*current.reply, {"role": "assistant", "content": content}]
        self._round, whole = Round(current.question, reply), [*out.begun, *response.content]
        is_wordless = all(b["type"] != "tool_use" and not b.get("text") for b in content)
        # The host may or may not keep a reply that broke off or was refused. Only words would show.
        is_whole = stop not in (None, *DISCARDED)
        self._dropped = restoring.dropped_from(whole if is_whole or not is_wordless else out.begun)
        self._shape = thinking.shape_of(whole) if is_whole else b""
        self._keys = marks_in(whole)
        if self._dropped:
            asked = None if out.is_thread else out.asked
            self._keys += restoring.keys_to(self._dropped, self._keys, asked, out.lineage)
        turn = out.lineage.standing.turn
        if not turn or (not current.reply and any(map(blocks.starts_turn, current.question))):
            turn = TurnText(self._round.asked)
        self.turn = turn.after(content)
        self.will_not_show = is_wordless or stop in DISCARDED
        """Whether the host's next request may hold no trace of it."""

    def remember(self, standing: Standing, retry: int | None, *, is_intact: bool) -> Record:
        out, response, lineage, turn = self._out, self._response, self._out.lineage, self.turn
        size = 0
        if standing.edits is not lineage.standing.edits:
            size += 8 * len(standing.edits.inserted) + 100 * len(standing.edits.left_out)
        is_final = response.stop_reason != "tool_use"
        record = lineage.remember(
            self._round,
            response.content,
            standing,
            size,
            shape=self._shape,
            dropped=self._dropped,
            keys=tuple(self._keys),
            aliases=turn.aliases(lineage.name, self._round, is_final=is_final),
            retry=retry,
        )
        if is_intact and response.id and out.request.get("thread"):
            shelf = lineage.records.shelf
            shelf.forget(threads.key_continued_by(out.request))
            if lineage.record or not out.is_thread:
                thread = threads.Thread.after(out, record, list(response.content))
                size = 2 * ENTRY_BYTES + bytes_of(thread.reply)
                shelf.put(threads.thread_key(response.id), thread, standing.account, size)
        return record
