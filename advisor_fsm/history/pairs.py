"""Putting calls and their results back together, in a history that someone else has damaged."""

import json
import re
from collections import defaultdict, deque
from itertools import groupby

from .. import prompts
from ..wire import At, Block, Message, blocks
from ..wire.blocks import CALLS, blocks_of, runs, text_block, user_message
from .content import mixes_references
from .edits import Messages, answered_in, edit_blocks, leave_out_open_calls, located
from .search import rounds_around


def sort_by_role(messages: Messages) -> list[Message]:
    """Split each message that holds blocks of another role."""
    return [part for message in messages for part in _split_by_role(message)]


def _split_by_role(message: Message) -> list[Message]:
    role = message["role"]
    if all(owner_of(block) in (None, role) for block in blocks_of(message)):
        return [message]
    groups = groupby(blocks_of(message), lambda block: owner_of(block) or role)
    return [{"role": owner, "content": list(group)} for owner, group in groups]


def owner_of(block: Block) -> str | None:
    """Return the only role whose messages may hold this block, or None if there are several."""
    kind = block["type"]
    if kind in blocks.THINKING or kind in CALLS or blocks.is_server_result(block):
        return "assistant"
    return "user" if kind == "tool_result" else "system" if kind in blocks.TOOL_CHANGES else None


def repair_ids(messages: Messages) -> list[Message]:
    """Leave out a call that was written twice, and rename one whose id is malformed or taken."""
    run_of = blocks.run_numbers(messages)
    taken = {block["id"] for block in blocks.all_blocks(messages) if block["type"] in CALLS}
    suffixes: dict[str, int] = defaultdict(int)
    latest: dict[tuple[bool, str], tuple[int, Block, deque[str]]] = {}

    def new_id(call: Block) -> str:
        stem = re.sub(r"[^a-zA-Z0-9_]", "_", call["id"]) or "call"
        if call["type"] == "server_tool_use":
            stem = f"srvtoolu_{stem.removeprefix('srvtoolu_')}"
        name = stem
        while name in taken or name == "srvtoolu_":
            suffixes[stem] += 1
            name = f"{stem}_{suffixes[stem]}"
        taken.add(name)
        return name

    def change(block: Block, at: At) -> Block | None:
        if block["type"] in CALLS:
            key, run = (block["type"] == "tool_use", block["id"]), run_of[at[0]]
            first_run, first, names = latest.get(key, (-1, block, deque[str]()))
            repeated = first_run == run or bool(names and not key[0])
            if repeated and first == block:
                return None
            pattern = blocks.ID_PATTERNS.get(block["type"])
            malformed = pattern and not pattern.fullmatch(block["id"])
            name = new_id(block) if repeated or malformed else block["id"]
            if not repeated:
                latest[key] = run, block, (names := deque())
            names.append(name)
            return block if name == block["id"] else {**block, "id": name}
        if block["type"].endswith("tool_result"):
            entry = latest.get((block["type"] == "tool_result", str(block.get("tool_use_id"))))
            if entry and entry[2] and (name := entry[2].popleft()) != block["tool_use_id"]:
                return {**block, "tool_use_id": name}
        return block

    return edit_blocks(messages, change)


def pair_client_calls(messages: Messages) -> list[Message]:
    """Answer each client call at the head of the next user message.

    It gets its own result if the history has one, and else an error. A result that has no call
    becomes text.
    """
    waiting: dict[str, At] = {}
    answers: dict[At, Block] = {}
    claimed: set[At] = set()
    latest: dict[str, Block] = {}
    for at, block in located(messages):
        if block["type"] == "tool_use":
            waiting[block["id"]] = at
        elif block["type"] == "tool_result":
            call_id = block["tool_use_id"]
            if call_id in waiting:
                answers[waiting.pop(call_id)] = latest[call_id] = block
            if latest.get(call_id) == block:
                claimed.add(at)

    result: list[Message] = []
    owed: list[Block] = []
    spilled: list[Block] = []
    start = 0
    for role, run in runs(messages):
        placed = [((start + i, j), block) for (i, j), block in located(run)]
        start += len(run)
        if role == "system" and all(map(blocks.is_directive, run)):
            result += run
            continue
        if role == "user" and not spilled and _starts_with(owed, [block for _, block in placed]):
            result += run
            owed = []
            continue
        if role == "user":
            for at, block in placed:
                if at not in claimed:
                    spilled += _as_text(block) if block["type"] == "tool_result" else [block]
            run = []
        if (owed or spilled) and not (role == "assistant" and _continues(result)):
            result.append(user_message([*owed, *spilled]))
            owed, spilled = [], []
        result += run
        for at, call in placed:
            if call["type"] == "tool_use":
                answer = answers.get(at) or blocks.error_result(call["id"], prompts.MISSING_RESULT)
                if blocks.is_programmatic(call) and not blocks.is_all_text(answer):
                    spilled += _as_text(answer)
                    texts = [part for part in blocks_of(answer) if part["type"] == "text"]
                    answer = {**answer, "content": texts or ""}
                owed.append(answer)
    return [*result, user_message([*owed, *spilled])] if owed else result


