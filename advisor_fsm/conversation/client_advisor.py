"""The client-side advisor: an ordinary tool, whose calls the library answers by a request."""

from collections.abc import Container, Mapping, Sequence

from attrs import define

from .. import prompts
from ..history import History, attachments, content
from ..history.messages import index_of_result, quoted, quoted_head
from ..machine import Consultation
from ..wire import Advisor, Block, FrozenDict, Message, Request, blocks, models, values
from .settings import ROUTING, Prefix

_MAX_TOKENS = 16_000
"""Room for thinking and advice. Above about 21,000, the SDK insists on streaming."""


@define
class ClientAdvisor:
    """Tells the advisor's calls from the host's, and keeps the count that the server would."""

    is_declared: bool = False
    """Whether the last request offered it. If not, no call is its own."""
    used: int = 0
    """The consultations since the last user input, which `max_uses` limits."""
    copy = values.copy_fields

    def follow(self, prefix: Prefix) -> None:
        self.is_declared = prefix.settings.is_client_side

    def count(self, calls: int) -> None:
        self.used += calls

    def start_turn(self) -> None:
        self.used = 0

    def owns(self, call: Block) -> bool:
        return self.is_declared and call["name"] == blocks.ADVISOR and not call.get("toolset_name")

    def unanswered(self, calls: Mapping[str, Block], results: Container[str]) -> list[str]:
        """List the ids of its own among these `calls` that have no result yet."""
        if not self.is_declared:
            return []
        return [id for id, call in calls.items() if self.owns(call) and id not in results]

    def in_order(self, calls: Mapping[str, Block], results: Mapping[str, Block]) -> list[Block]:
        """Sort results as their calls are, but its own last, where its next prompt expects them."""
        ids = sorted(calls, key=lambda id: self.owns(calls[id])) if self.is_declared else calls
        return [results[id] for id in ids if id in results]

    def refusal(self, advisor: Advisor | None, *, is_affordable: bool) -> tuple[str, str] | None:
        """If a call cannot run, return the error code and the executor's result."""
        words = prompts.NO_MORE_ADVICE.format
        if not advisor:
            return "switched_off", words(when="while it is switched off")
        if not is_affordable:
            return "max_uses_exceeded", words(when="within the budget")
        if advisor.max_uses and self.used >= advisor.max_uses:
            return "max_uses_exceeded", words(when="again in this turn")
        return None


def request_for(advisor: Advisor, params: Request) -> tuple[Request, Block]:
    """Return a consultation's request without its messages, and the advisor's definition in it."""
    max_tokens = advisor.max_tokens or min(_MAX_TOKENS, models.lookup(advisor.model).max_output)
    request = {name: params.get(name) for name in (*ROUTING, "stream")}
    request |= {"model": advisor.model, "max_tokens": max_tokens, "system": prompts.ADVISOR}
    request["betas"] = blocks.without_beta(params, blocks.ADVISOR_BETA).get("betas") or None
    return values.given(request), {"max_tokens": max_tokens, **advisor._definition()}


def quote(
    prefix: Prefix, history: History, results: Message, request: Request, platform: str
) -> list[Block]:
    """Quote all that the executor has seen, with this round's `results`, for the `request`."""
    entries = [*quoted_head(prefix.request()), *history.quoted(), *quoted(results)]
    limits = attachments.Limits.of(request, platform)
    if history.cursor.copy().see(results).may_exceed(limits):
        (fitted,) = attachments.fit(request | {"messages": [blocks.user_message(entries)]}, limits)
        return list(fitted["content"])
    return entries


def cached(entries: list[Block], advisor: Advisor, earlier: Sequence[Consultation]) -> Message:
    """Make the message of these entries, with breakpoints if the advisor has `caching`."""
    if advisor.caching:
        # The API looks only 20 blocks back for a hit, so the last prompt's end is marked as well.
        last = next((each.id for each in reversed(earlier) if each.cost != 0), None)
        for end in filter(None, (index_of_result(entries, last) if last else 0, len(entries))):
            entries[end - 1] = values.freeze({**entries[end - 1], "cache_control": advisor.caching})
    return FrozenDict(blocks.user_message(entries))


def result_of(ending: Consultation) -> Block:
    """Return the executor's result: the advice, or an error that says why there is none."""
    if ending.advice and ending.advice.strip():
        advice = content.without_surrogates(ending.advice) + prompts.ADVICE_WAS_CUT * ending.cut
        return {"type": "tool_result", "tool_use_id": ending.id, "content": advice}
    why = ending.error_code or ("it declined" if ending.status == "declined" else "no text")
    return blocks.error_result(ending.id, prompts.NO_ADVICE.format(why=why))
