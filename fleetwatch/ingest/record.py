"""One piece of a file."""

from typing import NamedTuple

LINE_LIMIT = 128 * 2**20  # characters in one record


class Record(NamedTuple):
    line: int
    body: str
    data: object = None
    error: str | None = None
    unfinished: bool = False  # the file ends inside it, so its writer may not be done
