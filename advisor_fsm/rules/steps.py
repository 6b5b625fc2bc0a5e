"""What `repair` does about each rule."""

from collections.abc import Callable

from .. import prompts
from ..history import caching, edits, pairing
from ..history.edits import Edit, Messages
from ..wire import blocks
from ..wire.advisor import MIN_TOKENS, bare_model
from ..wire.blocks import Block, Message, Request, all_blocks, blocks_of, is_advisor_tool, without
from ..wire.models import lookup
from .check import errors_in

Step = Callable[[Request], Request]


def is_prefill(messages: Messages) -> bool:
    spoken = [message for message in messages if message["role"] != "system"]
    role, run = [("", []), *blocks.runs(spoken)][-1]
    return role == "assistant" and not any(map(blocks.resumes, all_blocks(run)))


def _on_messages(*chain: Edit) -> Step:
    def step(draft: Request) -> Request:
        for edit in chain:
            draft = {**draft, "messages": edit(draft["messages"])}
        return draft

    return step


def with_tools(draft: Request, tools: list[Block]) -> Request:
    """The request with these tools, and with nothing that points at one that is gone."""
    names = blocks.tool_names(tools)
    if names is not None:
        draft = _drop_references({**draft, "tools": tools})
        forced = blocks.field(draft, "tool_choice", "name")
        if not tools or (forced is not None and forced not in names):
            draft = without(draft, "tool_choice")
    return {**draft, "tools": edits.loadable(tools)} if tools else without(draft, "tools")


def drop_advisor(draft: Request) -> Request:
    def without_inline(block: Block, _: edits.At) -> Block | None:
        return None if is_advisor_tool(blocks.changed_tool(block)[1]) else block

    messages = edits.map_blocks(edits.leave_out_advisor(draft["messages"]), without_inline)
    tools = [tool for tool in draft.get("tools", ()) if not is_advisor_tool(tool)]
    return with_tools({**draft, "messages": messages}, tools)


def _fail_over(draft: Request) -> Request:
    if "betas" in draft:
        betas = blocks.split_betas(",".join(draft["betas"]))
        draft = {**draft, "betas": [beta for beta in betas if beta != blocks.ADVISOR_BETA]}
    return drop_advisor(draft)


def _mend_definition(draft: Request) -> Request:
    def mended(tool: Block) -> Block:
        if not is_advisor_tool(tool) or not isinstance(tool.get("model"), str):
            return tool
        tool = {**tool, "name": blocks.ADVISOR, "model": bare_model(tool["model"])}
        if type(tool.get("max_tokens")) is int:
            limit = lookup(tool["model"]).max_output
            tool["max_tokens"] = min(max(tool["max_tokens"], MIN_TOKENS), limit)
        return tool

    return {**draft, "tools": [mended(tool) for tool in draft.get("tools", ())]}


def _mend_tools(draft: Request) -> Request:
    first: dict[str, Block] = {}
    tools = []
    for tool in draft["tools"]:
        twin = first.setdefault(tool["name"], tool) if tool.get("name") else tool
        if twin is tool or twin != tool:
            tools.append(without(tool, "cache_control") if tool.get("defer_loading") else tool)
    return {**draft, "tools": edits.loadable(tools)}


def _fold_system_messages(draft: Request) -> Request:
    tools = edits.tools_in_effect(draft.get("tools", ()), draft["messages"])
    messages = edits.system_as_user_text(draft["messages"])
    return with_tools({**draft, "messages": messages}, tools)


def _drop_references(draft: Request) -> Request:
    inline = (blocks.changed_tool(block)[1] for block in all_blocks(draft["messages"]))
    names = {tool.get("name", "") for tool in (*draft.get("tools", ()), *filter(None, inline))}
    return {**draft, "messages": edits.leave_out_references(draft["messages"], names)}


def add_user_message(draft: Request) -> Request:
    if not is_prefill(draft["messages"]):
        return draft
    return {**draft, "messages": [*draft["messages"], blocks.user_message(prompts.CONTINUE)]}


