"""What the adapters share: one call of a framework's model, made through a governed client."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from anthropic import APIRequest

from ..errors import ConfigError
from ..governor import Governor
from ..governor.attempt import Attempt
from ..governor.state import State, new_id
from ..spend.ledger import Ledger
from ..wire.blocks import Block
from . import clients
from .middleware import AdvisorMiddleware, without_default

STATE = "advisor_state"
"""The key under which a framework keeps a conversation's state."""


def first_state(*seeds: object) -> dict[str, Any]:
    """Until a reply is kept, a conversation is known by what the framework can tell of it."""
    return State(new_id(*seeds), Ledger()).to_dict()


class ModelCall(AdvisorMiddleware):
    """The SDK may make several attempts of one call."""

    def __init__(self, governor: Governor, state: Mapping[str, Any] | None) -> None:
        # The base class would make a governor, and this shares the adapter's.
        self._governor, self._state, self._scopes = governor, state, ()
        self.attempts: list[Attempt] = []

    def client(self, client: Any) -> Any:
        """A copy of the framework's client, whose requests belong to this call."""
        chain, self._scopes = without_default(client)
        if any(isinstance(each, AdvisorMiddleware) for each in chain):
            raise ConfigError("The adapter replaces AdvisorMiddleware. Leave that off the client.")
        return client.with_options(middleware=[*chain, self])

    def advisor_for(self, client: Any, model: str) -> Block | None:
        """The tool that the governor will add, which a framework must expect in responses."""
        policy = self._governor._policy_for({"platform": clients.platform_of(client)})
        return (
            policy.advisor.to_tool()
            if policy.advisor and policy.adds_to({"model": model})
            else None
        )

    @property
    def state(self) -> Mapping[str, Any] | None:
        return self.attempts[-1].state if self.attempts else self._state

    @property
    def cost(self) -> Decimal | None:
        """With an estimate for any attempt that was stopped or lost. None until all are over."""
        costs = [each._spent.estimated_cost if each._spent else None for each in self.attempts]
        return None if None in costs or not costs else sum(filter(None, costs), Decimal(0))

    def _governed(self, request: APIRequest, attempt: Attempt, call_next: Any) -> APIRequest:
        self.attempts.append(attempt)
        return super()._governed(request, attempt, call_next)
