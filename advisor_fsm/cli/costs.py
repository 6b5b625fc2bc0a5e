"""The commands `usage` and `models`."""

from argparse import Namespace
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from attrs import asdict, astuple, evolve

from ..conversation import snapshot
from ..spend.ledger import Ledger
from ..wire.blocks import field, is_advisor_block
from ..wire.models import MODELS, advisors_for, lookup
from ..wire.responses import Response, read_response
from .files import Document, Unreadable, read
from .output import CLEAN, PROBLEMS, Trouble, complain, say, say_json, say_table


def _spend_in(document: Document) -> Iterator[Ledger | Response]:
    kind, value = document.kind, document.value
    if kind == "messages":
        for each in value:
            if isinstance(each, list):
                raise Unreadable("expected a response or a snapshot; found: a list of lists")
            yield from _spend_in(Document(document.source, each))
    elif kind == "snapshot":
        yield snapshot.load(value).ledger
    elif kind == "response":
        yield _response(value)
    elif kind == "batch result":
        if field(value, "result", "type") == "succeeded":
            yield _response(value["result"].get("message"))
    elif kind != "error":
        raise Unreadable(f"expected a response or a snapshot; found: {kind}")


def _response(value: Any) -> Response:
    if field(value, "usage") is None:
        raise Unreadable("the response has no usage")
    response = read_response({"content": [], **value}, "unknown", streamed=True)
    return evolve(response, content=list(filter(is_advisor_block, response.content)))


def _total(spend: list[Ledger | Response]) -> Ledger:
    """Responses do not name an advisor that was not consulted, so the first one found is taken."""
    entries = (entry for each in spend if isinstance(each, Response) for entry in each.entries)
    advisor = next((model for kind, model, _ in entries if kind == "advisor_message"), None)
    ledger = Ledger()
    for each in spend:
        if isinstance(each, Ledger):
            ledger.add(each)
        else:
            ledger.record(each, advisor)
    return ledger


def usage(args: Namespace) -> int:
    spend, trouble = list[Ledger | Response](), Trouble()
    for path in args.files:
        for document in read(path, trouble.report):
            with trouble.about(document.source):
                spend += _spend_in(document)
    status = trouble.status
    total = _total(spend).summary()
    if status and not total.by_model:
        return status
    if args.json:
        say_json(asdict(total))
        return status
    rows = [["model", "input", "output", "cache read", "cache write", "cost"]]
    for name, each in total.by_model.items():
        *tokens, cost = astuple(each)
        rows.append([name, *(f"{count:,}" for count in tokens), _money(cost)])
    say_table(rows)
    share = f" ({total.advisor_cost / total.cost:.0%})" if total.cost and total.advisor_cost else ""
    say(f"Total: {_money(total.cost)}")
    say(f"Advisor: {_money(total.advisor_cost)}{share} in {total.advisor_calls} consultation(s)")
    if total.unpriced_calls:
        say(f"Not included: {total.unpriced_calls} call(s) of unknown cost")
    if total.estimated_cost != total.cost:
        say(f"Estimated total, with stopped and lost requests: {_money(total.estimated_cost)}")
    if total.advisor_cost and total.estimated_advisor_only_cost:
        say(f"Estimated on the advisor's model alone: {_money(total.estimated_advisor_only_cost)}")
    say(f"Context of the last response: {total.context_tokens:,} tokens")
    return status


def _money(amount: Decimal | None) -> str:
    return "unknown" if amount is None else f"${amount.normalize():f}"


def models(args: Namespace) -> int:
    if args.executor:
        accepted = advisors_for(args.executor)
        if not lookup(args.executor).known:
            complain(f"{args.executor} is not in the model table, so no advisor can be ruled out.")
        if not accepted:
            complain(f"{args.executor} cannot use the advisor tool.")
        if args.json:
            say_json(accepted)
        for name in () if args.json else accepted:
            say(name)
        return CLEAN if accepted else PROBLEMS
    if args.json:
        say_json([asdict(each) | {"advisors": advisors_for(each.id)} for each in MODELS.values()])
    else:
        say_table(model_table())
    return CLEAN


def model_table() -> list[list[str]]:
    def word(fact: bool) -> str:
        return "yes" if fact else "no"

    rows = [["model", "rank", "its advice", "forced choice", "binds thinking", "system messages"]]
    for model in MODELS.values():
        advice = "none" if model.rank == 1 else "encrypted" if model.encrypts_advice else "plain"
        traits = [word(model.forced_choice), model.binds_thinking, word(model.system_messages)]
        rows.append([model.id, str(model.rank), advice, *traits])
    return rows
