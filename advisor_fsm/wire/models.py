"""What each model can do, as one table, and the advisor tool that names one."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, Literal, Self

import attrs
from attrs import evolve, frozen

from .. import prompts
from ..errors import ConfigError
from .blocks import ADVISOR, ADVISOR_TYPE, Block, as_list, field
from .values import FrozenDict, freeze_or, given

_MB = 2**20
PLATFORM_LIMITS = {
    "anthropic": (128 * _MB, 10 * _MB),
    "aws": (32 * _MB, 10 * _MB),
    "google-cloud": (32 * _MB, 5 * _MB),
    "bedrock": (20 * _MB, 5 * _MB),
    "vertex": (30 * _MB, 5 * _MB),
    "foundry": (32 * _MB, 10 * _MB),
}
"""The most bytes in a request, and in the base64 of one image."""
PLATFORMS = {name: name in ("anthropic", "aws", "google-cloud") for name in PLATFORM_LIMITS}
"""Whether each platform has the advisor tool."""
_OLDER = re.compile(r"claude-([123][-.].*|(opus|sonnet)-4(-[015])?|4-(opus|sonnet))")
_DECORATION = re.compile(r"^.*anthropic[.:]|^.*/|(-\d{8}|-latest)?(-v\d+(:\d+)?)?(@.*|\[.*)?$")
MIN_TOKENS = 1024
_SERVER_TOOL = {"type": ADVISOR_TYPE, "name": ADVISOR}
_NO_INPUT = {"type": "object", "properties": {}}
_CLIENT_TOOL = {"name": ADVISOR, "description": prompts.ADVISOR_TOOL, "input_schema": _NO_INPUT}
_OF_ANY_TOOL = ("cache_control", "defer_loading", "allowed_callers")


def dollars(amount: Decimal | float | str) -> Decimal:
    """Convert an amount to a `Decimal`. Raise `ConfigError` unless it is a number from 0 up."""
    with suppress(ArithmeticError):
        if (value := Decimal(str(amount))).is_finite() and value >= 0:
            return value
    raise ConfigError(f"Expected a dollar amount of 0 or more, found {amount!r}.")


@frozen
class Rates:
    """US dollars per million tokens.

    Args:
        input, output, cache_read: The rates of those tokens.
        cache_write, cache_write_1h: The rates for writing to the 5-minute and the 1-hour cache.

    Raises:
        ConfigError: A rate is negative or not a number.
    """

    input: Decimal = attrs.field(converter=dollars)
    output: Decimal = attrs.field(converter=dollars)
    cache_read: Decimal = attrs.field(converter=dollars)
    cache_write: Decimal = attrs.field(converter=dollars)
    cache_write_1h: Decimal = attrs.field(converter=dollars)


@frozen
class Model:
    """A model's traits, for `register_model`. The defaults are the most cautious ones.

    Args:
        id: The model's id, without a date or a platform's prefix.
        rank: An advisor needs its executor's rank, and at least 2. Rank 0 cannot use the tool.
        encrypts_advice: Whether its advice comes encrypted.
        forced_choice: Whether it takes a `tool_choice` that forces a tool.
        binds_thinking: Whether its thinking is signed over all that precedes it, so that an edit
            voids it.
        system_messages: Whether it takes messages of role "system".
        prefill: Whether it continues a final assistant message.
        manual_thinking: Whether it takes thinking of type "enabled".
        text_after_calls: Whether it takes text after the last tool call of a message.
        forced_with_adaptive: Whether it takes a forced tool together with adaptive thinking.
        max_output: The most tokens that it writes.
        rates: Its prices, where `genai-prices` lacks them.
        priced_as: Another model that costs the same.
        known: False for a model that is not in the table.
        window: The most tokens in its context.
        refused_thinking: The types of thinking, other than "enabled", that it refuses.
    """

    id: str
    rank: int | None = None
    encrypts_advice: bool = True
    forced_choice: bool = False
    binds_thinking: Literal["no", "maybe", "always"] = "always"
    system_messages: bool = False
    prefill: bool = False
    manual_thinking: bool = False
    text_after_calls: Literal["no", "maybe", "yes"] = "maybe"
    forced_with_adaptive: bool = True
    max_output: int = 128_000
    rates: Rates | None = None
    priced_as: str | None = None
    known: bool = True
    window: int = 1_000_000
    refused_thinking: tuple[str, ...] = ()

    @staticmethod
    def named(name: str) -> "Model":
        """Return the traits of the model `name`. An unknown one gets the most cautious."""
        return lookup(name)

    @property
    def binds(self) -> bool:
        """Whether an edit to the history may void this model's thinking."""
        return self.binds_thinking != "no"

    def refuses_thinking(self, kind: object) -> bool:
        """Whether it is known to refuse thinking of this `kind`."""
        refuses = not self.manual_thinking if kind == "enabled" else kind in self.refused_thinking
        return self.known and refuses


