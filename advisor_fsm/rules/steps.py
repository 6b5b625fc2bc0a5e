"""The repairs that the catalog names, and what an error's words say that one is to act on.

Each repair returns a new request, and leaves its input alone.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ..history import Cursor, attachments, cleanup, content, edits
from ..history.cursor import ending_of
from ..wire import At, Block, Message, Request, blocks
from ..wire.blocks import all_blocks, blocks_of, field, is_advisor_tool, without
from ..wire.models import MIN_TOKENS, bare_model, lookup, platform_of, within_limits

Step = Callable[..., Request]
"""A repair. It takes a request, and then any subjects of its rule."""
Target = Callable[[Request, str], list[str]]
"""Finds the subjects of a repair, given the request and the words of the API's error."""

_POSITION = re.compile(r"messages\.(\d{1,6})(?:\.content\.(\d{1,6})(\S*))?")
_KIND_IN_PATH = re.compile(r".*\.(image|pdf|document)\.source", re.IGNORECASE)
_KIND_IN_WORDS = re.compile(r"(?<![\w=/-])(image|pdf|document)s?(?![\w/-])", re.IGNORECASE)
_EXTRA_FIELD = re.compile(r"([\w.\-]{1,200}): Extra inputs are not permitted", re.IGNORECASE)
_LIMITS: dict[str, Callable[[Block], int]] = {
    r"(\d{1,9}) pixels": lambda block: attachments.image_of(block).side,
    r"> (\d{1,12}) bytes": lambda block: len(attachments.data_of(block) or ""),
    r"(\d{1,9}) PDF pages": attachments.pages_of,
}


def on_messages(edit: edits.MessagesEdit) -> Step:
    """Make a repair of a request from an edit of its messages."""
    return lambda draft: {**draft, "messages": edit(draft["messages"])}


def drop_advisor(draft: Request) -> Request:
    """Leave out the advisor tool, wherever it is defined, and its blocks."""

    def without_inline(block: Block, _: At) -> Block | None:
        return None if is_advisor_tool(blocks.changed_tool(block)[1]) else block

    messages = edits.leave_out_advisor(draft["messages"])
    messages = edits.map_blocks(messages, without_inline, blocks.TOOL_CHANGES)
    tools = [tool for tool in draft.get("tools", ()) if not is_advisor_tool(tool)]
    return edits.with_tools({**draft, "messages": messages}, tools)


def drop_stranded_advice(draft: Request) -> Request:
    """Leave out the advisor's blocks if the request does not declare the tool."""
    # A bare list of messages says nothing about tools.
    if draft.keys() == {"messages"} or blocks.advisor_in(draft.get("tools")):
        return draft
    return {**draft, "messages": edits.leave_out_advisor(draft["messages"])}


def drop_encrypted_advice(draft: Request) -> Request:
    """Leave out the consultations whose advice is encrypted, or all of them if none is."""
    advice = filter(blocks.is_advice, all_blocks(draft["messages"]))
    ids = {b["tool_use_id"] for b in advice if field(b, "content", "encrypted_content")}
    return {**draft, "messages": edits.leave_out_advisor(draft["messages"], ids or None)}


def fail_over(draft: Request) -> Request:
    """Leave out the advisor and its beta, for an endpoint that does not have it."""
    return drop_advisor(blocks.without_beta(draft, blocks.ADVISOR_BETA))


def repair_definition(draft: Request) -> Request:
    """Give the advisor tool its fixed name, a bare model id and a `max_tokens` within limits."""

    def repaired(tool: Block) -> Block:
        if not is_advisor_tool(tool) or not isinstance(tool.get("model"), str):
            return tool
        tool = {**tool, "name": blocks.ADVISOR, "model": bare_model(tool["model"])}
        if type(tool.get("max_tokens")) is int:
            tool["max_tokens"] = within_limits(tool["max_tokens"], tool["model"])
        return tool

    return {**draft, "tools": [repaired(tool) for tool in draft.get("tools", ())]}


def repair_tools(draft: Request) -> Request:
    """Leave out exact duplicates, uncache the deferred tools, and load all if all are deferred."""
    first: dict[str, Block] = {}
    tools = []
    for tool in draft["tools"]:
        twin = first.setdefault(tool["name"], tool) if tool.get("name") else tool
        if twin is tool or twin != tool:
            tools.append(without(tool, "cache_control") if tool.get("defer_loading") else tool)
    return edits.with_tools(draft, tools)


def fold_system_messages(draft: Request) -> Request:
    """Turn system messages into user text, and apply their tool changes to `tools`."""
    if all(message["role"] != "system" for message in draft["messages"]):
        return draft
    tools = edits.tools_in_effect(draft.get("tools", ()), draft["messages"])
    messages = edits.system_as_user_text(draft["messages"])
    return edits.with_tools({**draft, "messages": messages}, tools)


def drop_references(draft: Request) -> Request:
    """Leave out the references to tools that are not declared."""
    cursor = Cursor().see(*draft["messages"])
    return {**draft, "messages": cleanup.without_void_references(draft, cursor)}


