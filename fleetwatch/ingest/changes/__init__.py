"""Pull requests, commits and trackers' rows, and the outcomes that they give."""

from fleetwatch.ingest.changes import gathered, pulls
from fleetwatch.ingest.readers.format import Format

FORMATS: tuple[Format, ...] = (pulls.FORMAT, gathered.FORMAT)
