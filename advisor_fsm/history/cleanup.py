"""What an edit voids: thinking, citations, references to tools, and `tool_choice`.

On the models that *bind thinking*, each thinking block is signed over the system prompt, the tools
and all content before it. So an edit makes the API refuse the thinking after it.
"""

from itertools import zip_longest

from .. import prompts
from ..wire import At, Block, Message, Params, Request, blocks, models
from ..wire.blocks import all_blocks, blocks_of, field, without
from . import content, edits, search
from .cursor import Cursor, ending_of
from .edits import Messages

CONTINUE = blocks.user_message(prompts.CONTINUE)


def is_bound(request: Params) -> bool:
    """Whether the thinking that an edit voids must be left out here, since the server will not."""
    return models.traits_of(request).binds and not blocks.drops_invalid_thinking(request)


def finish(before: Request, after: Request, *, bound: bool, seen: Cursor | None = None) -> Request:
    """Clear up after an edit that turned `before` into `after`, and return the request to send.

    `bound` is whether void thinking has to go. A cursor that has `seen` `before` saves time. If the
    edit has left a paused reply looking like a prefill, the result ends in `CONTINUE`.
    """
    if after.get("tools") != before.get("tools"):
        seen = seen or Cursor().see(*after["messages"])
        after = without_void_choice(after, seen)
        after = {**after, "messages": without_void_references(after, seen)}
    messages, has_token = after["messages"], blocks.token_of(after)
    voids_thinking = bound and voids_all_thinking(before, after)
    if messages is before["messages"] and not voids_thinking:
        return after
    # A reply that is continued by a token must go back as it came.
    end = blocks.reply_start(messages, len(messages)) if has_token else len(messages)
    kept = edits.leave_out_thinking(messages[:end]) if voids_thinking else messages[:end]
    messages = [*finish_messages(before["messages"], kept, bound=bound), *messages[end:]]
    was_prefill = has_token or ending_of(before["messages"]).ends_in_prefill
    if ending_of(messages).ends_in_prefill and not was_prefill:
        messages.append(dict(CONTINUE))
    return {**after, "messages": messages}


def voids_all_thinking(before: Request, after: Request) -> bool:
    """Whether the system prompt or the tools were edited. Adding a deferred tool is no edit."""
    old, new = signed_head(before), signed_head(after)
    return new[: len(old)] != old or not all(tool.get("defer_loading") for tool in new[len(old) :])


def without_void_references(request: Request, cursor: Cursor) -> list[Message]:
    """Return the messages without references to undeclared tools, or the same list if none."""
    names = blocks.tool_names(request, cursor.inline_tools.values())
    messages: list[Message] = request["messages"]
    if names is None or cursor.referenced <= names:
        return messages
    return edits.leave_out_references(messages, names)


def without_void_choice(request: Request, cursor: Cursor) -> Request:
    """Return the request without a `tool_choice` that asks for a tool not on offer."""
    tools = (*request.get("tools", ()), *cursor.inline_tools.values())
    offered = [t.get("name") for t in tools if cursor.offered.get(t.get("name", "")) is not False]
    name = field(request, "tool_choice", "name")
    if None in offered or request.get("mcp_servers"):
        # A toolset brings names that the request does not show.
        is_void = name == blocks.ADVISOR and name not in offered
    else:
        is_void = name not in offered if name else not offered
    return without(request, "tool_choice") if is_void else request


def finish_messages(before: Messages, after: Messages, *, bound: bool) -> list[Message]:
    """Leave out the citations and thinking that an edit has voided, and tidy what that leaves."""
    result = _tidy(content.following(before, after))
    if bound and (start := _first_difference(before, result)):
        unbound = edits.leave_out_thinking(result, start)
        return result if unbound == result else _tidy(unbound)
    return result