def ask_to_continue(draft: Request) -> Request:
    """Leave out the open calls, and follow what is left of the reply with a user message."""
    if ending_of(messages := draft["messages"]).role != "assistant":
        return draft
    messages = cleanup.finish_messages(messages, edits.leave_out_open_calls(messages), bound=False)
    is_left = ending_of(messages).role == "assistant"
    return {**draft, "messages": [*messages, dict(cleanup.CONTINUE)] if is_left else messages}


def strip_prefill(draft: Request) -> Request:
    messages = draft["messages"]
    last = (len(messages) - 1, len(blocks_of(messages[-1])) - 1)

    def change(block: Block, at: At) -> Block | None:
        if at != last or block["type"] != "text":
            return block
        return None if blocks.is_blank(block) else {**block, "text": block["text"].rstrip()}

    return {**draft, "messages": edits.map_blocks(messages, change)}


def add_betas(draft: Request) -> Request:
    betas = blocks.split_betas(",".join(draft["betas"]))
    return Cursor().see(*draft["messages"]).with_betas({**draft, "betas": betas})


def fit_breakpoints(draft: Request) -> Request:
    draft = content.fit_prefix(draft)
    return {**draft, "messages": content.fit_messages(draft, draft["messages"])}


def auto_choice(draft: Request) -> Request:
    """Set `tool_choice` to auto, keeping its other options."""
    if "tool_choice" not in draft:
        return draft
    return {**draft, "tool_choice": without(draft["tool_choice"], "name") | {"type": "auto"}}


