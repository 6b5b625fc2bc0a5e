"""The rules about a history, judged in one pass.

`Scan.run` is the hot loop. It handles ordinary text, calls and results inline and leaves all else
to the methods below it. It trusts shapes: a wrong one raises, and `check` then takes its slow path.
"""

from collections.abc import Sequence
from typing import Any

from ..history import Cursor, Limits, Messages, attachments, content, pairs
from ..history.edits import located
from ..wire import At, Block, Message, Model, Params, blocks
from .catalog import Findings, Path, printable

Place = tuple[int, ...]

WRONG_SHAPE = (TypeError, KeyError, AttributeError)
_UNSEEN = ""
_ID_BYTES = bytes(c for c in range(128) if blocks.ID_PATTERNS["tool_use"].fullmatch(chr(c)))
_WORST_ESCAPE = len("\\u0000")
_FRAME = 200
"""More than the bytes of JSON around the text of one message, or of one call and its result."""


class Contents:
    """Checks what blocks hold: their fields, attachments, citations, characters and size."""

    def __init__(self, found: Findings) -> None:
        self.add = found.add
        self.breakpoints: list[tuple[Path, Any]] = []
        self.attachments: list[tuple[Place, Block]] = []
        self.newly_refused: list[tuple[Path, str]] = []
        """What only the newer version of the API refuses."""
        self.unmeasured: list[Any] = []
        """All that may hold a surrogate, or is of a size that `Scan` has not counted."""
        self.has_citations = False
        self.is_plain = True

    def fields(self, kind: str, holder: Block, at: Place) -> None:
        """Note the cache breakpoint of a message or block, and report fields that do not belong."""
        if control := holder.get("cache_control"):
            self.breakpoints.append((at, control))
        if holder.keys() <= content.FIELDS.get(kind, frozenset()):
            return
        stray = content.stray_fields(kind, holder)
        names = holder.keys() - content.FIELDS[kind] if kind in content.FIELDS else stray
        for name in sorted(names, key=str):
            if name == "parsed_output":
                self.add("parsed-output", at)
            elif name == "tool_calls" and holder[name]:
                self.add("shape", _path(at, name), "tool_use blocks in content, not tool_calls")
            else:
                self.add("stray-field" if name in stray else "unknown-field", _path(at, name), name)

    def block(self, block: Block, at: Place, role: str) -> None:
        """Check a block that has more than its usual fields, or is of a rarer type."""
        kind = block["type"]
        self.fields(kind, block, at)
        if kind == "text":
            if block.get("citations"):
                self.has_citations = True
                self.unmeasured.append(block["citations"])
                if role == "user":
                    self.newly_refused.append((_path(at, "citations"), "citations"))
        elif kind == "tool_result":
            if block.get("is_error") and content.is_empty(block):
                self.add("empty-error", at)
            elif block.get("is_error") and not blocks.is_all_text(block):
                self.add("error-not-text", at)
        elif kind in blocks.THINKING:
            if content.is_unsigned(block):
                self.add("unsigned-thinking", at)
            self.unmeasured.append(block)
        elif kind in ("server_tool_use", blocks.ADVISOR_RESULT):
            self.unmeasured.append(block)
        elif kind != "tool_use":
            self._rare_block(block, at, role)

    def _rare_block(self, block: Block, at: Place, role: str) -> None:
        if block["type"] == "compaction" and block.get("content") == "":
            self.add("empty-compaction", at)
        elif block["type"] == "document" and role == "assistant":
            self.newly_refused.append((at, "document"))
        self.attachments += [(at, each) for each in attachments.attachments_in([block])]
        has_data = attachments.data_of(block)
        self.unmeasured.append(blocks.without(block, "source") if has_data else block)

    def finish(self, messages: Messages, params: Params, platform: str, text_size: int) -> None:
        """Check the rules that need all blocks to have been seen."""
        limits = Limits.of(params, platform)
        if self.attachments:
            self._check_attachments(limits)
        if self.has_citations and not blocks.continues_thread(params):
            for at in content.stranded_in(messages):
                self.add("stranded-citation", at)
        if version_of(params) >= blocks.API_VERSION:
            sampling = [(name, name) for name in blocks.SAMPLING if name in params]
            for path, name in (*sampling, *self.newly_refused):
                self.add("api-version", path, name, version_of(params))
        head = {name: params[name] for name in params if name not in blocks.OUTSIDE_THE_BODY}
        try:
            self._measure(head | {"messages": messages}, limits, text_size)
        except (RecursionError, TypeError, ValueError):
            self.add("shape", "", "JSON data that is not nested without end")

    def _check_attachments(self, limits: Limits) -> None:
        usable = []
        for at, block in self.attachments:
            if block["type"] == "image" and (why := limits.why_never(block)):
                self.add("unusable-image", at, why)
                continue
            if attachments.relabelled(block) is not block:
                kind = attachments.image_of(block).media_type
                self.add("media-type", at, blocks.field(block, "source", "media_type"), kind)
            if block["type"] == "image":
                usable.append((at, attachments.image_of(block).side))
        if len(usable) > limits.images:
            self.add("many-images", usable[0][0], len(usable), limits.images)
        for at, side in usable if len(usable) > attachments.MANY_IMAGES else ():
            if side > attachments.MAX_SIDE_AMONG_MANY:
                self.add("large-among-many", at, side, len(usable))

    def _measure(self, body: Params, limits: Limits, text_size: int) -> None:
        """Check the request's size, and look for lone surrogates.

        Reading all of a request is slow, so it is done only where a quick look calls for it.
        """
        uncounted = [self.unmeasured, {**body, "messages": None}]
        size, may_hold_surrogate, is_plain = content.measure(uncounted)
        self.is_plain &= is_plain
        for path in content.paths_to_surrogates(body) if may_hold_surrogate else ():
            self.add("lone-surrogate", path)
        encoded = sum(len(attachments.data_of(block) or "") for _, block in self.attachments)
        frames = _FRAME * (len(body["messages"]) + len(self.unmeasured))
        if _WORST_ESCAPE * (text_size + size) + encoded + frames > limits.request_bytes:
            excess = attachments.size_in_bytes(body) - limits.request_bytes
            if excess > 0:
                rule = "heavy-attachments" if encoded > excess else "too-large"
                self.add(rule, "messages", f"{limits.request_bytes >> 20} MB")


