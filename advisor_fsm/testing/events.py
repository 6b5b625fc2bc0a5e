"""Turns a whole response into the stream that the API would send for it."""

import json
from collections.abc import Iterator

from .server_view import SERVER_CALLS, Json

_DELTA_LENGTH = 16
_FINAL_FIELDS = ("stop_reason", "stop_sequence", "container")


def events_of(response: Json) -> Iterator[Json]:
    """Yield the stream events of `response`, from `message_start` to `message_stop`."""
    usage = response["usage"]
    first = (usage.get("iterations") or [usage])[0]
    opening = {k: v for k, v in first.items() if k.endswith("input_tokens")} | {"output_tokens": 1}
    start: Json = {**response, "content": [], "stop_reason": None, "usage": opening}
    start.pop("container", None)
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(response["content"]):
        empty, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
        if block["type"] == "server_tool_use" and block["name"] == "advisor":
            yield {"type": "ping"}
    ending = {name: response.get(name) for name in _FINAL_FIELDS}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Return a block as `content_block_start` carries it, and the deltas that complete it."""

    def deltas(kind: str, name: str, text: str) -> list[Json]:
        starts = range(0, len(text) or 1, _DELTA_LENGTH)
        return [{"type": kind, name: text[start : start + _DELTA_LENGTH]} for start in starts]

    kind = block["type"]
    if kind == "text":
        citations = block.get("citations", ())
        cited = [{"type": "citations_delta", "citation": each} for each in citations]
        return {"type": kind, "text": ""}, [*cited, *deltas("text_delta", "text", block["text"])]
    if kind == "thinking":
        signature = {"type": "signature_delta", "signature": block["signature"]}
        pieces = deltas("thinking_delta", "thinking", block["thinking"])
        return {**block, "thinking": "", "signature": ""}, [*pieces, signature]
    if kind == "tool_use" or kind in SERVER_CALLS:
        text = json.dumps(block["input"]) if block["input"] else ""
        return {**block, "input": {}}, deltas("input_json_delta", "partial_json", text)
    if kind == "compaction":
        summary = {"type": "compaction_delta", "content": block["content"]}
        return {**block, "content": None}, [summary]
    return block, []
