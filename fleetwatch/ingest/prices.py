"""What tokens cost: the settings' prices, else the table that ships with genai-prices. Never the network."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from fleetwatch.config import Price
from fleetwatch.model.events import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice


class Rates(NamedTuple):
    """US dollars per million tokens."""

    input: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    output: float


def _rates(input: float, output: float, read: float | None, write: float | None, write_1h: float | None) -> Rates:
    write = input if write is None else write
    return Rates(input, input if read is None else read, write, write if write_1h is None else write_1h, output)


# What the rules on spend charge for a model with no price. It is high, since a low guess would let a cap be passed.
STAND_IN = Rates(input=15, cache_read=1.5, cache_write=18.75, cache_write_1h=30, output=75)


def cost_at(rates: Rates, usage: Usage) -> float:
    written = usage.cache_write or 0
    for_an_hour = min(usage.cache_write_1h, written)
    return (
        (usage.input or 0) * rates.input
        + (usage.cache_read or 0) * rates.cache_read
        + (written - for_an_hour) * rates.cache_write
        + for_an_hour * rates.cache_write_1h
        + (usage.output or 0) * rates.output
    ) / 1e6


class Prices:
    def __init__(self, overrides: Mapping[str, Price]) -> None:
        self._overrides = {
            model.lower(): _rates(p.input, p.output, p.cache_read, p.cache_write, p.cache_write_1h)
            for model, p in overrides.items()
        }
        self._tiers: dict[int, list[tuple[int, Rates]]] = {}

    def cost(self, model: str | None, usage: Usage, at: datetime, *, one_call: bool = True) -> float | None:
        """None for a model with no price. Long-context rates apply only where `usage` is of one call."""
        if not ((context := usage.context) or usage.output):
            return 0.0
        rates = model and self._rates(model, at, context if one_call else 0)
        return cost_at(rates, usage) if rates else None

    def _rates(self, model: str, at: datetime, context: int) -> Rates | None:
        if self._overrides:
            for name in (model.lower(), base_name(model)):
                if name in self._overrides:
                    return self._overrides[name]
        if (listed := _listed(model)) is None:
            return None
        price = listed.get_prices(at)
        if id(price) not in self._tiers:  # the table lives as long as the process, and its prices do not hash
            self._tiers[id(price)] = list(_tiers(price))
        for start, rates in self._tiers[id(price)]:
            if context > start:
                return rates
        return None


@lru_cache(maxsize=4096)
def base_name(model: str) -> str:
    """A model's name without its date or context size, which differ between views of one call."""
    return re.sub(r"([-@]\d{8}|-\d{4}-\d\d-\d\d)?(\[\w+\])?$", "", model.lower(), count=1)


@lru_cache(maxsize=4096)
def _listed(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot  # a third of a second

    name = model.lower().lstrip("@")
    prefix, _, bare = name.rpartition("/")
    bedrock = re.search(r"(^|\.)(anthropic|amazon|meta|mistral)\.", bare)
    places: list[tuple[str, str | None]] = [(bare, "aws")] if bedrock else [(name, None), (bare, None)]
    if prefix:
        places.insert(0, (name.partition("/")[2], prefix.partition("/")[0]))
    for reference, provider in places:
        try:
            return get_snapshot().find_provider_model(reference, None, provider, None)[1]
        except LookupError:
            continue
    return None


def _tiers(price: "ModelPrice") -> Iterator[tuple[int, Rates]]:
    """The rates above each context size, the largest first."""
    from genai_prices.types import TieredPrices

    listed = [
        getattr(price, f"{kind}_mtok") for kind in ["input", "output", "cache_read", "cache_write", "cache_write_1h"]
    ]
    if listed[0] is None:
        return
    starts = {tier.start for rate in listed if isinstance(rate, TieredPrices) for tier in rate.tiers}
    for start in sorted({-1, *starts}, reverse=True):
        flat = [
            next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
            if isinstance(rate, TieredPrices)
            else rate
            for rate in listed
        ]
        input, output, read, write, write_1h = (None if rate is None else float(rate) for rate in flat)
        yield start, _rates(input or 0, output or 0, read, write, write_1h)
