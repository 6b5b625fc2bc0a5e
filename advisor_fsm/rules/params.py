"""The rules about everything in a request but its messages."""

from collections.abc import Iterator
from typing import Any

from ..wire.advisor import faults
from ..wire.blocks import ADVISOR, MAX_BREAKPOINTS, Block, Params, field, is_advisor_tool
from ..wire.frozen import as_data
from ..wire.models import PLATFORMS, Model, accepts, advisors_for, executors_of, lookup, thinking_of
from .catalog import Findings, Path

_LIST = (list, tuple)
_SHAPES: dict[str, tuple[Any, str]] = {
    "model": (str, "a model id"),
    "max_tokens": ((int, float), "a number"),
    "tools": (_LIST, "a list of tools"),
    "betas": (_LIST, "a list of strings"),
    "system": ((str, *_LIST), "a string or a list of text blocks"),
    "fallbacks": ((str, *_LIST), "a list of models, or 'default'"),
    "tool_choice": (dict, "an object"),
    "thinking": (dict, "an object"),
    "cache_control": (dict, "an object"),
}


def well_formed_params(request: Params, found: Findings) -> dict[str, Any]:
    """The parameters without the malformed ones. A malformed tool keeps its index."""
    params = dict(request)
    for name, (kinds, expected) in _SHAPES.items():
        if name in params and not isinstance(params[name], kinds):
            found.add("shape", name, expected)
            del params[name]
    if not all(isinstance(beta, str) for beta in params.get("betas", ())):
        found.add("shape", "betas", _SHAPES["betas"][1])
        del params["betas"]
    if isinstance(params.get("system"), _LIST):
        for index, block in enumerate(params["system"]):
            if not isinstance(field(as_data(block), "text"), str):
                found.add("shape", f"system.{index}", "a text block")
    tools = params["tools"] = [as_data(tool) for tool in params.get("tools", ())]
    for index, tool in enumerate(tools):
        if not isinstance(field(tool, "name") or field(tool, "type"), str):
            found.add("shape", f"tools.{index}", "a tool with a name")
            tools[index] = {}
    return params


def check_params(params: Params, platform: str, found: Findings) -> None:
    for model, thinking in thinking_of(params):
        if not model.known:
            found.add("unknown-model", "model", model.id)
        elif model.refuses_thinking(thinking):
            found.add("thinking-mode", "thinking.type", model.id, thinking)
    names = set()
    for index, tool in enumerate(params["tools"]):
        path = f"tools.{index}"
        if (name := tool.get("name")) and name in names:
            found.add("duplicate-tool", f"{path}.name", name)
        names.add(name or "")
        if tool.get("defer_loading") and tool.get("cache_control"):
            found.add("deferred-cache", f"{path}.cache_control")
        if is_advisor_tool(tool):
            check_advisor(tool, path, params, platform, found)
    if params["tools"] and all(tool.get("defer_loading") for tool in params["tools"]):
        found.add("all-deferred", "tools")
    if field(params, "tool_choice", "type") in ("any", "tool"):
        if why := why_no_force(params):
            found.add("forced-choice", "tool_choice", why)
        elif doubter := doubts_force(params):
            found.add("forced-choice-risk", "tool_choice", doubter)


def doubts_force(params: Params) -> str | None:
    models = (model for model, thinking in thinking_of(params) if thinking == "adaptive")
    return next((model.id for model in models if not model.forced_with_adaptive), None)


def why_no_force(params: Params) -> str | None:
    if "enabled" in (field(params, "thinking", "type"), *(kind for _, kind in thinking_of(params))):
        return "with thinking of type enabled"
    refusing = (model for model in executors_of(params) if model.known and not model.forced_choice)
    return next((f"on {model.id}" for model in refusing), None)


def check_choice(params: Params, names: set[str] | None, found: Findings) -> None:
    """`names` are the tools on offer, or None where the request does not show them all."""
    kind, name = field(params, "tool_choice", "type"), field(params, "tool_choice", "name")
    if not isinstance(name, str) and (kind == "tool" or name is not None):
        found.add("shape", "tool_choice.name", "a tool's name")
    elif kind == "tool" and names is not None and name not in names:
        found.add("choice-without-tool", "tool_choice.name", name)


def check_advisor(tool: Block, path: str, params: Params, platform: str, found: Findings) -> None:
    if not PLATFORMS[platform]:
        found.add("platform", path, platform)
    for name, fault in faults(tool):
        if name == "max_uses" and type(tool[name]) is int:
            found.add("max-uses", f"{path}.{name}")
        else:
            found.add("advisor-definition", f"{path}.{name}", name, fault)
    if isinstance(tool.get("model"), str):
        advisor = lookup(tool["model"])
        if not advisor.known:
            found.add("unknown-model", f"{path}.model", advisor.id)
        for executor in executors_of(params):
            if not accepts(executor, advisor):
                found.add("advisor-pair", f"{path}.model", advisor.id, executor.id, _fix(executor))
    edits = field(params, "context_management", "edits")
    for index, edit in enumerate(edits if isinstance(edits, _LIST) else ()):
        kind, at = field(edit, "type"), f"context_management.edits.{index}"
        if not isinstance(kind, str):
            continue
        if kind.startswith("clear_tool_uses"):
            found.add("clear-tool-uses", at)
        keeps_all = edit.get("keep") in ("all", {"type": "all"})
        if kind.startswith("clear_thinking") and tool.get("caching") and not keeps_all:
            found.add("advisor-cache-lost", at)


def _fix(executor: Model) -> str:
    if accepted := advisors_for(executor.id):
        return f"Use one of: {', '.join(accepted)}"
    return f"It cannot use the {ADVISOR} tool: use claude-haiku-4-5, claude-sonnet-4-6 or newer"


def check_breakpoints(params: Params, in_messages: list[tuple[Path, Any]], found: Findings) -> None:
    marks = [*_fixed_breakpoints(params), *in_messages]
    if "cache_control" in params:
        marks.append(("cache_control", params["cache_control"]))
    if len(marks) > MAX_BREAKPOINTS:
        found.add("cache-limit", marks[0][0], len(marks))
    after_short = False
    for path, mark in marks:
        if field(mark, "ttl") != "1h":
            after_short = True
        elif after_short:
            found.add("cache-order", path)


def _fixed_breakpoints(params: Params) -> Iterator[tuple[Path, Any]]:
    for name in ("tools", "system"):
        if isinstance(params.get(name), _LIST):
            for index, block in enumerate(params[name]):
                if mark := field(block, "cache_control"):
                    yield f"{name}.{index}", mark
