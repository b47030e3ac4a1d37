"""From a file's records to rows of the event table."""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch.ingest.filing import digest, filed, read_record
from fleetwatch.ingest.formats import FORMATS, detect
from fleetwatch.ingest.framing import Record, parse_json
from fleetwatch.ingest.otlp import json_forms
from fleetwatch.ingest.otlp.items import Item, Undecodable, Unreadable
from fleetwatch.ingest.otlp.rows import rows
from fleetwatch.ingest.readers.format import Format
from fleetwatch.model.events import Context, Declared, Labels, Marker, ModelCall, Reading, Result, ToolCall
from fleetwatch.store.events import EventRow, as_json

# A file is of no known format if nothing in this many records at its start is known.
_RECORDS_TO_TELL = 200


class UnknownFormat(Exception):
    pass


class Copies:
    """Counts identical records that have no id, on disk so that memory stays flat."""

    def __init__(self) -> None:
        self._db: sqlite3.Connection | None = None

    def next(self, content: str) -> int:
        if self._db is None:
            self._db = sqlite3.connect("")
            self._db.execute("create table copies (content text primary key, n integer) without rowid")
        sql = "insert into copies values (?, 1) on conflict do update set n = n + 1 returning n"
        return int(self._db.execute(sql, (content,)).fetchone()[0])

    def close(self) -> None:
        if self._db:
            self._db.close()


class Bookmark(Struct):
    """All that the lines so far say of those to come, so that a growing file can be read on from there."""

    format: str | None = None
    thread: str | None = None
    session: str | None = None
    resumable: bool = True  # False once a later line's event depends on more than this


def parse(
    records: Iterable[Record], source: str, seen_at: datetime, given: Labels, mark: Bookmark | None = None
) -> Iterator[EventRow | Record]:
    """Yields a row for each record, good or bad, and the record itself where the file ends inside it."""
    records, mark = iter(records), mark or Bookmark()
    head, format = ([], FORMATS[mark.format]) if mark.format else _tell_format(records)
    mark.thread = mark.thread or next((digest(record.body)[:12] for record in head if record.data), None)
    labels, plain = as_json(given), Context(given=given, thread=mark.thread)
    line = item = 0
    copies = Copies()
    try:
        for record in chain(head, records):
            if record.unfinished:
                yield record
                continue
            if (items := _otlp_items(record)) is not None:
                yield from rows(items, source, record.line, given)
                continue
            line, item = record.line, item + 1 if record.line == line else 0
            format, reading = read_record(record, format, context := replace(plain, item=item) if item else plain)
            copy = 0
            if isinstance(reading, Reading):
                if format.inherits_session and not reading.session:
                    context = replace(context, session=mark.session)
                mark.session = reading.session or mark.session
                if _lacks_identity(reading):
                    content = digest(as_json(reading), _unstored_text(format, record), context.session)
                    copy, mark.resumable = copies.next(content), False
                    context = replace(context, key=digest(content, copy)[:16])
            event_id = digest(record.body or (source, record.error), labels, context.session, copy)
            row = EventRow(event_id, 0, format.name, source, record.line, seen_at, "", None, None, record.body)
            yield filed(row, reading, context)
        mark.format = format.name if mark.thread else None
    finally:
        copies.close()


def parse_again(row: EventRow, context: Context) -> EventRow:
    """The row as today's readers see its record."""
    try:
        record = Record(row.position, row.body, parse_json(row.body))
    except (ValueError, RecursionError):
        return row
    if row.error and row.format == "otlp":
        return row  # the specification refused it, not a reader
    format, reading = read_record(record, FORMATS[row.format], context)
    return filed(row._replace(format=format.name), reading, context)


def _otlp_items(record: Record) -> list[Item] | list[Unreadable] | list[Item | Unreadable] | None:
    """None for a record that is not OTLP."""
    data = record.data
    if isinstance(data, Item | Unreadable):
        return [data]
    if not isinstance(data, dict) or "type" in data:
        return None
    if json_forms.is_printed_span(data):
        return json_forms.printed_span(data)
    if not (signals := json_forms.signals_in(data)):
        return None
    try:
        return [item for signal in signals for item in json_forms.items(data, signal)]
    except Undecodable as error:
        return [Unreadable(record.body, str(error))]


def _tell_format(records: Iterator[Record]) -> tuple[list[Record], Format]:
    head = []
    for record in records:
        head.append(record)
        if _otlp_items(record) is not None:
            return head, FORMATS["otlp"]
        if isinstance(record.data, dict) and (format := detect(record.data)):
            return head, format
        if len(head) == _RECORDS_TO_TELL:
            break
    # With no whole record there is nothing to tell by; a broken line that begins as ours do is still reported.
    if all(record.unfinished or (record.error and _looks_broken(record)) for record in head):
        return head, FORMATS["records"]
    raise UnknownFormat


def _looks_broken(record: Record) -> bool:
    return record.body.startswith('{"') or not (record.error or "").startswith("not JSON")


def _lacks_identity(reading: Reading) -> bool:
    return any(f.id is None and isinstance(f, ModelCall | ToolCall | Marker | Result | Declared) for f in reading.facts)


def _unstored_text(format: Format, record: Record) -> str:
    assert isinstance(record.data, dict)
    return as_json(list(format.texts(record.data)))
