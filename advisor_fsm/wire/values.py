"""JSON values: read-only copies, which can be handed out as they are, and their bytes.

`msgspec` is ten times as fast as `json`, but refuses a lone surrogate. Such text has to get
through, since a repair replaces it and a transcript keeps it.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import isfinite
from typing import Any, NoReturn, TypeVar

import attrs
import msgspec

from ..errors import InvalidInput

MAX_DEPTH = 128
Slotted = TypeVar("Slotted", bound=attrs.AttrsInstance)


def _refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise TypeError("This data belongs to a conversation. Use copy.deepcopy() to edit a copy.")


class FrozenDict(dict[str, Any]):
    """A dict that refuses changes. Copying or pickling it gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        # copy, deepcopy and pickle all come through here, and so all give plain data.
        return dict, (dict(self),)


class FrozenList(list[Any]):
    """A list that refuses changes. Copying or pickling it gives a plain one."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


_FINAL = frozenset({str, int, bool, type(None), FrozenDict, FrozenList})
_set_item = dict.__setitem__


def freeze(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Return a read-only copy of JSON data or of an SDK object, or raise `InvalidInput`."""
    if type(value) in _FINAL:
        return value
    if not depth:
        raise InvalidInput(f"The data is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        copy = FrozenDict(value)
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidInput(f"A JSON key must be a string, not {type(key).__name__}.")
            if type(item) not in _FINAL:
                _set_item(copy, key, freeze(item, depth - 1))
        return copy
    if isinstance(value, (list, tuple)):
        return FrozenList([freeze(item, depth - 1) for item in value])
    if isinstance(value, str | int) or (isinstance(value, float) and isfinite(value)):
        return value
    data = as_data(value)
    if data is value:
        found = repr(value) if isinstance(value, float) else type(value).__name__
        raise InvalidInput(f"Expected JSON data, found {found}.")
    return freeze(data, depth)


def thaw(value: Any) -> Any:
    """Return a plain, editable copy of JSON data."""
    if isinstance(value, dict):
        return {key: item if type(item) is str else thaw(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [thaw(item) for item in value]
    return value


def as_data(value: Any) -> Any:
    """Convert an SDK object to the dict that the SDK would send. Other values stay as they are."""
    if isinstance(value, (dict, type)):
        return value
    if not hasattr(value, "to_dict"):
        return dict(value) if isinstance(value, Mapping) else value
    if not hasattr(value, "model_dump"):
        return value.to_dict()
    data = value.to_dict(mode="json", warnings=False)
    for name in _never_sent(value.__class__):
        data.pop(name, None)
    return data


@lru_cache
def _never_sent(kind: type) -> Iterable[str]:
    """Return the fields of an SDK class that the SDK leaves out of requests."""
    return getattr(kind, "__api_exclude__", ())


def given(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that are set: neither None nor one of the SDK's placeholders."""
    unset = ("NoneType", "Omit", "NotGiven")
    return {key: value for key, value in params.items() if type(value).__name__ not in unset}


def copy_fields(record: Slotted) -> Slotted:
    """Copy a slotted record, and each of its fields that can be changed in place."""
    twin = object.__new__(type(record))
    for field in type(record).__attrs_attrs__:
        value = getattr(record, field.name)
        is_mutable = type(value) not in _FINAL and hasattr(value, "copy")
        setattr(twin, field.name, value.copy() if is_mutable else value)
    return twin


def freeze_or(error: type[Exception], what: str, value: Any, depth: int = MAX_DEPTH) -> Any:
    """Call `freeze`, but raise `error` about `what`, for data that is not the caller's input."""
    try:
        return freeze(value, depth)
    except InvalidInput as cause:
        raise error(f"{what} is not usable. {cause}") from None


def encode(data: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Write data as compact JSON, with surrogates as escapes. `default` is as for `json.dumps`."""
    try:
        return msgspec.json.encode(data)
    except (UnicodeError, TypeError):
        return json.dumps(data, separators=(",", ":"), default=default).encode()


def decode(text: str | bytes) -> Any:
    """Parse JSON, even if it holds a lone surrogate."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text)


def is_plain_json(data: Any) -> bool:
    """Whether `encode` keeps it as it is. It would turn bytes into text, and NaN into null."""
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(data)) == data)
    except (UnicodeError, TypeError):
        return False
