"""The one way of storing data: snapshots, saved scopes, the governor's state and a store's rows.

What is stored must open in every later release. So each class names its stored keys with `@stored`.
A field can then be added or renamed with no effect on the data. To store something new, name its
key there, and give each `Format` that holds the class a migration.

Reading is strict. An unknown key, a value of another type and a negative count are all refused.
"""

import json
from base64 import b85decode, b85encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from enum import StrEnum
from functools import cache, lru_cache, partial
from operator import eq
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, TypeVar, get_type_hints

from ..errors import AdvisorError, SnapshotError
from .blocks import Block, without
from .values import MAX_DEPTH, freeze

if TYPE_CHECKING:
    from cattrs import Converter

T = TypeVar("T")
Signed = Annotated[T, "signed"]
"""A number that may be negative."""
Index = Annotated[int, "index"]
"""A number that is stored as a key, and so as text."""

_KEYS: dict[type, dict[str, str]] = {}
"""For each stored class, the key of each stored field."""
_FAULTS = (AdvisorError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def stored(keys: str, **renamed: str) -> Callable[[type[T]], type[T]]:
    """Name the stored fields of an attrs class or a named tuple.

    Those in `keys` go under their own names. `renamed` gives the key of each other one. A class of
    another kind has the methods `to_stored` and `from_stored` instead.
    """

    def register(cls: type[T]) -> type[T]:
        _KEYS[cls] = {key: key for key in keys.split()} | renamed
        return cls

    return register


def keys_of(value: object) -> Block:
    """Return the stored fields by their keys, so that they can be stored among other keys."""
    return {key: getattr(value, name) for name, key in _KEYS[type(value)].items()}


def types_of(*classes: type) -> dict[str, Any]:
    """Return the type of each stored field of these classes, by its key."""
    types = {cls: get_type_hints(cls, include_extras=True) for cls in classes}
    return {key: types[cls][name] for cls in classes for name, key in _KEYS[cls].items()}


def from_keys(cls: type[T], values: Block, **more: Any) -> T:
    """Make a stored class from those of the `values` that are under its keys."""
    return cls(**{name: values[key] for name, key in _KEYS[cls].items() if key in values}, **more)


class Format(NamedTuple):
    """One kind of stored document, which carries the number of its format."""

    name: str
    kind: type
    migrations: list[Callable[[Block], Block]]
    """The first turns format 1 into format 2, and so on."""
    is_sparse: bool = False
    """Whether a field that has its default is left out."""

    def write(self, value: Any) -> Block:
        """Return JSON data in the newest format. It may share the API's content with `value`."""
        data = _converter(self.is_sparse).unstructure(value, self.kind)
        return {"format": len(self.migrations) + 1, **data}

    @contextmanager
    def reading(self, data: Any) -> Iterator[Any]:
        """Migrate data of any format, and give its value.

        Whatever is wrong with it, here or in the body of the `with`, becomes a `SnapshotError`.
        """
        version = data.get("format") if isinstance(data, Mapping) else None
        if type(version) is not int or version < 1:
            raise SnapshotError(f"This is not a {self.name}: it has no format number.")
        if version > len(self.migrations) + 1:
            raise SnapshotError(f"The {self.name} has format {version}. Upgrade advisor_fsm.")
        with _refusing_faults(self.name):
            data = without(data, "format")
            for migrate in self.migrations[version - 1 :]:
                data = migrate(data)
            yield _converter(self.is_sparse).structure(data, self.kind)


def dumps(value: Any) -> str:
    """Return the text for a store's row. The store has one format number for all its rows."""
    return json.dumps(_converter(True).unstructure(value), separators=(",", ":"))


def loads(text: str, kind: type[T]) -> T:
    """Read what `dumps` wrote, or raise `SnapshotError`."""
    with _refusing_faults(kind.__name__.lower()):
        return _converter(True).structure(json.loads(text), kind)


@contextmanager
def _refusing_faults(name: str) -> Iterator[None]:
    """Turn any error that corrupt data causes in the `with` body into a `SnapshotError`."""
    from cattrs import BaseValidationError, transform_error

    try:
        yield
    except BaseValidationError as error:
        raise SnapshotError(f"The {name} is corrupt: {transform_error(error, name)[0]}") from None
    except _FAULTS as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise SnapshotError(f"The {name} is corrupt: {cause}") from None


@cache
def _converter(is_sparse: bool) -> "Converter":
    """Build the cattrs converter that writes and reads every stored type."""
    from cattrs import Converter, cols, gen  # On first use, since importing it takes 15 ms.

    def writer(cls: Any) -> Any:
        fields: dict[str, Any] = {name: gen.override(omit=True) for name in get_type_hints(cls)}
        for name, key in _KEYS[cls].items():
            fields[name] = gen.override(omit_if_default=is_sparse, rename=key, omit=False)
        if cols.is_namedtuple(cls):
            return cols.namedtuple_dict_unstructure_factory(cls, converter, **fields)
        return gen.make_dict_unstructure_fn(cls, converter, **fields)

    def reader(cls: Any) -> Any:
        keys = TypedDict("Keys", types_of(cls), total=not is_sparse)  # type: ignore[misc]
        read, is_renamed = converter.get_structure_hook(keys), [*_KEYS[cls]] != [*types_of(cls)]
        return lambda d, _: from_keys(cls, read(d, None)) if is_renamed else cls(**read(d, None))

    as_lists: Any = dict.fromkeys((tuple, set, frozenset), list)
    converter = Converter(forbid_extra_keys=True, unstruct_collection_overrides=as_lists)
    converter.register_unstructure_hook_factory(_KEYS.__contains__, writer)
    converter.register_structure_hook_factory(_KEYS.__contains__, reader)
    converter.register_unstructure_hook_func(_stores_itself, lambda value: value.to_stored())
    converter.register_structure_hook_func(_stores_itself, lambda data, cls: cls.from_stored(data))
    for kind, (write, read) in _HOOKS.items():
        if isinstance(kind, type):
            converter.register_unstructure_hook(kind, write)
            converter.register_structure_hook(kind, read)
        converter.register_unstructure_hook_func(partial(eq, kind), write)
        converter.register_structure_hook_func(partial(eq, kind), read)
    return converter


def _exactly(value: Any, kind: Any) -> Any:
    """Return the value if it has exactly this type, and is not negative unless `Signed`."""
    plain: Any = kind if type(kind) is type else kind.__origin__
    if plain is Decimal and not (value := Decimal(_exactly(value, str))).is_finite():
        raise ValueError(kind)
    if type(value) is not plain or (kind in (int, Decimal) and value < 0):
        raise ValueError(kind)
    return value


def _api_data(value: Any, kind: Any) -> Any:
    """Read stored JSON of the API's, such as a block, as a read-only copy."""
    if kind == Block and not isinstance(value, dict):
        raise TypeError(kind)
    return freeze(value, MAX_DEPTH + 1)


def _as_it_is(value: Any) -> Any:
    return value


def _stores_itself(kind: Any) -> bool:
    return hasattr(kind, "from_stored")


_HOOKS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    # How each type is written, and how it is read.
    **dict.fromkeys((str, bool, int, Signed[int]), (_as_it_is, _exactly)),
    **dict.fromkeys((Decimal, Signed[Decimal]), (str, _exactly)),
    **dict.fromkeys((Block, Any), (_as_it_is, _api_data)),
    StrEnum: (str, lambda text, kind: kind(text)),
    Index: (str, lambda text, _: int(text)),
    # Bytes are digests, which recur in each request, and `b85decode` is slow.
    bytes: (lambda data: b85encode(data).decode(), lru_cache(4096)(lambda s, _: b85decode(s))),
}
