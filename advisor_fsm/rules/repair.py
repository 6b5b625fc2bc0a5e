"""`repair` and `trim`: the smallest change that gets a request past `check`, or within a size.

A `Refusal` is the API's own word on a request, which can point to a repair that `check` cannot.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from attrs import evolve, field, frozen

from ..errors import InvalidInput, RepairError
from ..history import Messages, cleanup, cuts, edits, pairs, search
from ..wire import Message, Params, Request, blocks
from ..wire.values import MAX_DEPTH, freeze, freeze_or, given, thaw
from . import steps
from .catalog import RULES, Problem, Rule, Tag, pair_client_calls
from .check import Survey, check, survey
from .scan import WRONG_SHAPE, Scan

# No recording shows how a switch is refused, so those patterns are loose, and come last.
_WITH_PATTERNS = [rule for rule in RULES.values() if rule.pattern]
_RECOGNISED = sorted(_WITH_PATTERNS, key=lambda rule: Tag.SWITCHING in rule.tags)
ABOUT_THE_REQUEST = (None, 400, 413, 422)
_LONGEST = 4_000
"""How much of an error is read. Some gateways also quote the request, which may say anything."""
_CONNECTION_ERRORS = {"OSError", "TransportError", "APIConnectionError"}


class Refusal(NamedTuple):
    """A failed request's HTTP status, if it is known, and the text of its error."""

    status: int | None
    text: str

    @classmethod
    def of(cls, error: Any) -> "Refusal":
        """Read an exception, an error body or a message."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, Mapping):
            # The API's own body comes with an error status. A gateway's says nothing of that.
            kind = blocks.field(error, "error", "type")
            status: Any = 504 if kind == "timeout_error" else 400 if kind else None
            return cls(status, _words_in(error) or str(error))
        response = getattr(error, "response", None)
        status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
        text = _words_in(getattr(error, "body", None))
        with suppress(AttributeError, RuntimeError, ValueError):  # There is none, or it is unread.
            text = text or _words_in(error.response.json())
        if isinstance(status, int):
            return cls(status, text or str(error))
        # The words of a connection error are not the API's.
        return cls(
            None, "" if _CONNECTION_ERRORS & class_names(error) else text or str(error or "")
        )

    @property
    def words(self) -> str:
        """The text in the form that the rules' patterns expect.

        Gateways change quotation marks, so none are kept, and some write `a.0` as `a[0]`.
        """
        return re.sub(r"(?<=[\w\]])\[(\d+)\]", r".\1", _unquoted(self.text[:_LONGEST]))

    def rules_named(self) -> list[Rule]:
        """Return the rules whose patterns match the error, if it is about the request."""
        words = self.words if self.status in ABOUT_THE_REQUEST else ""
        return [rule for rule in _RECOGNISED if words and _names(rule, words)]

    def rule_behind(self, request: Request, predicted: Sequence[Problem] = ()) -> Rule | None:
        """Find the first rule that the error points to, and whose repair changes this request.

        `predicted` are the problems that `check` found. If one of them has such words, it tells
        better than a pattern what the error is about.
        """
        alike = [_unquoted(p.api_words) for p in _one_of_each(predicted) if self._is_like(p)]
        for rule in self.rules_named():
            # The words for one field are those for any other, so they explain nothing.
            is_general = rule.level == "hidden" and rule.target is not steps.at_fields
            if is_general and any(_names(rule, words) for words in alike):
                continue
            if rule.target:
                rule = evolve(rule, subjects=tuple(rule.target(request, self.words)))
            if rule.apply(request) != request:
                return rule
        return None

    def is_explained_by(self, problems: Sequence[Problem]) -> bool:
        """Whether the error reads like the one that the API gives for any of these problems."""
        return any(map(self._is_like, _one_of_each(problems)))

    def _is_like(self, problem: Problem) -> bool:
        """Whether the words have three in a row of those that the API has for this problem."""
        return not _phrases(self.words).isdisjoint(_phrases(problem.api_words))


def _phrases(text: str) -> set[tuple[str, str, str]]:
    """Return every run of three words in the text, in lower case."""
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False))


def _one_of_each(problems: Sequence[Problem]) -> list[Problem]:
    return list({problem.rule: problem for problem in problems}.values())


def _names(rule: Rule, words: str) -> bool:
    return bool(re.search(rule.pattern, words, re.IGNORECASE))


def _unquoted(text: str) -> str:
    return re.sub(r"\\u00(60|27|22)|[`'\"\\]", "", text)


def _words_in(body: Any, depth: int = 4) -> str:
    """Gather the messages in an error body. A gateway may put the API's anywhere in its own."""
    if isinstance(body, Mapping):
        body = [body.get(name) for name in ("error", "message", "detail", "metadata", "raw")]
    if isinstance(body, list) and depth:
        return " ".join(filter(None, (_words_in(part, depth - 1) for part in body)))
    return body if isinstance(body, str) else ""