def repair_thinking(draft: Request, *refused: str) -> Request:
    """Set the nearest type of thinking that each model takes, other than a `refused` one."""

    def nearest(entry: Request, thinking: Any) -> Any:
        model, kind = lookup(str(entry.get("model"))), field(thinking, "type")
        if not (model.refuses_thinking(kind) or kind in refused):
            return thinking
        if kind != "disabled" and not (model.refuses_thinking("adaptive") or "adaptive" in refused):
            return without(thinking, "budget_tokens") | {"type": "adaptive"}
        room = entry.get("max_tokens") or draft.get("max_tokens")
        if kind == "adaptive" and model.manual_thinking and type(room) is int and room > MIN_TOKENS:
            return {"type": "enabled", "budget_tokens": max(MIN_TOKENS, room // 2)}
        return None  # The model's default.

    own = nearest(draft, draft.get("thinking"))
    draft = {**draft, "thinking": own} if own else without(draft, "thinking")
    if isinstance(draft.get("fallbacks"), list):
        fallbacks = []
        for entry in draft["fallbacks"]:
            inherited = field(entry, "thinking") or own
            if isinstance(entry, dict) and (repaired := nearest(entry, inherited)) != inherited:
                default = "disabled" if field(inherited, "type") == "adaptive" else "adaptive"
                entry = {**entry, "thinking": repaired or {"type": default}}
            fallbacks.append(entry)
        draft["fallbacks"] = fallbacks
    return draft


def leave_out_empty_thinking(draft: Request) -> Request:
    def change(block: Block, _: At) -> Block | None:
        is_empty = block["type"] == "thinking" and not str(block.get("thinking") or "").strip()
        return None if is_empty else block

    return {**draft, "messages": edits.edit_blocks(draft["messages"], change)}


def fit_attachments(draft: Request, platform: str | None = None) -> Request:
    limits = attachments.Limits.of(draft, platform_of(draft, platform))
    return {**draft, "messages": attachments.fit(draft, limits)}


def leave_out_attachments(draft: Request, *fingerprints: str) -> Request:
    """Put a note in place of each attachment that has one of these fingerprints."""

    def change(block: Block) -> Block:
        is_meant = attachments.fingerprint(block) in fingerprints
        return attachments.note_for(block, "was refused by the API") if is_meant else block

    return {**draft, "messages": attachments.map_attachments(draft["messages"], change)}


def replace_surrogates(draft: Request) -> Request:
    return {**draft, **content.without_surrogates(without(draft, *blocks.OUTSIDE_THE_BODY))}


def leave_out_stranded_citations(draft: Request) -> Request:
    """Remove the citations whose sources are not in the history."""
    sources = content.Sources(all_blocks(draft["messages"]))
    messages = content.map_citations(draft["messages"], lambda c: c if sources.has(c) else None)
    return {**draft, "messages": messages}


def leave_out_citations(draft: Request) -> Request:
    return {**draft, "messages": content.map_citations(draft["messages"], lambda _: None)}


def leave_out_searches(draft: Request) -> Request:
    """Leave out the web searches, with their results and the citations of those."""
    results = [b for b in all_blocks(draft["messages"]) if b["type"] == "web_search_tool_result"]
    kept = edits.leave_out_ids(draft["messages"], {block["tool_use_id"] for block in results})
    kept = edits.leave_out_open_calls(kept, keep_last=True)
    return leave_out_stranded_citations({**draft, "messages": kept})


def add_compact_edit(draft: Request) -> Request:
    return Cursor().see(*draft["messages"]).with_compact_edit(draft)


def without_running_code(messages: edits.Messages) -> list[Message]:
    """Leave out the open calls if one is code, which cannot go on without its container."""
    calls = Cursor().see(*messages).open_calls.values()
    is_running = any("code_execution" in call["name"] for call, _ in calls)
    return edits.leave_out_open_calls(messages) if is_running else list(messages)


end_running_code = on_messages(without_running_code)


def leave_container(draft: Request, *gone: str) -> Request:
    """Leave off the request's container if it is `gone`, and any code that was running in it."""
    if blocks.container_of(draft) not in gone:
        return draft
    rest = without(draft["container"], "id") if isinstance(draft["container"], dict) else None
    return end_running_code({**draft, "container": rest} if rest else without(draft, "container"))


def fit_api_version(draft: Request) -> Request:
    """Remove what the newer API lacks: sampling, users' citations and assistants' documents."""

    def change(block: Block, at: At) -> Block:
        if draft["messages"][at[0]]["role"] == "user":
            return content.without_citations(block)
        if block["type"] != "document":
            return block
        if field(block, "source", "type") == "text" and (text := field(block, "source", "data")):
            return blocks.text_block(text)
        return attachments.note_for(block, "is the assistant's")

    messages = edits.map_blocks(draft["messages"], change)
    return _without_params({**draft, "messages": messages}, *blocks.SAMPLING)


def _without_params(draft: Request, *names: str) -> Request:
    draft = without(draft, *names)
    if any(name in (draft.get("extra_body") or ()) for name in names):
        draft["extra_body"] = without(draft["extra_body"], *names)
    return draft


def leave_out_fields(draft: Request, *paths: str) -> Request:
    """Remove the fields that `at_fields` found.

    A parameter of the request is not the library's to drop, unless it is for sampling.
    """
    for path in paths:
        part, holder, name = path.split(".")
        if not part and name in blocks.SAMPLING:
            draft = _without_params(draft, name)
        elif part in ("messages", "tools", "system") and part in draft:
            draft = {**draft, part: content.without_field(draft[part], part, holder, name)}
    return draft


def at_attachments(request: Request, words: str) -> list[str]:
    """Fingerprint the fewest attachments that are sure to include the one that an error means."""
    kind = _KIND_IN_PATH.match(words.replace("\n", " ")) or _KIND_IN_WORDS.search(words)
    is_pdf, is_url = kind and kind[1].lower() != "image", "unable to download" in words.lower()
    kinds = ["document"] if is_pdf else ["image", "document"] if is_url else ["image"]

    def candidates(content: list[Block]) -> list[Block]:
        found = (each for each in attachments.attachments_in(content) if each["type"] in kinds)
        sources = ("url",) if is_url else ("base64", "url", "file")
        return [each for each in found if field(each, "source", "type") in sources]

    every = candidates(list(all_blocks(request["messages"])))
    chosen: list[Block] = []
    for pattern, size_of in _LIMITS.items():
        if limit := re.search(pattern, words):
            chosen += [each for each in every if size_of(each) > int(limit[1])]
            if "PDF" in pattern and not chosen:
                chosen = _oldest_beyond(every, int(limit[1]))
    if not chosen:
        named = next(filter(None, map(candidates, _places(request, words))), every)
        chosen = list(filter(attachments.looks_damaged, named)) or named
    return list(map(attachments.fingerprint, chosen))


def _oldest_beyond(documents: list[Block], most_pages: int) -> list[Block]:
    """Return the oldest documents, which must go for the rest to fit in `most_pages`."""
    for at in reversed(range(len(documents))):
        if (most_pages := most_pages - attachments.pages_of(documents[at])) < 0:
            return documents[: at + 1]
    return []


def _places(request: Request, words: str) -> Iterator[list[Block]]:
    """Yield the blocks that a position in an error may mean, the most exact first.

    The API merges neighbouring messages of one role, so its index may not be the request's.
    """
    if not (position := _POSITION.search(words)):
        return
    index, messages = int(position[1]), request["messages"]
    merged = [run for _, run in islice(blocks.runs(messages), index, index + 1)]
    for message in (*merged, messages[index : index + 1]):
        content = list(all_blocks(message))
        named = content[int(position[2]) :][:1] if position[2] else []
        if inner := re.match(r"(?:\.tool_result)?\.content\.(\d{1,6})", position[3] or ""):
            results = (each for each in named if each["type"] == "tool_result")
            yield [part for each in results for part in blocks_of(each)[int(inner[1]) :][:1]]
        yield named
        yield content


def at_fields(_request: Request, words: str) -> list[str]:
    """List each field that an error refuses, as `PART.HOLDER.NAME`.

    The part is a parameter such as `messages`. The holder is a block's type or the field above.
    """
    found = []
    for path in _EXTRA_FIELD.findall(words):
        *above, name = path.removeprefix("body.").split(".")
        holder = next((each for each in reversed(above) if not each.isdigit()), "")
        found.append(f"{above[0] if above else ''}.{holder}.{name}")
    return found


def at_the_container(request: Request, _words: str) -> list[str]:
    return list(filter(None, [blocks.container_of(request)]))


def at_thinking_types(_request: Request, words: str) -> list[str]:
    return re.findall("adaptive|enabled|disabled|between_tools", words.lower())[:1]
