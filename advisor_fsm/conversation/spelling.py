"""Catching a misspelt parameter, which would otherwise pass through to the API."""

from collections.abc import Iterable
from difflib import get_close_matches

from attrs import fields_dict

from ..errors import ConfigError
from ..spend.budget import Budget
from ..wire.advisor import Advisor
from ..wire.blocks import SAMPLING
from .settings import ROUTING
from .shapes import CreateParams

_KNOWN = {
    *CreateParams.__annotations__,
    *(*ROUTING, *SAMPLING, "stream", "thread", "resumption", "server_timeout_minutes"),
}
_MEANT = {
    **{name: f"advisor=Advisor(..., {name}=...)" for name in fields_dict(Advisor)},
    **{name: f"budget=Budget({name}=...)" for name in fields_dict(Budget)},
    **{name: name for name in (*_KNOWN, "advisor", "budget", "platform", "listener")},
    **{
        name: f"run(..., {name}=...)" for name in ("max_steps", "max_pauses", "on_event", "approve")
    },
    "advisor_model": "advisor=Advisor(model)",
    "system_prompt": "system",
    "max_output_tokens": "max_tokens",
    "stop": "stop_sequences",
    "output_format": "run(..., output_format=...) or output_config={'format': ...}",
}


def refuse_near_misses(names: Iterable[str]) -> None:
    """A name that is like no other may be the API's newest, so it passes."""
    for name in set(names) - _KNOWN:
        for meant in get_close_matches(name.lower(), _MEANT, n=1, cutoff=0.76):
            raise ConfigError(
                f"There is no parameter {name!r} here. Did you mean {_MEANT[meant]}? "
                "A parameter that the API has gained since can go in extra_body."
            )
