"""A database that several workers share. The modules beside this one need the extra `store`.

The engine never reads a row. A transaction locks the rows of some accounts and copies their numbers
into ordinary `Account`s, the engine decides on those, and they are written back.
"""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from typing import Any

from ...errors import ConfigError
from ...governor.identify import name_key
from ...governor.records import RecordStore, callers_key
from ...spend import Account, Claim
from ...spend.accounts import scope_key


def conversation_key(key: bytes) -> str:
    """Return the key of a conversation's row among the accounts."""
    return f"conversation:{key.hex()}"


class Store:
    """Keeps scopes, and what the middleware remembers, in SQLite or PostgreSQL.

    It connects and creates its tables on first use. Whatever needs it raises `StoreError` if it
    fails, except after a response: that is written once the store is back.

    Args:
        url: `sqlite:///budgets.db` for one machine, or `postgresql://user:password@host/database`.
        timeout: The seconds that each wait may take: for a connection, a lock or an answer.

    Raises:
        ConfigError: The URL is malformed or of another database, or the extra is not installed.
    """

    def __init__(self, url: Any, *, timeout: float = 10) -> None:
        try:
            from . import database, rows

            self._database, self._rows = database.Database(url, timeout), rows
        except ModuleNotFoundError as error:
            extras = "Install the extra `store` for SQLite, or `postgresql`."
            raise ConfigError(f"A Store needs {error.name}. {extras}") from None

    def delete_conversation(self, name: str, *, caller: str | None = None) -> bool:
        """Delete a conversation's records, with any advice in them, and its spend.

        Args:
            name: What its requests had in the header `advisor-conversation`.
            caller: For a conversation through the proxy, the API key or token of its requests.

        Returns:
            Whether the store knew it. What it spent in a scope stays there.
        """
        if not isinstance(name, str):
            raise ConfigError("A conversation's name must be a string.")
        return self._database.delete(conversation_key(callers_key(caller, name_key(name))))

    def delete_scope(self, name: str) -> bool:
        """Delete a scope's spend, so that its budget starts again.

        Args:
            name: The scope's name.

        Returns:
            Whether the store knew it.
        """
        return self._database.delete(scope_key(name))

    def expire(self, older_than: timedelta) -> int:
        """Delete the conversations that have been idle, as `delete_conversation` does.

        Args:
            older_than: The time since a conversation's last request. Scopes never expire.

        Returns:
            How many were deleted.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta():
            raise ConfigError("older_than must be a timedelta, such as timedelta(days=30).")
        return self._database.delete_idle(conversation_key(b""), older_than.total_seconds())

    def close(self) -> None:
        """Try to write what is still waiting, and close the connections. It can be used again."""
        self._database.close()

    def _claim(self, accounts: Iterable[Account]) -> Claim:
        return self._rows.StoredClaim(accounts, self._database)

    def _records(self, claim: Any) -> RecordStore:
        return self._rows.StoredRecords(claim.transaction, self)

    def _read(self, key: str) -> Account:
        with self._rows.Transaction(self._database).opened() as transaction:
            return transaction.read(key) or Account()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and self._database.identity == other._database.identity

    def __hash__(self) -> int:
        return hash(self._database.identity)

    def __repr__(self) -> str:
        return f"<Store {self._database.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._database.secrets:
            return partial(Store, timeout=self._database.timeout), (self._database.url,)
        raise ConfigError("A pickle would hold this store's password. Make one in each process.")
