"""Plays moves on a real `Conversation` against the simulator, and holds it to its promises.

The property tests and the exhaustive check differ only in how they choose the moves. The referee
sees what a user sees: the conversation's public members, and its snapshot.
"""

import json
import re
import warnings
from collections.abc import Callable, Hashable
from copy import copy
from typing import Any, Self

from attrs import Factory, define, evolve

from ... import AdvisorError, ConfigError, Conversation, InvalidInput, InvalidTransition, State
from ..simulator import view
from ..simulator.api import FakeAPI
from ..simulator.script import Reply
from ..simulator.view import FakeAPIError, Json, ServerView, every_block
from .judge import Judge, Move, Setup, picture

_METHODS = {"stream": "feed", "answer": "receive", "lose": "fail", "add_images": "queue_user"}
"""The method of `Conversation` that a move calls, where their names differ."""
_IMAGES = {"many": [picture(label="image/jpeg")] * 10, "large": [picture(2001, 1)]}


def start(setup: Setup) -> Conversation:
    """Return a new `Conversation` for `setup`, without its warnings."""
    with warnings.catch_warnings(action="ignore"):
        params: Json = {"max_tokens": 1024, "advisor": setup.advisor, "budget": setup.budget}
        return Conversation(setup.model, **params | setup.params)


