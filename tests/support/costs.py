"""An advisor, a request and entries of usage whose costs a test can work out."""

from advisor_fsm import Advisor
from support.helpers import PLAIN, SYSTEM, list_price, user

CAPPED_ADVISOR = Advisor(SYSTEM, max_uses=2, max_tokens=2048)
ASKED = {"model": PLAIN, "max_tokens": 1024, "messages": [user("Go.")]}


def entry(kind, model, read, written):
    return {"type": kind, "model": model, "input_tokens": read, "output_tokens": written}


def priced(*entries):
    return list_price([{"model": None, "usage": {"iterations": entries}}])
