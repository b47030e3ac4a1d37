"""Pull requests and commits, and the outcomes that they give."""

from fleetwatch.ingest.readers.format import Format

FORMATS: tuple[Format, ...] = ()
