"""The table of formats. A record goes to the first that matches it."""

from fleetwatch.ingest import changes
from fleetwatch.ingest.otlp import claude_code, spans
from fleetwatch.ingest.readers import claude_stream, claude_transcript, records
from fleetwatch.ingest.readers.format import Format, Json

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        claude_transcript.FORMAT,
        claude_stream.FORMAT,
        claude_code.FORMAT,
        spans.FORMAT,
        *changes.FORMATS,
        records.FORMAT,
    )
}


def detect(record: Json) -> Format | None:
    return next((format for format in FORMATS.values() if format.matches(record)), None)
