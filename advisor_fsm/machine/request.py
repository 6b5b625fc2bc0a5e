"""Carrying out a decision on a request, for both drivers.

Each function is pure, and says what it did in an `Edit`. A `Conversation` commits that to its
history once. The governor notes it, since the host's later requests will come without it.

All take the request, the `cursor` at the end of its messages, and `bound`, which is whether the
thinking that an edit voids has to be left out. None reads the whole history unless it edits it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..history import Cursor, Limits, attachments, cleanup, edits
from ..history.cursor import ending_of
from ..rules import Rule
from ..wire import Block, Message, Request, blocks, models
from ..wire.blocks import all_blocks, server_id_of, without
from ..wire.values import given

Wanted = Mapping[str, Block | None]
"""For each tool that is to be decided, by `key_of`: its definition, or None to switch it off."""


class Edit(NamedTuple):
    request: Request
    """As edited, but without `appended`."""
    reason: str = ""
    """For the log, if the messages have changed."""
    left_out: frozenset[str] = frozenset()
    """The ids and signatures of what must stay out, though a later request may give no cause."""
    appended: tuple[Message, ...] = ()
    """The messages of the library's own that are to follow."""


def edit_between(before: Request, after: Request, cursor: Cursor, reason: str = "") -> Edit:
    """Work out what a finished edit did to the last reply, which may yet go on."""
    old, new = before["messages"], after["messages"]
    if new is old or not new:
        return Edit(after, reason)
    reply = list(all_blocks(old[blocks.reply_start(old, len(old)) :]))
    at_risk = signatures_in(reply).union(cursor.open_calls)
    left_out = at_risk and at_risk - server_ids_of(all_blocks(new))
    if left_out:  # With these gone, the same edit might no longer cost the earlier thinking.
        left_out |= signatures_in(all_blocks(old)) - signatures_in(all_blocks(new))
    calls = server_ids_of(block for block in reply if block["type"] == "tool_use")
    follows_reply = new[-1] == cleanup.CONTINUE or calls & server_ids_of(blocks.blocks_of(new[-1]))
    is_new = new[-1] != old[-1] and all(new[-1] is not each for each in old)
    if new[-1]["role"] == "user" and follows_reply and is_new:
        return Edit({**after, "messages": new[:-1]}, reason, left_out, (new[-1],))
    return Edit(after, reason, left_out)


def server_ids_of(content: Iterable[Block]) -> frozenset[str]:
    return frozenset(filter(None, map(server_id_of, content)))


def signatures_in(content: Iterable[Block]) -> frozenset[str]:
    return server_ids_of(block for block in content if block["type"] in blocks.THINKING)


def finished(request: Request, cursor: Cursor, bound: bool, after: Request, why: str = "") -> Edit:
    """Clear up after an edit that turned the `request` into `after`, and say what it did."""
    after = cleanup.finish(request, after, bound=bound, seen=cursor)
    return edit_between(request, after, cursor, why)


def end_turn(request: Request, cursor: Cursor, bound: bool) -> Edit:
    """Give up a turn that is under way: leave out its open calls, and go on from a user message."""
    after = {**request, "messages": edits.leave_out_open_calls(request["messages"])}
    reason = f"Left out {len(cursor.open_calls)} open call(s)."
    edit = finished(request, cursor, bound, after, reason)
    is_reply_left = ending_of(edit.request["messages"]).role == "assistant"
    return edit._replace(appended=(dict(cleanup.CONTINUE),) if is_reply_left else ())


def has_refused_prefill(request: Request, cursor: Cursor, *, is_pause: bool) -> bool:
    """Whether the request ends in a reply that the API may refuse to go on from.

    An unknown model is trusted with the host's own prefill, but not with a pause of text alone.
    """
    if not cursor.ends_in_prefill:
        return False
    executor, last = models.traits_of(request), blocks.blocks_of(request["messages"][-1])[-1:]
    takes_prefill = executor.prefill or not (executor.known or is_pause)
    return not takes_prefill or any(block.get("text", "")[-1:].isspace() for block in last)


def repair(request: Request, cursor: Cursor, bound: bool, rule: Rule) -> Edit:
    """Apply the repair of the `rule` that the API has refused the request for."""
    edit = finished(request, cursor, bound, rule.apply(request), rule.repaired)
    old, new = (server_ids_of(all_blocks(each["messages"])) for each in (request, edit.request))
    return edit._replace(left_out=old - new)


