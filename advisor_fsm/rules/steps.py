"""The repairs that the catalog names. Each returns a new request, and leaves its input alone."""

from collections.abc import Callable

from .. import prompts
from ..history import caching, edits, voiding
from ..history.cursor import Cursor
from ..wire import blocks
from ..wire.advisor import MIN_TOKENS, bare_model
from ..wire.blocks import Block, Request, all_blocks, blocks_of, is_advisor_tool, without
from ..wire.models import lookup

Step = Callable[[Request], Request]


def on_messages(edit: edits.Edit) -> Step:
    return lambda draft: {**draft, "messages": edit(draft["messages"])}


def _with_tools(draft: Request, tools: list[Block]) -> Request:
    return {**draft, "tools": edits.loadable(tools)} if tools else without(draft, "tools")


def undeclare_advisor(draft: Request) -> Request:
    return _with_tools(draft, [t for t in draft.get("tools", ()) if not is_advisor_tool(t)])


def drop_advisor(draft: Request) -> Request:
    def without_inline(block: Block, _: blocks.At) -> Block | None:
        return None if is_advisor_tool(blocks.changed_tool(block)[1]) else block

    messages = edits.map_blocks(edits.leave_out_advisor(draft["messages"]), without_inline)
    return undeclare_advisor({**draft, "messages": messages})


def drop_stranded_advice(draft: Request) -> Request:
    # A bare list of messages says nothing about tools.
    if len(draft) == 1 or blocks.advisor_in(draft.get("tools")):
        return draft
    return {**draft, "messages": edits.leave_out_advisor(draft["messages"])}


def drop_encrypted_advice(draft: Request) -> Request:
    advice = filter(blocks.is_advice, all_blocks(draft["messages"]))
    ids = {b["tool_use_id"] for b in advice if blocks.field(b, "content", "encrypted_content")}
    return {**draft, "messages": edits.leave_out_advisor(draft["messages"], ids or None)}


def fail_over(draft: Request) -> Request:
    if "betas" in draft:
        betas = blocks.split_betas(",".join(draft["betas"]))
        draft = {**draft, "betas": [beta for beta in betas if beta != blocks.ADVISOR_BETA]}
    return drop_advisor(draft)


def mend_definition(draft: Request) -> Request:
    def mended(tool: Block) -> Block:
        if not is_advisor_tool(tool) or not isinstance(tool.get("model"), str):
            return tool
        tool = {**tool, "name": blocks.ADVISOR, "model": bare_model(tool["model"])}
        if type(tool.get("max_tokens")) is int:
            limit = lookup(tool["model"]).max_output
            tool["max_tokens"] = min(max(tool["max_tokens"], MIN_TOKENS), limit)
        return tool

    return {**draft, "tools": [mended(tool) for tool in draft.get("tools", ())]}


def mend_tools(draft: Request) -> Request:
    first: dict[str, Block] = {}
    tools = []
    for tool in draft["tools"]:
        twin = first.setdefault(tool["name"], tool) if tool.get("name") else tool
        if twin is tool or twin != tool:
            tools.append(without(tool, "cache_control") if tool.get("defer_loading") else tool)
    return {**draft, "tools": edits.loadable(tools)}


def fold_system_messages(draft: Request) -> Request:
    if all(message["role"] != "system" for message in draft["messages"]):
        return draft
    tools = edits.tools_in_effect(draft.get("tools", ()), draft["messages"])
    return _with_tools({**draft, "messages": edits.system_as_user_text(draft["messages"])}, tools)


def drop_references(draft: Request) -> Request:
    cursor = Cursor().see(*draft["messages"])
    return {**draft, "messages": voiding.without_void_references(draft, cursor)}


def end_pause(draft: Request) -> Request:
    """Go on without the open calls, and from a user message."""
    messages = edits.leave_out_open_calls(draft["messages"])
    if Cursor().see(*messages).role == "assistant":
        messages.append(blocks.user_message(prompts.CONTINUE))
    return {**draft, "messages": messages}


def ask_to_continue(draft: Request) -> Request:
    return end_pause(draft) if Cursor().see(*draft["messages"]).role == "assistant" else draft


def strip_prefill(draft: Request) -> Request:
    messages = draft["messages"]
    last = (len(messages) - 1, len(blocks_of(messages[-1])) - 1)

    def change(block: Block, at: blocks.At) -> Block | None:
        if at != last or block["type"] != "text":
            return block
        return None if blocks.is_blank(block) else {**block, "text": block["text"].rstrip()}

    return {**draft, "messages": edits.map_blocks(messages, change)}


def add_betas(draft: Request) -> Request:
    betas = blocks.split_betas(",".join(draft["betas"]))
    return Cursor().see(*draft["messages"]).with_betas({**draft, "betas": betas})


def fit_breakpoints(draft: Request) -> Request:
    draft = caching.fit_prefix(draft)
    return {**draft, "messages": caching.fit_messages(draft, draft["messages"])}


def auto_choice(draft: Request) -> Request:
    if "tool_choice" not in draft:
        return draft
    return {**draft, "tool_choice": without(draft["tool_choice"], "name") | {"type": "auto"}}


def adaptive_thinking(draft: Request) -> Request:
    return {**draft, "thinking": without(draft["thinking"], "budget_tokens") | {"type": "adaptive"}}
