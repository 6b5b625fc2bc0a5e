"""The advisor tool's definition."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import attrs

from .. import prompts
from ..errors import ConfigError
from .blocks import ADVISOR, ADVISOR_TYPE, Block, field
from .frozen import FrozenDict, freeze_or, given
from .models import lookup

MIN_TOKENS = 1024
_CLIENT_TOOL = {
    "name": ADVISOR,
    "description": prompts.ADVISOR_TOOL,
    "input_schema": {"type": "object", "properties": {}},
}
_OF_ANY_TOOL = ("cache_control", "defer_loading", "allowed_callers")


def _setting(default: Any = None) -> Any:
    converter = partial(freeze_or, ConfigError, "A setting of the advisor")
    return attrs.field(default=default, converter=converter, hash=False)


@attrs.frozen
class Advisor:
    """The stronger model that the executor may consult.

    Args:
        model: The advisor's id. `advisors_for` lists those that an executor accepts.
        max_uses: The most consultations in one turn.
        max_tokens: The most that one consultation may write, from 1024. 2048 is a good start.
        caching: `{"type": "ephemeral"}` caches the advisor's prompt between consultations.
        cache_control, defer_loading, strict, allowed_callers: As for any tool.
        extra: Fields of the definition that this release does not know.
        client_side: Whether a `Conversation` runs each consultation as a request of its own, in
            place of the API's advisor tool. That works on every platform, with any two models.

    Raises:
        ConfigError: The API would refuse the definition.
    """

    model: str
    max_uses: int | None = None
    max_tokens: int | None = None
    caching: Mapping[str, Any] | None = _setting()
    cache_control: Mapping[str, Any] | None = _setting()
    defer_loading: bool | None = None
    strict: bool | None = None
    allowed_callers: Sequence[str] | None = _setting()
    extra: Mapping[str, Any] = _setting(FrozenDict())
    client_side: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.extra, dict):
            raise ConfigError("The advisor's extra must be a mapping.")
        if type(self.client_side) is not bool:
            raise ConfigError("The advisor's client_side must be True or False.")
        definition = self._definition()
        if self.client_side and isinstance(self.model, str):
            definition["model"] = bare_model(self.model)  # A platform may need its prefix.
        for name, fault in faults(definition):
            raise ConfigError(f"The advisor's {name} {fault}.")

    def to_tool(self) -> Block:
        """Return the entry for a request's `tools`."""
        if self.client_side:
            return _CLIENT_TOOL | given({name: getattr(self, name) for name in _OF_ANY_TOOL})
        return self._definition()

    def _definition(self) -> Block:
        """All its settings, as the API's advisor tool has them."""
        fields = given({name: getattr(self, name) for name in _FIELDS})
        return {"type": ADVISOR_TYPE, "name": ADVISOR, **fields, **self.extra}

    @classmethod
    def from_tool(cls, tool: Block, *, client_side: bool = False) -> Self:
        """Read `tool`, a definition of the API's advisor. `client_side` is as for `Advisor`."""
        standard = {"type": ADVISOR_TYPE, "name": ADVISOR}
        extra = {k: v for k, v in tool.items() if k not in _FIELDS and standard.get(k) != v}
        fields: dict[str, Any] = {name: tool.get(name) for name in _FIELDS}
        return cls(**fields, extra=extra, client_side=client_side)


_FIELDS = tuple(name for name in attrs.fields_dict(Advisor) if name not in ("extra", "client_side"))


def faults(tool: Block) -> Iterator[tuple[str, str]]:
    """Each field of a definition that the API refuses, with what would work."""
    model, max_uses, max_tokens = tool.get("model"), tool.get("max_uses"), tool.get("max_tokens")
    if tool.get("name") != ADVISOR:
        yield "name", f"must be {ADVISOR!r}"
    if not isinstance(model, str) or not model.strip():
        yield "model", "must be a model id, such as 'claude-opus-5-6'"
        model = ""
    elif (bare := bare_model(model)) != model:
        yield "model", f"must not have a routing prefix: use {bare!r}, or client_side=True"
    if max_uses is not None and (type(max_uses) is not int or max_uses < 1):
        yield "max_uses", "must be a whole number of 1 or more"
    limit = lookup(model).max_output
    is_in_range = type(max_tokens) is int and max_tokens == within_limits(max_tokens, model)
    if max_tokens is not None and not is_in_range:
        yield "max_tokens", f"must be from {MIN_TOKENS} to {limit} (2048 is a good start)"
    for name in ("caching", "cache_control"):
        cache = tool.get(name)
        is_valid = field(cache, "type") == "ephemeral" and field(cache, "ttl") in (None, "5m", "1h")
        if cache is not None and not is_valid:
            yield name, "must be {'type': 'ephemeral'}, with an optional 'ttl' of '5m' or '1h'"
    for name in ("defer_loading", "strict"):
        if not isinstance(tool.get(name), bool | None):
            yield name, "must be true or false"
    if not isinstance(tool.get("allowed_callers"), list | tuple | None):
        yield "allowed_callers", "must be a list, such as ['direct']"


def within_limits(max_tokens: int, model: str) -> int:
    """The nearest `max_tokens` that an advisor takes. An unknown one may have any upper limit."""
    traits, enough = lookup(model), max(max_tokens, MIN_TOKENS)
    return min(enough, traits.max_output) if traits.known else enough


def bare_model(model: str) -> str:
    return model.rpartition("/")[2].rpartition("anthropic.")[2].rpartition("anthropic:")[2]
