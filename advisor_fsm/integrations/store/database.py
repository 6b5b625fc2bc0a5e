"""The connections to SQLite or PostgreSQL. All that differs between the two is here."""

import gc
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import ceil
from time import time
from typing import Any

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, event, make_url, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from ...errors import BudgetError, ConfigError
from ...machine.events import log
from . import tables
from .tables import accounts

_DRIVERS = {
    "sqlite": "sqlite",
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
}
_BAD_URL = (
    "A store's URL is like sqlite:///budgets.db or postgresql://user:password@host/database, "
    "with an @ in the password written as %40."
)
_BATCH = 200
_thread = threading.local()
# An abandoned stream is closed by the collector, which may have stopped us inside a transaction.
gc.callbacks.append(lambda phase, _: setattr(_thread, "is_collecting", phase == "start"))


class Database:
    def __init__(self, url: Any, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise ConfigError("timeout must be a number of seconds above 0.")
        self.url = url = _parsed(url)
        hidden = (value for key, value in url.query.items() if "password" in key)
        self.secrets = [str(each) for each in (url.password, *hidden) if each]
        self.name = str(
            URL.create(url.get_backend_name(), None, None, url.host, url.port, url.database)
        )
        is_sqlite = url.drivername == "sqlite"
        self.identity = id(self) if is_sqlite and url.database == ":memory:" else url
        self.insert: Any = sqlite.insert if is_sqlite else postgresql.insert
        self._engine = (_sqlite if is_sqlite else _postgresql)(url, timeout)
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
            if not self._is_prepared:
                self._prepare()
            with self._engine.begin() as connection:
                yield connection
        except (SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error) as error:
            # The driver's own words have neither the statement nor its values.
            raise self.failure(getattr(error, "orig", None) or error) from None

    def sql(self, statement: Any) -> str:
        """The statement for the driver itself, which runs it in a fraction of Core's time."""
        if statement not in self._compiled:
            self._compiled[statement] = str(statement.compile(self._engine))
        return self._compiled[statement]

    def failure(self, cause: object) -> BudgetError:
        words = str(cause).partition("\n")[0]
        for secret in self.secrets:
            words = words.replace(secret, "***")
        return BudgetError(f"The store {self.name} failed: {words}")

    def _prepare(self) -> None:
        with self._engine.begin() as connection:
            if version := tables.prepare(connection):
                raise self.failure(f"its schema has version {version}. Upgrade advisor_fsm.")
        self._is_prepared = True

    def eventually(self, work: Callable[[], object], *, later: bool) -> None:
        """Do work that must not raise, and is safe to repeat. If the store is down, it waits."""
        if later or getattr(_thread, "is_collecting", False) or not self._is_done(work):
            self._backlog.append(work)

    def _is_done(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except BudgetError as error:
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
            self._engine.dispose()


def _parsed(text: Any) -> URL:
    """No error quotes it, since a password in a malformed URL could be anywhere."""
    url = None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
    if not url or url.get_backend_name() not in _DRIVERS:
        raise ConfigError(_BAD_URL)
    url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    if url.drivername == "sqlite" and not (url.host or url.username):
        is_file = url.database and url.database != ":memory:"
        return url.set(database=os.path.abspath(str(url.database)) if is_file else ":memory:")
    if url.drivername == "sqlite" or "@" in f"{url.host}{url.database}":
        raise ConfigError(_BAD_URL)
    return url


def _sqlite(url: URL, timeout: float) -> Engine:
    # It has one writer at a time, so threads do better to queue for one connection.
    engine = create_engine(
        url,
        paramstyle="named",
        poolclass=QueuePool,
        pool_size=1,
        max_overflow=0,
        pool_timeout=timeout,
        hide_parameters=True,
        connect_args={"timeout": timeout, "check_same_thread": False, "isolation_level": None},
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        with suppress(sqlite3.OperationalError):  # Another process is setting it, and it lasts.
            connection.execute("PRAGMA journal_mode = WAL")

    @event.listens_for(engine, "begin")
    def lock(connection: Any) -> None:
        connection.connection.driver_connection.execute("BEGIN IMMEDIATE")

    return engine


def _postgresql(url: URL, timeout: float) -> Engine:
    milliseconds = ceil(timeout * 1000)
    limits = {"connect_timeout": str(ceil(timeout)), "tcp_user_timeout": str(milliseconds)}
    try:
        engine = create_engine(
            url.set(query={**limits, "keepalives_idle": str(ceil(timeout)), **url.query}),
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_timeout=timeout,
            hide_parameters=True,
        )
    except ImportError:
        raise ConfigError("PostgreSQL needs psycopg. Install the extra `postgresql`.") from None

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.execute(f"SET lock_timeout = {milliseconds}")
        # A worker that freezes inside a transaction must not keep its locks.
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")
        connection.commit()

    return engine