_EARLY: dict[str, Any] = {"prefill": True, "manual_thinking": True, "text_after_calls": "no"}
_EARLY |= {"window": 200_000, "refused_thinking": ("adaptive", "between_tools")}
_TABLE = (
    # id, rank, encrypts advice, forced choice, binds thinking, system messages
    Model("claude-haiku-4-5", 1, False, True, "no", False, max_output=64_000, **_EARLY),
    Model("claude-sonnet-4-6", 2, False, True, "no", False, manual_thinking=True),
    Model("claude-opus-4-6", 3, False, True, "no", False, manual_thinking=True),
    Model("claude-sonnet-5", 4, False, True, "no", False, text_after_calls="yes"),
    Model("claude-haiku-5-5", 4, True, True, "maybe", True),
    Model("claude-opus-4-7", 5, False, True, "no", False),
    Model("claude-opus-4-8", 5, False, True, "no", True, forced_with_adaptive=False),
    Model("claude-sonnet-5-5", 6, True, False, "maybe", True),
    Model("claude-sonnet-5-6", 7, True, False, "always", True),
    Model("claude-opus-5", 8, True, True, "no", True),
    Model("claude-fable-5", 8, True, True, "no", True),
    Model("claude-mythos-5", 8, True, True, "no", True, priced_as="claude-fable-5"),
    Model("claude-opus-5-5", 8, True, False, "maybe", True),
    Model("claude-opus-5-6", 8, True, False, "always", True),
    Model("claude-fable-5-1", 9, True, False, "maybe", True),
    Model("claude-mythos-5-1", 9, True, False, "always", True, priced_as="claude-fable-5-1"),
    Model("claude-fable-5-2", 10, True, False, "always", True),
    Model("claude-mythos-5-2", 10, True, False, "always", True),
)


def _with_refused_thinking(model: Model) -> Model:
    """Fill in the types of thinking that a model of the table refuses.

    What the 5.6 models take is not established, so nothing is ruled out for them.
    """
    is_always_on = re.search("fable|mythos|(opus|sonnet)-5-5", model.id)
    lacks_between = not model.id.endswith(("sonnet-5-5", "-5-6"))
    refused = [*["disabled"] * bool(is_always_on), *["between_tools"] * lacks_between]
    return evolve(model, refused_thinking=model.refused_thinking or tuple(refused))


MODELS = {model.id: _with_refused_thinking(model) for model in _TABLE}


def register_model(model: Model) -> None:
    """Describe a new model, or replace one in the table. Conversations made from now on use it.

    Args:
        model: Its traits. They replace those of a model with the same id.
    """
    MODELS[model.id] = model
    lookup.cache_clear()


@lru_cache(maxsize=256)
def lookup(name: str) -> Model:
    """Return the traits of a model id, whatever date or platform prefix it carries."""
    bare = name if name in MODELS else _DECORATION.sub("", name[-200:])
    if bare in MODELS:
        return MODELS[bare]
    if _OLDER.fullmatch(bare):
        older = Model(name, 0, False, True, "no", False, **_EARLY)
        return older if bare.startswith("claude-3") else evolve(older, text_after_calls="maybe")
    return Model(name, known=False)


def accepts(executor: Model, advisor: Model) -> bool:
    """Whether the API may take this advisor for this executor. What is unknown is allowed."""
    if executor.rank == 0:
        return False
    return advisor.rank is None or advisor.rank >= max(executor.rank or 0, 2)


