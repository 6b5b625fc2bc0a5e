"""What follows from a history, kept up one message at a time."""

from collections.abc import Iterable, Sequence
from typing import Self

from attrs import Factory, define

from ..wire import Block, Message, Request, blocks, stored, values
from . import attachments, search


@stored(
    "role open_calls owed used advice resumes run_ids offered inline_tools instructions "
    "referenced has_advisor_blocks has_system has_compaction compaction_betas images "
    "largest_side largest_image_bytes attachment_bytes revision"
)
@define
class Cursor:
    """What the server would know after reading the messages so far.

    It is updated one message at a time, so that a step never has to read the whole history.
    """

    role: str = ""
    open_calls: search.OpenCalls = Factory(search.OpenCalls)
    owed: dict[str, Block] = Factory(dict)
    """The client calls that have no result yet, by their ids."""
    used: int = 0
    """How often advice came in this turn. Where readings differ it is the lowest, which is safe."""
    advice: int = 0
    """How often advice came in the whole history."""
    resumes: bool = False
    """Whether the last assistant message would pass for a paused one."""
    run_ids: set[str] = Factory(set)
    """The ids of the server calls in the last run of assistant messages."""
    offered: dict[str, bool | None] = Factory(dict)
    """Each tool that was switched on or off. None where a compaction may have undone that."""
    inline_tools: dict[str, Block] = Factory(dict)
    instructions: list[str] = Factory(list)
    referenced: set[str] = Factory(set)
    has_advisor_blocks: bool = False
    has_system: bool = False
    has_compaction: bool = False
    compaction_betas: set[str] = Factory(set)
    """The beta of each kind of compaction in the history."""
    images: int = 0
    largest_side: int = 0
    largest_image_bytes: int = 0
    attachment_bytes: int = 0
    revision: int = 0
    """Goes up whenever something happens that the next request must answer to."""

    def see(self, *messages: Message) -> Self:
        """Read the next messages, and return the cursor itself."""
        for message in messages:
            self.see_one(message)
        return self

    def see_one(self, message: Message) -> None:
        """Read the next message. This runs for every message, so common blocks cost no call."""
        role, content = message["role"], message.get("content")
        if role == "assistant":
            if self.role != role:
                self.role, self.resumes = role, False
                self.run_ids.clear()
            for block in () if isinstance(content, str) else content or ():
                if block["type"] == "tool_use":
                    self.owed[block["id"]] = block
                elif block["type"] not in ("text", "thinking"):
                    self._see_server_block(block)
        elif role == "user":
            self.role = role
            if isinstance(content, str):
                self.used = 0
                return
            for block in content or ():
                if block["type"] != "tool_result":
                    self.used = 0
                    self._see_attachments(block)
                    continue
                self.owed.pop(block["tool_use_id"], None)
                if type(block.get("content")) is not str:
                    self._see_references(blocks.references(block))
                    self._see_attachments(block)
        else:
            self._see_system(message)

    def _see_server_block(self, block: Block) -> None:
        """Read a block of a reply that is not text, thinking or a client call."""
        kind, self.resumes = block["type"], self.resumes or blocks.resumes(block)
        self.open_calls.see(block)
        if kind in blocks.SERVER_CALLS:
            self.run_ids.add(block["id"])
        elif blocks.is_advice(block):
            self.used += not blocks.is_declined(block)
            self.advice += 1
        elif kind == "tool_search_tool_result":
            self._see_references(blocks.references(block))
        elif kind == "compaction" and block.get("content"):
            self.used, self.offered = 0, dict.fromkeys(self.offered)
            self.has_compaction = True
            beta = blocks.ON_DEMAND_BETA if block.get("signature") else blocks.THRESHOLD_BETA
            self.compaction_betas.add(beta)
            self.instructions.clear()
            self.revision += 1
            for change in blocks.tool_changes_in(block):
                self._see_tool_change(change)
        if not self.has_advisor_blocks and blocks.is_advisor_block(block):
            self.has_advisor_blocks = True
            self.revision += 1

    def _see_attachments(self, holder: Block) -> None:
        for block in attachments.attachments_in([holder]):
            self.attachment_bytes += (size := len(attachments.data_of(block) or ""))
            self.revision += 1
            if block["type"] == "image":
                self.images += 1
                self.largest_image_bytes = max(self.largest_image_bytes, size)
                self.largest_side = max(self.largest_side, attachments.image_of(block).side)

    def may_exceed(self, limits: attachments.Limits) -> bool:
        """Whether its attachments together may be more than a request can carry."""
        has_large_image = self.largest_side > attachments.MAX_SIDE_AMONG_MANY
        is_crowded = has_large_image and self.images > attachments.MANY_IMAGES
        is_heavy = self.attachment_bytes > limits.request_bytes // 2
        is_too_large = self.largest_image_bytes > limits.image_bytes  # After a change of platform.
        return is_crowded or is_heavy or is_too_large or self.images > limits.images

    def _see_references(self, names: list[str]) -> None:
        if not self.referenced.issuperset(names):
            self.referenced.update(names)
            self.revision += 1

    def _see_system(self, message: Message) -> None:
        self.has_system, self.used = True, 0
        self.revision += 1
        if not blocks.is_directive(message):
            self.role = "system"
        for block in blocks.blocks_of(message):
            if block["type"] == "text":
                self.instructions.append(block["text"])
            elif block["type"] in blocks.TOOL_CHANGES:
                self._see_tool_change(block)

    def _see_tool_change(self, change: Block) -> None:
        name, definition = blocks.changed_tool(change)
        self.offered[name or ""] = change["type"] == "tool_addition"
        if name and definition:
            self.inline_tools[name] = definition
        elif name:
            self.referenced.add(name)

    def calls_after_response(self, content: Iterable[Block]) -> search.OpenCalls:
        """Return the calls that a response would leave open. Raise if it cannot come next."""
        taken = self.run_ids if self.role == "assistant" else ()
        return self.open_calls.after_response(content, taken)

    def with_betas(self, request: Request) -> Request:
        """Return the request with the betas added that its tools and this history need."""
        tools = (*(request.get("tools") or ()), *self.inline_tools.values())
        is_inline = self.inline_tools or blocks.INLINE_TOOLS_BETA in request.get("betas", ())
        needs = {
            blocks.ADVISOR_BETA: self.has_advisor_blocks or blocks.advisor_in(tools),
            blocks.INLINE_TOOLS_BETA: self.inline_tools,
            blocks.TOOL_CHANGES_BETA: self.offered and not is_inline,
            blocks.BINDING_BETA: blocks.field(request, "thinking", "block_binding"),
            blocks.ON_DEMAND_BETA: blocks.ON_DEMAND_BETA in self.compaction_betas
            or request.get("compaction"),
        }
        return blocks.with_betas(request, *(beta for beta in needs if needs[beta]))

    def with_compact_edit(self, request: Request) -> Request:
        """Add to the request the strategy that a threshold compaction in the history needs."""
        if blocks.THRESHOLD_BETA not in self.compaction_betas or blocks.has_compact_edit(request):
            return request
        management = request.get("context_management")
        management = management if isinstance(management, dict) else {}
        edits = [*(management.get("edits") or ()), {"type": blocks.COMPACT_EDIT}]
        request = {**request, "context_management": {**management, "edits": edits}}
        return blocks.with_betas(request, blocks.THRESHOLD_BETA)

    @property
    def ends_in_pause(self) -> bool:
        """Whether the history ends in a reply that the API takes for a paused one."""
        return self.role == "assistant" and self.resumes

    @property
    def ends_in_prefill(self) -> bool:
        """Whether it ends in any other reply, which only some models go on from."""
        return self.role == "assistant" and not self.resumes

    @property
    def advisor_removed(self) -> bool:
        """Whether a `tool_removal` in the history has switched the advisor off."""
        return self.offered.get(blocks.ADVISOR) is False

    copy = values.copy_fields


def ending_of(messages: Sequence[Message]) -> Cursor:
    """Return a cursor that has read only what follows the last user message."""
    start = blocks.after_last(messages, "user", len(messages))
    return Cursor(role="user").see(*messages[start:])
