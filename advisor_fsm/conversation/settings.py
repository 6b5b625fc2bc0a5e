"""What the host has asked for, checked as a whole so that no request can fail because of it."""

import warnings
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

import attrs
from attrs import fields_dict

from ..errors import ConfigError
from ..history import Limits
from ..rules.check import check_settings
from ..spend import Budget
from ..spend.budget import check_budget, check_types
from ..wire import Advisor, Block, Model, Request, blocks, models, stored
from ..wire.blocks import ADVISOR, TRANSPORT, field
from ..wire.values import freeze, freeze_or, given
from .encoding import CreateParams

_frozen = partial(freeze_or, ConfigError)
_BILLING = ("service_tier", "billing_policy", "metadata")
ROUTING = ("inference_geo", *_BILLING, *blocks.AS_HEADERS, *TRANSPORT)
"""Where requests run and who pays. Subagents and a client-side advisor take these over."""
_OWNED = ("messages", "model", "system", "tools", "fallbacks")
_CHANGE_THE_RULES = dict.fromkeys(("thread", "message-threads"), "server-held threads")
_CHANGE_THE_RULES |= dict.fromkeys(("resumption", "server_timeout_minutes"), "resumption tokens")


@attrs.frozen
class Settings:
    params: Block = attrs.field(repr=False)
    """The request's parameters, without `messages` and `tools`. They may hold credentials."""
    tools: tuple[Block, ...] = ()
    advisor: Advisor | None = None
    budget: Budget = Budget()  # noqa: RUF009 (it is frozen)
    enabled: bool = True
    instructions: tuple[str, ...] = ()
    platform: str | None = None
    executor: Model = attrs.field(init=False, eq=False, repr=False)

    @executor.default
    def _traits(self) -> Model:
        return models.traits_of(self.params)

    @property
    def is_client_side(self) -> bool:
        return self.advisor is not None and self.advisor.client_side

    @property
    def where(self) -> str:
        """The platform, whether it was named or not."""
        return models.platform_of(self.params, self.platform)

    @property
    def limits(self) -> Limits:
        return Limits.of(self.params, self.where)

    def request(self) -> Block:
        """Return the parameters, with every tool that may be offered."""
        advisor = [self.advisor.to_tool()] if self.advisor else []
        return {**self.params, "tools": [*self.tools, *advisor]}

    def checked(self, *, warn: bool = False) -> "Settings":
        """Return these settings, or raise `ConfigError` if a request with them would fail."""
        check_types(self.advisor, self.budget)
        if not isinstance(self.params.get("model"), str) or not self.params["model"].strip():
            raise ConfigError("model must be a model id, such as 'claude-sonnet-5-6'.")
        if type(tokens := self.params.get("max_tokens", 0)) is not int or tokens < 0:
            raise ConfigError("max_tokens must be a whole number.")
        _refuse_opt_ins(self.params, self.tools)
        if self.advisor and any(tool.get("name") == ADVISOR for tool in self.tools):
            raise ConfigError(f"The name {ADVISOR!r} is the advisor's. Rename the other tool.")
        for problem in check_settings(self.request(), self.platform):
            if problem.severity == "error":
                raise ConfigError(f"{problem.path}: {problem.message}")
            if warn:
                warnings.warn(problem.message, stacklevel=4)
        check_budget(self.budget, self.advisor, self.executor, self.params)
        return self

    def with_params(self, params: Mapping[str, Any]) -> "Settings":
        """Return these settings with some parameters replaced, or removed where they are None."""
        betas = [*self.params.get("betas", ()), *_betas(params.get("betas"))]
        merged = read_params({**self.params, **params, "betas": betas})
        if blocks.drops_invalid_thinking(self.params) and not blocks.drops_invalid_thinking(merged):
            raise ConfigError("Once drop_block has been sent, every later request must have it.")
        return attrs.evolve(self, params=merged)

    def overridden(self, params: Mapping[str, Any]) -> "Settings":
        """`with_params`, for the parameters that can change without an edit to the history."""
        for name in _OWNED:
            if name in params:
                raise ConfigError(f"{name} cannot be overridden. Use a move, such as set_executor.")
        return self.with_params(params)


def _refuse_opt_ins(params: Block, tools: Iterable[Block]) -> None:
    asked = [*params, *(beta.rsplit("-", 3)[0] for beta in params.get("betas", ()))]
    if field(params, "resumption", "type") == "disabled":
        asked.remove("resumption")
    features = [_CHANGE_THE_RULES[name] for name in asked if name in _CHANGE_THE_RULES]
    features += ["async tools" for tool in tools if blocks.is_wait_tool(tool)]
    if features:
        fault = f"A Conversation does not support {features[0]}, which change the history's rules."
        raise ConfigError(f"{fault} Leave that beta out, or use AdvisorMiddleware.")


def _betas(betas: Any) -> list[str]:
    if not isinstance(betas, list | tuple | None) or any(type(b) is not str for b in betas or ()):
        raise ConfigError("betas must be a list of strings.")
    return blocks.split_betas(",".join(betas or ()))


