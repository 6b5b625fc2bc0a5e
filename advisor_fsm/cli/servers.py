"""The commands `proxy` and `simulate`."""

import json
import logging
import os
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import ConfigError
from ..integrations.files import Unreadable, read
from ..integrations.store import Store
from ..spend import Budget
from ..testing import FakeAPI, FakeAPIError, Reply
from ..testing.simulator.view import Json, asks_the_advisor
from ..wire import Advisor, blocks, models
from .output import CLEAN, complain

_STORE, _SETTINGS = "ADVISOR_FSM_STORE", "ADVISOR_FSM_PROXY_SETTINGS"


def add_proxy_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--upstream", required=True, metavar="URL", help="the API's base URL")
    add("--advisor", metavar="MODEL", help="default: govern only the advisor that a request has")
    add("--max-uses", type=int, metavar="N", help="the most consultations in one turn")
    add("--advisor-max-tokens", type=int, metavar="N", help="the most that one may write")
    add("--max-calls", type=int, metavar="N", help="the most consultations in a conversation")
    add("--max-cost", metavar="USD", help="the advisor's dollars in a conversation")
    add("--max-total-cost", metavar="USD", help="all dollars in a conversation")
    add("--store", metavar="URL", help=f"SQLite or PostgreSQL; default: ${_STORE}, else memory")
    add("--platform", choices=models.PLATFORMS, help="what the upstream is")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8787, help="default: %(default)s")
    add("--workers", type=int, default=1, metavar="N", help="more than one needs a store")


def proxy(args: Namespace) -> int:
    """Run `proxy`: check the settings, then serve the proxy until it is stopped."""
    args.store = args.store or os.environ.get(_STORE)
    is_shared = args.store and not Store(args.store)._database.is_in_memory
    if args.workers < 1 or (args.workers > 1 and not is_shared):
        raise ConfigError("--workers must be 1, or else more with a --store for them to share.")
    if not 0 <= args.port < 2**16:
        raise ConfigError("--port must be from 0 to 65535.")
    # Each worker is a new process, which makes the app from its environment.
    os.environ[_SETTINGS] = json.dumps(blocks.without(vars(args), "run"))
    try:
        import uvicorn

        app()  # Wrong settings are reported once, here.
    except ModuleNotFoundError as error:
        raise ConfigError(f"The proxy needs {error.name}. Install the extra `proxy`.") from None
    # The access log has each URL's query, where some gateways take a key.
    options = {"host": args.host, "port": args.port, "workers": args.workers, "access_log": False}
    uvicorn.run(f"{__name__}:app", factory=True, **options)
    return CLEAN


def app() -> Any:
    """Build the proxy's app from the settings that `proxy` left in the environment.

    Uvicorn calls this by name in each worker process.
    """
    from ..integrations.proxy import proxy_app

    args = Namespace(**json.loads(os.environ[_SETTINGS]))
    if not args.advisor and (args.max_uses, args.advisor_max_tokens) != (None, None):
        raise ConfigError("--max-uses and --advisor-max-tokens need an --advisor.")
    advisor = args.advisor and Advisor(args.advisor, args.max_uses, args.advisor_max_tokens)
    budget = Budget(args.max_calls, args.max_cost, max_total_cost=args.max_total_cost)
    if advisor and (args.max_calls or 0) > 1 and not (args.max_uses or budget.limits_cost):
        raise ConfigError("--max-calls needs a --max-uses, such as 1, on the newest models.")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    store = Store(args.store) if args.store else None
    return proxy_app(args.upstream, advisor or None, budget, store=store, platform=args.platform)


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
    is_prompt = any(map(blocks.starts_turn, messages[-1:])) and not asks_the_advisor(request)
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
