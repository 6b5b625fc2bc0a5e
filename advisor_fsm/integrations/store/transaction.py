"""One request's transactions, in which the rows of accounts become `Account`s and back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from time import time
from typing import Any, Self

from sqlalchemy import Connection, Table, bindparam, select

from ...spend.account import Account
from ...spend.estimates import Estimate
from ...spend.ledger import Ledger
from . import codec
from .database import Database
from .tables import accounts

_READ = select(accounts).where(accounts.c.key == bindparam("key"))
_WRITE = accounts.update().where(accounts.c.key == bindparam("own_key"))


@cache
def upsert(insert: Any, table: Table, *changed: str, returning: bool = False) -> Any:
    """Inserts rows. Where one is there already, it is locked and only these columns change."""
    statement = insert(table)
    values = {name: statement.excluded[name] for name in changed}
    statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=values)
    return statement.returning(table) if returning else statement


class Transaction:
    """Locks are taken in one order, accounts before entries and each by key, so none deadlock."""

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
        except codec.Unreadable as error:
            raise self.database.failure(error) from None
        finally:
            self._connection, self._locked, self.at_commit = None, {}, []

    def rows(self, statement: Any, values: Any = None) -> Sequence[Any]:
        assert self._connection
        return self._connection.execute(statement, values).all()

    def write(self, statement: Any, rows: list[dict[str, Any]]) -> None:
        assert self._connection
        if rows:
            self._connection.execute(statement, rows)

    def read(self, key: str) -> Account | None:
        """An account as it stands, without a lock."""
        rows = self.rows(_READ, {"key": key})
        return filled(Account(key=key), rows[0]) if rows else None

    def lock(self, wanted: Iterable[Account]) -> None:
        """Make these accounts current, until they are written back. A new one gets a row."""
        wanted = [each for each in wanted if each.key not in self._locked]
        statement = upsert(self.database.insert, accounts, "used", returning=True)
        for key, account in sorted({each.key: each for each in wanted}.items()):
            (row,) = self.rows(statement, {"key": key, "used": time(), **_columns(account)})
            # Two scopes of one name, each with its own budget, have the same numbers throughout.
            for each in wanted:
                if each.key == key:
                    self._locked[key] = filled(each, row)


def filled(account: Account, row: Any) -> Account:
    account.ledger = codec.loads(row.ledger, Ledger)
    account.reserved = codec.loads(row.reserved, Estimate)
    return account


def _columns(account: Account) -> dict[str, str]:
    return {"ledger": codec.dumps(account.ledger), "reserved": codec.dumps(account.reserved)}