def pair_client_calls_near(messages: Messages, faulty: set[int]) -> list[Message]:
    """Apply `pair_client_calls` only around the `faulty` messages, which is faster.

    The rest of the history must be in order.
    """
    ids = {block.get("tool_use_id") for i in faulty for block in blocks_of(messages[i])}
    callers = [
        i
        for i, each in enumerate(messages)
        if each["role"] == "assistant" and not isinstance(each["content"], str)
        for block in each["content"]
        if block["type"] == "tool_use" and block["id"] in ids
    ]
    result, span = list(messages), rounds_around(messages, min([*faulty, *callers]), max(faulty))
    result[span] = pair_client_calls(result[span])
    return result


def _continues(result: list[Message]) -> bool:
    """Whether only a directive separates the next message from the assistant's last."""
    last = next((message for message in reversed(result) if not blocks.is_directive(message)), None)
    return last is not None and last["role"] == "assistant"


def _starts_with(owed: list[Block], content: list[Block]) -> bool:
    """Whether these blocks begin with the owed results, in any order, and hold no other."""
    head, rest = content[: len(owed)], content[len(owed) :]
    same = sorted(map(id, head)) == sorted(map(id, owed))
    return same and not any(block["type"] == "tool_result" for block in rest)


def _as_text(result: Block) -> list[Block]:
    """Turn a tool result into labelled ordinary content, for a place where it cannot stand."""
    template = prompts.ERROR_LABEL if result.get("is_error") else prompts.RESULT_LABEL
    label = template.format(id=result["tool_use_id"])
    content = result.get("content")
    if isinstance(content, str):
        return [text_block(f"{label}\n{content}")]
    return [text_block(label), *map(_as_content, blocks_of(result))]


def _as_content(part: Block) -> Block:
    """Return a part of a tool result as it is if it is ordinary content, and else as JSON.

    A tool's output is untrusted. Outside its result, no part may pass for a call or a tool change.
    """
    is_content = part["type"] in ("text", "image", "document", "search_result")
    return part if is_content else text_block(json.dumps(part, ensure_ascii=False))


def separate_references(messages: Messages) -> list[Message]:
    """Move what stands beside a `tool_reference` out of its result, to the end of the message."""
    result = []
    for message in messages:
        kept, moved = list[Block](), list[Block]()
        for block in blocks_of(message):
            if block["type"] == "tool_result" and mixes_references(block):
                references = [p for p in block["content"] if p["type"] == "tool_reference"]
                others = [p for p in block["content"] if p["type"] != "tool_reference"]
                moved += _as_text({**block, "content": others})
                block = {**block, "content": references}
            kept.append(block)
        result.append({**message, "content": [*kept, *moved]} if moved else message)
    return result


def pair_server_calls(messages: Messages) -> list[Message]:
    """Move user content from between a server call and its result, and drop what has no partner."""
    answered = answered_in(messages)
    result: list[Message] = []
    held: list[Block] = []
    busy_until = 0
    for i, message in enumerate(messages):
        busy_until = max(busy_until, answered[i])
        if blocks.starts_turn(message) and (i < busy_until or held):
            results = [block for block in blocks_of(message) if block["type"] == "tool_result"]
            held += [block for block in blocks_of(message) if block["type"] != "tool_result"]
            result += [user_message(results)] if results else []
        else:
            result.append(message)
        next_role = messages[i + 1]["role"] if i + 1 < len(messages) else None
        ends_user_run = message["role"] == "user" and next_role != "user"
        if held and ((ends_user_run and i > busy_until) or i + 1 == len(messages)):
            result.append(user_message(held))
            held = []
    return leave_out_open_calls(result, keep_last=True)
