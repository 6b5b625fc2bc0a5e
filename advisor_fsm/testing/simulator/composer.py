"""Writing one simulated response, whole or as a stream."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from ... import Model
from . import view
from .script import TEXT_PARTS, Reading, Reply
from .view import Json, PromptCache, ServerView, Signer, tokens_in

Serial = Callable[[], str]
_CONTAINER_EXPIRY = "2100-01-01T00:00:00Z"
_EXAMPLES = {"string": "example", "integer": 1, "number": 1, "boolean": True, "array": []}


class Composer(ServerView):
    """Writes the content and the usage of the response to one request.

    Each part of a `Reply` is written by the method of the same name: "say:Hi" calls `_say("Hi")`.
    """

    def __init__(
        self, request: Json, reading: Reading, account: str, serial: Serial, cache: PromptCache
    ) -> None:
        super().__init__(request, reading)
        self.request, self.account, self.serial = request, account, serial
        self.model: str = request["model"]
        if reading.max_uses_per == "request":
            self.used = 0
        self.content: list[Json] = []
        self.iterations: list[Json] = []
        self.context = tokens_in(request)
        self.cache, self.cached = cache, 0
        self.output = 0
        self.container: Json | None = None
        self.input: Any = None
        self.fallbacks_ahead = 0

    def compose(self, reply: Reply, signer: Signer) -> Json:
        """Return the response that `reply` describes. `signer` must have read the request."""
        self.signer, self.input = signer, reply.input
        if self.request.get("compaction"):
            self._compact("")
            self.content[-1]["signature"] = f"summary_{self.serial()}"
            return self._response("compaction")
        parts = self._apply_tool_choice(list(reply.parts))
        for call in list(self.open_calls.values()):
            self._answer(call, "")
        # What a fallback replaces is not signed over, so the signer waits for the last one.
        self.fallbacks_ahead = parts.count("fallback")
        for part in parts:
            name, _, detail = part.partition(":")
            getattr(self, f"_{name}")(detail)
        return self._response(reply.stop or self._natural_stop())

    def _apply_tool_choice(self, parts: list[str]) -> list[str]:
        """Return the parts without the calls that `tool_choice` forbids, and with one it forces."""
        kind, name = (view.dig(self.request, "tool_choice", key) for key in ("type", "name"))
        if kind == "none":
            return [part for part in parts if part.startswith(TEXT_PARTS)]
        needed = "consult" if view.is_advisor(self.tools.get(name)) else "call"
        if kind in ("tool", "any") and not any(part.startswith(needed) for part in parts):
            return ["consult", *parts] if needed == "consult" else [*parts, f"call:{name or ''}"]
        return parts

    def _natural_stop(self) -> str:
        """Return the stop reason that the API would give for the content so far."""
        kinds = [block["type"] for block in self.content]
        since = len(kinds) - kinds[::-1].index("fallback") if "fallback" in kinds else 0
        if "tool_use" in kinds[since:]:
            return "tool_use"
        if self.open_calls:
            return "pause_turn"
        return "compaction" if kinds[-1:] == ["compaction"] else "end_turn"

    def _add(self, block: Json, *, stays_open: bool = False) -> None:
        """Append a block to the response, count its tokens, and pass it to the signer."""
        self.content.append(block)
        self.output += len(json.dumps(block)) // 4
        self.read(block)
        is_replaceable = stays_open or block["type"] in ("thinking", "tool_use")
        if not (is_replaceable and self.fallbacks_ahead > 0):
            self.signer.add("assistant", block)

    def _say(self, text: str) -> None:
        if not text and (schema := view.dig(self.request, "output_config", "format", "schema")):
            text = json.dumps(_example(schema))
        self._add({"type": "text", "text": text or f"Simulated text {self.serial()}."})

    def _cite(self, text: str) -> None:
        """Add text that cites the oldest search result, or plain text if there is none."""
        blocks = [*view.every_block(self.request["messages"]), *self.content]
        found = [b["content"] for b in blocks if b["type"] == "web_search_tool_result"]
        block: Json = {"type": "text", "text": text or f"Simulated text {self.serial()}."}
        if pages := [each[0] for each in found if each and isinstance(each, list)]:
            citation = {"type": "web_search_result_location", "cited_text": ""}
            source = {"url": pages[0]["url"], "title": "A page", "encrypted_index": "fake"}
            block["citations"] = [citation | source]
        self._add(block)

    def _empty(self, _: str) -> None:
        self._add({"type": "text", "text": ""})

    def _think(self, text: str) -> None:
        signature = self.signer.sign(self.serial(), binds=Model.named(self.model).binds)
        self._add({"type": "thinking", "thinking": text or "Thinking.", "signature": signature})

    def _call(self, name: str, caller: Json | None = None) -> None:
        """Add a call of a client tool, if a suitable one is on offer."""
        if tool := self._client_tool(name):
            call: Json = {"type": "tool_use", "id": f"toolu_{self.serial()}", "name": tool["name"]}
            call["input"] = _example(tool["input_schema"]) if self.input is None else self.input
            self._add(call | {"caller": caller or {"type": "direct"}})

    def _client_tool(self, name: str) -> Json | None:
        """Return the offered client tool `name`, or for "" the first that is not the advisor."""
        tools = (tool for tool in self.offered().values() if "input_schema" in tool)
        named = (t for t in tools if t["name"] == name or not (name or view.is_client_advisor(t)))
        return next(named, None)

    def _server_call(self, name: str, detail: str) -> Json:
        """Add a server call and, unless `detail` is "open", its result. Return the call."""
        call: Json = {"type": "server_tool_use", "id": f"srvtoolu_{self.serial()}", "name": name}
        call["input"] = {} if name == "advisor" else {"query": "example"}
        self._add(call, stays_open=detail == "open")
        if detail != "open":
            self._answer(call, detail)
        elif self.fallbacks_ahead > 0:
            del self.open_calls[call["id"]]
        return call

    def _consult(self, detail: str) -> None:
        """Add a call of the server's or the client's advisor, if one is on offer."""
        if view.is_advisor(self.offered().get("advisor")):
            self._server_call("advisor", detail)
        elif view.is_client_advisor(self.offered().get("advisor")):
            call: Json = {"type": "tool_use", "id": f"toolu_{self.serial()}", "name": "advisor"}
            self._add(call | {"input": {}})

    def _search(self, detail: str) -> None:
        self._server_call("web_search", detail)

    def _program(self, name: str) -> None:
        """Add a code execution that stays open while it calls a client tool."""
        if self._client_tool(name):
            code = self._server_call("code_execution", "open")
            self.container = {"id": f"container_{self.serial()}", "expires_at": _CONTAINER_EXPIRY}
            self._call(name, {"type": "code_execution_20260120", "tool_id": code["id"]})

    def _answer(self, call: Json, detail: str) -> None:
        """Add the result of a server call."""
        content: Any = []
        if call["name"] == "web_search":
            url = f"https://example.org/{call['id']}"
            found = {"type": "web_search_result", "url": url, "title": "A page"}
            content = [found | {"encrypted_content": f"fake.{self.account}.{self.serial()}"}]
        kind = f"{'mcp' if call['type'] == 'mcp_tool_use' else call['name']}_tool_result"
        if kind == "advisor_tool_result":
            content = self._advice(detail)
        elif call["name"] == "code_execution":
            content = {"type": "code_execution_result", "stdout": "", "stderr": ""}
            content |= {"return_code": 0, "content": []}
        self._add({"type": kind, "tool_use_id": call["id"], "content": content})

    def _advice(self, detail: str) -> Json:
        """Return the content of an advisor result, and bill the consultation unless it failed.

        `detail` is "" for ordinary advice, "cut", "declined", or an error code.
        """
        tool = self.tools["advisor"]
        if tool.get("max_uses") is not None and self.used >= tool["max_uses"]:
            detail = "max_uses_exceeded"
        if detail not in ("", "cut", "declined"):
            return {"type": "advisor_tool_result_error", "error_code": detail}
        self._bill_executor("message")
        written = min(1600, tool.get("max_tokens") or 1600)
        entry = self._bill("advisor_message", self.context + 1400, written, tool["model"])
        if tool.get("caching"):
            messages = [*self.request["messages"], {"role": "assistant", "content": self.content}]
            own = {"model": tool["model"], "messages": messages, "cache_control": tool["caching"]}
            entry |= self.cache.use(self.request | own, entry["input_tokens"], as_advisor=True)
        stop = {"stop_reason": {"cut": "max_tokens", "declined": "refusal"}.get(detail, "end_turn")}
        if Model.named(tool["model"]).encrypts_advice:
            blob = f"fake.{self.account}.{self.serial()}"
            return {"type": "advisor_redacted_result", "encrypted_content": blob, **stop}
        return {"type": "advisor_result", "text": f"Simulated advice {self.serial()}.", **stop}

    def _compact(self, _: str) -> None:
        self._bill("compaction", self.context, 100)
        self._add({"type": "compaction", "content": f"Simulated summary {self.serial()}."})

    def _fallback(self, _: str) -> None:
        """Hand the rest of the response to the request's last fallback model."""
        self.fallbacks_ahead -= 1
        self._bill_executor("message")
        named = [view.dig(each, "model") for each in self.request.get("fallbacks") or ()]
        earlier, self.model = self.model, [self.request["model"], *filter(None, named)][-1]
        self._add({"type": "fallback", "from": {"model": earlier}, "to": {"model": self.model}})

    def _bill(self, kind: str, tokens_in: int, tokens_out: int, model: str | None = None) -> Json:
        """Add an entry to `usage.iterations`, and return it."""
        entry = {"type": kind, "input_tokens": tokens_in, "output_tokens": tokens_out}
        entry |= {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
        self.iterations.append(entry | ({"model": model} if model else {}))
        return self.iterations[-1]

    def _bill_executor(self, kind: str) -> None:
        """Bill the executor for reading the context and for its output since the last bill.

        Only the first reading goes to the prompt cache. Later ones read what that left cached.
        """
        is_reread = any(each["type"] == kind for each in self.iterations)
        entry = self._bill(kind, self.context, self.output, self.model)
        if is_reread:
            entry["input_tokens"] -= self.cached
            entry["cache_read_input_tokens"] = self.cached
        else:
            entry |= self.cache.use(self.request | {"model": self.model}, self.context)
            self.cached = self.context - entry["input_tokens"]
        self.context, self.output = self.context + self.output, 0

    def _response(self, stop: str) -> Json:
        """Bill the executor's last pass, and return the whole response."""
        fell_back = any(block["type"] == "fallback" for block in self.content)
        self._bill_executor("fallback_message" if fell_back else "message")
        passes = [e for e in self.iterations if e["type"] in ("message", "fallback_message")]
        own = [e for e in passes if e["model"] == self.model]
        usage = {name: sum(e[name] for e in own) for name in own[0] if name.endswith("_tokens")}
        usage |= {"cache_creation": own[0]["cache_creation"]} if "cache_creation" in own[0] else {}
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


def _example(schema: Json) -> Json:
    """Make up an object that has each property which `schema` requires."""
    required = schema.get("required", ())
    kinds = {name: view.dig(schema, "properties", name, "type") for name in required}
    return {name: _EXAMPLES.get(str(kind), "example") for name, kind in kinds.items()}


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
    if kind == "tool_use" or kind in view.SERVER_CALLS:
        text = json.dumps(block["input"]) if block["input"] else ""
        return {**block, "input": {}}, deltas("input_json_delta", "partial_json", text)
    if kind == "compaction":
        summary = {"type": "compaction_delta", "content": block["content"]}
        return {**block, "content": None}, [summary]
    return block, []
