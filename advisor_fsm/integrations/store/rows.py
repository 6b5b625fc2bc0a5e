"""Accounts, claims and the governor's records as rows, within one request's transactions.

A reservation counts from the moment that it is written, and only its own worker takes it back, by
settling. So nothing need find out whether a worker has died. The claim's rows make settling safe to
repeat, for when a connection breaks before the commit is confirmed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from secrets import randbits, token_bytes
from time import time, time_ns
from typing import Any, Self
from uuid import uuid4

import anyio
from attrs import evolve
from sqlalchemy import Connection, Table, bindparam, select

from ...errors import SnapshotError
from ...governor.records import Groups, Inherited, Key, Record, SameHistory
from ...governor.threads import Thread
from ...spend import Account, Claim, Estimate, Ledger, StoreBackend
from ...wire import storage
from . import conversation_key
from .database import Database, accounts, claims, entries, members

_NUMBERS = accounts.c.ledger, accounts.c.reserved
_READ = select(*_NUMBERS).where(accounts.c.key == bindparam("key"))
_LOCK = _READ.with_for_update(key_share=True)
_UPDATE = accounts.update().where(accounts.c.key == bindparam("own_key"))
_WRITE = _UPDATE.values(ledger=bindparam("ledger"), reserved=bindparam("reserved"))

_OPEN = claims.insert().inline()
_CLOSE = claims.delete().where(claims.c.id == bindparam("claim")).returning(claims.c.account)

_MOST_KEYS, _LARGEST_GROUP = 5_000, 200
_ROWS = select(entries, *_NUMBERS).select_from(entries.outerjoin(accounts))
_BY_KEY = _ROWS.where(entries.c.key.in_(bindparam("keys", expanding=True)))
_GROUPED = _ROWS.join(members, members.c.entry == entries.c.key).order_by(members.c.added.desc())
_BY_GROUP = _GROUPED.where(members.c.name == bindparam("name")).limit(_LARGEST_GROUP)
_FORGET = entries.delete().where(entries.c.key == bindparam("own_key"))

_KINDS: dict[str, Any] = {"Record": Record, "Standing": Inherited, "Thread": Thread}
"""The class for the name in a row's `kind`. The name must stay the same if a class is renamed."""
_KINDS |= {"Twins": SameHistory, "int": int, "bool": bool}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_HOLD_AN_ACCOUNT = (Record, Inherited, Thread)


@cache
def upsert(insert: Any, table: Table, *changed: str) -> Any:
    """Make an insert that locks a row which exists already, and sets only `changed` in it."""
    statement = insert(table).inline()
    values = {name: statement.excluded[name] for name in changed}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)


@cache
def _lock_or_add(insert: Any) -> Any:
    """Make the statement that locks or adds an account, and returns its numbers."""
    return upsert(insert, accounts, "used").returning(*_NUMBERS)


class Transaction:
    """Locks and reads accounts, and writes them back at the commit. It can be opened again.

    Against deadlocks, locks are taken in one order: accounts, claims, entries, each by key.
    """

    def __init__(self, database: Database) -> None:
        self.database = database
        self.at_commit: list[Callable[[], object]] = []
        self._connection: Connection | None = None
        self._locked: dict[str, Account] = {}

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Begin, or join the transaction that is open."""
        if self._connection:
            yield self
            return
        try:
            with self.database.transaction() as self._connection:
                yield self
                rows = [{"own_key": key, **_columns(each)} for key, each in self._locked.items()]
                self.write(_WRITE, rows)
                for work in self.at_commit:
                    work()
        except SnapshotError as error:
            raise self.database.failure(error) from None
        finally:
            self._connection, self._locked, self.at_commit = None, {}, []

    def query(self, statement: Any, values: dict[str, Any]) -> Sequence[Any]:
        """Fetch rows through SQLAlchemy, for a statement whose text depends on its values."""
        assert self._connection
        return self._connection.execute(statement, values).all()

    def run(self, statement: Any, values: dict[str, Any]) -> Any:
        """Run a statement on the driver itself, and return its cursor."""
        return self._driver.execute(self.database.sql(statement), values)

    @property
    def _driver(self) -> Any:
        assert self._connection
        return self._connection.connection.driver_connection

    def write(self, statement: Any, rows: list[dict[str, Any]]) -> None:
        """Run a statement once for each of the rows."""
        if len(rows) > 1:  # In one round trip, which costs more than a single statement's.
            self._driver.cursor().executemany(self.database.sql(statement), rows)
        elif rows:
            self.run(statement, rows[0])

    def read(self, key: str) -> Account | None:
        """Read an account as it stands, without a lock."""
        rows = self.run(_READ, {"key": key}).fetchall()
        return filled(Account(key=key), *rows[0]) if rows else None

    def lock_existing(self, keys: Iterable[str]) -> dict[str, Account]:
        """Lock and read the accounts that have not been deleted."""
        for key in sorted(set(keys)):
            for row in self.run(_LOCK, {"key": key}).fetchall():
                self._locked[key] = filled(Account(key=key), *row)
        return self._locked

    def lock(self, wanted: Iterable[Account]) -> None:
        """Make these accounts current, until they are written back. A new one gets a row."""
        wanted = [each for each in wanted if each.key not in self._locked]
        for key, account in sorted({each.key: each for each in wanted}.items()):
            new = {"key": key, "used": time(), **_columns(account)}
            (row,) = self.run(_lock_or_add(self.database.insert), new).fetchall()
            # Two scopes of one name, each with its own budget, have the same numbers throughout.
            for each in wanted:
                if each.key == key:
                    self._locked[key] = filled(each, *row)


def filled(account: Account, ledger: str, reserved: str) -> Account:
    """Set an account's numbers from the columns of its row, and return it."""
    account.ledger = storage.loads(ledger, Ledger)
    account.reserved = storage.loads(reserved, Estimate)
    return account


