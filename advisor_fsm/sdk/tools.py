"""Running the host's tools for `run`: which function a call means, and what its result is."""

import inspect
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

import pydantic
from anthropic.tools import ToolError
from anthropic.types.beta import BetaToolUseBlock

from ..conversation import Controls, Conversation, ToolCall, settings
from ..errors import ConfigError, InvalidInput
from ..history.content import FIELDS
from ..machine import log
from ..wire import Block, values
from ..wire.blocks import field, without

Tools = Mapping[str, Any] | Iterable[Any]
"""A function or a runnable tool for each name, or a list of the SDK's runnable tools."""

_CLIENT_TYPES = ("custom", "bash_", "text_editor_", "memory_", "computer_", "browser_")
_RESULT_BLOCKS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"source": str, "title": str, "content": list},
    "tool_reference": {"tool_name": str},
}
"""What a result may hold, with the fields that tell such a block from a row of data."""
_OPTIONAL = {"type", "cache_control", "citations"}
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)


class Toolbox:
    """The functions behind a conversation's tools."""

    def __init__(self, chat: Conversation, tools: Tools | None) -> None:
        self._chat, self._controls = chat, Controls(chat)
        self._validators: dict[str, Callable[..., Block]] = {}
        self._given = dict(tools) if isinstance(tools, Mapping) else _by_name(list(tools or ()))

    def check(self, *, takes_async: bool) -> None:
        """Refuse what would otherwise fail only once the executor has called it."""
        functions = self._functions()
        for tool in self._controls.settings.tools:
            is_clients = str(tool.get("type") or "custom").startswith(_CLIENT_TYPES)
            name = _name_of(tool)
            # The members of a toolset may be given one by one, and their names are not known here.
            is_missing = name not in functions if "name" in tool else not functions
            if is_clients and is_missing:
                raise ConfigError(
                    f"The tool {name!r} has no function. Declare it with anthropic.beta_tool, or "
                    f"pass tools={{{name!r}: function}}. A snapshot does not keep functions."
                )
        for name, function in functions.items():
            if not callable(target := getattr(function, "call", function)):
                raise ConfigError(f"The tool {name!r} must be a function or a runnable tool.")
            if inspect.iscoroutinefunction(target) and not takes_async:
                raise ConfigError(f"The tool {name!r} is async, which needs arun.")

    def bound(self, call: ToolCall) -> Callable[[], Any]:
        """Return the call's function with its input, validated as the SDK's tool runner would."""
        functions, arguments = self._functions(), values.thaw(call.input)
        offered = {_name_of(tool): tool for tool in self._controls.settings.tools}
        function = functions.get(call.toolset_name or "", functions.get(call.name))
        if function is None or (call.toolset_name or call.name) not in offered:
            raise LookupError(f"There is no tool named {call.name!r}.")
        if hasattr(function, "toolset_name"):
            names: Block = {"name": call.name, "toolset_name": call.toolset_name}
            use = BetaToolUseBlock(type="tool_use", id=call.id, input=arguments, **names)
            return partial(function.tool_result, use)
        if hasattr(function, "call") and hasattr(function, "to_dict"):
            return partial(function.call, arguments)
        if call.name not in self._validators:
            declared = field(offered[call.toolset_name or call.name], "input_schema", "properties")
            self._validators[call.name] = validator_for(function, declared or ())
        return partial(function, **self._validators[call.name](**arguments))

    def answer(self, call: ToolCall, result: Any, *, is_error: bool = False) -> bool:
        """Add whatever a tool returned as its result, and say whether that is an error."""
        if call.toolset_name and isinstance(result, dict) and result.get("tool_use_id") == call.id:
            is_error, content = bool(result.get("is_error")), result.get("content") or ""
        else:
            content = _as_content(result)
        self._chat.add_tool_result(call.id, content, is_error)
        return is_error

    def answer_with(self, call: ToolCall, error: Exception) -> None:
        """Add the error that a tool raised as its result."""
        log.warning("The tool %r raised %s.", call.name, type(error).__name__)
        if isinstance(error, ToolError):
            with suppress(InvalidInput):
                self.answer(call, error.content, is_error=True)
                return
        self.answer(call, f"{type(error).__name__}: {error}", is_error=True)

    def _functions(self) -> dict[str, Any]:
        return {**self._controls.runnables, **self._given}


def _by_name(tools: list[Any]) -> dict[str, Any]:
    if all(hasattr(tool, "call") for tool in tools):
        return settings.runnables_in(tools)
    raise ConfigError("Give tools as a list of the SDK's runnable tools, or as {name: function}.")


def _name_of(tool: Block) -> str:
    """Return a tool's name, or for a toolset the name in its type."""
    return str(tool.get("name") or tool["type"].partition("_toolset")[0])


def _as_content(result: Any) -> str | list[Any]:
    """Turn what a tool returned into a result's content: its own blocks, or else text."""
    result = list(result) if isinstance(result, tuple | Iterator) else result
    if result and isinstance(result, list) and all(map(_is_block, result)):
        return result
    text = result if isinstance(result, str) else _as_json(result)
    # A file name can hold lone surrogates, which no request can carry.
    return text.encode(errors="backslashreplace").decode()


def _is_block(value: Any) -> bool:
    """Whether a value is a content block that a result may hold, and not just data."""
    block = values.as_data(value)
    kind = block.get("type") if isinstance(block, dict) else None
    if not (isinstance(kind, str) and (needed := _RESULT_BLOCKS.get(kind))):
        return False
    known = {*needed, *_OPTIONAL, *FIELDS.get(kind, ())}
    return block.keys() <= known and all(isinstance(block.get(k), v) for k, v in needed.items())


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.model_dump(mode="json") if hasattr(part, "model_dump") else str(part)

    return json.dumps(value, ensure_ascii=False, default=plain)


def validator_for(function: Callable[..., Any], declared: Container[str]) -> Callable[..., Block]:
    """Make a function that takes a tool's input as keywords, and returns it validated.

    pydantic reads only plain functions, so a stand-in takes the signature of any other callable.
    `declared` are the names in the tool's schema. The model cannot replace what else a host bound.
    """
    bound = function.keywords if isinstance(function, partial) else {}
    fixed = [name for name in bound if name not in declared]

    def stand_in(**arguments: Any) -> Block:
        return without(arguments, *fixed)

    parameters = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in _BY_NAME and each.name not in fixed:
            kind = max(each.kind, Parameter.KEYWORD_ONLY)
            parameters.append(each.replace(annotation=_resolved(each, function), kind=kind))
    if all(each.annotation is Any for each in parameters):
        return stand_in
    stand_in.__dict__["__signature__"] = inspect.Signature(parameters)
    stand_in.__annotations__ = {each.name: each.annotation for each in parameters}
    stand_in.__qualname__ = "the tool's input"
    return pydantic.validate_call(config={"arbitrary_types_allowed": True})(stand_in)


def _resolved(parameter: Parameter, function: Any) -> Any:
    """Return a parameter's type, or `Any` if it has none or only a type checker imports it."""
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        hint = get_type_hints(holder, names, include_extras=True)["it"]
    except NameError:
        return Any
    return Any if hint is Parameter.empty else hint
