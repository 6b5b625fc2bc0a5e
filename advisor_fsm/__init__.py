"""A state machine for Claude conversations that use the advisor tool."""

import logging

from . import prompts
from .conversation import Conversation, ToolCall
from .conversation.encoding import CreateParams, EncodedRequest
from .diagrams import diagram, timeline
from .errors import *
from .governor import Attempt, Governor
from .integrations.claude_code import advisor_from_claude_code
from .integrations.store import Store
from .machine.exchange import Consultation, Event, Listener
from .machine.tables import AdvisorState, State, Transition
from .rules.catalog import Problem
from .rules.check import check
from .rules.repair import Change, Repair, repair, trim
from .sdk.scope import Scope, charged
from .spend.budget import Budget
from .spend.ledger import ModelUsage, Usage
from .wire.models import Advisor, Model, Rates, advisors_for, register_model
from .wire.responses import Tokens

__all__ = [
    "Advisor",
    "AdvisorError",
    "AdvisorState",
    "Attempt",
    "Budget",
    "BudgetError",
    "Change",
    "ConfigError",
    "Consultation",
    "Conversation",
    "CreateParams",
    "EncodedRequest",
    "Event",
    "Governor",
    "IncompleteTurn",
    "InvalidInput",
    "InvalidTransition",
    "Listener",
    "Model",
    "ModelUsage",
    "Problem",
    "ProtocolError",
    "Rates",
    "Repair",
    "RepairError",
    "ReplayNeeded",
    "Scope",
    "SnapshotError",
    "StaleResponse",
    "State",
    "StepLimitError",
    "Store",
    "StoreError",
    "Suspended",
    "Tokens",
    "ToolCall",
    "Transition",
    "Usage",
    "advisor_from_claude_code",
    "advisors_for",
    "charged",
    "check",
    "diagram",
    "prompts",
    "register_model",
    "repair",
    "timeline",
    "trim",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
