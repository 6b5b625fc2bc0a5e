"""The governor's shelf, in a store. Rows are read as they are asked for, and written at commit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from secrets import randbits, token_bytes
from time import time_ns
from typing import Any, NamedTuple

from attrs import evolve
from sqlalchemy import bindparam, select

from ...errors import SnapshotError
from ...governor.records import Record, Standing, Twins
from ...governor.shelf import Groups, Key
from ...governor.threads import Thread
from ...spend.account import Account, Keeper
from ...wire import storage
from .tables import accounts, entries, members
from .transaction import Transaction, filled, upsert

_KINDS: dict[str, Any] = {"Record": Record, "Standing": Standing, "Thread": Thread, "Twins": Twins}
"""By the name in a row's `kind`, which must stay the same if a class is renamed."""
_KINDS |= {"int": int, "bool": bool}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_HOLD_AN_ACCOUNT = (Record, Standing, Thread)
_MOST_KEYS, _LARGEST_GROUP = 5_000, 200
_ROWS = select(entries, accounts.c.ledger, accounts.c.reserved).select_from(
    entries.outerjoin(accounts)
)
_BY_KEY = _ROWS.where(entries.c.key.in_(bindparam("keys", expanding=True)))
_BY_GROUP = (
    _ROWS.join(members, members.c.entry == entries.c.key)
    .where(members.c.name == bindparam("name"))
    .order_by(members.c.added.desc())
    .limit(_LARGEST_GROUP)
)
_FORGET = entries.delete().where(entries.c.key == bindparam("own_key"))


class _Change(NamedTuple):
    value: Any
    """None to forget it."""
    account: str | None = None
    groups: Groups = ()


def conversation_key(key: bytes) -> str:
    return f"conversation:{key.hex()}"


class StoredShelf:
    """See `governor.shelf.Shelf`. Nothing is forgotten until its conversation is deleted."""

    def __init__(self, transaction: Transaction, store: Keeper) -> None:
        self._transaction, self._store = transaction, store
        self._rows: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._changes: dict[str, _Change] = {}
        self._accounts: dict[str, Account] = {}

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._transaction.opened() as transaction:
            if self._commit not in transaction.at_commit:
                transaction.at_commit.append(self._commit)
                self._rows, self._values, self._changes, self._accounts = {}, {}, {}, {}
            yield

    reading = opened

    def new_id(self) -> int:
        return time_ns() << 32 | randbits(32)

    def account(self, key: bytes | None, new: Account) -> Account:
        if not new.store:
            new.key = conversation_key(key or token_bytes(16))
        account = (self._transaction.read(new.key) if key else None) or new
        account.store = self._store
        return account

    @contextmanager
    def changing(self, account: Account) -> Iterator[None]:
        self._transaction.lock([account])
        yield

    def expect(self, keys: Iterable[Key]) -> None:
        missing = [name for name in map(_name, keys) if name not in self._rows]
        self._rows |= dict.fromkeys(missing)
        for start in range(0, len(missing), _MOST_KEYS):
            self._read(_BY_KEY, keys=missing[start : start + _MOST_KEYS])

    def _read(self, statement: Any, **values: Any) -> list[str]:
        rows = {row.key: row for row in self._transaction.query(statement, values)}
        self._rows |= rows
        return list(rows)

    def get(self, key: Key) -> Any:
        if (name := _name(key)) not in self._values:
            self.expect([name])
            self._values[name] = (row := self._rows[name]) and self._value_of(row)
        return self._values[name]

    use = get

    def _value_of(self, row: Any) -> Any:
        if row.kind not in _KINDS:
            raise SnapshotError(f"A row has the unknown kind {row.kind!r}.")
        if (kind := _KINDS[row.kind]) not in _HOLD_AN_ACCOUNT:
            return storage.loads(row.value, kind)
        if row.account not in self._accounts:
            self._accounts[row.account] = filled(
                Account(key=row.account, store=self._store), row.ledger, row.reserved
            )
        return _with_account(storage.loads(row.value, kind), self._accounts[row.account])

    def group(self, name: bytes) -> dict[Key, Any]:
        keys = self._read(_BY_GROUP, name=name.hex())
        return {key: value for key in reversed(keys) if (value := self.get(key))}

    def put(
        self, key: Key, value: Any, account: Account | None, size: int, groups: Groups = ()
    ) -> None:
        self._transaction.lock([account] if account else [])  # It may have no row yet.
        self._change(key, _Change(value, account.key if account else None, groups))

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        self._change(key, _Change(value, self.get(owner).standing.account.key, groups))

    def forget(self, key: Key) -> None:
        self._change(key, _Change(None))

    def _change(self, key: Key, change: _Change) -> None:
        self._values[_name(key)], self._changes[_name(key)] = change.value, change

    def _commit(self) -> None:
        gone, kept, grouped = [], [], []
        for key, (value, account, groups) in sorted(self._changes.items()):
            if value is None:
                gone.append({"own_key": key})
                continue
            kind, text = _NAMES[type(value)], storage.dumps(value)
            kept.append({"key": key, "account": account, "kind": kind, "value": text})
            grouped += [{"entry": key, "name": name.hex(), "added": time_ns()} for name in groups]
        write, insert = self._transaction.write, self._transaction.database.insert
        write(_FORGET, gone)
        write(upsert(insert, entries, "account", "kind", "value"), kept)
        write(upsert(insert, members, "added"), grouped)


def _name(key: Key) -> str:
    return key.hex() if isinstance(key, bytes) else str(key)


def _with_account(value: Any, account: Account) -> Any:
    if isinstance(value, Thread):
        return evolve(value, record=_with_account(value.record, account))
    if isinstance(value, Record):
        return evolve(value, standing=_with_account(value.standing, account))
    return evolve(value, account=account)
