"""Keeping a long timeline readable, by putting one step in place of many."""

from collections.abc import Callable
from decimal import Decimal
from itertools import chain, groupby

from .telling import Step, counted

_MOST_ROUNDS, _MOST_TURNS, _MOST_STEPS = 2, 4, 300
_AROUND_A_FAULT = 6
_Fold = Callable[[list[Step]], list[Step]]


def folded(steps: list[Step]) -> list[Step]:
    steps = _fold(steps, lambda step: step.kind == "tools", _rounds)
    steps = _fold(steps, lambda step: step.kind in ("tools", "turn"), _turns)
    if len(steps) <= _MOST_STEPS:
        return steps
    # The start, the end and the first faults stay. Mermaid takes 50,000 characters at most.
    share = _MOST_STEPS // 3
    faults = [at for at, step in enumerate(steps) if step.kind == "fault"]
    kept = faults[: share // _AROUND_A_FAULT]
    near = {at for fault in kept for at in range(fault - _AROUND_A_FAULT, fault + 1)}
    middle = {id(step) for at, step in enumerate(steps[:-share]) if at >= share and at not in near}
    return _fold(steps, lambda step: id(step) in middle, _anything)


def _fold(steps: list[Step], is_dull: Callable[[Step], bool], fold: _Fold) -> list[Step]:
    runs = (fold(list(run)) if dull else run for dull, run in groupby(steps, is_dull))
    return list(chain.from_iterable(runs))


def _rounds(run: list[Step]) -> list[Step]:
    asks = [at for at, step in enumerate(run) if step.shape == "asks" and at + 1 < len(run)]
    if len(asks) <= _MOST_ROUNDS:
        return run
    # A result whose call came earlier stays, and so does a call whose result comes later.
    end = len(run) - (run[-1].shape == "asks")
    names = [name for at in asks for name in run[at].tools]
    failures = sum(step.failures for step in run[asks[0] : end])
    label = f"{len(asks)} tool rounds: {counted(names)}" + f", {failures} failed" * bool(failures)
    note = Step("note", ("executor", "tools"), label, "tools", names)
    return [*run[: asks[0]], note, *run[end:]]


def _turns(run: list[Step]) -> list[Step]:
    prompts = [at for at, step in enumerate(run) if step.lanes[0] == "user"]
    if len(prompts) <= _MOST_TURNS:
        return run
    note = Step("note", ("user", "tools"), f"{len(prompts) - 2} turns with no consultation", "fold")
    return [*run[: prompts[1]], note, *run[prompts[-1] :]]


def _anything(run: list[Step]) -> list[Step]:
    advice = [step for step in run if step.kind == "advice" and step.shape == "answers"]
    cost = sum((step.cost or 0 for step in advice), Decimal(0))
    faults = sum(step.kind == "fault" for step in run)
    label = f"{len(run):,} more steps, with {len(advice):,} consultations"
    label += f" for ${cost:.4f}" * bool(cost) + f" and {faults:,} faults" * bool(faults)
    return [Step("note", ("user", "tools"), label, "fold")]