def _first_difference(before: Messages, after: Messages) -> At | None:
    """Find the first block that an edit changed in a way that signatures cover."""
    for i, (old, new) in enumerate(zip(before, after, strict=False)):
        if old is not new and old != new:
            if old["role"] != new["role"]:
                return i, 0
            for j, (a, b) in enumerate(zip_longest(blocks_of(old), blocks_of(new))):
                if a is None or b is None or signed(a) != signed(b):
                    return i, j
    return None


def signed_head(request: Request) -> list[Block]:
    """Return the system prompt and the tools, as the signatures of thinking cover them."""
    return [*map(signed, (*blocks.as_blocks(request.get("system")), *request.get("tools", ())))]


def signed(block: Block) -> Block:
    """Return a block without its cache breakpoints, which signatures do not cover."""
    if block.get("type") == "tool_result":
        block = {**block, "content": [without(part, "cache_control") for part in blocks_of(block)]}
    return without(block, "cache_control")


def _tidy(messages: Messages) -> list[Message]:
    """Remove blank messages and trailing thinking, and move misplaced system messages.

    An edit can leave all three behind, and the API refuses them. Only the rounds around a suspect
    message are read closely.
    """
    suspects = []
    for i, message in enumerate(messages):
        if isinstance(content := message.get("content") or "", str):
            is_suspect = not content.strip()
        else:
            kind = (last := content[-1])["type"]
            is_suspect = not last["text"].strip() if kind == "text" else kind in blocks.THINKING
        if is_suspect:
            suspects.append(i)
    result = list(messages)
    if suspects:
        span = search.rounds_around(messages, suspects[0], suspects[-1])
        result[span] = _without_blanks(result[span])
    return _place_system_messages(result)


def _without_blanks(messages: Messages) -> list[Message]:
    """Leave out the thinking that ends a run, and the messages that say nothing."""
    kept = []
    present = [each for each in messages if blocks_of(each) or blocks.is_directive(each)]
    for role, group in blocks.runs(present):
        for run in ([each] for each in group) if role == "system" else [group]:
            _strip_trailing_thinking(run)
            if not all(map(blocks.is_blank, all_blocks(run))) or any(map(blocks.is_directive, run)):
                kept += run
    return kept


def _strip_trailing_thinking(run: list[Message]) -> None:
    """Remove the thinking at the end of a run in place, and any message that this empties."""
    while run and (content := blocks_of(run[-1])) and content[-1]["type"] in blocks.THINKING:
        message, rest = run.pop(), list(content)
        while rest and rest[-1]["type"] in blocks.THINKING:
            rest.pop()
        run += [{**message, "content": rest}] if rest else []


def _place_system_messages(messages: list[Message]) -> list[Message]:
    """Move each system message to the next legal place, or else to the last one.

    A legal place has no server call open. It is before a reply or at the end, and follows a user
    message. Messages that change no tools may also follow a server tool's result.
    """
    if "system" not in [message["role"] for message in messages]:
        return messages
    result: list[Message] = []
    waiting: list[Message] = []
    open_calls = search.OpenCalls()
    previous: Message | None = None
    last_place, changes_tools, unusual = None, False, set(search.unusual(messages))
    for i, message in enumerate((*messages, None)):
        if message and message["role"] == "system":
            (result if blocks.is_directive(message) and not waiting else waiting).append(message)
            changes_tools |= any(map(blocks.tool_changes_in, blocks_of(message)))
            continue
        if previous and not open_calls and (not message or message["role"] == "assistant"):
            after_user = previous["role"] == "user"
            is_movable = waiting and not changes_tools
            if after_user or (is_movable and blocks.is_server_result(blocks_of(previous)[-1])):
                result += waiting
                waiting, changes_tools = [], False
            if after_user:
                last_place = len(result)
        if message:
            result.append(previous := message)
            for block in blocks_of(message) if i in unusual else ():
                open_calls.see(block)
    if last_place is None and waiting:
        return [dict(CONTINUE), *waiting, *result]
    return [*result[:last_place], *waiting, *result[last_place:]] if waiting else result
