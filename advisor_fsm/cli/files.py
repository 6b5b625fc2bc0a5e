"""Reading JSON and JSON Lines files, and telling what each value in them is."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from attrs import frozen

from ..blocks import field
from ..errors import AdvisorError

MAX_VALUE_CHARS = 128 * 1024 * 1024
"""Four times the API's limit on a request. A JSON Lines file may be of any length."""


class Unreadable(AdvisorError):
    """A file is not what the command takes."""


@frozen
class Document:
    source: str
    value: Any
    is_line: bool = False

    @property
    def kind(self) -> str:
        value = self.value
        if isinstance(value, list):
            return "messages"
        keys = value.keys() if isinstance(value, dict) else ()
        if "format" in keys and "transcript" in keys:
            return "snapshot"
        if "custom_id" in keys:
            return "batch result" if "result" in keys else "batch entry"
        if isinstance(field(value, "requests"), list):
            return "batch"
        if field(value, "type") == "error":
            return "error"
        if "usage" in keys or "stop_reason" in keys:
            return "response"
        if "role" in keys:
            return "message"
        return "request" if "messages" in keys or "model" in keys else "other value"


def read(path: str) -> Iterator[Document | Unreadable]:
    """Each value in a file. A bad line is reported in its place, and the rest are still read."""
    name = "<stdin>" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as binary:
            buffered = (
                binary if isinstance(binary, io.BufferedReader) else io.BufferedReader(binary)
            )  # type: ignore[type-var]
            encoding = json.detect_encoding(buffered.peek(4)[:4])
            size = 0 if path == "-" else os.path.getsize(path)
            yield from _values(name, io.TextIOWrapper(buffered, encoding), size)
    except (OSError, UnicodeError) as error:
        yield Unreadable(f"{name}: {getattr(error, 'strerror', None) or error}")
    except Unreadable as error:
        yield error


def _values(name: str, text: io.TextIOWrapper, size: int) -> Iterator[Document | Unreadable]:
    lines = _lines(name, text, size)
    number, line = next(lines, (0, ""))
    if not line:
        raise Unreadable(f"{name}: the file is empty")
    first = _parse(name, line, number)
    if isinstance(first, Unreadable):
        # The first line is not a value, so the file can only be one value over many lines.
        yield _parse(name, line + text.read(max(0, MAX_VALUE_CHARS + 1 - len(line))), number)
        return
    second = next(lines, None)
    if second is None:
        yield first
        return
    yield Document(f"{name}:{number}", first.value, is_line=True)
    for rest in ([second], lines):
        for number, line in rest:
            found = _parse(name, line, number)
            ok = isinstance(found, Document)
            yield Document(f"{name}:{number}", found.value, True) if ok else found  # type: ignore[union-attr]


def _lines(name: str, text: io.TextIOWrapper, size: int) -> Iterator[tuple[int, str]]:
    show_progress = sys.stderr.isatty()
    number = 0
    while line := text.readline(MAX_VALUE_CHARS + 1):
        number += 1
        if len(line) > MAX_VALUE_CHARS:
            raise Unreadable(_too_large(f"{name}:{number}"))
        if show_progress and number % 200 == 0:
            share = f" ({text.buffer.tell() / size:.0%})" if size else ""
            print(f"{number:,} lines{share}", end="\r", file=sys.stderr, flush=True)
        if not line.isspace():
            yield number, line
    if show_progress and number >= 200:
        print(" " * 30, end="\r", file=sys.stderr, flush=True)


def _too_large(source: str) -> str:
    return f"{source}: one JSON value is over the limit of {MAX_VALUE_CHARS >> 20} MB"


def _parse(name: str, text: str, first_line: int) -> Document | Unreadable:
    if len(text) > MAX_VALUE_CHARS:
        return Unreadable(_too_large(name))
    try:
        return Document(name, json.loads(text.rstrip()))
    except json.JSONDecodeError as error:
        place = f"{name}:{first_line + error.lineno - 1}:{error.colno}"
        return Unreadable(f"{place}: not JSON: {error.msg}")
    except RecursionError:
        return Unreadable(f"{name}:{first_line}: the JSON is nested too deeply")
    except MemoryError:
        return Unreadable(f"{name}:{first_line}: the JSON does not fit in memory")
    except ValueError as error:
        return Unreadable(f"{name}:{first_line}: not usable JSON: {error}")


def documents(path: str) -> Iterator[Document | Unreadable]:
    """`read`, with a file of one message a line gathered into one list of messages."""
    messages = []
    for found in read(path):
        if isinstance(found, Document) and found.kind == "message":
            messages.append(found.value)
        else:
            yield found
    if messages:
        yield Document("<stdin>" if path == "-" else path, messages)
