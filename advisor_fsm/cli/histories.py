"""The commands `check`, `repair` and `trim`."""

import json
import os
import shutil
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from ..errors import AdvisorError, RepairError
from ..integrations.files import Document, Unreadable, documents
from ..rules.catalog import Problem
from ..rules.check import check
from ..rules.repair import Change, Repair, try_repair
from ..rules.trim import trim
from ..wire.blocks import field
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
                        problems = check(
                            request,
                            args.strict,
                            platform=args.platform,
                            api_version=args.api_version,
                        )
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


Edit = Callable[[Any], Repair]


def repair_file(args: Namespace) -> int:
    uncured: list[str | None] = []

    def edit(request: Any) -> Repair:
        mended = try_repair(request, args.error, args.platform, args.api_version)
        uncured.append(mended.uncured)
        return mended

    refusal = "A snapshot is cured by fail(error), not by this command."
    return _rewrite(args, edit, refusal if args.error or args.platform else None, uncured)


def trim_file(args: Namespace) -> int:
    def edit(request: Any) -> Repair:
        shorter = trim(request, max_messages=args.max_messages, max_tokens=args.max_tokens)
        before, after = (field(each, "messages") or each for each in (request, shorter))
        change = Change("trim", "messages", f"Kept {len(after)} of {len(before)} messages.")
        return Repair(shorter, [change] * (before != after))

    if (args.max_messages, args.max_tokens) == (None, None):
        raise Unreadable("Give --max-messages or --max-tokens.")
    return _rewrite(args, edit, "A snapshot is trimmed by chat.trim(), not by this command.", [])


def _rewrite(
    args: Namespace, edit: Edit, no_snapshots: str | None, uncured: list[str | None]
) -> int:
    """`edit` fills `uncured`. An error belongs to one request, so one cure in a file is enough."""
    refuse_overwrite(args.output, args.file)
    # Nothing is written until all is done, so that a failure leaves no half of a file.
    with TemporaryFile("w+", encoding="ascii") as spool:
        has_changed = False
        for document in documents(args.file):
            try:
                value, changes = _edited(document, edit, no_snapshots)
            except AdvisorError as error:
                complain(f"{document.source}: {error}")
                return PROBLEMS if isinstance(error, RepairError) else UNREADABLE
            has_changed = has_changed or bool(changes)
            if args.json:
                value = {"request": value, "changes": [_fields(change) for change in changes]}
            for change in () if args.json else changes:
                complain(f"{document.source}: {change}")
            try:
                spool.write(json.dumps(value, indent=None if document.is_line else 2) + "\n")
            except RecursionError:
                raise Unreadable(f"{document.source}: the JSON is nested too deeply") from None
        if is_uncured := bool(uncured) and all(uncured):
            complain(f"{args.file}: {uncured[0]}")
        if has_changed or not is_uncured:
            spool.seek(0)
            with (
                open(args.output, "w", encoding="ascii")
                if args.output
                else nullcontext(sys.stdout) as output
            ):
                shutil.copyfileobj(spool, output)
    return PROBLEMS if is_uncured else CLEAN


def refuse_overwrite(output: str | None, path: str | None) -> None:
    if output and path and Path(output).exists():
        source = os.fstat(0) if path == "-" else os.stat(path)
        if os.path.samestat(os.stat(output), source):
            raise Unreadable("The output would overwrite the input. Choose another path.")


def _edited(document: Document, edit: Edit, no_snapshots: str | None) -> tuple[Any, list[Any]]:
    kind, value = document.kind, document.value
    if kind == "snapshot":
        chat = document.conversation()
        if no_snapshots:
            raise Unreadable(no_snapshots)
        return chat.to_dict(), []
    if kind == "list of requests":
        items = [_edited(item, edit, no_snapshots) for item in document.items()]
        return [item for item, _ in items], [change for _, own in items for change in own]
    done = [edit(each) for _, each in _requests(document)]
    changes = [change for each in done for change in each.changes]
    if kind == "batch entry":
        return {**value, "params": done[0].request}, changes
    if kind != "batch":
        return done[0].request, changes
    betas = [beta for each in done for beta in each.request.pop("betas", ())]
    entries = zip(value["requests"], done, strict=True)
    batch = value | {"requests": [entry | {"params": each.request} for entry, each in entries]}
    return batch | ({"betas": list(dict.fromkeys(betas))} if "betas" in value else {}), changes