def advisors_for(executor: str) -> list[str]:
    """List the advisors that an executor accepts.

    Args:
        executor: A model id. For one that is not in the table, no advisor is ruled out.

    Returns:
        Their ids, weakest first. Empty if the executor cannot use the advisor tool.
    """
    return [name for name, advisor in MODELS.items() if accepts(lookup(executor), advisor)]


def executors_of(request: Mapping[str, Any]) -> list[Model]:
    """Return the models that may serve the request: its own and its named fallbacks."""
    names = [request.get("model")]
    if fallbacks := request.get("fallbacks"):
        names += [field(fallback, "model") for fallback in as_list(fallbacks)]
    return [lookup(name) for name in names if isinstance(name, str)]


def thinking_of(request: Mapping[str, Any]) -> list[tuple[Model, Any]]:
    """Return each model that may serve the request, with the type of thinking it would use."""
    entries = [request, *as_list(request.get("fallbacks"))]
    named = [entry for entry in entries if isinstance(field(entry, "model"), str)]
    own = field(request, "thinking", "type")
    return [(lookup(entry["model"]), field(entry, "thinking", "type") or own) for entry in named]


def can_advise(advisor: str, request: Mapping[str, Any]) -> bool:
    """Whether the API may take this advisor, whichever model serves the request."""
    return all(accepts(executor, lookup(advisor)) for executor in executors_of(request))


def traits_of(request: Mapping[str, Any]) -> Model:
    """Return the traits that can be relied on, whichever model serves the request."""
    models = executors_of(request) or [lookup("")]
    if request.get("fallbacks") == "default":
        models.append(lookup(""))
    if len(models) == 1:
        return models[0]
    return evolve(
        models[0],
        forced_choice=all(model.forced_choice for model in models),
        binds_thinking="always" if any(model.binds for model in models) else "no",
        system_messages=all(model.system_messages for model in models),
        prefill=all(model.prefill for model in models),
        text_after_calls="no" if any(m.text_after_calls == "no" for m in models) else "maybe",
    )


def platform_of(request: Mapping[str, Any], platform: str | None = None) -> str:
    """Return the platform that is named, or else the one that the request's fields suggest."""
    if platform is not None:
        if platform not in list(PLATFORMS):
            raise ConfigError(f"Unknown platform {platform!r}. Use one of: {', '.join(PLATFORMS)}.")
        return platform
    shown = (request.get("anthropic_version"), request.get("model"))
    version, model = (value if isinstance(value, str) else "" for value in shown)
    if version.startswith("bedrock") or "anthropic.claude" in model or model.startswith("arn:aws:"):
        return "bedrock"
    if version.startswith("vertex") or (model.startswith("claude") and "@" in model):
        return "vertex"
    return "anthropic"


def _setting(default: Any = None) -> Any:
    """Declare a field of `Advisor` that keeps a read-only copy of the JSON data it is given."""
    converter = partial(freeze_or, ConfigError, "A setting of the advisor")
    return attrs.field(default=default, converter=converter, hash=False)


@frozen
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
        """Return all its settings in the form of the API's advisor tool."""
        fields = given({name: getattr(self, name) for name in _FIELDS})
        return {**_SERVER_TOOL, **fields, **self.extra}

    @classmethod
    def from_tool(cls, tool: Block, *, client_side: bool = False) -> Self:
        """Read `tool`, a definition of the API's advisor. `client_side` is as for `Advisor`."""
        extra = {k: v for k, v in tool.items() if k not in _FIELDS and _SERVER_TOOL.get(k) != v}
        fields: dict[str, Any] = {name: tool.get(name) for name in _FIELDS}
        return cls(**fields, extra=extra, client_side=client_side)


_FIELDS = tuple(name for name in attrs.fields_dict(Advisor) if name not in ("extra", "client_side"))


def faults(tool: Block) -> Iterator[tuple[str, str]]:
    """Yield each field of an advisor's definition that the API refuses, with what would work."""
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
    """Return the nearest `max_tokens` that an advisor takes. An unknown one has no maximum."""
    traits, enough = lookup(model), max(max_tokens, MIN_TOKENS)
    return min(enough, traits.max_output) if traits.known else enough


def bare_model(model: str) -> str:
    """Remove a gateway's or a platform's prefix from a model id. Its date stays."""
    return model.rpartition("/")[2].rpartition("anthropic.")[2].rpartition("anthropic:")[2]
