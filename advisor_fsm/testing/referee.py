"""Plays moves on a real `Conversation` against the simulator, and holds it to its promises.

The property tests and the exhaustive check differ only in how they choose the moves.
"""

import json
import warnings
from collections.abc import Callable
from copy import copy
from typing import Any, Self

from attrs import Factory, define, evolve, frozen

from .. import prompts
from ..advisor import Advisor
from ..blocks import Block, Request, all_blocks, field, is_advice, is_advisor_tool
from ..budget import Budget
from ..conversation import Conversation
from ..errors import AdvisorError, ConfigError, InvalidTransition
from ..responses import DISCARDED
from ..states import Transition
from .composer import Composer
from .fake_api import FakeAPI, FakeAPIError
from .script import Reading, Reply

Move = tuple[Any, ...]
"""The name of a `Referee` method or of a change, and its arguments."""


_UNLIMITED = 1000


def tool(name: str) -> Block:
    return {"name": name, "description": "A tool.", "input_schema": {"type": "object"}}


class BrokenPromise(AssertionError):
    """A conversation did what the library promises that it never does."""


@frozen
class Setup:
    model: str
    advisor: Advisor | None
    budget: Budget
    reading: Reading = Factory(Reading)
    params: dict[str, Any] = Factory(lambda: {"tools": [tool("read")]})

    def start(self) -> Conversation:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Conversation(
                self.model, 1024, advisor=self.advisor, budget=self.budget, **self.params
            )


