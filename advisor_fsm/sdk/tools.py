"""Running the host's tools for `run`: which function a call means, and what its result is."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from anthropic.tools import ToolError
from anthropic.types.beta import BetaToolUseBlock

from ..conversation import Conversation, ToolCall
from ..conversation.controls import Controls
from ..conversation.settings import runnables_in
from ..errors import ConfigError, InvalidInput
from ..history.content import FIELDS
from ..machine.events import log
from ..wire.blocks import Block, field
from ..wire.frozen import as_data, thaw
from .arguments import validator_for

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


class Toolbox:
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
        """The function with its input, which it validates as the SDK's tool runner would."""
        functions, arguments = self._functions(), thaw(call.input)
        offered = {_name_of(tool): tool for tool in self._controls.settings.tools}
        function = functions.get(call.toolset_name or "", functions.get(call.name))
        if function is None or (call.toolset_name or call.name) not in offered:
            raise LookupError(f"There is no tool named {call.name!r}.")
        if hasattr(function, "toolset_name"):
            use = BetaToolUseBlock(
                type="tool_use",
                id=call.id,
                name=call.name,
                input=arguments,
                toolset_name=call.toolset_name,
            )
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
            self._chat.add_tool_result(
                call.id, result.get("content") or "", bool(result.get("is_error"))
            )
            return bool(result.get("is_error"))
        result = list(result) if isinstance(result, tuple | Iterator) else result
        if not (result and isinstance(result, list) and all(map(_is_block, result))):
            text = result if isinstance(result, str) else _as_json(result)
            # A file name can hold lone surrogates, which no request can carry.
            result = text.encode(errors="backslashreplace").decode()
        self._chat.add_tool_result(call.id, result, is_error)
        return is_error

    def answer_with(self, call: ToolCall, error: Exception) -> None:
        log.warning("The tool %r raised %s.", call.name, type(error).__name__)
        if isinstance(error, ToolError):
            with suppress(InvalidInput):
                self.answer(call, error.content, is_error=True)
                return
        self.answer(call, f"{type(error).__name__}: {error}", is_error=True)

    def _functions(self) -> dict[str, Any]:
        return {**self._controls.runnables, **self._given}


def _by_name(tools: list[Any]) -> dict[str, Any]:
    if not all(hasattr(tool, "call") for tool in tools):
        raise ConfigError(
            "Give tools as a list of the SDK's runnable tools, or as {name: function}."
        )
    return runnables_in(tools)


def _name_of(tool: Block) -> str:
    return str(tool.get("name") or tool["type"].partition("_toolset")[0])


def _is_block(value: Any) -> bool:
    block = as_data(value)
    kind = block.get("type") if isinstance(block, dict) else None
    if not (isinstance(kind, str) and (needed := _RESULT_BLOCKS.get(kind))):
        return False
    known = {*needed, *_OPTIONAL, *FIELDS.get(kind, ())}
    return block.keys() <= known and all(isinstance(block.get(k), v) for k, v in needed.items())


def _as_json(value: Any) -> str:
    def plain(part: Any) -> Any:
        return part.model_dump(mode="json") if hasattr(part, "model_dump") else str(part)

    return json.dumps(value, ensure_ascii=False, default=plain)
