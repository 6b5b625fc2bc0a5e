"""`repair`: the smallest change that gets a request past `check`."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from .. import prompts
from ..errors import InvalidInput, RepairError
from ..history import edits
from ..history.edits import Messages
from ..wire import blocks
from ..wire.blocks import Block, Request, all_blocks, without
from ..wire.frozen import freeze, given, thaw
from ..wire.models import traits_of
from . import cures
from .catalog import Problem
from .check import errors_in
from .steps import STEPS, add_user_message, is_prefill


@frozen
class Change:
    """One thing that `repair` did, and the rule and place that called for it."""

    rule: str
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message} [{self.rule}]"


@frozen
class Repair:
    request: Any
    changes: list[Change]


_EDITED = ("messages", "tools", "system", "tool_choice", "thinking", "cache_control")
_ROUNDS = 8
"""One mend can uncover another fault, such as two messages that now merge."""


def repair(request: Any, error: Any = None, *, platform: str | None = None) -> Repair:
    """A request that passes `check(strict=True)` and has lost no text and no tool result.

    `error` is the API's answer, for the faults that a request does not show. A `platform` without
    the advisor tool gets a request without it. Raises `RepairError` for what cannot be mended.
    """
    if isinstance(request, list | tuple):
        mended = repair({"messages": request}, error, platform=platform)
        return Repair(mended.request["messages"], mended.changes)
    bound = isinstance(request, Mapping) and traits_of(request).binds
    bound = bound and not blocks.drops_invalid_thinking(request)
    return mend(request, error, platform, bound=bound)


def mend(request: Any, error: Any, platform: str | None, *, bound: bool) -> Repair:
    """`bound` says whether thinking that follows an edit has to be left out."""
    problems, failure = errors_in(request, platform), cures.Failure.of(error)
    refuse_unmendable(problems)
    if not problems and not failure.text:
        return Repair({k: list(v) if k == "messages" else v for k, v in request.items()}, [])
    draft = _plain_request(request)
    before = draft["messages"] = edits.as_the_server_kept_it(draft["messages"])
    tools, changes = draft.get("tools"), list[Change]()
    if cure := cures.cure_for(failure):
        cured = cure.edit(before)
        if cured != before and not any(problem.rule == cure.name for problem in problems):
            draft["messages"] = edits.finish(before, cured, bound=bound, merged=True)
            changes.append(Change(cure.name, "messages", cure.description))
            problems += [p for p in errors_in(draft, platform) if p not in problems]
    elif (rule := _rule_behind(failure, before)) and all(p.rule != rule for p in problems):
        problems.append(Problem(rule, "error", "messages", ""))
    thinking = _count_thinking(draft["messages"])
    was_prefill = is_prefill(before)
    for _ in range(_ROUNDS):
        draft = _apply_steps(draft, problems, changes)
        messages = draft["messages"]
        if bound and _signed_part(draft.get("tools")) != _signed_part(tools):
            messages = edits.leave_out_thinking(messages)
        if changes:
            messages = edits.finish(before, messages, bound=bound, merged=True)
        if not messages and any(each["role"] != "user" for each in before):
            messages = [blocks.user_message(prompts.CONTINUE)]
        draft["messages"] = before = messages
        if not was_prefill and is_prefill(messages):
            draft = add_user_message(draft)
        if not (problems := errors_in(draft, platform)):
            break
        refuse_unmendable(problems)
    else:
        raise RepairError(f"The request could not be mended. {problems[0]}")
    if lost := thinking - _count_thinking(draft["messages"]):
        changes.append(Change("thinking", "messages", f"Left out {lost} thinking block(s)."))
    return Repair(draft if changes else dict(request), changes)


def _rule_behind(failure: cures.Failure, messages: Messages) -> str | None:
    """A rule that the API enforced, though the model table did not say that it would."""
    if failure.says(cures.REFUSED_SYSTEM) and any(each["role"] == "system" for each in messages):
        return "system-unsupported"
    return "prefill" if failure.says(cures.REFUSED_PREFILL) and is_prefill(messages) else None


def _plain_request(request: Mapping[str, Any]) -> Request:
    """An editable copy, with SDK objects as data."""
    draft = given(request)
    if isinstance(extra := draft.get("extra_body"), dict):
        moved = {name: extra[name] for name in _EDITED if name in extra}
        draft |= given(moved) | {"extra_body": without(extra, *moved)}
    try:
        messages = [thaw(freeze(message)) for message in draft["messages"]]
        draft |= {name: thaw(freeze(draft[name])) for name in ("tools", "system") if name in draft}
    except InvalidInput as error:
        raise RepairError(str(error)) from None
    draft["messages"] = list(map(blocks.as_message, messages))
    return draft


def refuse_unmendable(problems: list[Problem]) -> None:
    failover = any(problem.rule == "platform" for problem in problems)
    for problem in problems:
        if problem.rule == "advisor-pair" and failover:
            continue
        if problem.rule not in _MENDABLE:
            raise RepairError(f"This cannot be mended for you. {problem}")


def _apply_steps(draft: Request, problems: list[Problem], changes: list[Change]) -> Request:
    for rules, step, description in STEPS:
        if found := [problem for problem in problems if problem.rule in rules.split()]:
            draft = step(draft)
            changes += [Change(problem.rule, problem.path, description) for problem in found]
    return draft


def _count_thinking(messages: Messages) -> int:
    return sum(block["type"] in blocks.THINKING for block in all_blocks(messages))


def _signed_part(tools: list[Block] | None) -> list[Block]:
    return [without(tool, "cache_control") for tool in tools or ()]


_MENDABLE = {rule for rules, _, _ in STEPS for rule in rules.split()}
