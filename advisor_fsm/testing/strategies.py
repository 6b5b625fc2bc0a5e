"""Hypothesis strategies for configurations, responses, streams and histories."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from hypothesis import strategies as st

from .. import Advisor, Budget, advisors_for
from .proofs.judge import Setup, picture, tool
from .proofs.referee import Referee, start
from .simulator import api, composer
from .simulator.script import COMMON_PARTS, ODD_STOPS, RARE_PARTS, Reading, Reply
from .simulator.view import Json, blocks_in


def executors() -> st.SearchStrategy[str]:
    """Draw the id of a model in the library's table."""
    return st.sampled_from(["claude-haiku-4-5", *advisors_for("claude-haiku-4-5")])


def advisors(executor: str) -> st.SearchStrategy[Advisor]:
    """Draw an advisor that this executor accepts, with an explicit `max_uses`."""
    return st.builds(Advisor, st.sampled_from(advisors_for(executor)), max_uses=st.integers(1, 3))


def budgets() -> st.SearchStrategy[Budget]:
    """Draw a small budget, by count and by cost."""
    costs = st.sampled_from([None, None, None, "0.05", "0.2"])
    calls = st.sampled_from([1, 2, 3, 5, 0, None])
    return st.builds(Budget, max_calls=calls, max_cost=costs, keep_history=st.booleans())


def readings() -> st.SearchStrategy[Reading]:
    """Draw any way of reading the disputed rules."""
    switches = [name for name, kind in Reading.__annotations__.items() if kind is bool]
    return st.builds(
        Reading,
        max_uses_per=st.sampled_from(["turn", "request"]),
        advisor_removal=st.sampled_from(["honoured", "honoured", "refused", "ignored"]),
        **dict.fromkeys(switches, st.sampled_from([True, False])),
    )


@st.composite
def configurations(draw: st.DrawFn) -> dict[str, Any]:
    """Draw valid keyword arguments for `Conversation`."""
    model = draw(executors())
    limits = {"advisor": draw(advisors(model)), "budget": draw(budgets())}
    return {"model": model, "max_tokens": 1024, "tools": [tool("read")], **limits}


def replies(*, awkward: bool = True, outages: bool = False) -> st.SearchStrategy[Reply]:
    """Draw a reply for a script. `awkward` adds odd blocks and stop reasons, `outages` failures."""
    parts = st.sampled_from(COMMON_PARTS * 3 + RARE_PARTS if awkward else COMMON_PARTS)
    stops = st.sampled_from((None,) * 18 + ODD_STOPS) if awkward else st.none()
    if awkward:
        answers = st.builds(lambda p, s: Reply(*p, stop=s), st.lists(parts, max_size=5), stops)
    else:
        answers = st.lists(parts, max_size=3).map(_well_behaved)
    failures = [Reply(status=429), Reply(status=529), Reply("say", "consult", break_after=6)]
    return st.one_of(answers, answers, st.sampled_from(failures)) if outages else answers


def _well_behaved(parts: list[str]) -> Reply:
    """Build a reply from `parts` that has some text, and its calls and open consultations last."""
    last = [part for part in parts if part in ("call", "consult:open")]
    return Reply(*(part for part in parts if part not in last), "say", *last)


@st.composite
def responses(draw: st.DrawFn, request: Json | None = None) -> Json:
    """Draw a response to `request`, by default a first one that offers a tool and the advisor."""
    if request is None:
        chat = start(Setup("claude-sonnet-5", Advisor("claude-opus-4-8"), Budget()))
        chat.add_user("Hello.")
        request = dict(chat.next_request())
    return api.FakeAPI([draw(replies())]).create(**request)


def event_streams(request: Json | None = None) -> st.SearchStrategy[list[Json]]:
    """Draw the stream events of a response to `request`."""
    return responses(request).map(lambda response: list(composer.events_of(response)))


@st.composite
def histories(draw: st.DrawFn) -> Json:
    """Draw a request that the API accepts under the strictest reading."""
    model = draw(executors())
    budget = Budget(draw(st.sampled_from([None, 1, 3])))
    referee = Referee(Setup(model, draw(advisors(model)), budget))
    for reply in (*draw(st.lists(replies(), min_size=1, max_size=6)), None):
        while referee.chat.pending_tool_calls:
            referee.play(("add_tool_result",))
        if not referee.chat.can_send:
            referee.play(("add_user",))
        referee.play(("next_request",))
        if reply:
            referee.play(("answer", reply))
    return deepcopy(referee.request)


def spoilt_blocks() -> st.SearchStrategy[Json]:
    """Draw a block that the API refuses for what it holds."""
    call = {"type": "tool_use", "id": "toolu_spoilt", "name": "read", "input": {}}
    error = {"type": "tool_result", "tool_use_id": call["id"], "is_error": True}
    citation = {"type": "web_search_result_location", "url": "https://example.org/gone"}
    text: Json = {"type": "text", "text": "Spoilt."}
    reference = {"type": "tool_reference", "tool_name": "read"}
    spoilt: list[Json] = [
        *(picture(label="image/jpeg"), picture(8001, 1), picture(label="image/bmp")),
        *(call | {"input": []}, call | {"name": "n" * 201}, call | {"partial_json": ""}),
        *(error, error | {"content": [picture()]}, error | {"content": [reference, text]}),
        *(text | {"index": 0}, text | {"citations": [citation]}),
        {"type": "document", "source": {"type": "text", "data": "Cut \ud83c"}},
        {"type": "thinking", "thinking": "Unsigned."},
        {"type": "compaction", "content": ""},
    ]
    return st.sampled_from(spoilt).map(deepcopy)


@st.composite
def broken_histories(draw: st.DrawFn) -> Json:
    """Draw a valid request, and damage it in one to four places.

    The damage is a deletion, duplication, reordering, trim or splice. What is spliced in is text,
    or one of `spoilt_blocks`.

    Some damage happens to be harmless. Filter with `check` if you need only faults.
    """
    request = draw(histories())
    messages: list[Json] = request["messages"]
    for number in range(draw(st.integers(1, 4))):
        target: list[Any] = messages
        spliced: Any = {"role": "user", "content": f"<spliced {number}>"}
        if draw(st.booleans()):
            message = messages[draw(st.integers(0, len(messages) - 1))]
            target = message["content"] = list(blocks_in(message["content"]))
            spliced = draw(st.just(blocks_in(spliced["content"])[0]) | spoilt_blocks())
        if target:
            at, to = (draw(st.integers(0, len(target) - 1)) for _ in range(2))
            draw(st.sampled_from(_DAMAGE))(target, at, to, spliced)
        if not any(message["content"] for message in messages):
            messages.append({"role": "user", "content": "<last>"})
    return request


_DAMAGE: tuple[Callable[[list[Any], int, int, Any], object], ...] = (
    lambda items, at, to, new: items.pop(at),
    lambda items, at, to, new: items.insert(to, deepcopy(items[at])),
    lambda items, at, to, new: items.insert(at, new),
    lambda items, at, to, new: items.insert(to, items.pop(at)),
    lambda items, at, to, new: [items.pop(0) for _ in range(at)],
)
