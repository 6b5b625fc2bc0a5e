"""Signs thinking blocks and verifies them, so that the simulator notices an edited history.

A signature carries all that is needed to verify it, so any process can.
"""

import json
from hashlib import blake2b
from typing import Any

from .errors import FakeAPIError
from .server_view import Json, blocks_in, dig, switched_tool

_MARK = "fake"
_THINKING = ("thinking", "redacted_thinking")
BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
_encode = json.JSONEncoder(sort_keys=True).encode
MODIFIED = (
    "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified."
)


def canonical(block: Json) -> bytes:
    """Encode a block or a tool for comparison, without the fields that do not count as an edit."""
    kept = {k: v for k, v in block.items() if v is not None and k != "cache_control"}
    if block.get("type") == "tool_result":
        kept["content"] = [canonical(part).decode() for part in blocks_in(block.get("content"))]
        kept["is_error"] = bool(block.get("is_error"))
    elif str(block.get("type")).endswith("_tool_result"):
        kept["content"] = _without_nulls(block.get("content"))
    if kept.get("caller") == {"type": "direct"}:
        del kept["caller"]
    return _encode(kept).encode()


def _without_nulls(value: Any) -> Any:
    """Remove the None fields at any depth, which frameworks add to a server tool's result."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _short_hash(data: bytes) -> str:
    return blake2b(data, digest_size=6).hexdigest()


class Signer:
    """Reads a request block by block, and can then sign whatever thinking comes next."""

    def __init__(self, request: Json) -> None:
        self._request = request
        self._deferred = {}
        self._prefix = blake2b(digest_size=6)
        for tool in request.get("tools") or ():
            if tool.get("defer_loading"):
                self._deferred[tool.get("name")] = tool
            else:
                self._prefix.update(canonical(tool))
        for block in blocks_in(request.get("system")):
            self._prefix.update(canonical(block))
        self._predecessor = ""
        self._since_thinking: list[bytes] | None = None

    def add(self, role: str, block: Json) -> None:
        """Take the next block of the conversation into the hashes."""
        if block["type"] in _THINKING:
            self._predecessor = _short_hash(str(block.get("signature")).encode())
            self._since_thinking = []
            return
        data = role.encode() + canonical(block)
        self._prefix.update(data)
        loaded = dig(block, "content", "tool_references") or block.get("content")
        names = [dig(part, "tool_name") for part in loaded] if isinstance(loaded, list) else []
        for name in (*names, switched_tool(block)):
            if name and name in self._deferred:
                self._prefix.update(canonical(self._deferred.pop(name)))
        if role != "assistant":
            self._since_thinking = None
        elif self._since_thinking is not None:
            self._since_thinking.append(data)

    def _hashes(self) -> list[str]:
        """Return the hashes of the prompt so far, the last signature, and the blocks since that."""
        gap = "" if self._since_thinking is None else _short_hash(b"".join(self._since_thinking))
        return [self._prefix.hexdigest(), self._predecessor, gap]

    def sign(self, serial: str, *, binds: bool) -> str:
        """Return a signature for a thinking block here. With `binds` it is valid only here."""
        return ".".join([_MARK, serial, "bound" if binds else "free", *self._hashes()])

    def verify(self, *, enforced: bool) -> None:
        """Read the request's messages, and raise `FakeAPIError` at a bad signature."""
        messages = self._request["messages"]
        latest = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=0)
        while latest and messages[latest - 1]["role"] == "assistant":
            latest -= 1
        behavior = dig(self._request, "thinking", "block_binding", "prefix_mismatch_behavior")
        for i, message in enumerate(messages):
            for j, block in enumerate(blocks_in(message.get("content"))):
                fault = self._fault(block, enforced=enforced, latest=i >= latest)
                if fault == BOUND and behavior == "drop_block":
                    continue
                if fault:
                    raise FakeAPIError(400, f"messages.{i}.content.{j}: {fault}", "bound-thinking")
                self.add(message["role"], block)

    def _fault(self, block: Any, *, enforced: bool, latest: bool) -> str | None:
        """Return the API's error message if `block` is thinking whose signature fails here."""
        signed = str(block.get("signature")).split(".") if block["type"] in _THINKING else []
        if len(signed) != 6 or signed[0] != _MARK:
            return None
        prefix, predecessor, gap = self._hashes()
        broken_chain = predecessor and predecessor != signed[4]
        if enforced and signed[2] == "bound" and (prefix != signed[3] or broken_chain):
            return BOUND
        return MODIFIED if latest and gap and gap != signed[5] else None
