"""The advisor as a middleware of LangChain's agents. It needs the extra `langchain`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NotRequired

from attrs import asdict
from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain.agents.middleware.types import ExtendedModelResponse
from langchain.agents.structured_output import StructuredOutputValidationError
from langchain.chat_models.base import _ConfigurableModel
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableBinding, RunnableWithFallbacks, ensure_config
from langchain_core.runnables.configurable import DynamicRunnable
from langgraph.types import Command

from ..errors import StepLimitError
from ..governor import Governor
from ..machine.exchange import MAX_PAUSES
from ..sdk.middleware import STATE, HasGovernor, ModelCall, first_state
from ..wire import blocks, responses

Request = ModelRequest[Any]


def _newer(_old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Keep the newer value. With such a reducer, branches that run side by side may both write."""
    return new


class AdvisorAgentState(AgentState[Any]):
    """An agent's state, with that of its conversation and the usage so far."""

    advisor_state: NotRequired[Annotated[dict[str, Any], _newer]]
    advisor_usage: NotRequired[Annotated[dict[str, Any], _newer]]
    """The fields of the conversation's `Usage`."""


class AdvisorAgentMiddleware(HasGovernor, AgentMiddleware[AdvisorAgentState, Any, Any]):
    """Gives an agent the advisor, repairs, a budget for each conversation, and its true usage.

    List it after any middleware that replaces or calls the request's model. Models other than
    `ChatAnthropic` are left as they are.

    Args:
        advisor, budget, **options: As for `Governor`.
    """

    state_schema = AdvisorAgentState

    def before_agent(self, state: AdvisorAgentState, runtime: Any) -> dict[str, Any] | None:
        """Give the agent a conversation state if it has none: the messages' copy, or a new one.

        A parent graph, or a host, may keep only the messages. The copy is taken now, because a
        summary would cut it off.
        """
        messages = state["messages"]
        if state.get(STATE) or not messages:
            return None
        copies = (each.response_metadata.get(STATE) for each in reversed(messages))
        thread = ensure_config()["configurable"].get("thread_id")
        seeds = (thread, messages[0].id) if thread else (messages[-1].id,)
        return {STATE: next(filter(None, copies), None) or first_state(*seeds)}

    def wrap_model_call(
        self, request: Request, handler: Callable[[Request], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        step = _Step(self._governor, request, "_client")
        while step.is_due:
            with step.next_request() as governed:
                step.take(handler(governed))
        return step.result()

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        step = _Step(self._governor, request, "_async_client")
        while step.is_due:
            with step.next_request() as governed:
                step.take(await handler(governed))
        return step.result()


class _Step:
    """One step of the agent, which takes a further request for each pause."""

    def __init__(self, governor: Governor, request: Request, client_name: str) -> None:
        self._governor, self._request, self._client_name = governor, request, client_name
        self._response, self._update = ModelResponse[Any]([]), dict[str, Any]()
        self._state: Any = request.state.get(STATE)
        self._requests, self.is_due = 0, True

    @contextmanager
    def next_request(self) -> Iterator[Request]:
        """Give the next request, with a governed model. A pause is no fault in its output."""
        if self._requests > MAX_PAUSES:
            raise StepLimitError(f"The model has paused {self._requests} times in one step.")
        self._call, self._requests = ModelCall(self._governor, self._state), self._requests + 1
        messages: list[Any] = [*self._request.messages, *self._response.result]
        model = self._governed(self._request.model)
        try:
            yield self._request.override(model=model, messages=messages)
        except StructuredOutputValidationError as error:
            if not _is_paused(error.ai_message):
                raise
            self.take(ModelResponse([error.ai_message]))

    def _governed(self, model: Any) -> Any:
        """Copy the model with a governed client, looking through any wrappers.

        It is a copy so that whatever else uses the model, such as a summariser, gets no advisor.
        """
        if isinstance(model, RunnableBinding):
            return model.model_copy(update={"bound": self._governed(model.bound)})
        if isinstance(model, RunnableWithFallbacks):
            first, *others = map(self._governed, model.runnables)
            return model.model_copy(update={"runnable": first, "fallbacks": others})
        if isinstance(model, DynamicRunnable):
            return self._governed(model.prepare()[0])
        if isinstance(model, _ConfigurableModel):
            return self._governed(model._model(ensure_config()))
        if not isinstance(model, ChatAnthropic):
            return model
        client = self._call.client(getattr(model, self._client_name))
        update: dict[str, Any] = {self._client_name: client}
        if tool := self._call.advisor_for(client, model.model):
            # LangChain keeps the advisor's blocks only with the beta, and with some tool.
            update["betas"] = list(dict.fromkeys([*(model.betas or ()), blocks.ADVISOR_BETA]))
            update["model_kwargs"] = {"tools": [tool], **model.model_kwargs}
        return model.model_copy(update=update)

    def take(self, response: ModelResponse[Any]) -> None:
        """Add a response to the step, with the conversation's new state, and see if it paused."""
        reply = next((each for each in response.result if isinstance(each, AIMessage)), None)
        messages = [*self._response.result, *response.result]
        if reply and self._call.attempts:
            self._state = self._call.state
            # A copy, since a cache of the model's may hold the reply for other users.
            metadata = {**reply.response_metadata, STATE: self._state}
            own = reply.model_copy(update={"response_metadata": metadata})
            messages = [own if each is reply else each for each in messages]
            usage = asdict(self._call.attempts[-1].conversation_usage)
            self._update = {STATE: self._state, "advisor_usage": usage}
        self._response = ModelResponse(messages, response.structured_response)
        self.is_due = reply is not None and _is_paused(reply)

    def result(self) -> ExtendedModelResponse[Any]:
        return ExtendedModelResponse(self._response, Command(update=self._update))


def _is_paused(reply: AIMessage) -> bool:
    return reply.response_metadata.get("stop_reason") in responses.PAUSES
