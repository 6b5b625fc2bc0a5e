"""A store's database: its tables, its connections, its transactions, and the work that waits.

docs/scopes.md says what each table holds. No wait is without a limit.
"""

import os
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import ceil
from time import monotonic, time
from typing import Any
from weakref import WeakSet

import sqlalchemy as sa
from sqlalchemy import URL, Column, Connection, Engine, ForeignKey, Integer, Table, Text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from ...errors import ConfigError, StoreError
from ...machine import log
from ...spend import LOCK

_metadata = sa.MetaData()
versions = Table("advisor_fsm_version", _metadata, Column("version", Integer, nullable=False))
accounts = Table(
    "advisor_fsm_accounts",
    _metadata,
    Column("key", Text, primary_key=True),
    Column("ledger", Text, nullable=False),
    Column("reserved", Text, nullable=False),
    Column("used", sa.Double, nullable=False),
)
claims = Table(
    "advisor_fsm_claims",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("account", ForeignKey(accounts.c.key, ondelete="CASCADE"), primary_key=True, index=True),
    sqlite_with_rowid=False,
)
entries = Table(
    "advisor_fsm_entries",
    _metadata,
    Column("key", Text, primary_key=True),
    Column("account", ForeignKey(accounts.c.key, ondelete="CASCADE"), index=True),
    Column("kind", Text, nullable=False),
    Column("value", Text, nullable=False),
)
members = Table(
    "advisor_fsm_groups",
    _metadata,
    Column("entry", ForeignKey(entries.c.key, ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("added", sa.BigInteger, nullable=False),
    sa.Index("ix_advisor_fsm_groups_name", "name", "added"),
)

MIGRATIONS: list[Callable[[Connection], object]] = []
"""The steps that upgrade the tables. The first turns version 1 into version 2, and so on."""
_ONE_AT_A_TIME = 0xAD715012
"""The number of the PostgreSQL lock that is held while the tables are prepared."""

IN_MEMORY = ":memory:"
_POSTGRESQL = "postgresql+psycopg"
_DRIVERS = {"sqlite": "sqlite", "postgresql": _POSTGRESQL, "postgres": _POSTGRESQL}
_BAD_URL = (
    "A store's URL is like sqlite:///budgets.db or postgresql://user:password@host/database, "
    "with any other @ written as %40."
)
_BATCH = 200
_ON_FILES = WeakSet[Engine]()
_thread = threading.local()
_new_engine = partial(sa.create_engine, hide_parameters=True)
"""Makes an engine whose errors and logs leave out the values, which may hold advice."""


def _close_files() -> None:
    """Close the SQLite connections before a fork.

    A child that inherits an open SQLite file takes its parent's locks for its own.
    """
    for engine in list(_ON_FILES):
        engine.dispose()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_files)


def read_url(text: Any) -> URL:
    """Check a store's URL, and return it with its driver, and any file's absolute path.

    No error quotes it, since a password in a malformed URL could be anywhere.
    """
    url = None
    with suppress(ArgumentError, ValueError):
        url = sa.make_url(text)
    if not url or not (driver := _DRIVERS.get(url.get_backend_name())):
        raise ConfigError(_BAD_URL)
    if driver == _POSTGRESQL:
        if isinstance(text, str) and text.count("@") > 1:
            raise ConfigError(_BAD_URL)
        return url.set(drivername=driver)
    if url.host or url.username or url.query:
        raise ConfigError(_BAD_URL)
    path = url.database or IN_MEMORY
    return URL.create(driver, database=path if path == IN_MEMORY else os.path.abspath(path))


class _FairPool(sa.QueuePool):
    """A pool in which a thread that has just used the connection waits behind the others."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._turnstile = threading.Lock()

    def connect(self) -> Any:
        if not self._turnstile.acquire(timeout=self.timeout()):
            raise SQLAlchemyError("its connection is busy")
        try:
            return super().connect()
        finally:
            self._turnstile.release()


def sqlite_engine(url: URL, timeout: float) -> Engine:
    """Make an engine with one connection, whose transactions take the write lock at once."""
    # It has one writer at a time, so threads do better to queue for one connection.
    pool = {"poolclass": _FairPool, "pool_size": 1, "max_overflow": 0, "pool_timeout": timeout}
    driver = {"timeout": timeout, "check_same_thread": False, "isolation_level": None}
    engine = _new_engine(url, paramstyle="named", connect_args=driver, **pool)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        with suppress(sqlite3.OperationalError):  # Another process is setting it, and it lasts.
            connection.execute("PRAGMA journal_mode = WAL")

    @sa.event.listens_for(engine, "begin")
    def lock(connection: Any) -> None:
        connection.connection.driver_connection.execute("BEGIN IMMEDIATE")

    if url.database != IN_MEMORY:
        _ON_FILES.add(engine)
    return engine


def postgresql_engine(url: URL, timeout: float) -> Engine:
    """Make an engine on which every wait ends after about `timeout` seconds."""
    import psycopg

    class Impatient(psycopg.Connection[Any]):
        """A connection that gives up on a server that does not answer.

        libpq waits for ever on a server that has stalled, and the server's limits stall too.
        """

        def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
            return super().wait(self._until(monotonic() + timeout + 1, gen), *args, **kwargs)

        def _until(self, deadline: float, steps: Any) -> Generator[Any, Any, Any]:
            try:
                wanted = next(steps)
                while (ready := (yield wanted)) or monotonic() < deadline:
                    wanted = steps.send(ready)
            except StopIteration as done:
                return done.value
            self.pgconn.finish()
            raise psycopg.OperationalError("the server does not answer")

    engine = None
    with suppress(ArgumentError, ValueError):
        url = url.set(query={"connect_timeout": str(ceil(timeout)), **url.query})
        pool = {"pool_pre_ping": True, "pool_timeout": timeout}
        engine = _new_engine(url, isolation_level="READ COMMITTED", **pool)
    if not engine:
        raise ConfigError(_BAD_URL)

    @sa.event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, options: Any) -> Any:
        connection, milliseconds = Impatient.connect(*args, **options), ceil(timeout * 1000)
        connection.execute(f"SET lock_timeout = {milliseconds}")
        # A worker that freezes inside a transaction must not keep its locks.
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")
        connection.commit()
        return connection

    return engine


class Database:
    """A store's connections, and the backlog of settlements that could not be written yet."""

    def __init__(self, url: Any, timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise ConfigError("timeout must be a number of seconds above 0.")
        self.timeout = timeout
        self.url = url = read_url(url)
        hidden = (value for key, value in url.query.items() if "password" in key)
        self.secrets = [str(each) for each in (url.password, *hidden) if each]
        backend = url.get_backend_name()
        self.name = str(URL.create(backend, host=url.host, port=url.port, database=url.database))
        is_sqlite = url.drivername == "sqlite"
        self.is_in_memory = is_sqlite and url.database == IN_MEMORY
        self.identity = id(self) if self.is_in_memory else url
        self.insert: Any = sqlite.insert if is_sqlite else postgresql.insert
        self._engine = (sqlite_engine if is_sqlite else postgresql_engine)(url, timeout)
        self._compiled: dict[Any, str] = {}
        self._is_prepared, self._process = False, os.getpid()
        self._backlog, self._catching_up = deque[Callable[[], object]](), threading.Lock()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Work off the backlog, then begin a transaction. A failure raises `StoreError`."""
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
        """Compile a statement for the driver, which runs it in a fraction of SQLAlchemy's time."""
        if statement not in self._compiled:
            self._compiled[statement] = str(statement.compile(self._engine))
        return self._compiled[statement]

    def failure(self, cause: object) -> StoreError:
        """Make a `StoreError` from the first line of the cause, with any password hidden."""
        words = str(cause).partition("\n")[0]
        for secret in self.secrets:
            words = words.replace(secret, "***")
        return StoreError(f"The store {self.name} failed: {words}")

    def _prepare(self) -> None:
        """Create or migrate the tables, and refuse those of a newer release."""
        newest = len(MIGRATIONS) + 1
        with self._engine.begin() as connection:
            if connection.dialect.name == "postgresql":
                # Workers start together. On SQLite, any transaction keeps the others out.
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ONE_AT_A_TIME)))
            versions.create(connection, checkfirst=True)
            version: int | None = connection.scalar(sa.select(versions))
            if version is None:
                _metadata.create_all(connection)
                connection.execute(versions.insert().values(version=newest))
            elif version < newest:
                for migrate in MIGRATIONS[version - 1 :]:
                    migrate(connection)
                connection.execute(versions.update().values(version=newest))
            elif version > newest:
                raise self.failure(f"its schema has version {version}. Upgrade advisor_fsm.")
        self._is_prepared = True

    def eventually(self, work: Callable[[], object], *, later: bool) -> None:
        """Do work that must not raise, and is safe to repeat. If the store is down, it waits."""
        # The collector closes an abandoned stream anywhere, even where this thread holds a lock.
        holds_a_lock = getattr(_thread, "depth", 0) or LOCK._is_owned()  # type: ignore[attr-defined]
        if later or holds_a_lock or not self._is_done(work):
            self._backlog.append(work)

    def _is_done(self, work: Callable[[], object]) -> bool:
        """Try the work, and return False if it should be tried again once the store is back."""
        try:
            work()
        except StoreError as error:
            log.warning("%s. A request's spend is unconfirmed until it is back.", error)
            return False
        except Exception:
            log.exception("A request could not be settled, so its spend stays unconfirmed.")
        return True

    def _catch_up(self) -> None:
        """Work off the backlog until something fails, unless a thread is doing so already."""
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
        """Delete and count the accounts with this prefix that have been idle for so long.

        It uses small transactions, so that no request waits long for one.
        """
        is_idle = accounts.c.key.startswith(prefix) & (accounts.c.used < time() - seconds)
        with self.transaction() as connection:
            keys = connection.scalars(sa.select(accounts.c.key).where(is_idle)).all()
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
