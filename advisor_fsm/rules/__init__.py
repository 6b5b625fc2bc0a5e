"""The API's rules, and `check`, `repair` and `trim`, which work on any request."""

from .catalog import RULES, Problem, Rule, Tag, printable, tagged
from .repair import Refusal
