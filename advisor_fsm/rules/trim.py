"""`trim`: a request without its oldest messages."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidInput
from ..history import voiding
from ..history.edits import Messages
from ..history.trimming import Counter, first_kept, rough_tokens
from ..wire.blocks import Message, Params
from ..wire.frozen import freeze, thaw
from .check import check, survey
from .messages import WRONG_SHAPE


def trim(
    request: Any,
    *,
    max_messages: int | None = None,
    max_tokens: int | None = None,
    count: Counter = rough_tokens,
) -> Any:
    """Leave out the oldest messages that do not fit, never parting a call from its result.

    The last exchange, the prompt of its turn and any summary always stay, even if too large.

    Args:
        request: A Messages request, or a bare list of messages. It is not changed.
        max_messages, max_tokens: The limits. Give at least one.
        count: Gives the tokens of one message. The default is a rough, high estimate.

    Returns:
        A shorter request or list, which shares its unchanged messages with the first.

    Raises:
        InvalidInput: The request is malformed, or the limits are.
    """
    is_request, limits = isinstance(request, Mapping), (max_messages, max_tokens, count)
    params = request if is_request else {"messages": request}
    try:
        # Nearly always, only what is kept has to be read closely.
        kept = _trimmed(params, params["messages"], *limits)
        problems, scan = survey({**params, "messages": kept}, None)
        is_right = scan and scan.is_plain and all(each.rule != "shape" for each in problems)
    except (*WRONG_SHAPE, IndexError):
        is_right = False
    if not is_right:
        for problem in check(request):
            if problem.rule == "shape":
                raise InvalidInput(str(problem))
        kept = _trimmed(params, [thaw(freeze(each)) for each in params["messages"]], *limits)
    return {**request, "messages": kept} if is_request else kept


def _trimmed(params: Params, messages: Messages, *limits: Any) -> list[Message]:
    start, kept = first_kept(messages, *limits)
    return (
        voiding.finish_messages(messages, kept, bound=voiding.is_bound(params)) if start else kept
    )
