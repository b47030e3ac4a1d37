"""How money, shares, counts and times are written, the same in the terminal, in pages and in alerts."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from math import isfinite
from typing import Literal

Unit = Literal["count", "number", "share", "usd", "seconds"]

UNKNOWN = "n/a"
GUESSED = "~ marks the time of a file whose runs have none of their own."
BY_A_FILE = " (a file's time)"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def money(usd: float | None, places: int | None = None) -> str:
    """In cents, unless it is under one. With `places`, it matches the amounts beside it: see `money_places`."""
    if usd is None or not isfinite(usd):
        return UNKNOWN
    if usd < 0:
        return f"-{money(-usd, places)}" if usd < -1e-9 else money(0, places)
    places = places or _places_alone(usd)
    return f"<${10**-places:.{places}f}" if 0 < usd < 10**-places / 2 else f"${usd:z,.{places}f}"


def _places_alone(usd: float | None) -> int:
    return 4 if usd and round(abs(usd), 4) < 0.01 else 2


def money_places(amounts: Iterable[float | None]) -> int:
    """The decimals for a column or a comparison: cents, unless most are under ten and cents would round some."""
    sizes = sorted(abs(usd) for usd in amounts if usd)
    rounded = any(round(usd, 2) != round(usd, 6) for usd in sizes)
    return 4 if rounded and sizes[len(sizes) // 2] < 0.1 else 2


def money_change(usd: float | None, places: int | None = None) -> str:
    if usd is None or not isfinite(usd):
        return UNKNOWN
    return money(round(usd, 4), places) if round(usd, 4) <= 0 else f"+{money(usd, places)}"


def share(part: float | None) -> str:
    if part is None or not isfinite(part):
        return UNKNOWN
    if 0.9995 <= part < 1:
        return ">99.9%"
    return "<0.1%" if 0 < part < 0.0005 else f"{part:.1%}".replace(".0%", "%")


def rough_share(part: float) -> str:
    """In whole per cent, for a sentence, unless that would turn some into none or all."""
    return f"{part:.0%}" if 0.01 <= part <= 0.99 else share(part)


def number(amount: float | None) -> str:
    if amount is None or not isfinite(amount):
        return UNKNOWN
    if 0 < abs(amount) < 0.005:
        return "<0.01" if amount > 0 else ">-0.01"
    return f"{amount:z,.{2 if abs(amount) < 10 else 1}f}".rstrip("0").rstrip(".")


def span(seconds: float | None) -> str:
    if seconds is None or not isfinite(seconds):
        return UNKNOWN
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}".replace(".0 ", " ")
    return f"{seconds / 86_400:.0f} days"


def age(then: datetime, now: datetime) -> str:
    seconds = (now - then).total_seconds()
    return "just now" if seconds < 1 else f"{span(round(seconds))} ago"


def time(at: datetime | None) -> str:
    return UNKNOWN if at is None else f"{stamp(at)} UTC"


def stamp(at: datetime | None, *, seconds: bool = False) -> str:
    """For a column whose title says UTC."""
    return UNKNOWN if at is None else at.strftime("%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M")


def guessed(written_time: str, is_guess: bool) -> str:
    return "~" * is_guess + written_time


def figure(value: float | None, unit: Unit, places: int | None = None) -> str:
    """`places` is for money."""
    if unit == "usd":
        return money(value, places)
    return {"count": number, "number": number, "share": share, "seconds": span}[unit](value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def scope(keys: Mapping[str, str | None]) -> str:
    return ", ".join(f"{key}={value or '(none)'}" for key, value in keys.items()) or "the whole fleet"


def scope_flags(keys: Mapping[str, str | None]) -> list[str]:
    """As a command takes a scope. No flag can say that a key has no value, so such a key is left out."""
    words = []
    for key, value in keys.items():
        if value:
            flag, text = (f"--{key}", value) if key in ("agent", "deploy", "tenant") else ("--label", f"{key}={value}")
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def printable(text: str) -> str:
    """Text from a trace with nothing left in it that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def one_line(text: str, most: int = 1000) -> str:
    """Printable, and of `most` characters at most."""
    flat = printable(" ".join(text.split()))
    return flat if len(flat) <= most else flat[: most - 1] + "…"


def interval(low: float | None, high: float | None, unit: Unit, places: int | None = None) -> str:
    places = places or _places_alone(low or high)
    least, most = figure(low, unit, places), figure(high, unit, places)
    if low is None:
        return "" if high is None else f"at most {most}"
    return f"at least {least}" if high is None else f"{least} to {most}"


def run_cost(usd: float | None, source: str, places: int | None = None) -> str:
    return f"{'≥' if source == 'partial' else ''}{money(usd, places)}"


def words(key: str) -> str:
    return key.replace("_", " ")
