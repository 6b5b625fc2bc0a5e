"""What `run` and `charged` need of a conversation, beyond its public members."""

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from ..errors import InvalidTransition
from ..machine.events import announce
from ..spend.account import Claim
from ..wire.blocks import Request, all_blocks
from . import Conversation, send
from .settings import Settings


class Controls:
    def __init__(self, chat: Conversation) -> None:
        self._chat, self._data, self.lock = chat, chat._data, chat._lock

    @property
    def settings(self) -> Settings:
        return self._data.settings

    @property
    def runnables(self) -> Mapping[str, Any]:
        """The tools that came with their own function, by name."""
        return self._chat._runnables

    @property
    def is_consulting(self) -> bool:
        """Whether the request in flight is a client-side advisor's."""
        return bool((flight := self._data.sent.flight) and flight.consults)

    @property
    def was_interrupted(self) -> bool:
        return self._data.position.last_move == "interrupt" and not self._chat.stop_reason

    @property
    def last_text(self) -> str:
        """The text at the end of the reply, after any consultation or search."""
        last_first = list(all_blocks(self._data.sent.history.last_run()))[::-1]
        texts = [block["text"] for block in takewhile(lambda b: b["type"] == "text", last_first)]
        return "".join(reversed(texts))

    def encoded_messages(self) -> list[bytes]:
        """Return the messages of the executor's request in flight, each as JSON."""
        return list(send.history_to_send(self._data).encoded())

    def next_request(self, overrides: Request, claim: Claim | None, *, as_bytes: bool) -> Any:
        """Build the next request under a claim. Call `announce` once a store's locks are free."""
        return self._chat._send_quietly(overrides, claim, as_bytes=as_bytes)

    def announce(self) -> None:
        with self.lock:
            news = self._chat._take_news()
        announce(news, self._chat.listener)

    def attach(self, stop: Callable[[], object]) -> None:
        """Have `interrupt` call `stop`, once. Only one loop may drive a conversation."""
        with self.lock:
            if self._chat._stop_run:
                raise InvalidTransition("This conversation is being run already. Use queue_user.")
            self._chat._stop_run = stop

    def detach(self, stop: Callable[[], object]) -> None:
        with self.lock:
            if self._chat._stop_run == stop:
                self._chat._stop_run = None
