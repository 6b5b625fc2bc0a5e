"""What tokens cost. The rates come from `genai-prices`, which is imported on first use."""

from bisect import bisect_left
from decimal import Decimal
from functools import lru_cache
from time import time
from typing import Any

from ..wire.blocks import Block
from ..wire.models import Rates, lookup
from ..wire.responses import Tokens

ZERO, WEB_SEARCH = Decimal(0), Decimal("0.01")
_BATCH_FACTOR, _US_FACTOR = Decimal("0.5"), Decimal("1.1")
_MILLION, _DAY = Decimal(1_000_000), 86_400
_UNITS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")


def billed(model: str, tokens: Tokens, terms: Block, *, advising: bool = False) -> Decimal | None:
    """`price`, on the `terms` of a response's usage, or of a request, which has the same keys."""
    # Whether the batch discount reaches the advisor is not established, so it is not assumed.
    cost = price(model, tokens, fast=not advising and terms.get("speed") == "fast")
    if cost and not advising and terms.get("service_tier") == "batch":
        cost *= _BATCH_FACTOR
    return cost * _US_FACTOR if cost and terms.get("inference_geo") == "us" else cost


def price(name: str, tokens: Tokens, *, fast: bool = False) -> Decimal | None:
    """The list price in US dollars, or None if it is not known."""
    model = lookup(name)
    rates = None if fast else model.rates
    if rates is None:
        starts, tiers = _tiers(model.priced_as or model.id, fast, time() // _DAY)
        if not tiers:
            return None
        rates = tiers[bisect_left(starts, tokens.prompt) if starts else 0]
    total = rates.input * tokens.input + rates.output * tokens.output
    if tokens.cache_read:
        total += rates.cache_read * tokens.cache_read
    if tokens.cache_write:
        total += rates.cache_write_1h * tokens.cache_write_1h
        total += rates.cache_write * (tokens.cache_write - tokens.cache_write_1h)
    return total / _MILLION


@lru_cache(maxsize=256)
def _tiers(name: str, fast: bool, _today: float) -> tuple[list[int], list[Rates]]:
    """The prompt sizes above which rates change, and the rates of each band.

    `calc_price` takes 190 µs, more than a whole step may, so it is asked once a day per model.
    """
    import genai_prices

    def units(context: dict[str, str]) -> list[Any]:
        usage = genai_prices.Usage(input_tokens=1)
        found = genai_prices.calc_price(usage, name, provider_id="anthropic", price_context=context)
        return [getattr(found.model_price, unit, None) for unit in _UNITS]

    try:
        prices = units({"speed": "fast"} if fast else {})
        if None in prices or (fast and prices == units({})):
            return [], []
    except LookupError:
        return [], []
    starts = sorted({tier.start for each in prices for tier in getattr(each, "tiers", ())})
    return starts, [Rates(*(_rate(each, above) for each in prices)) for above in (-1, *starts)]


def _rate(price: Any, above: int) -> Any:
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= above]
    return reached[-1] if reached else getattr(price, "base", price)
