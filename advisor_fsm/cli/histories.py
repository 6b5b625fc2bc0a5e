"""The commands that read histories: `check`, `repair`, `trim`, `diagram` and `timeline`."""

import json
import os
import shutil
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from .. import diagrams
from ..errors import AdvisorError, InvalidInput, RepairError
from ..integrations.files import Document, Unreadable, documents, read
from ..rules import Problem
from ..rules.check import check
from ..rules.repair import Change, Repair, trim, try_repair
from ..wire.blocks import field
from .output import CLEAN, PROBLEMS, UNREADABLE, InputErrors, complain, say, say_json_list


def _requests_in(document: Document) -> Iterator[tuple[str, Any]]:
    """Yield each request in a document, after a name by which to report it."""
    kind, value, source = document.kind, document.value, document.source
    if kind in ("request", "messages"):
        yield source, value
    elif kind == "list of requests":
        for item in document.items():
            yield from _requests_in(item)
    elif kind == "batch entry":
        yield f"{source} ({value['custom_id']})", value.get("params")
    elif kind == "batch":
        betas = {"betas": value["betas"]} if "betas" in value else {}
        for index, entry in enumerate(value["requests"]):
            params = entry.get("params") if isinstance(entry, dict) else None
            request = params | betas if isinstance(params, dict) else None
            yield f"{source} (requests.{index})", request
    elif kind == "snapshot":
        chat = document.conversation()
        # In any other state there is no request yet, and loading has checked the history.
        yield source, chat.next_request() if chat.can_send else _NO_REQUEST
    else:
        raise Unreadable(f"expected a request, a list of messages or a snapshot; found: {kind}")


_NO_REQUEST = object()
"""Stands for the request of a snapshot that has none to send, and so has no problems."""


def check_files(args: Namespace) -> int:
    """Run `check`: print the problems of every request in the files."""
    errors, counts = InputErrors(), Counter[str]()
    options = {"strict": args.strict, "platform": args.platform, "api_version": args.api_version}

    def results() -> Iterator[tuple[str, list[Problem]]]:
        """Check and count one request at a time, so that a file of any length can be read."""
        for document in (each for path in args.files for each in documents(path, errors.report)):
            try:
                for source, request in _requests_in(document):
                    problems = [] if request is _NO_REQUEST else check(request, **options)
                    counts.update(["checked", *(problem.severity for problem in problems)])
                    yield source, problems
            except AdvisorError as error:
                errors.report(f"{document.source}: {error}")

    if args.json:
        say_json_list({"source": name, "problems": _as_json(found)} for name, found in results())
    else:
        for source, problems in results():
            for problem in problems:
                say(f"{source}: {problem.severity}: {problem}")
        if counts:
            say("{checked} checked: {error} error(s), {warning} warning(s)".format_map(counts))
    return errors.status or (PROBLEMS if counts["error"] else CLEAN)


def _as_json(found: list[Problem] | list[Change]) -> list[dict[str, str]]:
    """Turn problems or changes into JSON objects. A change has no severity."""
    names = ("rule", "severity", "path", "message")
    return [{name: getattr(each, name) for name in names if hasattr(each, name)} for each in found]


_Edit = Callable[[Any], Repair]


def repair_file(args: Namespace) -> int:
    """Run `repair`: write the file with each of its requests repaired."""

    def edit(request: Any) -> Repair:
        return try_repair(request, args.error, args.platform, args.api_version)

    no_snapshots = "A snapshot is repaired by fail(error), not by this command."
    return _rewrite(args, edit, no_snapshots if args.error or args.platform else None)


def trim_file(args: Namespace) -> int:
    """Run `trim`: write the file without the oldest messages of each request."""

    def edit(request: Any) -> Repair:
        shorter = trim(request, max_messages=args.max_messages, max_tokens=args.max_tokens)
        before, after = (field(each, "messages") or each for each in (request, shorter))
        change = Change("trim", "messages", f"Kept {len(after)} of {len(before)} messages.")
        return Repair(shorter, [change] * (before != after))

    if (args.max_messages, args.max_tokens) == (None, None):
        raise Unreadable("Give --max-messages or --max-tokens.")
    return _rewrite(args, edit, "A snapshot is trimmed by chat.trim(), not by this command.")


