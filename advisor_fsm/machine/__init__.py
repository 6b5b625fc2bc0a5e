"""The tables, the decisions that both drivers share, and carrying those out. All is pure."""

from .exchange import Consultation, Exchange, Listener, UsageListener, log
from .offer import Action, Offer, Terms, Turn
from .request import Edit
from .tables import AdvisorState, Due, Outcome, Position, State, Transition
