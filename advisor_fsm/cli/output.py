"""Writing to a terminal. Text from a file is never passed on as control characters."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from ..rules import printable

CLEAN, PROBLEMS, UNREADABLE = 0, 1, 2


def say(line: object) -> None:
    """Print a line to standard output, with control characters escaped."""
    print(printable(str(line)))


def complain(line: object) -> None:
    """Print a line to standard error, with control characters escaped."""
    print(printable(str(line)), file=sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def say_json_list(items: Iterable[Any]) -> None:
    """Print a JSON array item by item, as the items come. It is closed even after an error."""
    separator = "["
    try:
        for item in items:
            print(f"{separator}\n{json.dumps(item)}", end="")
            separator = ","
    finally:
        print("[]" if separator == "[" else "\n]")


def say_table(rows: list[list[str]]) -> None:
    """Print rows in columns, the first aligned to the left and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *rest in cells:
        print(name.ljust(first), *map(str.rjust, rest, widths), sep="  ")


class InputErrors:
    """Prints errors about unreadable input and keeps the exit code, so a command can read on."""

    status = CLEAN

    def report(self, error: object) -> None:
        complain(error)
        self.status = UNREADABLE