def class_names(error: object) -> set[str]:
    """Name an error's class and its bases, so that no HTTP client has to be imported."""
    return {kind.__name__ for kind in type(error).__mro__}


_EDITED = (
    *("messages", "tools", "system", "tool_choice", "thinking", "cache_control"),
    *("container", "context_management", "fallbacks"),
)
_WHAT_TO_TRY = (
    "No rule explains it for this request. Make sure that this is the request that failed, and "
    "look at any parameter that the error names. If it is about the history, rewind or trim that."
)
_ROUNDS = 8
"""The most rounds of repairs. One can uncover another fault, such as two messages that merge."""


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
    """What `repair` returns: the repaired `request`, its `changes`, and `uncured`."""

    request: Any = field(repr=False)  # It may hold credentials.
    changes: list[Change]
    uncured: str | None = None
    """What to try, if an `error` was given that none of the changes is known to repair."""


def repair(
    request: Any, error: Any = None, *, platform: str | None = None, api_version: str | None = None
) -> Repair:
    """Repair a request so that it passes `check(strict=True)`, losing no text and no tool result.

    Args:
        request: A Messages request, or a bare list of messages. It is not changed.
        error: The API's answer, for the faults that a request does not show.
        platform: Where the request will go. One without the advisor tool gets a request without it.
        api_version: As for `check`.

    Returns:
        The repaired `request`, and the `changes` that were made. It shares its unchanged messages
        with the first.

    Raises:
        RepairError: A fault cannot be repaired, or there is an `error` and nothing to change.
    """
    repaired = try_repair(request, error, platform, api_version)
    if repaired.uncured and not repaired.changes:
        raise RepairError(repaired.uncured)
    return repaired


def try_repair(request: Any, error: Any, platform: str | None, api_version: str | None) -> Repair:
    """Like `repair`, but return an error that nothing repairs in `uncured`, and do not raise."""
    if isinstance(request, list | tuple):
        repaired = try_repair({"messages": request}, error, platform, api_version)
        return evolve(repaired, request=repaired.request["messages"])
    bound = isinstance(request, Mapping) and cleanup.is_bound(request)
    return repair_and_scan(request, error, platform, bound=bound, api_version=api_version)[0]


def repair_and_scan(
    request: Any, error: Any, platform: str | None, *, bound: bool, api_version: str | None = None
) -> tuple[Repair, Scan | None]:
    """Repair a request, and also return the last scan of its messages.

    `bound` says whether thinking that follows an edit has to be left out.
    """
    try:
        return _repair(request, error, platform, bound, api_version)
    except RecursionError:
        raise RepairError("The request is not usable. It is nested too deeply.") from None


def _repair(
    request: Any, error: Any, platform: str | None, bound: bool, api_version: str | None
) -> tuple[Repair, Scan | None]:
    """Apply the repair that the error points to, then check and repair until no error is left."""

    def errors(request: Any) -> Survey:
        """Find the request's errors, and raise if one of them has no repair."""
        problems, scan = survey(request, platform, api_version)
        refuse_beyond_repair(problems := [each for each in problems if each.severity == "error"])
        return problems, scan

    (problems, scan), refusal = errors(request), Refusal.of(error)
    if not problems and error is None:
        same = {k: list(v) if k == "messages" else v for k, v in request.items()}
        return Repair(same, []), scan
    draft, changes = _draft_of(request, is_plain=bool(scan and scan.is_plain)), list[Change]()
    if not scan or scan.fallbacks or any(problem.rule == "parsed-output" for problem in problems):
        draft["messages"] = edits.as_the_server_kept_it(draft["messages"])
    first = before = draft
    named = refusal.rule_behind(draft, problems)
    uncured = None if named or not error else _why_uncured(refusal, problems)
    if named and (named.subjects or all(problem.rule != named.name for problem in problems)):
        draft = named.apply(draft)
        changes.append(Change(named.name, "messages", named.repaired))
    for _ in range(_ROUNDS):
        if not problems and draft is before:
            break
        draft, made = _repair_each(draft, problems, platform, is_as_checked=draft is before)
        changes += made
        draft = cleanup.finish(before, {**draft, "messages": list(draft["messages"])}, bound=bound)
        if not draft["messages"] and any(each["role"] != "user" for each in before["messages"]):
            draft["messages"] = [dict(cleanup.CONTINUE)]
        (problems, scan), before = errors(draft), draft
    if problems:
        raise RepairError(f"The request could not be repaired. {problems[0]}")
    if (thinking := _count_thinking(first)) and (lost := thinking - _count_thinking(draft)):
        changes.append(Change("thinking", "messages", f"Left out {lost} thinking block(s)."))
    return Repair(draft if changes else dict(request), list(dict.fromkeys(changes)), uncured), scan


