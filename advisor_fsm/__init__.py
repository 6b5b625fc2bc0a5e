"""A state machine for Claude conversations that use the advisor tool."""

import logging

from . import prompts
from .advisor import Advisor
from .budget import Budget
from .claude_code import advisor_from_claude_code
from .consultations import Consultation
from .conversation import Conversation
from .core import ToolCall
from .diagrams import diagram
from .errors import (
    AdvisorError,
    BudgetError,
    ConfigError,
    InvalidInput,
    InvalidTransition,
    ProtocolError,
    RepairError,
    SnapshotError,
    StaleResponse,
    StepLimitError,
)
from .models import Model, Rates, advisors_for, register_model
from .repairs import repair
from .rules import Problem, check
from .states import AdvisorState, State, Transition
from .trimming import trim
from .usage import Usage

__all__ = [
    "Advisor",
    "AdvisorError",
    "AdvisorState",
    "Budget",
    "BudgetError",
    "ConfigError",
    "Consultation",
    "Conversation",
    "InvalidInput",
    "InvalidTransition",
    "Model",
    "Problem",
    "ProtocolError",
    "Rates",
    "RepairError",
    "SnapshotError",
    "StaleResponse",
    "State",
    "StepLimitError",
    "ToolCall",
    "Transition",
    "Usage",
    "advisor_from_claude_code",
    "advisors_for",
    "check",
    "diagram",
    "prompts",
    "register_model",
    "repair",
    "trim",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
