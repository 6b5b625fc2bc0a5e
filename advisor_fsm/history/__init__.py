"""A list of messages: what follows from it, and how it may be edited."""

from .attachments import Limits
from .cursor import Cursor
from .messages import History, Note
from .search import Messages
