"""A store's URL, and the connections to SQLite and to PostgreSQL. No wait is without a limit."""

import os
import sqlite3
import threading
from collections.abc import Generator
from contextlib import suppress
from math import ceil
from time import monotonic
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Engine, QueuePool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from ...errors import ConfigError

IN_MEMORY = ":memory:"
_POSTGRESQL = "postgresql+psycopg"
_DRIVERS = {"sqlite": "sqlite", "postgresql": _POSTGRESQL, "postgres": _POSTGRESQL}
_BAD_URL = (
    "A store's URL is like sqlite:///budgets.db or postgresql://user:password@host/database, "
    "with any other @ written as %40."
)
_ON_FILES = WeakSet[Engine]()


def _close_files() -> None:
    """A child that inherits an open SQLite file takes its parent's locks for its own."""
    for engine in list(_ON_FILES):
        engine.dispose()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_files)


def read_url(text: Any) -> URL:
    """No error quotes it, since a password in a malformed URL could be anywhere."""
    url = None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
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


class _FairPool(QueuePool):
    """A thread that has just used the connection waits behind those that are asking for it."""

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
    # It has one writer at a time, so threads do better to queue for one connection.
    engine = create_engine(
        url,
        paramstyle="named",
        poolclass=_FairPool,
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

    if url.database != IN_MEMORY:
        _ON_FILES.add(engine)
    return engine


def postgresql_engine(url: URL, timeout: float) -> Engine:
    import psycopg

    class Impatient(psycopg.Connection[Any]):
        """libpq waits for ever on a server that has stalled, and the server's limits stall too."""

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
        engine = create_engine(
            url.set(query={"connect_timeout": str(ceil(timeout)), **url.query}),
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_timeout=timeout,
            hide_parameters=True,
        )
    if not engine:
        raise ConfigError(_BAD_URL)

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, args: Any, options: Any) -> Any:
        connection, milliseconds = Impatient.connect(*args, **options), ceil(timeout * 1000)
        connection.execute(f"SET lock_timeout = {milliseconds}")
        # A worker that freezes inside a transaction must not keep its locks.
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")
        connection.commit()
        return connection

    return engine