def _columns(account: Account) -> dict[str, str]:
    return {"ledger": storage.dumps(account.ledger), "reserved": storage.dumps(account.reserved)}


class StoredClaim(Claim):
    """A claim that keeps its accounts in a store's rows. Any of them may be in memory instead."""

    def __init__(self, accounts: Iterable[Account], database: Database) -> None:
        super().__init__(accounts)
        self.transaction, self._id = Transaction(database), uuid4().hex
        self._unsaved: Callable[[], None] | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        stored = [account for account in self.accounts if account.store]
        with self.transaction.opened() as transaction:
            transaction.lock(stored)
            yield
            if self.reservation:
                keys = {account.key for account in stored}
                transaction.write(_OPEN, [{"id": self._id, "account": key} for key in keys])

    def settle(self, spent: Ledger, then: Callable[[], object] | None = None) -> None:
        now, deferred = (None, then) if self.accounts[0].store else (then, None)
        super().settle(spent, now)
        if self.reservation or deferred:
            self._unsaved = partial(self._write, spent, deferred)

    def _write(self, spent: Ledger, then: Callable[[], object] | None) -> None:
        """Settle in the store. Deleting the claim's rows makes a second try change nothing."""
        with self.transaction.opened() as transaction:
            accounts = transaction.lock_existing(each.key for each in self.accounts if each.store)
            keys = [key for (key,) in transaction.run(_CLOSE, {"claim": self._id}).fetchall()]
            for key in keys:
                accounts[key].settle(self.reservation, spent)
            # A conversation that was deleted meanwhile stays deleted.
            if then and (self.accounts[0].key in keys or not self.reservation):
                then()

    def save(self, *, later: bool = False) -> None:
        work, self._unsaved = self._unsaved, None
        if work:
            self.transaction.database.eventually(work, later=later)

    async def asave(self) -> None:
        if self._unsaved:
            await self.wait_for(self.save)

    async def wait_for(self, work: Callable[[], object]) -> None:
        """Do the work in a thread. A cancellation waits for it, so that the caller can undo it."""
        errors: list[Exception] = []

        async def shielded() -> None:
            with anyio.CancelScope(shield=True):
                try:
                    # A slow store must not use up the threads that the host's own code shares.
                    await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
                except Exception as error:
                    errors.append(error)

        # A shield alone would not stop asyncio's own cancellation, but a group waits for its tasks.
        async with anyio.create_task_group() as group:
            group.start_soon(shielded)
        if errors:
            raise errors[0]


class StoredRecords:
    """A record store in the database, with the methods of `governor.records.RecordStore`.

    Changes are written at the commit. Nothing is forgotten until its conversation is deleted.
    """

    def __init__(self, transaction: Transaction, store: StoreBackend) -> None:
        self._transaction, self._store = transaction, store
        self._rows: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._changes: dict[str, tuple[Any, str | None, Groups]] = {}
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
        """Fetch rows, keep them for this transaction, and return their keys."""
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
        """Decode a row. The values of one conversation share one `Account` object."""
        if row.kind not in _KINDS:
            raise SnapshotError(f"A row has the unknown kind {row.kind!r}.")
        if (kind := _KINDS[row.kind]) not in _HOLD_AN_ACCOUNT:
            return storage.loads(row.value, kind)
        if row.account not in self._accounts:
            account = Account(key=row.account, store=self._store)
            self._accounts[row.account] = filled(account, row.ledger, row.reserved)
        return _with_account(storage.loads(row.value, kind), self._accounts[row.account])

    def group(self, name: bytes) -> dict[Key, Any]:
        keys = self._read(_BY_GROUP, name=name.hex())
        return {key: value for key in reversed(keys) if (value := self.get(key))}

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        self._transaction.lock([account] if account else [])  # It may have no row yet.
        self._change(key, value, account.key if account else None, groups)

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        self._change(key, value, self.get(owner).inherited.account.key, groups)

    def forget(self, key: Key) -> None:
        self._change(key, None, None, ())

    def _change(self, key: Key, value: Any, account: str | None, groups: Groups) -> None:
        """Note a value to write at the commit, with its account's key. None forgets it."""
        self._values[name := _name(key)] = value
        self._changes[name] = value, account, groups

    def _commit(self) -> None:
        """Write the changes, in the order of their keys."""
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
    """Copy a decoded value with its account put in, since that is stored in a row of its own."""
    if isinstance(value, Thread):
        return evolve(value, record=_with_account(value.record, account))
    if isinstance(value, Record):
        return evolve(value, inherited=_with_account(value.inherited, account))
    return evolve(value, account=account)
