"""Keeping a long timeline readable, by putting one step in place of many."""

from collections.abc import Callable
from decimal import Decimal
from itertools import chain, groupby

from .telling import TimelineStep, count_names

_MAX_ROUNDS, _MAX_TURNS, _MAX_STEPS = 2, 4, 300
_AROUND_A_FAULT = 6
_Steps = list[TimelineStep]


def folded(steps: _Steps) -> _Steps:
    """Shorten a timeline: fold tool rounds, then plain turns, then the middle if still too long."""
    steps = _fold(steps, lambda step: step.kind == "tools", _fold_rounds)
    steps = _fold(steps, lambda step: step.kind in ("tools", "turn"), _fold_turns)
    if len(steps) <= _MAX_STEPS:
        return steps
    # The start, the end and the first faults stay. Mermaid takes 50,000 characters at most.
    share = _MAX_STEPS // 3
    faults = [at for at, step in enumerate(steps) if step.kind == "fault"]
    kept = faults[: share // _AROUND_A_FAULT]
    near = {at for fault in kept for at in range(fault - _AROUND_A_FAULT, fault + 1)}
    middle = {id(step) for at, step in enumerate(steps[:-share]) if at >= share and at not in near}
    return _fold(steps, lambda step: id(step) in middle, _fold_all)


def _fold(
    steps: _Steps, may_fold: Callable[[TimelineStep], bool], fold: Callable[[_Steps], _Steps]
) -> _Steps:
    """Replace each run of steps that `may_fold` accepts with what `fold` makes of it."""
    runs = (fold(list(run)) if folds else run for folds, run in groupby(steps, may_fold))
    return list(chain.from_iterable(runs))


def _fold_rounds(run: _Steps) -> _Steps:
    """Replace a run of tool calls and results with one note, if it has too many rounds."""
    asks = [at for at, step in enumerate(run) if step.shape == "asks" and at + 1 < len(run)]
    if len(asks) <= _MAX_ROUNDS:
        return run
    # A result whose call came earlier stays, and so does a call whose result comes later.
    end = len(run) - (run[-1].shape == "asks")
    names = [name for at in asks for name in run[at].tools]
    failures = sum(step.failures for step in run[asks[0] : end])
    failed = f", {failures} failed" if failures else ""
    label = f"{len(asks)} tool rounds: {count_names(names)}{failed}"
    note = TimelineStep("note", ("executor", "tools"), label, "tools", names)
    return [*run[: asks[0]], note, *run[end:]]


def _fold_turns(run: _Steps) -> _Steps:
    """Replace all but the first and the last of a run of turns with one note, if it is too long."""
    prompts = [at for at, step in enumerate(run) if step.lanes[0] == "user"]
    if len(prompts) <= _MAX_TURNS:
        return run
    label = f"{len(prompts) - 2} turns with no consultation"
    note = TimelineStep("note", ("user", "tools"), label, "fold")
    return [*run[: prompts[1]], note, *run[prompts[-1] :]]


def _fold_all(run: _Steps) -> _Steps:
    """Replace any steps with one note that counts their consultations, cost and faults."""
    advice = [step for step in run if step.kind == "advice" and step.shape == "answers"]
    cost = sum((step.cost or 0 for step in advice), Decimal(0))
    faults = sum(step.kind == "fault" for step in run)
    label = f"{len(run):,} more steps, with {len(advice):,} consultations"
    label += f" for ${cost:.4f}" * bool(cost) + f" and {faults:,} faults" * bool(faults)
    return [TimelineStep("note", ("user", "tools"), label, "fold")]