def _strip_prefill(messages: Messages) -> list[Message]:
    last = (len(messages) - 1, len(blocks_of(messages[-1])) - 1)

    def change(block: Block, at: edits.At) -> Block | None:
        if at != last or block["type"] != "text":
            return block
        return None if blocks.is_blank(block) else {**block, "text": block["text"].rstrip()}

    return edits.map_blocks(messages, change)


def _add_betas(draft: Request) -> Request:
    missing = [p.message for p in errors_in(draft) if p.rule == "missing-beta"]
    needed = [beta for beta in blocks.BETAS if any(beta in message for message in missing)]
    return {**draft, "betas": [*draft["betas"], *needed]}


def _fit_breakpoints(draft: Request) -> Request:
    draft = caching.fit_prefix(draft)
    return {**draft, "messages": caching.fit_messages(draft, draft["messages"])}


def _auto_choice(draft: Request) -> Request:
    if "tool_choice" not in draft:
        return draft
    return {**draft, "tool_choice": without(draft["tool_choice"], "name") | {"type": "auto"}}


def _adaptive_thinking(draft: Request) -> Request:
    return {**draft, "thinking": without(draft["thinking"], "budget_tokens") | {"type": "adaptive"}}


# fmt: off
STEPS: tuple[tuple[str, Step, str], ...] = (
    # `as_the_server_kept_it` and `finish` run for every repair, and mend the rules of these rows.
    ("parsed-output before-fallback", _on_messages(edits.as_the_server_kept_it), "Left it out."),
    ("empty-message blank-message trailing-thinking", dict, "Left it out."),
    ("system-placement system-while-open", dict, "Moved the system message."),
    ("misplaced-block", _on_messages(pairing.sort_by_role), "Moved it to a message of its role."),
    ("empty-text", _on_messages(edits.leave_out_empty_text), "Left it out."),
    ("advisor-definition", _mend_definition, "Corrected the advisor's definition."),
    ("duplicate-tool all-deferred deferred-cache", _mend_tools, "Corrected the tools."),
    ("system-unsupported", _fold_system_messages,
     "Turned the system message into user text, and its tool changes into tools."),
    ("id-pattern duplicate-call-id", _on_messages(pairing.mend_ids),
     "Gave each call a valid id of its own."),
    ("platform", _fail_over, "Left out the advisor. Readable advice stays as text."),
    ("max-uses", drop_advisor, "Left out the advisor, which may not be used."),
    ("sticky-history open-call-without-tool", _on_messages(edits.leave_out_advisor),
     "Left out the advisor's blocks. Readable advice stays as text."),
    ("bound-thinking bound-thinking-risk", _on_messages(edits.leave_out_thinking),
     "Left out the thinking."),
    ("unanswered-call", _on_messages(pairing.pair_client_calls),
     "Answered the call, with an error if its result is gone."),
    ("orphan-result duplicate-result results-first programmatic-result",
     _on_messages(pairing.pair_client_calls),
     "Put each result after its call. One with no call stays as text."),
    ("open-server-call orphan-server-result", _on_messages(pairing.pair_server_calls),
     "Moved user content behind the result, or left out the half that has no partner."),
    ("text-after-call", _on_messages(edits.text_before_calls), "Moved the text before the calls."),
    ("unknown-reference", _drop_references, "Left out the reference."),
    ("prefill", add_user_message, "Added a user message that asks the model to continue."),
    ("prefill-whitespace", _on_messages(_strip_prefill), "Stripped the whitespace."),
    ("forced-choice choice-without-tool", _auto_choice, "Set tool_choice to auto."),
    ("thinking-mode", _adaptive_thinking, "Set thinking to adaptive."),
    ("cache-limit cache-order", _fit_breakpoints, "Kept the newest breakpoints that fit."),
    ("missing-beta", _add_betas, "Added the beta."),
)
# fmt: on