def _why_uncured(refusal: Refusal, problems: list[Problem]) -> str | None:
    """Say what to try about an error, or return None if one of the problems explains it."""
    if refusal.is_explained_by(problems):
        return None
    advice = (rule.message for rule in refusal.rules_named() if not rule.repaired)
    return f"The error was not cured. {next(advice, _WHAT_TO_TRY)}"


def _draft_of(request: Mapping[str, Any], *, is_plain: bool) -> Request:
    """Copy the request for editing, with SDK objects as data and with `extra_body` applied.

    No edit changes its input, so messages that are plain data already are shared.
    """
    draft = given(request)
    if isinstance(extra := draft.get("extra_body"), dict):
        moved = {name: extra[name] for name in _EDITED if name in extra}
        draft |= given(moved) | {"extra_body": blocks.without(extra, *moved)}
    parts = {name: draft[name] for name in ("messages", "tools", "system") if name in draft}
    shared = {"messages": parts.pop("messages")} if is_plain else {}
    draft |= thaw(freeze_or(RepairError, "The request", parts, MAX_DEPTH + 2)) | shared
    draft["messages"] = [blocks.as_message(m) if "type" in m else m for m in draft["messages"]]
    return draft


def refuse_beyond_repair(problems: list[Problem]) -> None:
    """Raise `RepairError` for the first problem that has no repair.

    A wrong pair of models does not count where the advisor is to be left out anyway.
    """
    failover = any(problem.rule == "platform" for problem in problems)
    for problem in problems:
        if not (RULES[problem.rule].repaired or (failover and problem.rule == "advisor-pair")):
            raise RepairError(f"This cannot be repaired for you. {problem}")


def _repair_each(
    draft: Request, problems: list[Problem], platform: str | None, *, is_as_checked: bool
) -> tuple[Request, list[Change]]:
    """Run the repair of each broken rule, in the catalog's order, and list the changes.

    `is_as_checked` means that the problems' paths still hold, which allows a quicker repair.
    """
    broken, last_step = {problem.rule for problem in problems}, None
    if is_as_checked and {RULES[name].repair for name in broken} == {pair_client_calls}:
        faulty = {int(problem.path.split(".")[1]) for problem in problems}
        draft = {**draft, "messages": pairs.pair_client_calls_near(draft["messages"], faulty)}
        last_step = pair_client_calls
    changes: list[Change] = []
    for rule in (each for each in RULES.values() if each.name in broken):
        if rule.repair is not last_step:
            draft, last_step = rule.repair_on(platform, draft), rule.repair
        found = (problem for problem in problems if problem.rule == rule.name)
        changes += [Change(rule.name, p.path, rule.repaired) for p in found if rule.repaired]
    return draft, changes


def _count_thinking(request: Request) -> int:
    return sum(map(search.kinds_in(request["messages"]).count, blocks.THINKING))


def trim(
    request: Any,
    *,
    max_messages: int | None = None,
    max_tokens: int | None = None,
    count: cuts.Counter = cuts.rough_tokens,
) -> Any:
    """Leave out the oldest messages that do not fit, never parting a call from its result.

    The last exchange, the prompt of its turn and any summary always stay, even if too large.

    Args:
        request: A Messages request, or a bare list of messages. It is not changed.
        max_messages, max_tokens: The limits. Give at least one.
        count: Gives the tokens of one message. The default is a rough, high estimate.

    Returns:
        A shorter request or list, which shares its unchanged messages with the first.

    Raises:
        InvalidInput: The request is malformed, or the limits are.
    """
    is_request, limits = isinstance(request, Mapping), (max_messages, max_tokens, count)
    params = request if is_request else {"messages": request}
    try:
        # Nearly always, only what is kept has to be read closely.
        kept = _trimmed(params, params["messages"], *limits)
        problems, scan = survey({**params, "messages": kept}, None)
        is_right = scan and scan.is_plain and all(each.rule != "shape" for each in problems)
    except (*WRONG_SHAPE, IndexError):
        is_right = False
    if not is_right:
        for problem in check(request):
            if problem.rule == "shape":
                raise InvalidInput(str(problem))
        kept = _trimmed(params, [thaw(freeze(each)) for each in params["messages"]], *limits)
    return {**request, "messages": kept} if is_request else kept


def _trimmed(params: Params, messages: Messages, *limits: Any) -> list[Message]:
    """Cut the messages to the limits, and tidy up what the cut leaves."""
    start, kept = cuts.first_kept(messages, *limits)
    if not start:
        return kept
    return cleanup.finish_messages(messages, kept, bound=cleanup.is_bound(params))
