"""The commands `diagram` and `timeline`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from .. import diagrams
from ..errors import InvalidInput
from ..integrations.files import read
from .histories import refuse_overwrite
from .output import CLEAN

_BY_SUFFIX = "default: by the output's suffix, else mermaid"


def add_diagram_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("machine", nargs="?", choices=diagrams.SUBJECTS, default="conversation")
    parser.add_argument("--format", choices=diagrams.SUFFIXES, help=_BY_SUFFIX)
    parser.add_argument("--snapshot", metavar="FILE", help="number this conversation's path")
    parser.add_argument("--title")


def add_timeline_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=("mermaid", "svg"), help=_BY_SUFFIX)
    parser.add_argument("--text", action="store_true", help="show the start of each message")
    parser.add_argument("--title")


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
