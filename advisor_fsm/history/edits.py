"""The few edits that a history may undergo, shared by the two drivers and by `repair`.

An edit takes a list of messages and returns a new one that shares all that it left alone. Every
edit is followed by `cleanup.finish`, which clears up after it.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from itertools import chain, pairwise
from operator import is_not
from typing import Any

from .. import prompts
from ..wire import At, Block, Message, Request, blocks
from ..wire.blocks import THINKING, blocks_of, field, text_block
from . import search

Messages = search.Messages
MessagesEdit = Callable[[Messages], list[Message]]
BlockEdit = Callable[[Block, At], Block | None]
_SWITCHED_OFF = re.compile(re.escape(prompts.SWITCH_LABEL) + r"The tool (\S+)")


def located(messages: Messages) -> Iterator[tuple[At, Block]]:
    """Yield each block with its place: the index of its message, and its own index in that."""
    for i, message in enumerate(messages):
        for j, block in enumerate(blocks_of(message)):
            yield (i, j), block


def answered_in(messages: Messages) -> list[int]:
    """List, for each message, the index of the last one with a result of its server calls.

    That is -1 if there is none. A call that may still be answered counts as answered after the end.
    """
    calls, answered = search.OpenCalls(), [-1] * len(messages)
    for i in search.unusual(messages):
        for j, block in enumerate(blocks_of(messages[i]) if messages[i]["role"] != "user" else ()):
            if (call := calls.see(block, (i, j))) and blocks.is_server_result(block):
                _, (called_in, _) = call
                answered[called_in] = i
    last_text = max(search.turn_starts(messages), default=-1) if calls else -1
    for _, (i, _) in calls.values():
        if i > last_text:
            answered[i] = len(messages)
    return answered


def map_blocks(messages: Messages, change: BlockEdit, kinds: Container[str] = ()) -> list[Message]:
    """Replace each block by `change(block, at)`, or leave it out where that is None.

    With `kinds`, it reads only the messages that hold such a block, which is much faster.
    """
    result = list(messages)
    for i in search.holding(messages, kinds) if kinds else range(len(messages)):
        old = blocks_of(messages[i])
        new = [change(block, (i, j)) for j, block in enumerate(old)]
        if any(map(is_not, old, new)):
            result[i] = {**messages[i], "content": [block for block in new if block is not None]}
    return result


def edit_blocks(messages: Messages, change: BlockEdit, kinds: Container[str] = ()) -> list[Message]:
    """Apply `map_blocks`, and drop all the thinking of a turn that is edited before any of it.

    On any model, the API refuses a turn whose thinking does not stand where it stood.
    """
    edited: dict[At, None] = {}

    def watch(block: Block, at: At) -> Block | None:
        if (new := change(block, at)) is not block and messages[at[0]]["role"] == "assistant":
            edited[at] = None
        return new

    result = map_blocks(messages, watch, kinds)
    if not (thinkers := search.holding(messages, THINKING) if edited else []):
        return result
    starts = search.turn_starts(messages)
    first_edits = {bisect_right(starts, at[0]): at for at in reversed(edited)}
    disturbed = set[int]()
    for i in thinkers:
        if (turn := bisect_right(starts, i)) in first_edits and turn not in disturbed:
            places = ((i, j) for j, b in enumerate(blocks_of(messages[i])) if b["type"] in THINKING)
            if any(at > first_edits[turn] and at not in edited for at in places):
                disturbed.add(turn)
    for i in thinkers:
        if bisect_right(starts, i) in disturbed:
            result[i] = _without_thinking(result[i])
    return result


def _without_thinking(message: Message, start: int = 0) -> Message:
    old = message["content"]
    new = [*old[:start], *[block for block in old[start:] if block["type"] not in THINKING]]
    return message if len(new) == len(old) else {**message, "content": new}


def leave_out_thinking(messages: Messages, start: At = (0, 0)) -> list[Message]:
    """Leave out all thinking from the place `start` on."""
    (first, block), result = start, list(messages)
    for i in search.holding(messages[first:], THINKING):
        result[first + i] = _without_thinking(messages[first + i], 0 if i else block)
    return result


def leave_out_last_thinking(messages: Messages) -> list[Message]:
    """Leave out the thinking of the last turn that the assistant spoke in."""
    spoke = max((i for i, each in enumerate(messages) if each["role"] == "assistant"), default=0)
    start = max((i for i in range(spoke) if blocks.starts_turn(messages[i])), default=0)
    return leave_out_thinking(messages, (start, 0))


def leave_out_open_calls(messages: Messages, *, keep_last: bool = False) -> list[Message]:
    """Leave out each server call that has no result, and each result that has no call.

    `keep_last` spares the calls that may still be answered, since no user content follows them.
    """
    calls, unpaired = search.OpenCalls(), set[At]()
    for at, block in located(messages):
        if messages[at[0]]["role"] != "user":
            earlier = calls.see(block, at)
            is_result = blocks.is_server_result(block)
            if is_result and not earlier:
                unpaired.add(at)
            elif earlier and not is_result:  # A new call has taken the id of an open one.
                unpaired.add(earlier[1])
        elif block["type"] != "tool_result":
            unpaired.update(place for _, place in calls.values())
            calls.clear()
    if not keep_last:
        unpaired.update(place for _, place in calls.values())
    return _leave_out(messages, unpaired) if unpaired else list(messages)


def leave_out_ids(messages: Messages, ids: Collection[str]) -> list[Message]:
    """Leave out the blocks with these server ids. Readable advice stays as text."""

    def unless_listed(block: Block, _: At) -> Block | None:
        return None if block["type"] in THINKING and blocks.server_id_of(block) in ids else block

    # Thinking can go without disturbing the rest of its turn's.
    messages = map_blocks(messages, unless_listed, THINKING)
    places = {at for at, block in located(messages) if blocks.server_id_of(block) in ids}
    return text_before_calls(_leave_out(messages, places), prompts.ADVICE_LABEL)


def _leave_out(messages: Messages, places: Container[At]) -> list[Message]:
    """Leave out the blocks at these places. Readable advice stays as text."""
    gone: set[str] = set()

    def change(block: Block, at: At) -> Block | None:
        if at in places:
            if block["type"] in blocks.SERVER_CALLS:
                gone.add(block["id"])
            return _advice_as_text(block)
        caller = field(block, "caller", "tool_id")
        # A call made by code that is gone stands as a direct one, so that its result is kept.
        is_stranded = isinstance(caller, str) and caller in gone
        return blocks.without(block, "caller") if is_stranded else block

    return edit_blocks(messages, change)


def leave_out_advisor(messages: Messages, ids: Collection[str] | None = None) -> list[Message]:
    """Leave out the advisor's calls and results, or only those with these ids.

    Readable advice stays as text.
    """

    def change(block: Block, _: At) -> Block | None:
        if blocks.is_advisor_call(block) and (ids is None or block["id"] in ids):
            return None
        if block["type"] == blocks.ADVISOR_RESULT and (ids is None or block["tool_use_id"] in ids):
            return _advice_as_text(block)
        return block

    edited = edit_blocks(messages, change, ("server_tool_use", blocks.ADVISOR_RESULT))
    return text_before_calls(edited, prompts.ADVICE_LABEL)


def _advice_as_text(block: Block) -> Block | None:
    """Turn an advisor's result into labelled text, or return None if it has no readable advice."""
    is_advice = block["type"] == blocks.ADVISOR_RESULT and not blocks.is_declined(block)
    advice = field(block, "content", "text") if is_advice else None
    return text_block(f"{prompts.ADVICE_LABEL}{advice}") if advice else None