def _rewrite(args: Namespace, edit: _Edit, no_snapshots: str | None) -> int:
    """Apply `edit` to each request in the input file, write the result, and return the exit code.

    `no_snapshots` is the message with which to refuse a snapshot, or None to accept one. The error
    given with `--error` came from one request, so it counts as repaired if it is repaired in any.
    """
    refuse_overwrite(args.output, args.file)
    has_changed = False
    unrepaired: list[str | None] = []
    # Nothing is written until all is done, so that a failure leaves no half of a file.
    with TemporaryFile("w+", encoding="ascii") as buffer:
        for document in documents(args.file):
            try:
                value, repairs = _edited(document, edit, no_snapshots)
            except AdvisorError as error:
                complain(f"{document.source}: {error}")
                return PROBLEMS if isinstance(error, RepairError) else UNREADABLE
            unrepaired += [each.uncured for each in repairs]
            changes = [change for each in repairs for change in each.changes]
            has_changed = has_changed or bool(changes)
            if args.json:
                value = {"request": value, "changes": _as_json(changes)}
            else:
                for change in changes:
                    complain(f"{document.source}: {change}")
            try:
                buffer.write(json.dumps(value, indent=None if document.is_line else 2) + "\n")
            except RecursionError:
                raise Unreadable(f"{document.source}: the JSON is nested too deeply") from None
        if is_unrepaired := bool(unrepaired) and all(unrepaired):
            complain(f"{args.file}: {unrepaired[0]}")
        if has_changed or not is_unrepaired:
            buffer.seek(0)
            if args.output:
                with open(args.output, "w", encoding="ascii") as output:
                    shutil.copyfileobj(buffer, output)
            else:
                shutil.copyfileobj(buffer, sys.stdout)
    return PROBLEMS if is_unrepaired else CLEAN


def refuse_overwrite(output: str | None, path: str | None) -> None:
    """Raise `Unreadable` if the output is the input file, even by a link or as standard input."""
    if output and path and Path(output).exists():
        source = os.fstat(0) if path == "-" else os.stat(path)
        if os.path.samestat(os.stat(output), source):
            raise Unreadable("The output would overwrite the input. Choose another path.")


def _edited(document: Document, edit: _Edit, no_snapshots: str | None) -> tuple[Any, list[Repair]]:
    """Apply `edit` to each request in a document. Return the new value and each edit's result.

    The value keeps its shape: a batch stays a batch, with its betas at the top level. A snapshot is
    only loaded and saved again, because loading repairs it.
    """
    kind, value = document.kind, document.value
    if kind == "snapshot":
        chat = document.conversation()
        if no_snapshots:
            raise Unreadable(no_snapshots)
        return chat.to_dict(), []
    if kind == "list of requests":
        items = [_edited(item, edit, no_snapshots) for item in document.items()]
        return [item for item, _ in items], [each for _, done in items for each in done]
    done = [edit(each) for _, each in _requests_in(document)]
    if kind == "batch entry":
        return {**value, "params": done[0].request}, done
    if kind != "batch":
        return done[0].request, done
    betas = [beta for each in done for beta in each.request.pop("betas", ())]
    entries = zip(value["requests"], done, strict=True)
    batch = value | {"requests": [entry | {"params": each.request} for entry, each in entries]}
    return batch | ({"betas": list(dict.fromkeys(betas))} if "betas" in value else {}), done


def diagram(args: Namespace) -> int:
    """Run `diagram`: draw a state machine, or the path that a saved conversation took."""
    refuse_overwrite(args.output, args.snapshot)
    subject = next(read(args.snapshot)).conversation() if args.snapshot else args.machine
    return _write(args, diagrams.diagram(subject, _format(args), title=args.title))


def timeline(args: Namespace) -> int:
    """Run `timeline`: draw what happened in the conversation that a file holds."""
    refuse_overwrite(args.output, args.file)
    format: Any = _format(args) or "mermaid"
    return _write(args, diagrams.timeline(args.file, format, text=args.text, title=args.title))


def _format(args: Namespace) -> Any:
    """Return the format that `--format` or else the output's suffix names, or None."""
    by_suffix = {f".{suffix}": name for name, suffix in diagrams.SUFFIXES.items()}
    suffix = Path(args.output or "").suffix.lower()
    if suffix in (".png", ".jpg", ".jpeg", ".pdf"):
        raise InvalidInput(f"This cannot write {suffix} files. Write an .svg, and convert that.")
    return args.format or by_suffix.get(suffix)


def _write(args: Namespace, picture: str) -> int:
    """Write a picture to the output file or to standard output, and return the exit code."""
    if args.output:
        Path(args.output).write_text(picture, encoding="utf-8")
    else:
        print(picture, end="")
    return CLEAN
