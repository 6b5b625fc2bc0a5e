"""The advisor as a capability of pydantic-ai. It needs the extra `pydantic-ai`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Self
from uuid import uuid4

from attrs import Factory, define
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CompactionRequest
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from ..errors import ConfigError
from ..governor import Governor
from ..sdk.middleware import STATE, HasGovernor, ModelCall, first_state

StateData = Mapping[str, Any] | None
Messages = list[ModelMessage]
Settings = ModelSettings | None
Parameters = ModelRequestParameters


@define
class _Run:
    """What the model calls of one agent run share."""

    state: StateData = None
    unreported: list[ModelCall] = Factory(list)
    """The calls since the last response. One that failed has no response to carry its cost."""


class AdvisorCapability(HasGovernor, AbstractCapability[Any]):
    """Gives an agent the advisor, repairs, a budget for each conversation, and its true cost.

    A conversation's state is in the `metadata` of its responses. Models of other providers are
    left as they are.

    Args:
        advisor, budget, **options: As for `Governor`.
    """

    id = "advisor_fsm"  # So that a run's own replaces the agent's.
    __eq__, __hash__ = object.__eq__, object.__hash__
    _run: _Run | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        """Copy this for one run, taking the state before a history processor can cut it off."""
        own = copy(self)
        own._run = _Run(_state_in(ctx.messages) or first_state(ctx.conversation_id or uuid4()))
        return own

    @classmethod
    def combine(cls, capabilities: Sequence[AbstractCapability[Any]]) -> AbstractCapability[Any]:
        raise ConfigError("An agent takes one AdvisorCapability.")

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def compact_history(self, ctx: RunContext[Any], request: CompactionRequest) -> None:
        """Put a governed model into the request to compact.

        Whoever compacts gets the model without its wrappers, and no hook can replace that.
        """
        asked = request.conversation_request
        governed = replace(asked, model=self.get_wrapper_model(asked.model))
        object.__setattr__(request, "conversation_request", governed)

    def get_wrapper_model(self, model: Model) -> Model:
        """Wrap each Anthropic model so that it is governed, inside fallbacks and wrappers too."""
        if isinstance(model, AnthropicModel):
            return _Governed(model, self._governor, self._run or _Run())
        if isinstance(model, FallbackModel):
            (model := copy(model)).models = list(map(self.get_wrapper_model, model.models))
        elif isinstance(model, WrapperModel):
            (model := copy(model)).wrapped = self.get_wrapper_model(model.wrapped)
        return model


def _state_in(messages: Sequence[ModelMessage]) -> StateData:
    """Find the state in the newest response that has one."""
    responses = (each for each in reversed(messages) if isinstance(each, ModelResponse))
    return next(filter(None, ((each.metadata or {}).get(STATE) for each in responses)), None)


class _Governed(WrapperModel):
    """An Anthropic model whose requests go through the governor."""

    def __init__(self, wrapped: Model, governor: Governor, run: _Run) -> None:
        super().__init__(wrapped)
        self._governor, self._run = governor, run

    def _call(
        self, messages: Sequence[ModelMessage], parameters: Parameters
    ) -> tuple[ModelCall, Model, Parameters]:
        """Start a call, with a governed copy of the model and parameters that have the advisor."""
        call = ModelCall(self._governor, self._run.state or _state_in(messages))
        model: Any = copy(self.wrapped)
        model._provider = copy(model._provider)
        model._provider._client = call.client(model.client)
        is_supported = AdvisorTool in model.profile.get("supported_native_tools", ())
        if is_supported and (tool := call.advisor_for(model.client, model.model_name)):
            # Unless it is declared, pydantic-ai drops its blocks. The governor fills in the rest.
            others = [each for each in parameters.native_tools if each.kind != AdvisorTool.kind]
            advisor = AdvisorTool(model=tool["model"])
            parameters = replace(parameters, native_tools=[*others, advisor])
        self._run.unreported.append(call)
        return call, model, parameters

    def _stamped(self, response: ModelResponse, call: ModelCall) -> ModelResponse:
        """Put the state on a response, and the cost of all calls since the last response."""
        self._run.state = call.state
        response.metadata = {**(response.metadata or {}), STATE: call.state}
        if call.cost is not None:
            for earlier in self._run.unreported:
                call.attempts[:0] = earlier.attempts if earlier is not call else ()
            self._run.unreported, response.usage.cost = [], call.cost
        return response

    async def request(
        self, messages: Messages, model_settings: Settings, model_request_parameters: Parameters
    ) -> ModelResponse:
        call, model, parameters = self._call(messages, model_request_parameters)
        response = await model.request(messages, model_settings, parameters)
        return self._stamped(response, call)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Messages,
        model_settings: Settings,
        model_request_parameters: Parameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        call, model, parameters = self._call(messages, model_request_parameters)
        opening = model.request_stream(messages, model_settings, parameters, run_context)
        async with opening as stream:
            # pydantic-ai asks for the response so far at any time, and keeps the last one.
            so_far = stream.get
            stream.get = lambda: self._stamped(so_far(), call)  # type: ignore[method-assign]
            yield stream

    async def count_tokens(
        self, messages: Messages, model_settings: Settings, model_request_parameters: Parameters
    ) -> RequestUsage:
        _, model, parameters = self._call(messages, model_request_parameters)
        return await model.count_tokens(messages, model_settings, parameters)

    async def batch_create(self, requests: Any) -> Any:
        raise ConfigError("AdvisorCapability cannot govern a batch, whose answer comes later.")

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        context = copy(request_context)
        call, model, parameters = self._call(context.messages, context.model_request_parameters)
        context.model_request_parameters = parameters
        response = await model.compact_messages(context, instructions=instructions)
        return self._stamped(response, call)
