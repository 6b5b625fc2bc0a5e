"""A request's claim on accounts in a store.

A reservation counts from the moment that it is written, and only its own worker takes it back, by
settling. So nothing need find out whether a worker has died. The claim's rows make settling safe to
repeat, for when a connection breaks before the commit is confirmed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

import anyio
from anyio import to_thread
from sqlalchemy import bindparam

from ...spend.account import Account, Claim
from ...spend.ledger import Ledger
from .database import Database
from .tables import claims
from .transaction import Transaction

_OPEN = claims.insert().inline()
_CLOSE = claims.delete().where(claims.c.id == bindparam("claim")).returning(claims.c.account)


class StoredClaim(Claim):
    """Any of its accounts may be in memory instead."""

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
        """A cancellation waits for the work too, so that its caller can undo it."""
        errors: list[Exception] = []

        async def shielded() -> None:
            with anyio.CancelScope(shield=True):
                try:
                    # A slow store must not use up the threads that the host's own code shares.
                    await to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
                except Exception as error:
                    errors.append(error)

        # A shield alone would not stop asyncio's own cancellation, but a group waits for its tasks.
        async with anyio.create_task_group() as group:
            group.start_soon(shielded)
        if errors:
            raise errors[0]