def with_max_uses(request: Request, max_uses: int | None) -> Request:
    """Return the request with this `max_uses` on its advisor."""
    tools = request["tools"]
    changed = (given(t | {"max_uses": max_uses}) if blocks.is_advisor_tool(t) else t for t in tools)
    return {**request, "tools": list(changed)}


def key_of(tool: Block) -> str:
    return tool.get("name") or f"{tool['type']} {tool.get('mcp_server_name')}"


def switch_tools(
    request: Request, cursor: Cursor, bound: bool, wanted: Wanted, *, appends: bool
) -> Edit:
    """Offer the `wanted` tools, such as the advisor, and switch off those that are not.

    Where the executor takes system messages, which `appends` says, the declared tools stay and the
    difference is appended. That keeps the prompt cache and bound thinking. Otherwise `tools` is
    edited.
    """
    if appends and (edit := _by_appending(request, cursor, wanted)):
        return edit
    declared = {key_of(tool): tool for tool in request.get("tools", ())}
    tools = {key: tool for key, tool in {**without(declared, *wanted), **wanted}.items() if tool}
    if tools.keys() == declared.keys():
        # The old order and spelling stay, so that only a real change is an edit.
        tools = declared | {k: new for k, new in tools.items() if given(new) != given(declared[k])}
    after = edits.with_tools(request, list(tools.values()))
    if not cursor.offered.keys().isdisjoint(wanted):
        after["messages"] = edits.leave_out_tool_changes(request["messages"], wanted)
    return finished(request, cursor, bound, after, "Left out what depended on the old tools.")


def _by_appending(request: Request, cursor: Cursor, wanted: Wanted) -> Edit | None:
    """Switch tools by a system message. Returns None if only an edit can make the change."""
    tools, additions, removals = list(request.get("tools", ())), list[Block](), list[Block]()
    known = {key_of(tool): tool for tool in tools} | cursor.inline_tools
    for key, tool in wanted.items():
        declared = known.get(key)
        if tool and not declared and "name" in tool:
            # A deferred tool that nothing has referred to is no edit.
            tools.append(declared := without(tool, "cache_control") | {"defer_loading": True})
        if tool:
            if not declared or _definition(declared) != _definition(tool):
                return None
            by_default = not declared.get("defer_loading") or bool(tool.get("defer_loading"))
            if not cursor.offered.get(key, by_default):
                additions.append(blocks.tool_change("tool_addition", key))
        elif declared:
            # A removed advisor is still declared, so the API still checks the pair.
            advisor = declared["model"] if blocks.is_advisor_tool(declared) else None
            if "name" not in declared or (advisor and not models.can_advise(advisor, request)):
                return None
            if cursor.offered.get(key) is not False:
                removals += edits.removal_of(key)
    if (after := edits.with_tools(request, tools)).get("tools", []) != tools:
        return None
    message = {"role": "system", "content": [*additions, *removals]}
    return Edit(after, appended=(message,) if message["content"] else ())


def _definition(tool: Block) -> Block:
    return given(without(tool, "defer_loading"))


def fit(
    request: Request, cursor: Cursor, bound: bool, limits: Limits, *, keeps_advice: bool
) -> Edit:
    """Leave out of the history what the request cannot carry.

    That is the blocks of an advisor that it does not declare, unless it `keeps_advice`, references
    to other tools that are gone, and attachments beyond the `limits`.
    """
    messages, gone = cleanup.without_void_references(request, cursor), list[str]()
    if messages is not request["messages"]:
        gone.append("references to tools that are gone")
    tools = (*request.get("tools", ()), *cursor.inline_tools.values())
    if not keeps_advice and cursor.has_advisor_blocks and not blocks.advisor_in(tools):
        messages = edits.leave_out_advisor(messages)
        gone.append("the advisor's blocks, since it is off")
    if cursor.may_exceed(limits):
        fitted = attachments.fit({**request, "messages": messages}, limits)
        if fitted != messages:
            messages = fitted
            gone.append("attachments, to keep the API's limits on them")
    reason = f"Left out {', and '.join(gone)}."
    return finished(request, cursor, bound, {**request, "messages": messages}, reason)


def fit_params(request: Request, cursor: Cursor) -> Request:
    """Return the request with the betas that it needs, and no `tool_choice` that it cannot keep."""
    request = cursor.with_betas(cleanup.without_void_choice(request, cursor))
    return request if "compaction" in request else cursor.with_compact_edit(request)
