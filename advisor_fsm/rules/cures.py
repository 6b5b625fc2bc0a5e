"""What to do about a history 400, going by the API's own words."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from ..history import edits
from ..history.edits import Edit, Messages
from ..wire.blocks import Message, all_blocks, field


@frozen
class Failure:
    """An SDK exception, an error body or a message, as far as it matters here."""

    status: int | None
    text: str

    @classmethod
    def of(cls, error: Any) -> "Failure":
        if isinstance(error, Mapping):
            # An error body comes with an error status, whichever that was.
            return cls(400, str(field(error, "error", "message") or error.get("message")))
        response = getattr(error, "response", None)
        status = getattr(error, "status_code", None) or getattr(response, "status_code", None)
        text = field(getattr(error, "body", None), "error", "message") or error or ""
        return cls(status if isinstance(status, int) else None, str(text))

    def says(self, pattern: str) -> bool:
        return self.status in (None, 400) and re.search(pattern, self.text) is not None


@frozen
class Cure:
    name: str
    pattern: str
    description: str
    edit: Edit


def encrypted_advice(messages: Messages) -> set[str]:
    return {
        block["tool_use_id"]
        for block in all_blocks(messages)
        if field(block, "content", "type") == "advisor_redacted_result" and "tool_use_id" in block
    }


def _leave_out_encrypted_advice(messages: Messages) -> list[Message]:
    return edits.leave_out_advisor(messages, encrypted_advice(messages) or None)


FOREIGN_ADVICE = Cure(
    "foreign-advice",
    "Advisor tool result content could not be processed",
    "Left out the advice that this account cannot decrypt.",
    _leave_out_encrypted_advice,
)
BOUND_THINKING = Cure(
    "bound-thinking",
    "bound to a different conversation|Invalid `signature` in `thinking`",
    "Left out the thinking, which is signed for another history.",
    edits.leave_out_thinking,
)
TEXT_AFTER_CALL = Cure(
    "text-after-call",
    "`tool_use` ids were found without `tool_result`",
    "Moved text before the tool calls.",
    edits.text_before_calls,
)
CURES = (
    FOREIGN_ADVICE,
    BOUND_THINKING,
    Cure(
        "modified-thinking",
        "in the latest assistant message cannot be modified",
        "Left out the last turn's thinking.",
        edits.leave_out_last_thinking,
    ),
    TEXT_AFTER_CALL,
    Cure(
        "open-server-call",
        "was found without a corresponding",
        "Left out the open server calls.",
        edits.leave_out_open_calls,
    ),
)

REFUSED_SYSTEM = "tool_removal|tool_addition|mid-conversation|role 'system'|system message"
REFUSED_ADVISOR_BLOCKS = (
    r"advisor_tool_result|advisor_2\d+|server_tool_use|(?i:advisor.? (tool|block))"
)
REFUSED_PREFILL = "does not support assistant message prefill"


def cure_for(failure: Failure) -> Cure | None:
    return next((cure for cure in CURES if failure.says(cure.pattern)), None)


def is_history_fault(failure: Failure) -> bool:
    """Whether these are the words of a 400, even where no status came with them."""
    return cure_for(failure) is not None or failure.says(f"{REFUSED_SYSTEM}|{REFUSED_PREFILL}")
