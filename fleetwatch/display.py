"""How money, shares, counts and times are written, the same in the terminal, in pages and in alerts."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

Unit = Literal["count", "number", "share", "usd", "seconds"]

UNKNOWN = "n/a"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def money(usd: float | None) -> str:
    if usd is None:
        return UNKNOWN
    if usd < 0:
        return f"-{money(-usd)}" if usd < -1e-9 else money(0)
    if 0 < usd < 0.00005:
        return "<$0.0001"
    return f"${usd:.4f}" if 0 < usd < 0.1 else f"${usd:z,.2f}"


def money_change(usd: float | None) -> str:
    return money(usd and round(usd, 4)) if usd is None or round(usd, 4) <= 0 else f"+{money(usd)}"


def share(part: float | None) -> str:
    if part is None:
        return UNKNOWN
    if 0.9995 <= part < 1:
        return ">99.9%"
    return "<0.1%" if 0 < part < 0.0005 else f"{part:.1%}".replace(".0%", "%")


def number(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if 0 < amount < 0.005:
        return "<0.01"
    return f"{amount:,.{2 if amount < 10 else 1}f}".rstrip("0").rstrip(".")


def span(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}".replace(".0 ", " ")
    return f"{seconds / 86_400:.0f} days"


def age(then: datetime, now: datetime) -> str:
    seconds = (now - then).total_seconds()
    return "just now" if seconds < 1 else f"{span(round(seconds))} ago"


def time(at: datetime | None) -> str:
    return UNKNOWN if at is None else f"{at:%Y-%m-%d %H:%M} UTC"


def figure(value: float | None, unit: Unit) -> str:
    return {"count": number, "number": number, "share": share, "usd": money, "seconds": span}[unit](value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def scope(keys: Mapping[str, str | None]) -> str:
    return ", ".join(f"{key}={value or '(none)'}" for key, value in keys.items()) or "the whole fleet"


def printable(text: str) -> str:
    """Text from a trace with nothing left in it that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def interval(low: float | None, high: float | None, unit: Unit) -> str:
    if low is None:
        return "" if high is None else f"at most {figure(high, unit)}"
    return f"at least {figure(low, unit)}" if high is None else f"{figure(low, unit)} to {figure(high, unit)}"


def run_cost(usd: float | None, source: str) -> str:
    return f"≥{money(usd)}" if source == "partial" else money(usd)
