"""What an error says about a failed request, and which rule the API enforced."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from attrs import evolve

from ..wire import Request, blocks
from . import steps
from .catalog import RULES, Problem, Rule, Tag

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
        text = _words_in(getattr(error, "body", None)) or error or ""
        if isinstance(status, int):
            return cls(status, str(text))
        # The words of a connection error are not the API's.
        return cls(None, "" if _CONNECTION_ERRORS & class_names(error) else str(text))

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
