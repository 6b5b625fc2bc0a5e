"""Writing one simulated response. It reads the history for itself, not through the library."""

import json
from collections.abc import Callable
from typing import Any

from ..blocks import (
    ADVISOR,
    ADVISOR_RESULT,
    SERVER_CALLS,
    TOOL_CHANGES,
    Block,
    Request,
    blocks_of,
    changed_tool,
    field,
    is_advice,
    is_advisor_call,
    is_advisor_tool,
    is_server_result,
    starts_turn,
    text_block,
)
from ..models import executors_of, lookup
from .script import Reading, Reply
from .signing import Signer

_EXAMPLES = {"string": "example", "integer": 1, "number": 1, "boolean": True, "array": []}


class Composer:
    def __init__(
        self, request: Request, reading: Reading, account: str, serial: Callable[[], str]
    ) -> None:
        self.request, self.reading, self.account, self.serial = request, reading, account, serial
        self.model: str = request["model"]
        self.tools = {tool.get("name"): tool for tool in request.get("tools") or ()}
        self.switched: dict[str, bool] = {}
        self.open_calls: dict[str, Block] = {}
        self.used = 0
        for message in request["messages"]:
            if message["role"] == "system" or starts_turn(message):
                self.used = 0
            for block in blocks_of(message):
                self.read(block)
        if reading.max_uses_per == "request":
            self.used = 0
        self.content: list[Block] = []
        self.iterations: list[Block] = []
        self.context = len(json.dumps(request["messages"])) // 4
        self.output = 0
        self.container: Block | None = None
        self.input: Any = None
        self.abandoned = False

    def read(self, block: Block) -> None:
        kind = block["type"]
        if kind in SERVER_CALLS:
            self.open_calls[block["id"]] = block
        elif is_server_result(block):
            self.open_calls.pop(block["tool_use_id"], None)
            self.used += is_advice(block)
        elif kind in TOOL_CHANGES:
            name, definition = changed_tool(block)
            if definition:
                self.tools[name] = definition
            if name and (name != ADVISOR or self.reading.advisor_removal != "ignored"):
                self.switched[name] = kind == "tool_addition"
        elif kind == "compaction" and self.reading.compaction_resets:
            self.used, self.switched = 0, {}

    def offered(self) -> dict[Any, Block]:
        return {
            name: tool
            for name, tool in self.tools.items()
            if self.switched.get(name or "", not tool.get("defer_loading"))
        }

    def compose(self, reply: Reply, signer: Signer) -> Block:
        self.signer, self.input = signer, reply.input
        if self.request.get("compaction"):
            return self._compact_on_demand()
        parts = self._obeying_tool_choice(list(reply.parts))
        for call in list(self.open_calls.values()):
            self._answer(call, "")
        # What a fallback replaces is not signed over, so the signer waits for the last one.
        hops = parts.count("fallback")
        self.abandoned = hops > 0
        for part in parts:
            name, _, detail = part.partition(":")
            if name == "fallback":
                hops -= 1
                self.abandoned = hops > 0
            getattr(self, f"_{name}")(detail)
        return self._response(reply.stop or self._natural_stop())

    def _obeying_tool_choice(self, parts: list[str]) -> list[str]:
        kind, name = (field(self.request, "tool_choice", key) for key in ("type", "name"))
        if kind == "none":
            return [part for part in parts if part.startswith(("say", "think", "empty"))]
        needed = "consult" if is_advisor_tool(self.tools.get(name)) else "call"
        if kind in ("tool", "any") and not any(part.startswith(needed) for part in parts):
            return ["consult", *parts] if needed == "consult" else [*parts, f"call:{name or ''}"]
        return parts

    def _natural_stop(self) -> str:
        kinds = [block["type"] for block in self.content]
        since = len(kinds) - kinds[::-1].index("fallback") if "fallback" in kinds else 0
        if "tool_use" in kinds[since:]:
            return "tool_use"
        if self.open_calls:
            return "pause_turn"
        return "compaction" if kinds[-1:] == ["compaction"] else "end_turn"

    def _add(self, block: Block, *, stays_open: bool = False) -> None:
        self.content.append(block)
        self.output += len(json.dumps(block)) // 4
        self.read(block)
        if not (self.abandoned and (block["type"] in ("thinking", "tool_use") or stays_open)):
            self.signer.add("assistant", block)

    def _say(self, text: str) -> None:
        self._add(text_block(text or f"Simulated text {self.serial()}."))

    def _empty(self, _: str) -> None:
        self._add(text_block(""))

    def _think(self, text: str) -> None:
        signature = self.signer.sign(self.serial(), binds=lookup(self.model).binds)
        self._add({"type": "thinking", "thinking": text or "Thinking.", "signature": signature})

    def _call(self, name: str, caller: Block | None = None) -> None:
        if tool := self._client_tool(name):
            call: Block = {"type": "tool_use", "id": f"toolu_{self.serial()}", "name": tool["name"]}
            call["input"] = _example(tool["input_schema"]) if self.input is None else self.input
            self._add(call | {"caller": caller or {"type": "direct"}})

    def _client_tool(self, name: str) -> Block | None:
        tools = (tool for tool in self.offered().values() if "input_schema" in tool)
        return next((tool for tool in tools if name in ("", tool["name"])), None)

    def _server_call(self, name: str, detail: str) -> Block:
        call: Block = {"type": "server_tool_use", "id": f"srvtoolu_{self.serial()}", "name": name}
        call["input"] = {} if name == ADVISOR else {"query": "example"}
        self._add(call, stays_open=detail == "open")
        if detail != "open":
            self._answer(call, detail)
        elif self.abandoned:
            del self.open_calls[call["id"]]
        return call

    def _consult(self, detail: str) -> None:
        if is_advisor_tool(self.offered().get(ADVISOR)):
            self._server_call(ADVISOR, detail)

    def _search(self, detail: str) -> None:
        self._server_call("web_search", detail)

    def _program(self, name: str) -> None:
        if self._client_tool(name):
            code = self._server_call("code_execution", "open")
            self.container = {
                "id": f"container_{self.serial()}",
                "expires_at": "2100-01-01T00:00:00Z",
            }
            self._call(name, {"type": "code_execution_20260120", "tool_id": code["id"]})

    def _answer(self, call: Block, detail: str) -> None:
        content: Any = []
        kind = (
            "mcp_tool_result" if call["type"] == "mcp_tool_use" else f"{call['name']}_tool_result"
        )
        if is_advisor_call(call):
            kind, content = ADVISOR_RESULT, self._advice(detail)
        elif call["name"] == "code_execution":
            content = {"type": "code_execution_result", "stdout": "", "stderr": ""}
            content |= {"return_code": 0, "content": []}
        self._add({"type": kind, "tool_use_id": call["id"], "content": content})

    def _advice(self, detail: str) -> Block:
        tool = self.tools[ADVISOR]
        if tool.get("max_uses") is not None and self.used >= tool["max_uses"]:
            detail = "max_uses_exceeded"
        if detail not in ("", "cut"):
            return {"type": "advisor_tool_result_error", "error_code": detail}
        self._bill_executor("message")
        self._bill("advisor_message", self.context + 1400, 1600, tool["model"])
        stop = {"stop_reason": "max_tokens" if detail else "end_turn"}
        if lookup(tool["model"]).encrypts_advice:
            blob = f"fake.{self.account}.{self.serial()}"
            return {"type": "advisor_redacted_result", "encrypted_content": blob, **stop}
        return {"type": "advisor_result", "text": f"Simulated advice {self.serial()}.", **stop}

    def _compact(self, _: str) -> None:
        self._bill("compaction", self.context, 100)
        self._add({"type": "compaction", "content": f"Simulated summary {self.serial()}."})

    def _compact_on_demand(self) -> Block:
        self._compact("")
        self.content[-1]["signature"] = f"summary_{self.serial()}"
        return self._response("compaction")

    def _fallback(self, _: str) -> None:
        self._bill_executor("message")
        earlier, self.model = self.model, executors_of(self.request)[-1].id
        self._add({"type": "fallback", "from": {"model": earlier}, "to": {"model": self.model}})

    def _bill(self, kind: str, tokens_in: int, tokens_out: int, model: str | None = None) -> None:
        entry = {"type": kind, "input_tokens": tokens_in, "output_tokens": tokens_out}
        entry |= {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        self.iterations.append(entry | ({"model": model} if model else {}))

    def _bill_executor(self, kind: str) -> None:
        self._bill(kind, self.context, self.output, self.model)
        self.context, self.output = self.context + self.output, 0

    def _response(self, stop: str) -> Block:
        fell_back = any(block["type"] == "fallback" for block in self.content)
        self._bill_executor("fallback_message" if fell_back else "message")
        own = [
            entry
            for entry in self.iterations
            if entry["type"] in ("message", "fallback_message") and entry["model"] == self.model
        ]
        usage = {name: sum(e[name] for e in own) for name in own[0] if name.endswith("_tokens")}
        return {
            "id": f"msg_{self.serial()}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self.content,
            "stop_reason": stop,
            "stop_sequence": None,
            "container": self.container,
            "usage": {**usage, "service_tier": "standard", "iterations": self.iterations},
        }


def _example(schema: Block) -> Block:
    kinds = {name: field(schema, "properties", name, "type") for name in schema.get("required", ())}
    return {name: _EXAMPLES.get(str(kind), "example") for name, kind in kinds.items()}