@define
class Referee:
    setup: Setup
    chat: Conversation
    api: FakeAPI
    moves: tuple[Move, ...] = ()
    edges: set[Transition] = Factory(set)
    """Every edge taken, by this referee and its forks."""
    request: Request = Factory(dict)
    refusal: FakeAPIError | None = None
    events: tuple[Block, ...] | None = None
    """The rest of the stream, once the request in flight has been answered."""
    response: Block = Factory(dict)
    undelivered: frozenset[str] = frozenset()
    must_stay: frozenset[str] = frozenset()
    returned: tuple[Block, ...] = ()
    advice_shown: int = 0
    ceiling: int | None = None
    removal_failed: bool = False
    judged: bool = False

    @classmethod
    def start(cls, setup: Setup) -> Self:
        referee = cls(setup, setup.start(), FakeAPI(seed=0, reading=setup.reading))
        referee.chat.listener = referee._listen
        return referee

    def _listen(self, event: Any) -> None:
        if isinstance(event, Transition):
            self.edges.add(event)

    def fork(self) -> Self:
        return evolve(self, chat=copy(self.chat))

    def play(self, move: Move) -> bool:
        """Make the move, legal or not, and say whether it was accepted."""
        name, *arguments = move
        self.moves, self.judged = (*self.moves, move), False
        chat = self.chat
        before = copy(chat)
        method = {"stream": "feed", "answer": "receive"}.get(name, name)
        legal = method in chat.allowed or name == "reload"
        action: Callable[..., Any] = getattr(self, name, None) or getattr(chat, name)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                action(*arguments)
        except AdvisorError as error:
            impossible = isinstance(error, ConfigError | InvalidTransition) and not hasattr(
                self, name
            )
            self._require(not legal or impossible, f"A legal move was refused: {error}")
            same = (before._facts, before._position) == (chat._facts, chat._position)
            self._require(same, "Promise 2: a refused move changed the conversation.")
            named = all(word in str(error) for word in (chat.state, *chat.allowed))
            self._require(named, f"Promise 2: the error names too little: {error}")
            return False
        self._require(legal, "An illegal move was accepted.")
        if name in ("trim", "replace_history"):
            self.must_stay = self.undelivered
        facts = self.chat._facts
        kept = repr((facts.held, facts.results, facts.history.messages)) if self.undelivered else ""
        self._require(all(mark in kept for mark in self.undelivered), "Promise 3: input is gone.")
        counted = self.chat.request_token or self.chat.usage.advisor_calls == self.advice_shown
        self._require(counted, "Promise 4: the count of consultations is wrong.")
        return True

    def _require(self, held: object, fault: str) -> None:
        if not held:
            story = "".join(f"\n  {name}{tuple(rest)!r}" for name, *rest in self.moves)
            raise BrokenPromise(f"{fault}\n{self.setup}{story}")

    def _give(self, move: Callable[[Any], None], kind: str, cached: bool = False) -> None:
        mark = f"<{kind} {len(self.moves)}>"
        block = {"type": "text", "text": mark, "cache_control": {"type": "ephemeral"}}
        move([block] if cached else mark)
        self.undelivered |= {mark}
        self.must_stay |= {mark}

    def add_user(self, cached: bool = False) -> None:
        self._give(self.chat.add_user, "user", cached)

    def queue_user(self) -> None:
        self._give(self.chat.queue_user, "user")

    def add_tool_result(self, position: int = 0) -> None:
        ids = [call.id for call in self.chat.pending_tool_calls] or ["none"]
        self._give(lambda text: self.chat.add_tool_result(ids[position % len(ids)], text), "result")

    def next_request(self, form: str = "dict") -> None:
        chat = self.chat
        if form == "bytes":
            encoded = chat.next_request_bytes()
            betas = encoded.headers.get("anthropic-beta", "").split(",")
            request = json.loads(encoded.body) | {"betas": list(filter(None, betas))}
        elif form == "compact" and not chat._facts.mid_turn:
            request = chat.next_request(compaction={"type": "summarize"})
        else:
            preview = chat.messages if form == "previewed" and chat.can_send else None
            request = chat.next_request()
            self._require(
                preview in (None, request["messages"]), "`messages` was not what was sent."
            )
        self.request, self.events, self.refusal, self.judged = request, None, None, True
        self._judge(request)
        self._require_nothing_lost(request)
        limit = chat.budget.max_calls
        self.ceiling = None if limit is None else max(limit, self.advice_shown)
        if limit is not None and self.advice_shown <= limit:
            self.ceiling = limit + self._max_uses() * (self.setup.reading.max_uses_per == "request")

    def _judge(self, request: Request) -> None:
        try:
            self.api.judge(request)
        except FakeAPIError as error:
            opted_out = error.rule == "sticky-history" and self.chat.budget.keep_history
            expected = opted_out or error.rule == "removal-refused"
            self._require(expected and not self.removal_failed, f"Promise 1: a 400: {error}")
            self.refusal = error

    def _require_nothing_lost(self, request: Request) -> None:
        messages = request["messages"]
        sent = json.dumps(messages)
        missing = {mark for mark in self.must_stay if mark not in sent}
        if missing and (messages[-1]["role"] == "assistant" or self._server().open_calls):
            missing = {m for m in missing if m not in self.undelivered or not m.startswith("<user")}
        self._require(not missing, f"Promise 3: {sorted(missing)} did not reach the model.")
        for block in all_blocks(message for message in messages if message["role"] == "assistant"):
            verbatim = block in self.returned or block.get("text", "").startswith(
                prompts.ADVICE_LABEL
            )
            as_direct = block["type"] == "tool_use" and "caller" not in block
            cut_short = any(
                each["type"] == "text" and each["text"].startswith(block.get("text", "\0"))
                for each in (() if verbatim or as_direct else self.returned)
            )
            self._require(verbatim or as_direct or cut_short, f"Promise 3: {block} was altered.")

    def _server(self) -> Composer:
        return Composer(self.request, self.setup.reading, "", str)

    def _max_uses(self) -> int:
        tools = filter(is_advisor_tool, self.request.get("tools", ()))
        return sum(each.get("max_uses") or _UNLIMITED for each in tools)

    def _ask(self, reply: Reply) -> bool:
        """Send the request in flight, unless it has been sent. False if it failed."""
        if self.events is not None or not self.chat.request_token:
            return True
        if self.refusal:
            self._require(self.chat.fail(self.refusal), f"No cure for: {self.refusal}")
            self.removal_failed = True
            return False
        try:
            reply, self.response = self.api.respond(self.request, reply)
        except FakeAPIError as error:
            self._require(not self.chat.fail(error), "An outage was reported as cured.")
            return False
        finally:
            self.api.requests.clear()
            self.api.responses.clear()
        self.events = tuple(FakeAPI.events(Reply(), self.response))
        self.returned += tuple(self.response["content"])
        sent = json.dumps(self.request["messages"])
        self.undelivered = frozenset(mark for mark in self.undelivered if mark not in sent)
        self._allow_for_the_server()
        return True

    def _allow_for_the_server(self) -> None:
        """Promise 4 holds where the server counts and removes as documented, and only there."""
        reading, kinds = self.setup.reading, [block["type"] for block in self.response["content"]]
        resets = kinds[:-1].count("compaction") if reading.compaction_resets else 0
        removed = "tool_removal" in json.dumps(self.request["messages"])
        ignored = removed and reading.advisor_removal == "ignored" and not self.removal_failed
        if self.ceiling is not None:
            self.ceiling += self._max_uses() * (resets + ignored)

    def _show(self, blocks: list[Block]) -> None:
        self.advice_shown += sum(map(is_advice, blocks))
        within = self.ceiling is None or self.advice_shown <= self.ceiling
        self._require(within, f"Promise 4: {self.advice_shown} consultations.")

    def answer(self, reply: Reply) -> None:
        if self.events is not None and self.chat.request_token:
            self.stream(reply, len(self.events))
        elif self._ask(reply):
            self.chat.receive(self.response)
            self._show(self.response["content"])
            self._landed()

    def stream(self, reply: Reply, events: int) -> None:
        if not self._ask(reply):
            return
        if not self.chat.request_token:
            self.chat.feed({"type": "message_stop"})
        now, self.events = (self.events or ())[:events], (self.events or ())[events:]
        for event in now:
            self.chat.feed(event)
            self._show([event["content_block"]] if "content_block" in event else [])
        if not self.events:
            self._landed()

    def _landed(self) -> None:
        content, transcript = self.response["content"], self.chat.transcript
        at = max(i for i, entry in enumerate(transcript) if entry.get("id") == self.response["id"])
        self._require(transcript[at]["content"] == content, "Promise 3: the transcript differs.")
        kept = list(all_blocks(self.chat._facts.history.messages))
        logged = any(entry["role"] == "log" for entry in transcript[at:])
        self._require(logged or all(b in kept for b in content), "Promise 3: a silent omission.")
        if field(self.request, "compaction"):
            self.must_stay = self.undelivered
        elif self.response["stop_reason"] not in DISCARDED:
            self.must_stay |= {block["text"] for block in content if block.get("text")}

    def fail(self, status: int | None = None) -> None:
        streaming = self.events is not None
        self.chat.fail(FakeAPIError(status, "Outage") if status and not streaming else None)

    def interrupt(self) -> None:
        self.chat.interrupt()

    def rewind(self) -> None:
        taken = json.dumps(self.chat.rewind())
        self._require("<" in taken, "rewind returned something that the host never gave.")
        left = json.dumps(self.chat._facts.history.messages)
        self.undelivered = frozenset(mark for mark in self.undelivered if mark not in taken)
        gone = {m for m in self.must_stay if m in taken or (m[0] != "<" and m not in left)}
        self.must_stay -= gone

    def reload(self) -> None:
        saved = self.chat.to_dict()
        self.chat = Conversation.from_dict(json.loads(json.dumps(saved)), listener=self._listen)
        self._require(self.chat.to_dict() == saved, "A snapshot changed on its round trip.")

    def trim(self, size: int) -> None:
        self.chat.trim(max_messages=size)
