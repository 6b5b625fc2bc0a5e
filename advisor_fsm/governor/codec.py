"""The governor's values as JSON, for a store and for a conversation's state.

The names of their fields are part of both formats. A field with a default may be added. Any other
change needs a migration of each, and fails the tests that open the files in tests/snapshots.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from operator import eq
from typing import Any, TypeVar

from attrs import evolve
from cattrs import BaseValidationError, cols
from cattrs.preconf.json import make_converter

from ..history.calls import OpenCalls
from ..machine.offer import Action
from ..machine.tables import AdvisorState
from ..rules.catalog import RULES, Rule
from ..spend.account import Account
from ..wire.blocks import Block
from ..wire.frozen import thaw

T = TypeVar("T")


class Unreadable(Exception):
    pass


def write(value: Any) -> Any:
    return _converter.unstructure(value)


def dumps(value: Any) -> str:
    return _encode(write(value))


def loads(text: str, kind: type[T]) -> T:
    return read(text, kind, json.loads)


def read(data: Any, kind: type[T], parse: Callable[[Any], Any] = thaw) -> T:
    try:
        return _converter.structure(parse(data), kind)
    except (
        BaseValidationError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ):
        raise Unreadable(f"it holds a corrupt {kind.__name__.lower()}.") from None


def _as_it_is(value: Any, *_: object) -> Any:
    return value


_encode = json.JSONEncoder(separators=(",", ":")).encode
_converter = make_converter(omit_if_default=True, forbid_extra_keys=True)
_converter.register_unstructure_hook_factory(
    cols.is_namedtuple, cols.namedtuple_dict_unstructure_factory
)
_converter.register_structure_hook_factory(
    cols.is_namedtuple, cols.namedtuple_dict_structure_factory
)
_converter.register_unstructure_hook(AdvisorState, str)
_HOOKS: dict[Any, tuple[Any, Any]] = {
    Decimal: (str, lambda text, _: Decimal(text)),
    Account: (lambda _: None, lambda *_: Account()),  # Whoever reads it supplies the real one.
    Action: (lambda action: action.name, lambda name, _: Action[name]),
    Rule: (
        lambda rule: [rule.name, *rule.subjects],
        lambda words, _: evolve(RULES[words[0]], subjects=tuple(map(str, words[1:]))),
    ),
    OpenCalls: (dict, lambda calls, _: OpenCalls(calls)),
    Block: (_as_it_is, _as_it_is),
    object: (_as_it_is, _as_it_is),
}
for _kind, (_write, _read) in _HOOKS.items():
    _converter.register_unstructure_hook_func(partial(eq, _kind), _write)
    _converter.register_structure_hook_func(partial(eq, _kind), _read)
