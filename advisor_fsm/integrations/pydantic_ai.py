"""The advisor as a capability of pydantic-ai. It needs the extra `pydantic-ai`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Self, Unpack

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage

from ..governor import Governor, Options
from ..sdk.adapting import STATE, ModelCall
from ..spend.budget import Budget
from ..wire.advisor import Advisor

State = Mapping[str, Any] | None


class AdvisorCapability(AbstractCapability[Any]):
    """Gives an agent the advisor, repairs, a budget for each conversation, and its true cost.

    A conversation's state is in the `metadata` of its responses. Models of other providers are
    left as they are.

    Args:
        advisor, budget, **options: As for `Governor`.
    """

    def __init__(
        self,
        advisor: Advisor | None = None,
        budget: Budget | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._governor = Governor(advisor, budget, **options)
        self._run_states: list[State] | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        """The run takes the state now, before a history processor can cut it off."""
        own = copy(self)
        own._run_states = [_state_in(ctx.messages)]
        return own

    def get_wrapper_model(self, model: Model) -> Model:
        if isinstance(model, AnthropicModel):
            return _Governed(model, self._governor, self._run_states or [None])
        if isinstance(model, FallbackModel):
            (model := copy(model)).models = list(map(self.get_wrapper_model, model.models))
        elif isinstance(model, WrapperModel):
            (model := copy(model)).wrapped = self.get_wrapper_model(model.wrapped)
        return model


def _state_in(messages: Sequence[ModelMessage]) -> State:
    responses = (each for each in reversed(messages) if isinstance(each, ModelResponse))
    return next(filter(None, ((each.metadata or {}).get(STATE) for each in responses)), None)


class _Governed(WrapperModel):
    def __init__(self, wrapped: Model, governor: Governor, run_states: list[State]) -> None:
        super().__init__(wrapped)
        self._governor, self._run_states = governor, run_states

    def _call(
        self, messages: Sequence[ModelMessage], parameters: ModelRequestParameters
    ) -> tuple[ModelCall, Model, ModelRequestParameters]:
        """A copy of the model whose client is governed, and the parameters with the advisor."""
        call = ModelCall(self._governor, self._run_states[0] or _state_in(messages))
        model: Any = copy(self.wrapped)
        model._provider = copy(model._provider)
        model._provider._client = call.client(model.client)
        is_supported = AdvisorTool in model.profile.get("supported_native_tools", ())
        if is_supported and (tool := call.advisor_for(model.client, model.model_name)):
            # Unless it is declared, pydantic-ai drops its blocks. The governor fills in the rest.
            others = [each for each in parameters.native_tools if each.kind != AdvisorTool.kind]
            parameters = replace(
                parameters, native_tools=[*others, AdvisorTool(model=tool["model"])]
            )
        return call, model, parameters

    def _stamped(self, response: ModelResponse, cost: Any, state: State) -> ModelResponse:
        self._run_states[0] = state
        response.metadata = {**(response.metadata or {}), STATE: state}
        if cost is not None:
            response.usage.cost = cost
        return response

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        call, model, parameters = self._call(messages, model_request_parameters)
        response = await model.request(messages, model_settings, parameters)
        return self._stamped(response, call.cost, call.state)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        call, model, parameters = self._call(messages, model_request_parameters)
        async with model.request_stream(
            messages, model_settings, parameters, run_context
        ) as stream:
            # pydantic-ai asks for the response so far at any time, and keeps the last one.
            so_far = stream.get
            stream.get = lambda: self._stamped(so_far(), call.cost, call.state)  # type: ignore[method-assign]
            yield stream

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        _, model, parameters = self._call(messages, model_request_parameters)
        return await model.count_tokens(messages, model_settings, parameters)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        context = copy(request_context)
        call, model, context.model_request_parameters = self._call(
            context.messages, context.model_request_parameters
        )
        response = await model.compact_messages(context, instructions=instructions)
        return self._stamped(response, call.cost, call.state)
