"""Writing to a terminal. Text from a file is never passed on as control characters."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from ..errors import AdvisorError
from ..rules.catalog import printable

CLEAN, PROBLEMS, UNREADABLE = 0, 1, 2


def say(line: object) -> None:
    print(printable(str(line)))


def complain(line: object) -> None:
    print(printable(str(line)), file=sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def say_table(rows: list[list[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *rest in cells:
        print(name.ljust(first), *map(str.rjust, rest, widths), sep="  ")


class Trouble:
    """Reports unreadable input, so that the rest can still be read."""

    status = CLEAN

    def report(self, error: object) -> None:
        complain(error)
        self.status = UNREADABLE

    @contextmanager
    def about(self, source: str) -> Iterator[None]:
        try:
            yield
        except AdvisorError as error:
            self.report(f"{source}: {error}")


class JsonList:
    """A JSON array that is printed as it grows."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._separator = enabled, "["

    def add(self, item: Any) -> None:
        if self._enabled:
            print(f"{self._separator}\n{json.dumps(item)}", end="")
            self._separator = ","

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._enabled:
            print("[]" if self._separator == "[" else "\n]")