def leave_out_client_advisor(messages: Messages) -> list[Message]:
    """Leave out a client-side advisor's calls and results. Its advice stays as text.

    They bear the name of the server's advisor tool, so they cannot stay beside it.
    """
    calls: dict[str, At] = {}
    stand_ins: dict[At, Block | None] = {}
    for at, block in located(messages):
        if block["type"] == "tool_use" and block["name"] == blocks.ADVISOR:
            calls[block["id"]] = at
        elif block["type"] == "tool_result":
            call, advice = calls.pop(block["tool_use_id"], None), block.get("content")
            if call and isinstance(advice, str):
                as_text = text_block(prompts.ADVICE_LABEL + advice)
                stand_ins |= {call: None if block.get("is_error") else as_text, at: None}
    if not stand_ins:
        return list(messages)
    edited = edit_blocks(messages, lambda block, at: stand_ins.get(at, block))
    return text_before_calls(edited)  # Any text may have stood before a call that is gone.


def leave_out_client_calls(messages: Messages) -> list[Message]:
    return edit_blocks(messages, lambda block, _: None if block["type"] == "tool_use" else block)


def leave_out_empty_text(messages: Messages) -> list[Message]:
    return edit_blocks(messages, lambda block, _: without_empty_text(block))


def without_empty_text(block: Block) -> Block | None:
    """Return None for an empty text block, and a tool result without its empty texts."""
    if block["type"] == "text":
        return block if block["text"] else None
    if block["type"] == "tool_result":
        parts = blocks_of(block)
        kept = [part for part in parts if part["type"] != "text" or part["text"]]
        if len(kept) < len(parts):
            return {**block, "content": kept or ""}
    return block


def as_the_server_kept_it(messages: Messages) -> list[Message]:
    """Remove the SDK's own fields, and the attempts that a fallback model replaced.

    Thinking was never signed over either, so this voids none.
    """
    run_of = blocks.run_numbers(messages)
    fallbacks = [at for at, block in located(messages) if block["type"] == "fallback"]
    last_fallback = {run_of[at[0]]: at for at in fallbacks}
    unanswered = search.OpenCalls().after(blocks.all_blocks(messages) if last_fallback else ())

    def change(block: Block, at: At) -> Block | None:
        kind = block["type"]
        is_unanswered = kind in blocks.SERVER_CALLS and block["id"] in unanswered
        if (kind in blocks.REPLACED or is_unanswered) and at < last_fallback.get(run_of[at[0]], at):
            return None
        return blocks.without(block, "parsed_output") if "parsed_output" in block else block

    return map_blocks(messages, change)