def version_of(params: Params) -> str:
    """Return the API version that a request names in its headers, or else an empty string."""
    headers = params.get("extra_headers")
    named = headers.items() if isinstance(headers, dict) else ()
    found = next((value for name, value in named if str(name).lower() == "anthropic-version"), "")
    return found if isinstance(found, str) else ""


def _path(at: Place, name: object) -> str:
    return f"messages.{'.content.'.join(map(str, at))}.{printable(str(name)[:100])}"


class Scan:
    """One pass over a history. It reports problems, and keeps the facts that `check` needs next."""

    def __init__(
        self, messages: Sequence[Message], executors: list[Model], found: Findings, *, partial: bool
    ) -> None:
        """Prepare the pass. `partial` means that the server holds the messages before these."""
        self.messages, self.executors, self.add = messages, executors, found.add
        self.partial = partial
        self.size = 0
        self.usual_names: set[str] = set()
        self.open_calls: dict[str, At] = {}
        self.server_ids: dict[str, int] = {}
        self.answerable: tuple[int, set[str]] = (-1, set())
        self.blank_texts: set[int] = set()
        self.fallbacks: dict[int, At] = {}
        self.contents = Contents(found)
        self.threshold_compaction: At | None = None
        self.references: list[tuple[At, str]] = []
        self.inline_tools: list[tuple[At, Block]] = []
        self.offered: dict[str, bool] = {}
        self.first_thinking: At | None = None
        self.first_advisor_block: At | None = None
        self.last_advisor_call = -1
        self.has_tool_change = self.has_signed_summary = False
        self.last_role = _UNSEEN
        self.last_assistant_run = -1
        self.landmarks: set[int] = set()

    def run(self) -> None:
        """Read every message. Raises one of `WRONG_SHAPE` for a malformed one."""
        open_calls, names = self.open_calls, self.usual_names
        calls: dict[str, At] = {}
        ids: list[str] = []
        previous, start, size = _UNSEEN, -1, 0
        last_text = user_start = -1
        kind = "text"
        is_space, contents = str.isspace, self.contents
        look_later = contents.unmeasured.append
        for i, message in enumerate(self.messages):
            role = message["role"]
            if len(message) != 2:
                contents.fields("message", message, (i,))
            if role == "user":
                if previous != "user":
                    if previous == "system":
                        self.add("system-placement", (i - 1,), "comes before a user message")
                    elif kind != "tool_use" and (calls or kind != "text"):
                        self.end_assistant_run(start, i, calls)
                    previous, user_start = role, i
                content = message["content"]
                if type(content) is str:
                    size += len(content)
                    if not content.isascii():
                        look_later(content)
                    last_text = i
                    if not content or is_space(content):
                        self.blank(i, content)
                    if open_calls:
                        self.close_open_calls()
                    continue
                j = -1
                for block in content:
                    j += 1
                    kind = block["type"]
                    if kind == "tool_result":
                        at = calls.pop(block["tool_use_id"], None)
                        if at is None or last_text >= user_start or open_calls:
                            self.unusual_result(block, (i, j), at, start, last_text >= user_start)
                        body = block.get("content")
                        if type(body) is str:
                            size += len(body)
                            if not body.isascii():
                                look_later(body)
                        elif body is not None:
                            self.result_parts(body, (i, j))
                        if len(block) != 3 or body is None:
                            contents.block(block, (i, j), role)
                    else:
                        last_text = i
                        if open_calls:
                            self.close_open_calls()
                        if kind == "text":
                            text = block["text"]
                            size += len(text)
                            if is_space(text) or not text or len(block) != 2:
                                self.unusual_text(block, (i, j), role)
                            elif not text.isascii():
                                look_later(text)
                        else:
                            self.user_block(block, (i, j))
            elif role == "assistant":
                if previous != "assistant":
                    if calls:
                        self.unanswered(calls)
                    previous, start, kind = role, i, "text"
                content = message["content"]
                if type(content) is str:
                    size += len(content)
                    if not content.isascii():
                        look_later(content)
                    kind = "text"
                    if not content or is_space(content):
                        self.blank(i, content)
                    continue
                j = -1
                for block in content:
                    j += 1
                    kind = block["type"]
                    if kind == "text":
                        text = block["text"]
                        size += len(text)
                        if is_space(text) or not text or len(block) != 2:
                            self.unusual_text(block, (i, j), role)
                        elif not text.isascii():
                            look_later(text)
                    elif kind == "tool_use":
                        call_id = block["id"]
                        if call_id in calls:
                            self.add("duplicate-call-id", (i, j), call_id)
                        calls[call_id] = i, j
                        ids.append(call_id)
                        look_later(given := block["input"])
                        if block["name"] not in names or type(given) is not dict:
                            self.unusual_call(block, (i, j))
                        if len(block) != 4:
                            contents.fields(kind, block, (i, j))
                    elif kind != "thinking" or len(block) != 3 or not block.get("signature"):
                        self.assistant_block(block, (i, j), start)
                    else:
                        look_later(block)
                        self.first_thinking = self.first_thinking or (i, j)
            else:
                _require(role == "system")
                if self.system_message(i, previous):
                    if previous == "assistant":
                        self.end_assistant_run(start, i, calls)
                    self.unanswered(calls)
                    previous, kind = role, "text"
                continue
            if j < 0:
                _expect(content, list | tuple)
                self.blank(i, "")
        self.size += size
        self.landmarks.add(last_text)
        self.last_role, self.last_assistant_run = previous, start
        if previous == "assistant":
            self.end_assistant_run(start, len(self.messages), calls)
        self.unanswered(calls)
        self.finish(ids)

    def cursor(self) -> Cursor:
        """Return a cursor at the end of the history.

        It reads only the end and the `landmarks`, since ordinary tool rounds do not change it.
        """
        tail = max(self.last_assistant_run - 1, 0)
        cursor = Cursor().see(*[self.messages[i] for i in sorted(self.landmarks) if 0 <= i < tail])
        cursor.owed.clear()
        return cursor.see(*self.messages[tail:])

    @property
    def is_plain(self) -> bool:
        """Whether edits can read the request as it is: it has no SDK object, and no tuple."""
        kinds = {type(each.get("content")) for each in self.messages}
        return self.contents.is_plain and kinds <= {str, list, type(None)}

    def block_at(self, at: At) -> Block:
        return blocks.blocks_of(self.messages[at[0]])[at[1]]

    def located(self, start: int, end: int) -> list[tuple[At, Block]]:
        return [((start + i, j), block) for (i, j), block in located(self.messages[start:end])]

    def blank(self, i: int, text: str) -> None:
        """Report an empty message, or note one of whitespace for `finish` to judge."""
        if text:
            self.blank_texts.add(i)
        elif i < len(self.messages) - 1 or self.messages[i]["role"] != "assistant":
            self.add("empty-message", (i,))

    def unusual_call(self, block: Block, at: At) -> None:
        """Check a client call whose name is new, or whose input is not a plain dict."""
        if len(name := _expect(block["name"], str)) > content.MAX_NAME:
            self.add("call-name", _path(at, "name"))
        else:
            self.usual_names.add(name)
        if not isinstance(block["input"], dict):
            self.add("call-input", _path(at, "input"))
        self.contents.unmeasured.append(name)

    def unusual_text(self, block: Block, at: At, role: str) -> None:
        self.contents.unmeasured.append(block["text"])
        if len(block) != 2:
            self.contents.block(block, at, role)
        if not block["text"]:
            self.add("empty-text", at)
        elif blocks.is_blank(block):
            self.blank_texts.add(at[0])

    def unanswered(self, calls: dict[str, At]) -> None:
        """Report these client calls as having no result, and forget them."""
        for call_id, at in calls.items():
            self.add("unanswered-call", at, call_id)
        calls.clear()

    def close_open_calls(self) -> None:
        """Report the server calls that user content has cut off from their results."""
        for call_id, at in self.open_calls.items():
            self.add("open-server-call", at, call_id, self.block_at(at)["name"])
        self.open_calls.clear()

    def end_assistant_run(self, start: int, end: int, calls: dict[str, At]) -> None:
        """Check that a reply does not end in thinking, or in text after its last call."""
        if start < 0:
            return
        placed = self.located(start, end)
        if placed and placed[-1][1]["type"] in blocks.THINKING:
            self.add("trailing-thinking", placed[-1][0])
        if not calls:
            return
        last_call = max(calls, key=calls.__getitem__)
        texts = [at for at, block in placed if block["type"] == "text" and at > calls[last_call]]
        takes = {model.text_after_calls for model in self.executors}
        if texts and takes != {"yes"}:
            rule = "text-after-call" if "no" in takes else "text-after-call-risk"
            self.add(rule, texts[0], last_call)

    def unusual_result(self, block: Block, at: At, call: At | None, start: int, late: bool) -> None:
        """Check a result that has no call, follows other content, or may go to running code."""
        call_id = _expect(block["tool_use_id"], str)
        if call is None:
            if start < 0 and self.partial:
                return
            if self.answerable[0] != start:
                earlier = blocks.all_blocks(self.messages[start : at[0]])
                self.answerable = start, {b["id"] for b in earlier if b["type"] == "tool_use"}
            repeated = call_id in self.answerable[1]
            self.add("duplicate-result" if repeated else "orphan-result", at, call_id)
        elif late:
            self.add("results-first", at, call_id)
        elif blocks.is_programmatic(self.block_at(call)) and not blocks.is_all_text(block):
            self.add("programmatic-result", at, call_id)

    def result_parts(self, parts: Any, at: At) -> None:
        """Check the content of a tool result, where that is not a plain string."""
        if not isinstance(parts, list | tuple):
            self.contents.unmeasured.append(_expect(parts, str))
            return
        self.contents.is_plain &= type(parts) is list
        for index, part in enumerate(parts):
            kind = part["type"]
            if kind == "text":
                self.size += str.__len__(text := part["text"])
                if not text:
                    self.add("empty-text", (*at, index))
                elif not text.isascii():
                    self.contents.unmeasured.append(text)
                if len(part) == 2:
                    continue
            else:
                _require(kind != "tool_result" and blocks.block_fault(part) is None)
                self.references += [(at, name) for name in blocks.references({"content": [part]})]
            self.contents.block(part, (*at, index), "user")
        if len(parts) > 1 and content.mixes_references({"content": parts}):
            self.add("mixed-reference", at)

    def misplaced(self, block: Block, at: At, role: str) -> None:
        _require(blocks.block_fault(block, any_input=True) is None)
        self.add("misplaced-block", at, block["type"], role)

    def user_block(self, block: Block, at: At) -> None:
        """Check a user's block that is neither text nor a tool result."""
        _require(blocks.block_fault(block, any_input=True) is None)
        self.contents.block(block, at, "user")
        if pairs.owner_of(block):
            self.misplaced(block, at, "user")

    def assistant_block(self, block: Block, at: At, start: int) -> None:
        """Check an assistant's block that is neither text nor a client call."""
        kind = block["type"]
        self.landmarks.add(at[0])
        _require(isinstance(kind, str) and (kind != "tool_result" or not blocks.block_fault(block)))
        self.contents.block(block, at, "assistant")
        if kind in blocks.SERVER_CALLS:
            self.server_call(block, at, start)
        elif blocks.is_server_result(block):
            call_id = _expect(block["tool_use_id"], str)
            if self.open_calls.pop(call_id, None) is None and not self.partial:
                self.add("orphan-server-result", at, call_id, kind)
            if kind == blocks.ADVISOR_RESULT:
                self.first_advisor_block = self.first_advisor_block or at
            elif kind == "tool_search_tool_result":
                self.references += [(at, name) for name in blocks.references(block)]
        elif kind in blocks.THINKING:
            self.first_thinking = self.first_thinking or at
        elif kind == "fallback":
            self.fallbacks[start] = at
        elif kind == "compaction" and block.get("content"):
            self.offered.clear()
            if block.get("signature"):
                self.has_signed_summary = True
            else:
                self.threshold_compaction = at
            for change in blocks.tool_changes_in(block):
                if definition := blocks.changed_tool(change)[1]:
                    self.inline_tools.append((at, definition))
        elif pairs.owner_of(block) not in (None, "assistant"):
            self.misplaced(block, at, "assistant")

    def server_call(self, block: Block, at: At, start: int) -> None:
        call_id = block["id"]
        _require(isinstance(call_id, str) and isinstance(block["name"], str))
        self.match_pattern(block, at)
        if self.server_ids.get(call_id) == start or call_id in self.open_calls:
            self.add("duplicate-call-id", at, call_id)
        self.server_ids[call_id] = start
        self.open_calls[call_id] = at
        if blocks.is_advisor_call(block):
            self.first_advisor_block = self.first_advisor_block or at
            self.last_advisor_call = at[0]

    def match_pattern(self, call: Block, at: At) -> None:
        pattern = blocks.ID_PATTERNS.get(call["type"])
        if pattern and not pattern.fullmatch(call["id"]):
            self.add("id-pattern", at, call["id"], f"^{pattern.pattern}$")

    def system_message(self, i: int, previous: str) -> bool:
        """Check a system message, and return whether it takes a place in the order of roles."""
        message = self.messages[i]
        self.landmarks.add(i)
        _expect(message.get("content", ""), str | list | tuple)
        if message.get("content") or message.get("output_config"):
            for model in self.executors:
                if model.known and not model.system_messages:
                    self.add("system-unsupported", (i,), model.id)
        if blocks.is_directive(message):
            return False
        placed = self.located(i, i + 1)
        if not placed:
            self.add("empty-message", (i,))
        for at, block in placed:
            self.system_block(block, at)
        if previous == _UNSEEN and not self.partial:
            self.add("system-placement", (i,), "comes first")
        elif previous == "assistant":
            earlier = (self.messages[k] for k in range(i, -1, -1))
            before = next(message for message in earlier if message["role"] != "system")
            if not any(map(blocks.is_server_result, blocks.blocks_of(before)[-1:])):
                self.add("system-placement", (i,), "follows an assistant message")
            elif any(block["type"] in blocks.TOOL_CHANGES for _, block in placed):
                self.add("system-placement", (i,), "changes the tools of a paused turn")
        if self.open_calls:
            self.add("system-while-open", (i,), next(iter(self.open_calls)))
        return True

    def system_block(self, block: Block, at: At) -> None:
        kind = _expect(block["type"], str)
        if kind == "text":
            self.size += str.__len__(block["text"])
            self.unusual_text(block, at, "system")
            return
        if kind in blocks.TOOL_CHANGES:
            self.has_tool_change = True
            name, definition = blocks.changed_tool(block)
            if definition:
                self.inline_tools.append((at, definition))
            elif name:
                self.references.append((at, name))
            if name:
                self.offered[name] = kind == "tool_addition"
        elif pairs.owner_of(block):
            self.misplaced(block, at, "system")
        self.contents.block(block, at, "system")

    def finish(self, ids: list[str]) -> None:
        """Check the calls' ids, the blank messages, and the blocks that a fallback replaced."""
        if "".join(ids).encode(errors="replace").translate(None, _ID_BYTES) or not all(ids):
            for at, block in self.located(0, len(self.messages)):
                if block["type"] == "tool_use":
                    self.match_pattern(block, at)
        end = 0
        for i in sorted(self.blank_texts):
            if i >= end:
                start, end = self.run_around(i)
                if all(map(blocks.is_blank, blocks.all_blocks(self.messages[start:end]))):
                    self.add("blank-message", (i,))
        for start, last in self.fallbacks.items():
            for at, block in self.located(start, last[0] + 1):
                replaced = block["type"] in blocks.REPLACED
                if at < last and (replaced or at == self.open_calls.get(str(block.get("id")))):
                    self.add("before-fallback", at, block["type"])

    def run_around(self, i: int) -> tuple[int, int]:
        """Return the start and end of the neighbouring messages that have this one's role."""
        role, start, end = self.messages[i]["role"], i, i + 1
        while start and self.messages[start - 1]["role"] == role:
            start -= 1
        while end < len(self.messages) and self.messages[end]["role"] == role:
            end += 1
        return start, end


def _require(well_shaped: bool) -> None:
    if not well_shaped:
        raise TypeError("wrong shape")


def _expect(value: Any, kind: Any) -> Any:
    _require(isinstance(value, kind))
    return value
