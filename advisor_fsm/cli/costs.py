"""The commands `usage` and `models`."""

import os
from argparse import Namespace
from decimal import Decimal
from pathlib import Path

from attrs import asdict, astuple

from ..wire.models import MODELS, advisors_for, lookup
from .output import CLEAN, PROBLEMS, InputErrors, complain, say, say_json, say_table
from .spending import Spending


def usage(args: Namespace) -> int:
    """Run `usage`: add up the cost of the responses in files and folders, and print it."""
    errors = InputErrors()
    spending = Spending(errors.report)
    for path in args.files:
        inside = sorted(Path(path).rglob("*.jsonl")) if os.path.isdir(path) else [path]
        if not inside:
            errors.report(f"{path}: the folder has no .jsonl file")
        for each in inside:
            spending.add_file(str(each))
    if not (spending.is_understood or errors.status):
        errors.report("Nothing here is a response, so there is no cost to report.")
    status, total = errors.status, spending.total().summary()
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
    """Format an amount of dollars, without rounding it."""
    return "unknown" if amount is None else f"${amount.normalize():f}"


def models(args: Namespace) -> int:
    """Run `models`: list the advisors that an executor accepts, or else print the model table."""
    if args.executor:
        accepted = advisors_for(args.executor)
        if not lookup(args.executor).known:
            complain(f"{args.executor} is not in the model table, so no advisor can be ruled out.")
        if not accepted:
            complain(f"{args.executor} cannot use the advisor tool.")
        if args.json:
            say_json(accepted)
        else:
            for name in accepted:
                say(name)
        return CLEAN if accepted else PROBLEMS
    if args.json:
        say_json([asdict(each) | {"advisors": advisors_for(each.id)} for each in MODELS.values()])
    else:
        say_table(model_table())
    return CLEAN


def model_table() -> list[list[str]]:
    """Return the model table as rows of text, with the headings first."""

    def word(fact: bool) -> str:
        return "yes" if fact else "no"

    rows = [["model", "rank", "its advice", "forced choice", "binds thinking", "system messages"]]
    for model in MODELS.values():
        advice = "none" if model.rank == 1 else "encrypted" if model.encrypts_advice else "plain"
        traits = [word(model.forced_choice), model.binds_thinking, word(model.system_messages)]
        rows.append([model.id, str(model.rank), advice, *traits])
    return rows
