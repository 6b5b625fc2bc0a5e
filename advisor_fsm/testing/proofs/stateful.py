"""A Hypothesis state machine over all moves, legal or not. `Referee` holds the invariants."""

from copy import copy
from typing import Any

from attrs import evolve
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ... import Advisor, Budget, ConfigError, Conversation
from .. import strategies
from ..simulator.script import Reply
from .judge import Move, Setup, tool
from .referee import Referee, start


def named(name: str, *arguments: st.SearchStrategy[Any]) -> st.SearchStrategy[Move]:
    """Return a strategy for the move `name`, with an argument from each of these strategies."""
    return st.tuples(st.just(name), *arguments)


_EXECUTORS = strategies.executors() | st.just("claude-not-yet-released")
_CACHED = {"type": "ephemeral"}
_PARAMS = st.fixed_dictionaries(
    {"tools": st.sampled_from([[tool("read")], [tool("read")], []])},
    optional={
        "system": st.just("Be careful."),
        "cache_control": st.sampled_from([_CACHED, _CACHED | {"ttl": "1h"}]),
        "fallbacks": st.just([{"model": "claude-sonnet-4-6"}]),
    },
)
_REPLIES = strategies.replies(outages=True)
_OPENERS = [Reply("call"), Reply("consult", "call"), Reply("consult:open"), Reply("search:open")]
_OPENINGS = st.lists(st.sampled_from([*_OPENERS, Reply(stop="refusal")]), max_size=3)
"""A few answers that take a conversation quickly to the states that are otherwise rare."""
_MAX_USES = st.sampled_from([1, 2, None])
_ANY_ADVISOR = st.builds(Advisor, strategies.executors(), _MAX_USES, client_side=st.booleans())
_SEND = named("next_request", st.sampled_from(["dict", "bytes", "previewed"] * 4 + ["compact"]))
_ANSWER = named("answer", _REPLIES) | named("stream", _REPLIES, st.integers(1, 12))
_INPUT = named("add_user", st.booleans())
_RESULT = named("add_tool_result", st.integers(0, 3), st.booleans())
_UNEXPECTED = st.one_of(
    *map(named, ("queue_user", "interrupt", "reload", "subagent", "compact")),
    named("fail", st.sampled_from([None, 429, 529])),
    named("rewind", st.sampled_from([None, None, 1, 2])),
    named("lose", _REPLIES),
    named("add_images", st.sampled_from(["many", "many", "large"])),
)
_CHANGE = st.one_of(
    *map(named, ("disable_advisor", "enable_advisor", "force_consultation", "forget")),
    named("set_executor", _EXECUTORS),
    named("set_advisor", _ANY_ADVISOR | st.none()),
    named("set_budget", strategies.budgets()),
    named("add_tools", st.sampled_from([tool("write"), tool("read") | {"description": "New."}])),
    named("remove_tools", st.sampled_from(["read", "write"])),
    named("add_instruction", st.sampled_from(["Be brief.", "Use French."])),
    named("trim", st.integers(1, 6)),
    named("replace_history", st.just("A summary.")),
)
_PROBES: list[list[Move]] = [
    *([(name,)] for name in ("interrupt", "rewind", "fail")),
    [("queue_user",), ("interrupt",)],
    [("queue_user",), ("answer", Reply("say"))],
]


@st.composite
def setups(draw: st.DrawFn) -> Setup:
    """Draw a setup that `Conversation` accepts, with any reading of the disputed rules."""
    model = draw(_EXECUTORS)
    advisor = draw(strategies.advisors(model))
    rest = draw(strategies.budgets()), draw(strategies.readings()), draw(_PARAMS)
    setup = Setup(model, draw(st.sampled_from([advisor, Advisor(advisor.model)])), *rest)
    try:
        start(setup)
    except ConfigError:
        return Setup(model, advisor, *rest)
    return setup


