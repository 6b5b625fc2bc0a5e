"""The store's schema. docs/scopes.md says what each table holds."""

from collections.abc import Callable

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    func,
    select,
)

_metadata = MetaData()
versions = Table("advisor_fsm_version", _metadata, Column("version", Integer, nullable=False))
accounts = Table(
    "advisor_fsm_accounts",
    _metadata,
    Column("key", Text, primary_key=True),
    Column("ledger", Text, nullable=False),
    Column("reserved", Text, nullable=False),
    Column("used", Double, nullable=False),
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
    Column("added", BigInteger, nullable=False),
    Index("ix_advisor_fsm_groups_name", "name", "added"),
)

MIGRATIONS: list[Callable[[Connection], object]] = []
"""The first turns version 1 into version 2, and so on."""
_ONE_AT_A_TIME = 0xAD715012


def prepare(connection: Connection) -> int | None:
    """Create or migrate the tables. Returns their version if that is too new to use."""
    if connection.dialect.name == "postgresql":
        # Workers start together. On SQLite, any transaction keeps the others out.
        connection.execute(select(func.pg_advisory_xact_lock(_ONE_AT_A_TIME)))
    newest = len(MIGRATIONS) + 1
    versions.create(connection, checkfirst=True)
    version: int | None = connection.scalar(select(versions))
    if version is None:
        _metadata.create_all(connection)
        connection.execute(versions.insert().values(version=newest))
    elif version < newest:
        for migrate in MIGRATIONS[version - 1 :]:
            migrate(connection)
        connection.execute(versions.update().values(version=newest))
    return version if version and version > newest else None