def leave_out_references(messages: Messages, declared: Collection[str]) -> list[Message]:
    """Leave out what points at a tool that is not declared."""

    def is_stale(part: Block) -> bool:
        return any(name not in declared for name in blocks.references({"content": [part]}))

    def change(block: Block, at: At) -> Block | None:
        if block["type"] in blocks.TOOL_CHANGES:
            name = blocks.changed_tool(block)[0]
            return block if name is None or name in declared else None
        if any(change(each, at) is None for each in blocks.tool_changes_in(block)):
            # A signed summary cannot be edited, so it goes on as text.
            return text_block(f"{prompts.SUMMARY_LABEL}{block.get('content')}")
        if all(name in declared for name in blocks.references(block)):
            return block
        content = block["content"]
        if isinstance(content, dict):
            kept = [part for part in content["tool_references"] if not is_stale(part)]
            return {**block, "content": {**content, "tool_references": kept}}
        gone = prompts.GONE_TOOL.format
        parts = [text_block(gone(name=p["tool_name"])) if is_stale(p) else p for p in content]
        return {**block, "content": parts}

    return edit_blocks(messages, change)


def removal_of(name: str) -> list[Block]:
    """Make the blocks that switch a tool off: a line of text, and a `tool_removal`.

    The text is there because the executor was told to use the tool.
    """
    line = text_block(prompts.SWITCHED_OFF.format(name=name))
    return [line, blocks.tool_change("tool_removal", name)]


def leave_out_tool_changes(messages: Messages, only: Container[Any] | None = None) -> list[Message]:
    """Leave out the changes of all tools, or of those named in `only`, with their text."""

    def change(block: Block, at: At) -> Block | None:
        is_system = messages[at[0]]["role"] == "system"
        if block["type"] in blocks.TOOL_CHANGES:
            name = blocks.changed_tool(block)[0]
        elif is_system and (line := _SWITCHED_OFF.match(block.get("text", ""))):
            name = line[1]
        else:
            return block
        return None if only is None or name in only else block

    return map_blocks(messages, change)


def system_as_user_text(messages: Messages) -> list[Message]:
    """Turn system messages into labelled user text, for a model that takes none."""
    result = []
    for message in leave_out_tool_changes(messages):
        if message["role"] != "system":
            result.append(message)
        elif texts := [b for b in blocks_of(message) if b["type"] == "text" and b["text"].strip()]:
            labelled = [{**block, "text": prompts.SYSTEM_LABEL + block["text"]} for block in texts]
            result.append(blocks.user_message(labelled))
    return result


def text_before_calls(messages: Messages, prefix: str = "") -> list[Message]:
    """Move a reply's client calls to its end, if text that starts with `prefix` follows them.

    Some models refuse text after the last call. If thinking would move, the reply loses all of it.
    """
    followers = {b for a, b in set(pairwise(search.kinds_in(messages))) if a == "tool_use"}
    if followers <= {"tool_use", "tool_result"}:
        return list(messages)
    result = []
    for role, run in blocks.runs(messages):
        content = list(blocks.all_blocks(run)) if role == "assistant" else []
        calls = [j for j, block in enumerate(content) if block["type"] == "tool_use"]
        late = content[calls[-1] :] if calls else []
        if any(block["type"] == "text" and block["text"].startswith(prefix) for block in late):
            if any(block["type"] in THINKING for block in content[calls[0] :]):
                content = [block for block in content if block["type"] not in THINKING]
            content.sort(key=lambda block: block["type"] == "tool_use")
            run = [{**run[0], "content": content}]
        result += run
    return result


def tools_in_effect(tools: Sequence[Block], messages: Messages) -> list[Block]:
    """Return the tools on offer after the history's tool changes, as a `tools` list."""
    declared = {tool["name"]: tool for tool in tools if tool.get("name")}
    changed: dict[str, Block | None] = {}
    for block in chain.from_iterable(map(blocks.tool_changes_in, blocks.all_blocks(messages))):
        name, definition = blocks.changed_tool(block)
        if name and (tool := definition or declared.get(name)):
            declared[name] = tool
            added = block["type"] == "tool_addition"
            changed[name] = blocks.without(tool, "defer_loading") if added else None
    result = [changed.pop(tool.get("name", ""), tool) for tool in tools]
    return [tool for tool in (*result, *changed.values()) if tool]


def with_tools(request: Request, tools: Sequence[Block]) -> Request:
    """Return the request with these tools. If all are deferred, which the API refuses, none is."""
    if all(tool.get("defer_loading") for tool in tools):
        tools = [blocks.without(tool, "defer_loading") for tool in tools]
    return {**request, "tools": list(tools)} if tools else blocks.without(request, "tools")
