"""Validating a call's input against a plain function's annotations, as the SDK does its tools'."""

import inspect
from collections.abc import Callable, Container
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

import pydantic

from ..wire.blocks import Block, without

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def validator_for(function: Callable[..., Any], declared: Container[str]) -> Callable[..., Block]:
    """Makes a function that takes the input as keywords, and returns it validated.

    pydantic reads only plain functions, so a stand-in takes the signature of any other callable.
    `declared` are the names in the tool's schema. The model cannot replace what else a host bound.
    """
    bound = function.keywords if isinstance(function, partial) else {}
    fixed = [name for name in bound if name not in declared]

    def stand_in(**arguments: Any) -> Block:
        return without(arguments, *fixed)

    parameters = [
        each.replace(
            annotation=_resolved(each, function), kind=max(each.kind, Parameter.KEYWORD_ONLY)
        )
        for each in inspect.signature(function).parameters.values()
        if (each.kind in _BY_NAME or each.kind is Parameter.VAR_KEYWORD) and each.name not in fixed
    ]
    if all(each.annotation is Any for each in parameters):
        return stand_in
    stand_in.__dict__["__signature__"] = inspect.Signature(parameters)
    stand_in.__annotations__ = {each.name: each.annotation for each in parameters}
    stand_in.__qualname__ = "the tool's input"
    return pydantic.validate_call(config={"arbitrary_types_allowed": True})(stand_in)


def _resolved(parameter: Parameter, function: Any) -> Any:
    """An annotation may name what only a type checker has imported."""
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        hint = get_type_hints(holder, names, include_extras=True)["it"]
    except NameError:
        return Any
    return Any if hint is Parameter.empty else hint
