"""The `advisor-fsm` command. It exits 0 if all is clean, 1 on problems, 2 on unreadable input."""

import io
import os
import sys
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence

from ..diagrams import SUBJECTS, SUFFIXES
from ..errors import AdvisorError
from ..machine import tables
from ..wire.models import PLATFORMS
from . import costs, demo, histories, output, servers


def _demo(args: Namespace) -> int:
    """Run `demo`: narrate one conversation with the simulated API."""
    demo.run_demo()
    return output.CLEAN


def _verify(args: Namespace) -> int:
    """Run `verify`: explore every abstract state, then print the counts or the broken promise."""
    from ..testing.proofs.exhaustive import verify
    from ..testing.proofs.judge import BrokenPromise

    started = time.perf_counter()
    try:
        counts = verify(progress=output.complain if sys.stderr.isatty() else str)
    except BrokenPromise as error:
        print(error)
        return output.PROBLEMS
    counts["edges"] = len(tables.CONVERSATION.edges) + len(tables.ADVISOR_EDGES)
    if args.json:
        output.say_json(counts)
        return output.CLEAN
    for name, number in counts.items():
        output.say(f"{name.replace('_', ' '):<16}{number:>9,}")
    output.say(f"Closed in {time.perf_counter() - started:.0f} s, with no promise broken.")
    return output.CLEAN


def _parser() -> ArgumentParser:
    """Build the argument parser. Each command sets `run` to the function that carries it out."""
    parser = ArgumentParser(prog="advisor-fsm", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Namespace], int], text: str) -> ArgumentParser:
        """Add a command, with the arguments that it shares with other commands."""
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        if name not in ("demo", "diagram", "timeline", "proxy", "simulate"):
            sub.add_argument("--json", action="store_true", help="print JSON, for tools")
        if name in ("check", "repair"):
            sub.add_argument("--platform", choices=PLATFORMS, help="where the request will go")
            sub.add_argument("--api-version", metavar="V", help="its header anthropic-version")
        if name in ("check", "usage"):
            sub.add_argument("files", nargs="+", metavar="FILE", help="JSON (Lines); - is stdin")
        if name in ("repair", "trim", "timeline"):
            sub.add_argument("file", metavar="FILE", help="JSON or JSON Lines; - is stdin")
        if name in ("repair", "trim", "diagram", "timeline"):
            sub.add_argument("-o", "--output", help="a file to write, instead of standard output")
        if name in ("diagram", "timeline"):
            sub.add_argument("--title")
        return sub

    command("demo", _demo, "run a conversation on a simulated API")
    check = command("check", histories.check_files, "find what the API would refuse in requests")
    check.add_argument("--strict", action="store_true", help="treat disputed rules as errors")
    repair = command("repair", histories.repair_file, "repair requests, losing no text or result")
    repair.add_argument("--error", help="the API's error message, for faults that do not show")
    trim = command("trim", histories.trim_file, "leave out the oldest messages of requests")
    trim.add_argument("--max-messages", type=int, metavar="N")
    trim.add_argument("--max-tokens", type=int, metavar="N", help="by a rough, high estimate")
    command("usage", costs.usage, "add up the true cost of responses, streams and transcripts")
    models = command("models", costs.models, "list the models, or an executor's accepted advisors")
    models.add_argument("executor", nargs="?", metavar="EXECUTOR")
    servers.add_proxy_arguments(command("proxy", servers.proxy, "serve the API with the advisor"))
    servers.add_simulate_arguments(command("simulate", servers.simulate, "serve a simulated API"))
    command("verify", _verify, "explore every abstract state, and judge every request")
    by_suffix = "default: by the output's suffix, else mermaid"
    diagram = command("diagram", histories.diagram, "draw a state machine")
    diagram.add_argument("machine", nargs="?", choices=SUBJECTS, default="conversation")
    diagram.add_argument("--format", choices=SUFFIXES, help=by_suffix)
    diagram.add_argument("--snapshot", metavar="FILE", help="number this conversation's path")
    timeline = command("timeline", histories.timeline, "draw one conversation")
    timeline.add_argument("--format", choices=("mermaid", "svg"), help=by_suffix)
    timeline.add_argument("--text", action="store_true", help="show the start of each message")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code.

    The library's errors and the operating system's are printed as one line, with no traceback.
    """
    args = _parser().parse_args(argv)
    if getattr(args, "output", None) == "-":
        args.output = None
    sys.stderr = sys.stderr or io.StringIO()
    if sys.stdout is None:
        sys.stdout = io.StringIO()
        if not getattr(args, "output", None) and args.run is not servers.proxy:
            output.complain("Standard output is closed, so there is nowhere to write.")
            return output.UNREADABLE
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="ignore"):
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return output.PROBLEMS
    except (AdvisorError, OSError) as error:
        output.complain(error)
        return output.UNREADABLE
    return status