def read_params(raw: Mapping[str, Any]) -> Block:
    """Copy request parameters, and put each one in the place where it is looked for."""
    params = given(raw)
    for name in ("messages", "tools"):
        if name in params:
            raise ConfigError(f"{name} cannot be set here. See from_request and add_tools.")
    for name in ("extra_headers", "extra_query", "extra_body"):
        value = params.get(name, {})
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ConfigError(f"{name} must be a mapping with string keys.")
    servers = _frozen("mcp_servers", params.get("mcp_servers", ()))
    if not isinstance(servers, list) or not all(isinstance(each, dict) for each in servers):
        raise ConfigError("mcp_servers must be a list of server definitions.")
    for name in params.get("extra_body", ()):
        if name in _OWNED or name in ("thinking", "tool_choice", "cache_control", "mcp_servers"):
            raise ConfigError(f"{name} in extra_body would go unchecked. Pass it as a parameter.")
        if name in _CHANGE_THE_RULES:
            _refuse_opt_ins({name: None}, ())
    betas = _betas(params.pop("betas", None))
    transport = {name: params.pop(name) for name in TRANSPORT if name in params}
    if "extra_query" in transport:
        transport["extra_query"] = _frozen("extra_query", given(transport["extra_query"]))
    if headers := transport.pop("extra_headers", None):
        # The SDK lets this header replace `betas`, which would drop the advisor's.
        named = [name for name in headers if name.lower() == "anthropic-beta"]
        betas += _betas([headers[name] for name in named if isinstance(headers[name], str)])
        transport["extra_headers"] = blocks.without(headers, *named)
    if betas:
        params["betas"] = list(dict.fromkeys(betas))
    return {name: _frozen(name, value) for name, value in params.items()} | transport


def frozen_tools(tools: Any) -> list[Block]:
    tools = given({"tools": tools}).get("tools", ())
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise ConfigError("tools must be a list of tool definitions.")
    frozen: list[Block] = _frozen("tools", list(tools))
    if not all(isinstance(field(t, "name") or field(t, "type"), str) for t in frozen):
        raise ConfigError("Each tool must be a definition with a name.")
    return frozen


def read_tools(tools: Any) -> tuple[tuple[Block, ...], Advisor | None]:
    """Return the tools other than the advisor, and the advisor if it is among them."""
    frozen = frozen_tools(tools)
    advisors = [Advisor.from_tool(tool) for tool in frozen if blocks.is_advisor_tool(tool)]
    if len(advisors) > 1:
        raise ConfigError("tools holds two advisors. Keep one.")
    return tuple(t for t in frozen if not blocks.is_advisor_tool(t)), next(iter(advisors), None)


def runnables_in(tools: Iterable[Any]) -> dict[str, Any]:
    """Return the tools that bring their own function, by name. A toolset goes by its family."""
    runnable = (tool for tool in tools if hasattr(tool, "call"))
    return {getattr(tool, "toolset_name", None) or tool.name: tool for tool in runnable}


@stored("tools system")
@attrs.frozen
class Prefix:
    """What stands before a request's messages. Bound thinking is signed over it."""

    settings: Settings
    tools: tuple[Block, ...]
    system: Any
    advisor: Block | None = attrs.field(init=False, eq=False, repr=False)

    @advisor.default
    def _declared_advisor(self) -> Block | None:
        return blocks.advisor_in(self.tools)

    @classmethod
    def of(cls, settings: Settings, request: Request) -> "Prefix":
        return cls(settings, tuple(freeze(request.get("tools", ()))), freeze(request.get("system")))

    def request(self) -> Request:
        """Return all of the request but its messages."""
        own = {"system": self.system, "tools": list(self.tools) or None}
        return given({**self.settings.params, **own})


_KNOWN = {*CreateParams.__annotations__, *ROUTING, *blocks.SAMPLING, "stream", *_CHANGE_THE_RULES}
_OF_RUN = ("max_steps", "max_pauses", "on_event", "approve")
_MEANT = {
    **{name: f"advisor=Advisor(..., {name}=...)" for name in fields_dict(Advisor)},
    **{name: f"budget=Budget({name}=...)" for name in fields_dict(Budget)},
    **{name: name for name in (*_KNOWN, "advisor", "budget", "platform", "listener")},
    **{name: f"run(..., {name}=...)" for name in _OF_RUN},
    "advisor_model": "advisor=Advisor(model)",
    "system_prompt": "system",
    "max_output_tokens": "max_tokens",
    "stop": "stop_sequences",
    "output_format": "run(..., output_format=...) or output_config={'format': ...}",
}


def refuse_near_misses(names: Iterable[str]) -> None:
    """Refuse a misspelt parameter. One that is like no other may be the API's newest."""
    for name in set(names) - _KNOWN:
        for meant in get_close_matches(name.lower(), _MEANT, n=1, cutoff=0.76):
            fault = f"There is no parameter {name!r} here. Did you mean {_MEANT[meant]}?"
            raise ConfigError(f"{fault} One that the API has gained since can go in extra_body.")