class ConversationMachine(RuleBasedStateMachine):
    """Plays random moves on a conversation against the simulator, and fails on a broken promise.

    Subclass it, override `wrap`, and give its `TestCase` to pytest.

    Attributes:
        configurations: A strategy for the keywords of `Conversation`, in place of all kinds.
    """

    configurations: st.SearchStrategy[dict[str, Any]] | None = None

    def wrap(self, chat: Conversation) -> Any:
        """Return your wrapper around `chat`, or a subclass's copy of it.

        A move is made on it if it has a method of that name, and otherwise on `chat`. It is called
        again for each copy of the conversation, in any state.
        """
        return chat

    @initialize(data=st.data(), opening=_OPENINGS)
    def _start(self, data: st.DataObject, opening: list[Reply]) -> None:
        """Draw a setup, and play the opening replies."""
        if self.configurations is None:
            setup = data.draw(setups())
            client_side = data.draw(st.sampled_from([False, False, True]))
            assert setup.advisor
            setup = evolve(setup, advisor=evolve(setup.advisor, client_side=client_side))
        else:
            params = dict(data.draw(self.configurations))
            own = params.pop("model"), params.pop("advisor", None), params.pop("budget", Budget())
            setup = Setup(*own, params=params)
        self.referee = Referee(setup, wrap=self._wrapped)
        for reply in opening:
            while not self.referee.chat.can_send:
                is_owed = self.referee.chat.pending_tool_calls
                self._play(("add_tool_result",) if is_owed else ("add_user",))
            self._play(("next_request",))
            self._play(("answer", reply))

    def _wrapped(self, chat: Conversation) -> Any:
        """Return the user's wrapper around `chat`, in a form that the referee can use as a chat."""
        wrapper = self.wrap(chat)
        if isinstance(wrapper, Conversation):
            return wrapper
        return _WrappedConversation(wrapper, chat, self._wrapped)

    def _play(self, move: Move) -> bool:
        # The other forms would pass by a wrapper's own `next_request`.
        is_wrapped = type(self.referee.chat) is not Conversation
        return self.referee.play(move[:1] if is_wrapped and move[0] == "next_request" else move)

    @rule(data=st.data(), steps=st.integers(1, 4))
    def _go_on(self, data: st.DataObject, steps: int) -> None:
        """Make a few moves that the state calls for, since random moves are mostly illegal."""
        for _ in range(steps):
            chat = self.referee.chat
            due = _ANSWER if chat.request_token else _RESULT if chat.pending_tool_calls else _INPUT
            self._play(data.draw(_SEND if chat.can_send else due))

    @rule(move=_UNEXPECTED)
    def _unexpected_move(self, move: Move) -> None:
        self._play(move)

    @rule(move=_CHANGE)
    def _change(self, move: Move) -> None:
        self._play(move)

    @rule(move=st.one_of(_SEND, _ANSWER, _INPUT, _RESULT))
    def _out_of_turn(self, move: Move) -> None:
        self._play(move)

    @invariant()
    def _any_unexpected_move_is_safe(self) -> None:
        """Try each series of moves in `_PROBES` on a copy, and judge the request that follows."""
        for moves in _PROBES:
            fork = self.referee.fork()
            if all(map(fork.play, moves)) and fork.chat.can_send:
                fork.play(("next_request",))


class _WrappedConversation:
    """Makes each move on a wrapper, and reads all else from the conversation inside it."""

    def __init__(self, wrapper: Any, chat: Conversation, wrap: Any) -> None:
        vars(self).update(wrapper=wrapper, chat=chat, wrap=wrap)

    def __getattr__(self, name: str) -> Any:
        is_move = callable(getattr(Conversation, name, None)) and name != "to_dict"
        return getattr(self.wrapper if is_move and hasattr(self.wrapper, name) else self.chat, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.chat, name, value)

    def __copy__(self) -> Any:
        return self.wrap(copy(self.chat))
