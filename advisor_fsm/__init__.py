"""A state machine for Claude conversations that use the advisor tool."""

import logging

from . import prompts
from .conversation import Conversation
from .conversation.core import ToolCall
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
from .integrations.claude_code import advisor_from_claude_code
from .machine.events import Consultation
from .machine.tables import AdvisorState, State, Transition
from .rules.catalog import Problem
from .rules.check import check
from .rules.repair import repair
from .rules.trim import trim
from .spend.budget import Budget
from .spend.ledger import Usage
from .spend.scope import Scope
from .wire.advisor import Advisor
from .wire.models import Model, Rates, advisors_for, register_model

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
    "Scope",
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
