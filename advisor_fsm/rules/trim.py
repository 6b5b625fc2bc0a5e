"""`trim`: a request without its oldest messages."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidInput
from ..history import voiding
from ..history.trimming import Counter, cut, first_kept, rough_tokens
from ..wire.frozen import freeze, thaw
from ..wire.models import traits_of
from .check import check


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
        A shorter request or list.

    Raises:
        InvalidInput: The request is malformed, or the limits are.
    """
    for problem in check(request):
        if problem.rule == "shape":
            raise InvalidInput(str(problem))
    is_request = isinstance(request, Mapping)
    messages = [thaw(freeze(each)) for each in (request["messages"] if is_request else request)]
    if start := first_kept(messages, max_messages, max_tokens, count):
        bound = traits_of(request if is_request else {}).binds
        messages = voiding.finish(messages, cut(messages, start), bound=bound)
    return {**request, "messages": messages} if is_request else messages
