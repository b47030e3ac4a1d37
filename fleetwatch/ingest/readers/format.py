"""What a log format provides."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fleetwatch.model.events import Context, Reading, Trail

Json = dict[str, Any]

# Above any real count, and low enough that sums over a fleet stay inside 64 bits.
MOST_TOKENS = 10**12
DETAIL_CHARS = 300


class Text(NamedTuple):
    """The words of one step, read from its source record when someone looks at it."""

    step_id: str | None  # None where the record is one step and nothing else
    input: str | None = None
    output: str | None = None


class Gathering(NamedTuple):
    """A file that is a bare list is read as one record, with the list under `key`."""

    key: str
    begins: Callable[[Json], bool]  # asked of the first item


class Format(NamedTuple):
    name: str  # stored with each event
    matches: Callable[[Json], bool]
    read: Callable[[Json], Reading]  # raises ValueError, with the cause, for a bad record
    texts: Callable[[Json], Iterable[Text]] = lambda record: ()
    inherits_session: bool = False  # a record with no session belongs to that of the lines before it
    read_in: Callable[[Json, Context], Reading] | None = None  # in place of `read`, where the context counts
    follow: Callable[[Json, Trail], Trail] | None = None  # takes in what a line says of those after it
    gathering: Gathering | None = None
    pieces: Callable[[Json], list[Json]] | None = None  # the records inside an envelope, if this is one
    by_name: Callable[[Json], bool] | None = None  # whether only its file's or folder's name tells a record's task
