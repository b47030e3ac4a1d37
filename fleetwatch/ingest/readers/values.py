"""Values of our record format, which arrive as JSON or as the text of a spreadsheet cell.

Each function returns the value or raises ValueError with what it expected.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import TypeVar

import msgspec

from fleetwatch.ingest.readers.format import MOST_TOKENS
from fleetwatch.model import times

T = TypeVar("T")

_SAY_DECIMAL = "say --decimal point or --decimal comma"
_MISSING = {"", "null", "none", "nan", "n/a", "na", "#n/a", "-", "nat", "<na>"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_THOUSANDS_BY_POINT = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4})\b,?(.*)")
_NAMED_MONTHS = (
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d/%b/%y",
    "%Y-%m-%d",
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


def is_missing(value: object) -> bool:
    """Whether a figure's cell is empty, however the program that wrote it spells that."""
    if isinstance(value, str):
        return value.strip().lower() in _MISSING
    return value is None or (isinstance(value, float) and math.isnan(value))


def text(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # a column of ids with a gap turns into floats
    return json.dumps(value, ensure_ascii=False, default=str)


def name(value: object) -> str:
    if isinstance(value, list | dict | bool):
        raise ValueError("text or a number")
    return text(value)


def amount(value: object, *, whole: bool = False) -> float:
    if isinstance(value, str):
        value = _number(value, whole)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MOST_TOKENS:
        raise ValueError(f"a number from 0 to {MOST_TOKENS:,}")
    return float(value)


def count(value: object) -> int:
    if type(value) is int and 0 <= value <= MOST_TOKENS:
        return value
    number = amount(value, whole=True)
    if not number.is_integer():
        raise ValueError("a whole number")
    return int(number)


def _number(cell: str, whole: bool) -> float | None:
    digits = re.sub(r"^(US\$|\$|USD)|(\$|USD)$|[\s']", "", cell.strip())
    if not whole and re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise ValueError(f"a number in which the comma cannot mark thousands or decimals; {_SAY_DECIMAL}")
    if _THOUSANDS.fullmatch(digits):
        digits = digits.replace(",", "")
    elif _THOUSANDS_BY_POINT.fullmatch(digits) and ("," in digits or digits.count(".") > 1):
        digits = digits.replace(".", "")
    elif whole and _THOUSANDS_BY_POINT.fullmatch(digits):
        raise ValueError(f"a number in which the point cannot mark thousands or decimals; {_SAY_DECIMAL}")
    digits = digits.replace(",", ".")
    return float(digits) if _NUMBER.fullmatch(digits) else None


def seconds(value: object) -> float:
    if isinstance(value, str) and value.strip()[-1:].isalpha():
        try:
            return times.duration(value).total_seconds()
        except ValueError:
            raise ValueError("seconds, or a duration such as 15m") from None
    number = amount(value)
    if number > 1e9:
        raise ValueError("at most 1,000,000,000 seconds")
    return number


def flag(value: object) -> bool:
    word = text(value).lower()
    if word not in ("true", "yes", "y", "1", "false", "no", "n", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "y", "1")


def word(value: object) -> str:
    return re.sub(r"[\s-]+", "_", text(value).lower())


def one_of(words: Mapping[str, T]) -> Callable[[object], T]:
    def choose(value: object) -> T:
        if isinstance(value, str) and value in words:
            return words[value]
        if word(value) not in words:
            raise ValueError("one of " + ", ".join(map(str, dict.fromkeys(words.values()))))
        return words[word(value)]

    return choose


def names(value: object) -> list[str]:
    """A list, or a cell that holds one as JSON or with `;`, `|` or `,` between its items."""
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value) if value.lstrip().startswith('["') else value
        except ValueError:
            raise ValueError("a list") from None
    if isinstance(value, str):
        bare = value.strip()
        bare = bare[1:-1] if bare == "[]" or bare.startswith("['") else bare
        return [item.strip(" '") for item in re.split(r"[;|,\n]", bare) if item.strip()]
    if not isinstance(value, list):
        raise ValueError("a list")
    return [name(item) for item in value]


def time(value: object) -> datetime:
    """An ISO time, seconds (or ms, µs, ns) since 1970, or a date whose day and month cannot be mixed up."""
    if isinstance(value, str):
        cell = value.strip()
        if cell[4:5] == "-":
            with suppress(ValueError):
                return times.iso_time(cell)
        if not re.fullmatch(r"\d{9,}(\.\d+)?", cell):
            return _written_time(cell)
        value = float(cell)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e8 <= value < 1e20:
        raise ValueError("an ISO 8601 time, or seconds since 1970")
    while value >= 1e11:
        value /= 1000
    return times.EARLIEST + timedelta(seconds=value)


def _written_time(cell: str) -> datetime:
    cell = re.sub(r"\s*(UTC|GMT|z)$", "Z", re.sub(r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-", cell))
    try:
        return times.iso_time(cell)
    except ValueError:
        pass
    if found := _DAY_AND_MONTH.fullmatch(cell):
        first, second = int(found[1]), int(found[3])
        if found[2] != "." and first != second and max(first, second) <= 12:
            raise ValueError("a date whose day and month cannot be either way round; say --date-order dmy or mdy")
        day, month = (second, first) if second > 12 else (first, second)
        cell = f"{found[4]}-{month}-{day}{found[5]}"
    plain = " ".join(cell.removesuffix("Z").replace(",", " ").split())
    for pattern in (day + clock for day in _NAMED_MONTHS for clock in _CLOCKS):
        try:
            return times.iso_time(datetime.strptime(plain, pattern).replace(tzinfo=UTC).isoformat())
        except ValueError:
            continue
    if re.search(r"\d:\d\d( [-+]\d{4}|Z)$", cell):
        try:
            return times.iso_time(parsedate_to_datetime(cell.replace("Z", " +0000")).isoformat())
        except ValueError:
            pass
    raise ValueError("an ISO 8601 time such as 2026-12-01T09:00:00Z")
