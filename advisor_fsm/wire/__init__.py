"""What the API's JSON means."""

from .blocks import At, Block, Message, Params, Request
from .models import Advisor, Model
from .responses import Response, Stream, Tokens
from .storage import Format, stored
from .values import FrozenDict, FrozenList
