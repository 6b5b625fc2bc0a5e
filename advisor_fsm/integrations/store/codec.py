"""The engine's values as JSON text.

The names of their fields are part of the store's schema. A field with a default may be added.
Any other change needs a migration in `tables.py`, and fails the test of the stored databases.
"""

import json
from decimal import Decimal
from functools import partial
from operator import eq
from typing import Any, TypeVar

from cattrs import BaseValidationError, cols
from cattrs.preconf.json import make_converter

from ...history.calls import OpenCalls
from ...machine.offer import Action
from ...rules.catalog import RULES, Rule
from ...spend.account import Account
from ...wire.blocks import Block

T = TypeVar("T")


class Unreadable(Exception):
    pass


def dumps(value: Any) -> str:
    return _encode(_converter.unstructure(value))


def loads(text: str, kind: type[T], account: Account | None = None) -> T:
    try:
        data = json.loads(text)
        if account:
            holder = data.get("record", data)
            holder.get("standing", holder)["account"] = account
        return _converter.structure(data, kind)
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
_HOOKS: dict[Any, tuple[Any, Any]] = {
    Decimal: (str, lambda text, _: Decimal(text)),
    Account: (lambda _: None, _as_it_is),
    Action: (lambda action: action.name, lambda name, _: Action[name]),
    Rule: (lambda rule: rule.name, lambda name, _: RULES[name]),
    OpenCalls: (dict, lambda calls, _: OpenCalls(calls)),
    Block: (_as_it_is, _as_it_is),
    object: (_as_it_is, _as_it_is),
}
for _kind, (_write, _read) in _HOOKS.items():
    _converter.register_unstructure_hook_func(partial(eq, _kind), _write)
    _converter.register_structure_hook_func(partial(eq, _kind), _read)
