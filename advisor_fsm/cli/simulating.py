"""The command `simulate`."""

import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress

from ..integrations.files import Unreadable, read
from ..testing import FakeAPI, FakeAPIError, Reply
from ..testing.server_view import Json, asks_the_advisor
from ..wire.blocks import starts_turn
from .output import CLEAN, complain


def add_simulate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=int, default=8788, help="default: %(default)s; 0 is any free one")
    add("--script", metavar="FILE", help='a JSON list of replies, such as [["consult", "say"]]')
    add("--seed", type=int, metavar="N", help="draw the replies after the script at random")
    add("--wait", type=float, default=0, metavar="S", help="the seconds that a consultation takes")
    add("--ping-every", type=float, default=30, metavar="S", help="default: %(default)s")


class _ReportingAPI(FakeAPI):
    """A simulated API that prints each refusal. It keeps no records, since it may run for days."""

    def respond(self, request: Json, reply: Reply | None = None) -> tuple[Reply, Json]:
        try:
            return super().respond(request, reply)
        except FakeAPIError as error:
            complain(f"{error.status_code} {error.message}" + f" [{error.rule}]" * bool(error.rule))
            raise
        finally:
            for record in (self.requests, self.responses, self.refusals):
                record.clear()


def simulate(args: Namespace) -> int:
    """Run `simulate`: print the URL of a simulated API, and serve it until it is interrupted."""
    if not 0 <= args.port < 2**16:
        raise Unreadable("--port must be from 0 to 65535.")
    api = _ReportingAPI(_consults_once, seed=args.seed, wait=args.wait, ping_every=args.ping_every)
    if args.script or args.seed is not None:
        api.play(list(_read_script(args.script)) if args.script else [])
    with api.serve(args.port) as url, suppress(KeyboardInterrupt):
        print(url, flush=True)
        threading.Event().wait()
    return CLEAN


def _consults_once(request: Json) -> Reply:
    """Choose the default reply: consult the advisor after a user's prompt, else only answer."""
    messages = [each for each in request["messages"] if each["role"] != "system"]
    is_prompt = any(map(starts_turn, messages[-1:])) and not asks_the_advisor(request)
    return Reply("consult", "say") if is_prompt else Reply("say")


def _read_script(path: str) -> Iterator[Reply]:
    """Yield the replies in a script file.

    Each is written as a list of parts, or as an object with `parts` and the options of `Reply`.
    """
    for document in read(path):
        is_one = document.is_line or not isinstance(document.value, list)
        for each in [document] if is_one else document.items():
            options = each.value if isinstance(each.value, dict) else {"parts": each.value}
            try:
                yield Reply(*options.pop("parts", ()), **options)
            except (TypeError, AttributeError, ValueError) as error:
                raise Unreadable(f"{each.source}: this is not a reply: {error}") from None
