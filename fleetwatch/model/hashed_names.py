"""What stands for an erased name that a hold or a rule still has to recognise. It matches that name in any case."""

import re
from functools import lru_cache
from hashlib import md5

PREFIX = "hashed-"
_DIGITS = 16
_HASHED = re.compile(rf"{PREFIX}[0-9a-f]{{{_DIGITS}}}")


def is_hashed(name: str | None) -> bool:
    return bool(name and _HASHED.fullmatch(name))


@lru_cache(maxsize=1024)
def hashed_name(name: str) -> str:
    if is_hashed(name := name.casefold()):
        return name
    return PREFIX + md5(name.encode(errors="replace"), usedforsecurity=False).hexdigest()[:_DIGITS]


def hashed_in_sql(column: str) -> str:
    """Of a name that is not hashed yet. SQL has no `casefold`, which differs from `lower` in two common letters."""
    return f"('{PREFIX}' || md5(replace(replace(lower({column}), 'ß', 'ss'), 'ς', '\u03c3'))[:{_DIGITS}])"


def is_same(name: str | None, other: str | None) -> bool:
    if name == other or not (name and other):
        return name == other
    return (name.startswith(PREFIX) or other.startswith(PREFIX)) and hashed_name(name) == hashed_name(other)
