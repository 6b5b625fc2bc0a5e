"""The client-side advisor: the request that consults it, and the result that the executor gets."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from .. import prompts
from ..history import attachments, quoting
from ..history.content import without_surrogates
from ..history.cursor import Cursor
from ..machine import tables
from ..machine.events import Consultation, failed
from ..machine.tables import Outcome
from ..wire.advisor import Advisor
from ..wire.blocks import ADVISOR_BETA, Block, Request, error_result, user_message
from ..wire.frozen import FrozenDict, freeze, given
from ..wire.models import lookup
from . import turns
from .facts import Facts, Flight
from .settings import ROUTING

_MAX_TOKENS = 16_000
"""Room for thinking and advice. Above about 21,000, the SDK insists on streaming."""


def why_not(facts: Facts) -> tuple[str, str] | None:
    """If the call that is due cannot run: the error code, and the words for how long that lasts."""
    advisor = facts.terms.advisor
    if not advisor:
        return "switched_off", "while it is switched off"
    if facts.offer_at("over").state is not tables.ON:
        return "max_uses_exceeded", "within the budget"
    if advisor.max_uses and facts.used >= advisor.max_uses:
        return "max_uses_exceeded", "again in this turn"
    return None


def refuse_all(facts: Facts, code: str, when: str) -> None:
    for call_id in facts.consultations_due():
        ending = failed(call_id, code, facts.advisor_model)
        facts.events += [Consultation(call_id, "started", model=ending.model), ending]
        facts.consultations.append(ending)
        turns.keep_result(facts, error_result(call_id, prompts.NO_MORE_ADVICE.format(when=when)))


def send(facts: Facts, overrides: Mapping[str, Any]) -> Request:
    """Put the advisor's request in flight. Unlike the executor's, it has its messages."""
    advisor, call_id = facts.settings.advisor, facts.consultations_due()[0]
    assert advisor
    facts.move("next_request", Outcome.ADVISOR_WORKS)
    facts.move_advisor(tables.ON)
    flight = flight_of(facts, call_id, advisor._definition(), overrides)
    facts.take_off(flight)
    facts.events.append(Consultation(call_id, "started", model=advisor.model))
    return flight.request | {"messages": _messages(facts, advisor, flight.request)}


def flight_of(facts: Facts, call_id: str, advisor: Block, overrides: Mapping[str, Any]) -> Flight:
    model, params = advisor["model"], facts.settings.overridden(overrides).params
    advisor = {"max_tokens": min(_MAX_TOKENS, lookup(model).max_output), **advisor}
    request = {name: params.get(name) for name in (*ROUTING, "stream")}
    request |= {"model": model, "max_tokens": advisor["max_tokens"], "system": prompts.ADVISOR}
    request["betas"] = [beta for beta in params.get("betas", ()) if beta != ADVISOR_BETA] or None
    return Flight(given(request), advisor, Cursor(), model, consults=call_id)


def _messages(facts: Facts, advisor: Advisor, request: Request) -> list[Block]:
    assert facts.head
    results = user_message(turns.results_in_order(facts))
    entries = [*quoting.quoted_head(facts.head.request()), *facts.history.quoted()]
    entries += quoting.quoted(results)
    limits = attachments.Limits.of(request, facts.settings.where)
    if facts.history.cursor.copy().see(results).may_exceed(limits):
        fitted = attachments.fit(request | {"messages": [user_message(entries)]}, limits)
        entries = fitted[0]["content"]
    if advisor.caching:
        # The API looks only 20 blocks back for a hit, so the last prompt's end is marked as well.
        last = next((each.id for each in reversed(facts.consultations) if each.cost != 0), None)
        for end in filter(
            None, (quoting.index_of_result(entries, last) if last else 0, len(entries))
        ):
            entries[end - 1] = freeze({**entries[end - 1], "cache_control": advisor.caching})
    return [FrozenDict(user_message(entries))]


def answer(facts: Facts, ending: Consultation) -> None:
    """Give the executor the advice, or an error that says why there is none."""
    if ending.advice and ending.advice.strip():
        advice = without_surrogates(ending.advice) + prompts.ADVICE_WAS_CUT * ending.cut
        result = {"type": "tool_result", "tool_use_id": ending.id, "content": advice}
    else:
        why = ending.error_code or ("it declined" if ending.status == "declined" else "no text")
        result = error_result(ending.id, prompts.NO_ADVICE.format(why=why))
    turns.keep_result(facts, result)


def answer_with_error(facts: Facts, flight: Flight, code: str, *, lost: bool) -> None:
    assert flight.consults
    ending = failed(flight.consults, code, flight.advisor_model)
    ending = evolve(ending, tokens=None, cost=None) if lost else ending
    facts.events.append(ending)
    facts.consultations.append(ending)
    answer(facts, ending)
