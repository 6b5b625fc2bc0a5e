"""The commands `check` and `repair`."""

import json
import os
import shutil
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from ..errors import AdvisorError, RepairError
from ..rules.catalog import Problem
from ..rules.check import check
from ..rules.repair import repair
from .files import Document, Unreadable, documents
from .output import CLEAN, PROBLEMS, UNREADABLE, JsonList, Trouble, complain, say


def _requests(document: Document) -> Iterator[tuple[str, Any]]:
    """The requests in a value, each with a name."""
    kind, value, source = document.kind, document.value, document.source
    if kind in ("request", "messages"):
        yield source, value
    elif kind == "list of requests":
        for item in document.items():
            yield from _requests(item)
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


def check_files(args: Namespace) -> int:
    trouble, counts = Trouble(), Counter[str]()
    with JsonList(enabled=args.json) as listing:
        for document in (each for path in args.files for each in documents(path, trouble.report)):
            with trouble.about(document.source):
                for source, request in _requests(document):
                    problems: list[Problem] = []
                    if request is not _NO_REQUEST:
                        problems = check(request, args.strict, platform=args.platform)
                    counts.update(["checked", *(problem.severity for problem in problems)])
                    listing.add({"source": source, "problems": list(map(_fields, problems))})
                    for problem in () if args.json else problems:
                        say(f"{source}: {problem.severity}: {problem}")
    if counts and not args.json:
        say("{checked} checked: {error} error(s), {warning} warning(s)".format_map(counts))
    return trouble.status or (PROBLEMS if counts["error"] else CLEAN)


def _fields(record: Any) -> dict[str, str]:
    names = ("rule", "severity", "path", "message")
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def repair_file(args: Namespace) -> int:
    refuse_overwrite(args.output, args.file)
    # Nothing is written until all is mended, so that a failure leaves no half of a file.
    with TemporaryFile("w+", encoding="ascii") as spool:
        for document in documents(args.file):
            try:
                value, changes = _repaired(document, args)
            except AdvisorError as error:
                complain(f"{document.source}: {error}")
                return PROBLEMS if isinstance(error, RepairError) else UNREADABLE
            if args.json:
                value = {"request": value, "changes": [_fields(change) for change in changes]}
            for change in () if args.json else changes:
                complain(f"{document.source}: {change}")
            try:
                spool.write(json.dumps(value, indent=None if document.is_line else 2) + "\n")
            except RecursionError:
                raise Unreadable(f"{document.source}: the JSON is nested too deeply") from None
        spool.seek(0)
        if not args.output:
            shutil.copyfileobj(spool, sys.stdout)
            return CLEAN
        with open(args.output, "w", encoding="ascii") as output:
            shutil.copyfileobj(spool, output)
    return CLEAN


def refuse_overwrite(output: str | None, path: str | None) -> None:
    if output and path and Path(output).exists():
        source = os.fstat(0) if path == "-" else os.stat(path)
        if os.path.samestat(os.stat(output), source):
            raise Unreadable("The output would overwrite the input. Choose another path.")


def _repaired(document: Document, args: Namespace) -> tuple[Any, list[Any]]:
    kind, value = document.kind, document.value
    if kind == "snapshot":
        chat = document.conversation()
        if args.error or args.platform:
            raise Unreadable("A snapshot is cured by fail(error), not by this command.")
        return chat.to_dict(), []
    if kind == "list of requests":
        items = [_repaired(item, args) for item in document.items()]
        return [item for item, _ in items], [change for _, own in items for change in own]
    done = [repair(each, args.error, platform=args.platform) for _, each in _requests(document)]
    changes = [change for each in done for change in each.changes]
    if kind == "batch entry":
        return {**value, "params": done[0].request}, changes
    if kind != "batch":
        return done[0].request, changes
    betas = [beta for each in done for beta in each.request.pop("betas", ())]
    entries = zip(value["requests"], done, strict=True)
    batch = value | {"requests": [entry | {"params": each.request} for entry, each in entries]}
    return batch | ({"betas": list(dict.fromkeys(betas))} if "betas" in value else {}), changes