@define
class Referee(Judge):
    """Makes moves on a `Conversation`, and checks the promises after each.

    A move names a method of this class, or else one of the conversation. Each input is a unique
    marker such as "<user 3>", so that it can be looked for in later requests.
    """

    wrap: Callable[[Conversation], Conversation] = lambda chat: chat
    chat: Conversation = Factory(lambda self: self.wrap(start(self.setup)), True)
    saved: Json = Factory(lambda self: self.chat.to_dict(), True)
    """The snapshot after the last move."""
    events: tuple[Json, ...] | None = None
    """The rest of the stream, once the request in flight has been answered."""
    undelivered: frozenset[str] = frozenset()
    """The markers of the inputs that have not reached the model yet."""
    must_stay: frozenset[str] = frozenset()
    """The markers and the answers that later requests have to hold."""

    def fork(self) -> Self:
        """Return a copy on which moves can be played without affecting this referee."""
        return evolve(self, chat=copy(self.chat))

    def play(self, move: Move) -> bool:
        """Make the move, legal or not, and say whether it was accepted."""
        name, *arguments = move
        self.moves, self.judged, chat = (*self.moves, move), 0, self.chat
        chat.listener = self._listen
        legal = _METHODS.get(name, name) in (*chat.allowed, "reload", "subagent")
        action: Callable[..., Any] = getattr(self, name, None) or getattr(chat, name)
        try:
            with warnings.catch_warnings(action="ignore"):
                action(*arguments)
        except AdvisorError as error:
            is_change = not hasattr(self, name) and name not in ("compact", "interrupt")
            impossible = is_change and isinstance(error, ConfigError | InvalidTransition)
            impossible |= name == "rewind" and isinstance(error, InvalidInput)
            self.require(not legal or impossible, f"A legal move was refused: {error}")
            self.require(chat.to_dict() == self.saved, "Promise 2: a refused move had an effect.")
            named = all(word in str(error) for word in (chat.state, *chat.allowed))
            named = named or not isinstance(error, InvalidTransition)
            self.require(named, f"Promise 2: the error names too little: {error}")
            return False
        self.require(legal, "An illegal move was accepted.")
        if name in ("trim", "replace_history"):
            self.must_stay = self.undelivered
        saved = self.saved = self.chat.to_dict()
        kept = repr((saved["held"], saved["results"], _history(saved))) if self.undelivered else ""
        self.require(all(mark in kept for mark in self.undelivered), "Promise 3: input is gone.")
        counted = self.chat.request_token or self.chat.usage.advisor_calls == self.advice_shown
        self.require(counted, "Promise 4: the count of consultations is wrong.")
        return True

    def _give_input(self, move: Callable[[Any], None], kind: str, cached: bool = False) -> None:
        """Pass a new marker to `move`, and note that it has to reach the model."""
        mark = f"<{kind} {len(self.moves)}>"
        block = {"type": "text", "text": mark, "cache_control": {"type": "ephemeral"}}
        move([block] if cached else mark)
        self.undelivered |= {mark}
        self.must_stay |= {mark}

    def add_user(self, cached: bool = False) -> None:
        self._give_input(self.chat.add_user, "user", cached)

    def queue_user(self) -> None:
        self._give_input(self.chat.queue_user, "user")

    def add_images(self, which: str) -> None:
        queue, images = self.chat.queue_user, _IMAGES[which]
        self._give_input(lambda text: queue([*view.blocks_in(text), *images]), "user")

    def add_tool_result(self, position: int = 0, is_error: bool = False) -> None:
        """Answer the pending tool call at `position`, or a made-up one if none is pending.

        An error result has an image too, unless the call was made by code that the server runs.
        """
        ids = [call.id for call in self.chat.pending_tool_calls] or ["none"]
        image = [picture()] * (is_error and not self._saved_view().open_calls)

        def answer(text: str) -> None:
            content = [*view.blocks_in(text), *image] if image else text
            self.chat.add_tool_result(ids[position % len(ids)], content, is_error)

        self._give_input(answer, "result")

    def next_request(self, form: str = "dict") -> None:
        """Build the next request, judge it, and check that it holds all that it must.

        `form` is how to ask for it: as a "dict", as "bytes", "previewed" through `messages` first,
        or as a request to "compact".
        """
        chat = self.chat
        if form == "bytes":
            encoded = chat.next_request_bytes()
            betas = encoded.headers.get("anthropic-beta", "").split(",")
            request = json.loads(encoded.body) | {"betas": list(filter(None, betas))}
        elif form == "compact" and chat.state is State.READY and not self._saved_view().open_calls:
            request = dict(chat.next_request(compaction={"type": "summarize"}))
        else:
            preview = chat.messages if form == "previewed" and chat.can_send else None
            request = dict(chat.next_request())
            is_history = not _calls_in(_history(self.saved)[-1:])
            is_right = preview in (None, request["messages"]) or not is_history
            self.require(is_right, "`messages` is not what was sent.")
        self.events = None
        self.judge(request, chat.budget)
        sent = json.dumps(request["messages"]).replace("&lt;", "<")
        missing = {mark for mark in self.must_stay if mark not in sent}
        is_resume = request["messages"][-1]["role"] == "assistant"
        if missing and (is_resume or view.asks_the_advisor(request) or self.last_view().open_calls):
            missing -= {mark for mark in self.undelivered if mark.startswith("<user")}
        self.require(not missing, f"Promise 3: {sorted(missing)} did not reach the model.")

    def _send(self, reply: Reply) -> bool:
        """Send the request in flight, unless it has been sent. Return False if it failed."""
        if self.events is not None or not self.chat.request_token:
            return True
        if error := self.ask(reply):
            repaired = self.chat.fail(error)
            goes_on = error is self.refusal or view.asks_the_advisor(self.request)
            self.require(repaired == goes_on, f"fail gave {repaired} for: {error}")
            return False
        self.events = tuple(FakeAPI.events(Reply(), self.response))
        sent = json.dumps(self.request["messages"])
        self.undelivered = frozenset(mark for mark in self.undelivered if mark not in sent)
        return True

    def answer(self, reply: Reply) -> None:
        """Give the conversation the whole response, or the rest of a stream that has begun."""
        if self.events is not None and self.chat.request_token:
            self.stream(reply, len(self.events))
        elif self._send(reply):
            self.chat.receive(self.response)
            self.show(self.response["content"])
            self._check_response()

    def stream(self, reply: Reply, events: int) -> None:
        """Feed the conversation the next `events` events of the response."""
        if not self._send(reply):
            return
        if not self.chat.request_token:
            self.chat.feed({"type": "message_stop"})
        now, self.events = (self.events or ())[:events], (self.events or ())[events:]
        for event in now:
            self.chat.feed(event)
            self.show([event["content_block"]] if "content_block" in event else [])
        if not self.events:
            self._check_response()

    def _check_response(self) -> None:
        """Check that a complete response was kept, and note what later requests must hold."""
        content, transcript = self.response["content"], self.chat.transcript
        at = max(i for i, entry in enumerate(transcript) if entry.get("id") == self.response["id"])
        self.require(transcript[at]["content"] == content, "Promise 3: the transcript differs.")
        if view.asks_the_advisor(self.request):
            self.advice_lost, self.advice_shown = self.advice_lost - 1, self.advice_shown + 1
            texts = [block["text"] for block in content if block.get("text")]
            self.require(not any(t in self.chat.text for t in texts), "`text` holds the advice.")
        elif not any(entry["role"] == "log" for entry in transcript[at:]):
            kept = every_block(_history(self.chat.to_dict()))
            self.require(all(block in kept for block in content), "Promise 3: a silent omission.")
        if self.request.get("compaction"):
            self.must_stay = self.undelivered
        elif self.response["stop_reason"] not in ("refusal", "schema_enforcement_failed"):
            self.must_stay |= {block["text"] for block in content if block.get("text")}

    def fail(self, status: int | None = None) -> None:
        """Fail the request in flight, with this HTTP status unless its stream has begun."""
        streaming = self.events is not None
        self.chat.fail(FakeAPIError(status, "Outage") if status and not streaming else None)

    def lose(self, reply: Reply) -> None:
        """Let the server answer, and then time out so that none of the answer arrives."""
        if self.chat.request_token and self.events is None:
            if not self._send(reply):
                return
            self.lose_response()
        self.chat.fail(TimeoutError())

    def subagent(self) -> None:
        """Run a subagent that consults as often as it may, and check the shared budget."""
        child, api = self.chat.subagent("claude-haiku-4-5"), FakeAPI([Reply(*["consult"] * 4)])
        child.add_user("Go.")
        child.receive(api.create(**child.next_request()))
        while child.can_send:
            child.receive(api.create(**child.next_request()))
        self.advice_shown += api.advisor_calls
        limit = self.chat.budget.max_calls
        is_within = limit is None or not api.advisor_calls or self.advice <= limit
        self.require(is_within, "Promise 4: a subagent passed the budget.")
        if limit is None or limit > self.limit:  # It was raised since the last request was sent.
            self.ceiling += api.advisor_calls

    def forget(self) -> None:
        """Call `forget`, and check that it keeps the history and returns all that it drops."""
        before = self.chat.transcript
        forgotten, saved = self.chat.forget(), self.chat.to_dict()
        self.require(_history(saved) == _history(self.saved), "forget changed the history.")
        is_whole = sorted(map(repr, before)) == sorted(map(repr, forgotten + self.chat.transcript))
        self.require(is_whole, "Promise 3: forget did not hand over what it dropped.")

    def rewind(self, turns: int | None = None) -> None:
        """Call `rewind`, check what it takes back, and stop expecting that in requests."""
        inputs = _inputs(self.saved)
        taken = json.dumps(self.chat.rewind(turns))
        now = self.chat.to_dict()
        if turns:
            is_exact = _inputs(now) == inputs[:-turns] and inputs[-turns] in taken
            self.require(is_exact, "rewind took back other turns than the last.")
            given = json.dumps([_history(now), now["held"], now["results"]])
            taken += " ".join(mark for mark in self.must_stay if mark not in given)
        was_compaction = taken == "null" and self.saved["compaction"]
        was_given = "<" in taken or was_compaction
        self.require(was_given, "rewind returned something that the host never gave.")
        left = json.dumps([_history(now), now["results"]])
        self.undelivered = frozenset(mark for mark in self.undelivered if mark not in taken)
        answers_gone = {text for text in self.must_stay if text[0] != "<" and text not in left}
        self.must_stay -= answers_gone | {mark for mark in self.must_stay if mark in taken}

    def reload(self) -> None:
        """Replace the conversation with one restored from its snapshot, which must be the same."""
        self.chat = self.wrap(Conversation.from_dict(json.loads(json.dumps(self.saved))))
        self.require(self.chat.to_dict() == self.saved, "A snapshot changed on its round trip.")

    def trim(self, size: int) -> None:
        self.chat.trim(max_messages=size)

    def _saved_view(self) -> ServerView:
        """Return the server's view of the history as it stood after the last move."""
        return ServerView({"messages": _history(self.saved)}, self.setup.reading)

    def abstract(self, looks_back: bool) -> Hashable:
        """Return a summary by which the exhaustive check tells states apart.

        It holds all that decides what the conversation does next. docs/proof.md lists it.
        """
        saved, chat = self.saved, self.chat
        server, messages = self._saved_view(), _history(saved)
        kinds = {block["type"] for block in every_block(messages)}
        shapes = [
            (each["role"], i in saved["notes"], *sorted({b["type"] for b in every_block([each])}))
            for i, each in enumerate(messages)
        ]
        inputs = [i for i, shape in enumerate(shapes) if shape[:2] == ("user", False)]
        spent = saved["ledger"]["advisor_calls"] + saved["ledger"]["unconfirmed_calls"]
        waiting = [saved[name] for name in ("turn", "force", "bound", "distrust")]
        images = [b for b in every_block([*messages, *saved["held"]]) if b["type"] == "image"]
        is_client_side = chat.advisor and chat.advisor.client_side
        return (
            (chat.state, chat.advisor_state, "rewind" in chat.allowed, *waiting),
            (max((chat.budget.max_calls or 0) - spent, -1), min(server.used, 3)),
            saved["flight"] and (saved["flight"]["forced"], self.events is not None),
            is_client_side and (min(saved["used"], 2), _calls_in(messages[-1:])),
            (bool(saved["held"]), len(saved["results"]), bool(saved["compaction"])),
            (min((len(images) + 9) // 10, 3), _IMAGES["large"][0] in images),
            any("citations" in block for block in every_block(messages)),
            saved["cut"] and bool(saved["cut"]["summary"]),
            frozenset(call["name"] for call in server.open_calls.values()),
            (len(chat.pending_tool_calls), frozenset(server.switched.items())),
            frozenset(kinds & {"advisor_tool_result", "thinking", "tool_removal"}),
            frozenset(shape for shape in shapes if shape[0] == "system" and "text" in shape),
            (*shapes[-1:], *(shapes[: inputs[-1]][-1:] if looks_back and inputs else ())),
            repr((saved["settings"], *(view.dig(saved, "head", k) for k in ("settings", "tools")))),
        )


def _history(saved: Json) -> list[Json]:
    """Return a snapshot's messages, looking up those that it stores as transcript positions."""
    return [saved["transcript"][each] if type(each) is int else each for each in saved["messages"]]


def _inputs(saved: Json) -> list[str]:
    """Return the markers of the user's inputs in a snapshot, oldest first."""
    return re.findall(r"<user \d+>", json.dumps([_history(saved), saved["held"]]))


def _calls_in(messages: list[Json]) -> tuple[str, ...]:
    """Return the names of the client tools that these messages call."""
    return tuple(block["name"] for block in every_block(messages) if block["type"] == "tool_use")
