"""One request's transactions, in which the rows of accounts become `Account`s and back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from time import time
from typing import Any, Self

from sqlalchemy import Connection, Table, bindparam, select

from ...errors import SnapshotError
from ...spend.account import Account
from ...spend.estimates import Estimate
from ...spend.ledger import Ledger
from ...wire import storage
from .database import Database
from .tables import accounts

_NUMBERS = accounts.c.ledger, accounts.c.reserved
_READ = select(*_NUMBERS).where(accounts.c.key == bindparam("key"))
_LOCK = _READ.with_for_update(key_share=True)
_WRITE = (
    accounts.update()
    .where(accounts.c.key == bindparam("own_key"))
    .values(ledger=bindparam("ledger"), reserved=bindparam("reserved"))
)


@cache
def upsert(insert: Any, table: Table, *changed: str) -> Any:
    """Inserts rows. Where one is there already, it is locked and only these columns change."""
    statement = insert(table).inline()
    values = {name: statement.excluded[name] for name in changed}
    return statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)


@cache
def _lock_or_add(insert: Any) -> Any:
    return upsert(insert, accounts, "used").returning(*_NUMBERS)


class Transaction:
    """Against deadlocks, locks are taken in one order: accounts, claims, entries, each by key."""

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
        """Through Core, for a statement whose text depends on its values."""
        assert self._connection
        return self._connection.execute(statement, values).all()

    def run(self, statement: Any, values: dict[str, Any]) -> Any:
        """Returns the driver's cursor."""
        return self._driver.execute(self.database.sql(statement), values)

    @property
    def _driver(self) -> Any:
        assert self._connection
        return self._connection.connection.driver_connection

    def write(self, statement: Any, rows: list[dict[str, Any]]) -> None:
        if len(rows) > 1:  # In one round trip, which costs more than a single statement's.
            self._driver.cursor().executemany(self.database.sql(statement), rows)
        elif rows:
            self.run(statement, rows[0])

    def read(self, key: str) -> Account | None:
        """An account as it stands, without a lock."""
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
    account.ledger = storage.loads(ledger, Ledger)
    account.reserved = storage.loads(reserved, Estimate)
    return account


def _columns(account: Account) -> dict[str, str]:
    return {"ledger": storage.dumps(account.ledger), "reserved": storage.dumps(account.reserved)}
