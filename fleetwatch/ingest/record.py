"""One piece of a file."""

from typing import NamedTuple

LINE_LIMIT = 128 * 2**20  # characters in one record
NESTING_LIMIT = 200
TOO_DEEP = f"the JSON is nested too deeply: the limit is {NESTING_LIMIT} levels"


class Record(NamedTuple):
    line: int
    body: str
    data: object = None
    error: str | None = None
    unfinished: bool = False  # the file ends inside it, so its writer may not be done
