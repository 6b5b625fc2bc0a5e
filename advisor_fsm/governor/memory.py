"""Where the governor's records are kept: in memory, here, or else in a `Store`."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

from attrs import Factory, define

from ..spend import LOCK, Account
from .rounds import digest

Key = bytes | int | str
Groups = tuple[bytes, ...]

ENTRY_BYTES = 4700
"""What an entry holds at most, apart from content and server ids. Measured with `tracemalloc`."""


class RecordStore(Protocol):
    """Values by key. Most belong to a conversation's account, and some are in groups."""

    def opened(self) -> AbstractContextManager[object]:
        """Open it for all else that follows. This may be nested."""

    def reading(self) -> AbstractContextManager[object]:
        """`opened`, for long work that only gets and uses values, and need not keep others out."""

    def new_id(self) -> int:
        """Return a number that no record has. A later one is higher."""

    def account(self, key: bytes | None, new: Account) -> Account:
        """Return the account under this key, which is `new` if there is none, or no key."""

    def changing(self, account: Account) -> AbstractContextManager[object]:
        """Lock an account, so that it can be changed."""

    def expect(self, keys: Iterable[Key]) -> None:
        """Read at once what is about to be asked for, if that saves time."""

    def get(self, key: Key) -> Any: ...

    def use(self, key: Key) -> Any:
        """`get`, which also puts off forgetting it."""

    def group(self, name: bytes) -> dict[Key, Any]:
        """Return the values in a group, oldest first."""

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        """Keep a value, which holds `size` bytes of memory."""

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        """Put a small value that lasts as long as the one under `owner`."""

    def forget(self, key: Key) -> None: ...


def callers_key(caller: str | None, key: Any) -> Any:
    """Make a key this caller's own. Only those made from a request could be another's too."""
    return digest("caller", caller, key) if caller and isinstance(key, bytes) else key


class CallersStore:
    """The part of a record store that one caller sees."""

    def __init__(self, store: RecordStore, caller: str) -> None:
        self._records, self._own = store, partial(callers_key, caller)
        self.opened, self.reading = store.opened, store.reading
        self.new_id, self.changing = store.new_id, store.changing

    def account(self, key: bytes | None, new: Account) -> Account:
        return self._records.account(self._own(key), new)

    def expect(self, keys: Iterable[Key]) -> None:
        self._records.expect(map(self._own, keys))

    def get(self, key: Key) -> Any:
        return self._records.get(self._own(key))

    def use(self, key: Key) -> Any:
        return self._records.use(self._own(key))

    def group(self, name: bytes) -> dict[Key, Any]:
        return self._records.group(self._own(name))

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        self._records.put(self._own(key), value, account, size, tuple(map(self._own, groups)))

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        self._records.attach(self._own(key), value, owner, tuple(map(self._own, groups)))

    def forget(self, key: Key) -> None:
        self._records.forget(self._own(key))


@define(repr=False)
class MemoryStore:
    """A `RecordStore` in memory, which forgets first what was used longest ago."""

    max_entries: int
    max_bytes: int
    size: int = 0
    _last_id: int = 0
    _entries: dict[Key, tuple[Any, Key | None, Groups]] = Factory(dict)
    """Each value, with its owner and its groups."""
    _by_age: OrderedDict[Key, tuple[int, list[Key]]] = Factory(OrderedDict)
    """For each value that has no owner, its size and the keys that were attached to it."""
    _groups: dict[bytes, dict[Key, Any]] = Factory(dict)

    def __len__(self) -> int:
        return len(self._by_age)

    def opened(self) -> AbstractContextManager[object]:
        return LOCK

    def reading(self) -> AbstractContextManager[object]:
        return nullcontext()

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def account(self, key: bytes | None, new: Account) -> Account:
        if key and not self.use(key):
            self.put(key, new, new, ENTRY_BYTES, ())
        return (self.get(key) if key else None) or new

    def changing(self, account: Account) -> AbstractContextManager[object]:
        return LOCK

    def expect(self, keys: Iterable[Key]) -> None:
        pass

    def get(self, key: Key) -> Any:
        return self._entries.get(key, (None,))[0]

    def use(self, key: Key) -> Any:
        with LOCK:
            if key in self._by_age:
                self._by_age.move_to_end(key)
        return self.get(key)

    def group(self, name: bytes) -> dict[Key, Any]:
        return self._groups.get(name, {})

    def put(self, key: Key, value: Any, account: Account | None, size: int, groups: Groups) -> None:
        self._set(key, value, None, groups)
        self._by_age[key] = size, []
        self.size += size
        while self._by_age and (len(self) > self.max_entries or self.size > self.max_bytes):
            self.forget(next(iter(self._by_age)))

    def attach(self, key: Key, value: Any, owner: Key, groups: Groups = ()) -> None:
        if owner in self._by_age:
            if self._entries.get(key, (None, None))[1] != owner:
                self._by_age[owner][1].append(key)
            self._set(key, value, owner, groups)

    def _set(self, key: Key, value: Any, owner: Key | None, groups: Groups) -> None:
        self.forget(key)
        self._entries[key] = value, owner, groups
        for name in groups:
            self._groups.setdefault(name, {})[key] = value

    def forget(self, key: Key) -> None:
        if key not in self._entries:
            return
        for name in self._entries.pop(key)[2]:
            del self._groups[name][key]
            if not self._groups[name]:
                del self._groups[name]
        size, attached = self._by_age.pop(key, (0, ()))
        self.size -= size
        for each in attached:
            if self._entries.get(each, (None, None))[1] == key:
                self.forget(each)
