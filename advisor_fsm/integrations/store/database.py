"""Transactions on a store's database, what a failure of one means, and the work that waits."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import time
from typing import Any

from sqlalchemy import URL, Connection, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from ...errors import ConfigError, StoreError
from ...machine.events import log
from ...spend.account import LOCK
from . import engines, tables
from .tables import accounts

_BATCH = 200
_thread = threading.local()


class Database:
    def __init__(self, url: Any, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise ConfigError("timeout must be a number of seconds above 0.")
        self.timeout = timeout
        self.url = url = engines.read_url(url)
        hidden = (value for key, value in url.query.items() if "password" in key)
        self.secrets = [str(each) for each in (url.password, *hidden) if each]
        self.name = str(
            URL.create(url.get_backend_name(), None, None, url.host, url.port, url.database)
        )
        is_sqlite = url.drivername == "sqlite"
        self.is_in_memory = is_sqlite and url.database == engines.IN_MEMORY
        self.identity = id(self) if self.is_in_memory else url
        self.insert: Any = sqlite.insert if is_sqlite else postgresql.insert
        self._engine = (engines.sqlite_engine if is_sqlite else engines.postgresql_engine)(
            url, timeout
        )
        self._compiled: dict[Any, str] = {}
        self._is_prepared, self._process = False, os.getpid()
        self._backlog, self._catching_up = deque[Callable[[], object]](), threading.Lock()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        if self._process != os.getpid():
            # After a fork, the connections and the backlog are the parent's.
            self._engine.dispose(close=False)
            self._process, self._backlog, self._catching_up = os.getpid(), deque(), threading.Lock()
        self._catch_up()
        try:
            _thread.depth = getattr(_thread, "depth", 0) + 1
            if not self._is_prepared:
                self._prepare()
            with self._engine.begin() as connection:
                yield connection
        except (SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error) as error:
            # The driver's own words have neither the statement nor its values.
            raise self.failure(getattr(error, "orig", None) or error) from None
        finally:
            _thread.depth -= 1

    def sql(self, statement: Any) -> str:
        """The statement for the driver itself, which runs it in a fraction of Core's time."""
        if statement not in self._compiled:
            self._compiled[statement] = str(statement.compile(self._engine))
        return self._compiled[statement]

    def failure(self, cause: object) -> StoreError:
        words = str(cause).partition("\n")[0]
        for secret in self.secrets:
            words = words.replace(secret, "***")
        return StoreError(f"The store {self.name} failed: {words}")

    def _prepare(self) -> None:
        with self._engine.begin() as connection:
            if version := tables.prepare(connection):
                raise self.failure(f"its schema has version {version}. Upgrade advisor_fsm.")
        self._is_prepared = True

    def eventually(self, work: Callable[[], object], *, later: bool) -> None:
        """Do work that must not raise, and is safe to repeat. If the store is down, it waits."""
        # The collector closes an abandoned stream anywhere, even where this thread holds a lock.
        holds_a_lock = getattr(_thread, "depth", 0) or LOCK._is_owned()  # type: ignore[attr-defined]
        if later or holds_a_lock or not self._is_done(work):
            self._backlog.append(work)

    def _is_done(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except StoreError as error:
            log.warning("%s. A request's spend is unconfirmed until it is back.", error)
            return False
        except Exception:
            log.exception("A request could not be settled, so its spend stays unconfirmed.")
        return True

    def _catch_up(self) -> None:
        if self._backlog and self._catching_up.acquire(blocking=False):
            try:
                while self._backlog and self._is_done(self._backlog[0]):
                    self._backlog.popleft()
                self._backlog.rotate(-1)  # One locked account must not hold up the others.
            finally:
                self._catching_up.release()

    def delete(self, key: str) -> bool:
        with self.transaction() as connection:
            return bool(connection.execute(accounts.delete().where(accounts.c.key == key)).rowcount)

    def delete_idle(self, prefix: str, seconds: float) -> int:
        """In small transactions, so that no request waits long for one."""
        is_idle = accounts.c.key.startswith(prefix) & (accounts.c.used < time() - seconds)
        with self.transaction() as connection:
            keys = connection.scalars(select(accounts.c.key).where(is_idle)).all()
        deleted = 0
        for start in range(0, len(keys), _BATCH):
            is_due = accounts.c.key.in_(keys[start : start + _BATCH])
            with self.transaction() as connection:
                deleted += connection.execute(accounts.delete().where(is_due, is_idle)).rowcount
        return deleted

    def close(self) -> None:
        if self._process == os.getpid():
            self._catch_up()
            if not self.is_in_memory:
                self._engine.dispose()
