"""From a file's records to rows of the event table."""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from itertools import chain

from msgspec.structs import replace

from fleetwatch.ingest.framing import Record, parse_json
from fleetwatch.ingest.readers import FORMATS, detect
from fleetwatch.ingest.readers.format import Format
from fleetwatch.model.events import (
    Context,
    Declared,
    Deploy,
    Labels,
    Marker,
    ModelCall,
    Outcome,
    Reading,
    Result,
    ToolCall,
)
from fleetwatch.store.events import EventRow, as_json

# A file is of no known format if nothing in this many records at its start is known.
_RECORDS_TO_TELL = 200


class UnknownFormat(Exception):
    pass


def digest(*parts: object) -> str:
    return blake2b("\x1f".join(map(str, parts)).encode(errors="replace"), digest_size=16).hexdigest()


@lru_cache(maxsize=1024)  # neighbouring records ask for the same ones
def key(*parts: object) -> int:
    """A scope or a link key. Two that collide only have unrelated runs folded at the same time."""
    return int(digest(*parts)[:15], 16)


DEPLOYS_SCOPE = key("deploys")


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


def parse(records: Iterable[Record], source: str, seen_at: datetime, given: Labels) -> Iterator[EventRow | Record]:
    """Yields a row for each record, good or bad, and the record itself where the file ends inside it."""
    records = iter(records)
    head, format = _tell_format(records)
    thread = digest(next((record.body for record in head if record.data), ""))[:12]
    labels = as_json(given)
    session: str | None = None
    copies = Copies()
    try:
        for record in chain(head, records):
            if record.unfinished:
                yield record
                continue
            format, reading = _read(record, format)
            inherits = format.inherits_session and isinstance(reading, Reading) and not reading.session
            context = Context(given=given, thread=thread, session=session if inherits else None)
            copy = 0
            if isinstance(reading, Reading):
                session = reading.session or session
                if _lacks_identity(reading):
                    content = digest(as_json(reading), _unstored_text(format, record), context.session)
                    copy = copies.next(content)
                    context = replace(context, key=digest(content, copy)[:16])
            hashed = digest(record.body or (source, record.error), labels, context.session, copy)
            event_id = f"{hashed[:8]}-{hashed[8:12]}-{hashed[12:16]}-{hashed[16:20]}-{hashed[20:]}"
            row = EventRow(event_id, 0, format.name, source, record.line, seen_at, "", None, None, record.body)
            yield _filed(row, reading, context)
    finally:
        copies.close()


def parse_again(row: EventRow, context: Context) -> EventRow:
    """The row as today's readers see its record."""
    try:
        record = Record(row.position, row.body, parse_json(row.body))
    except (ValueError, RecursionError):
        return row
    format, reading = _read(record, FORMATS[row.format])
    return _filed(row._replace(format=format.name), reading, context)


def _tell_format(records: Iterator[Record]) -> tuple[list[Record], Format]:
    head = []
    for record in records:
        head.append(record)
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


def _read(record: Record, usual: Format) -> tuple[Format, Reading | str]:
    """A record's reading, or why it has none. One that no format claims is left to the file's own."""
    if record.error or not isinstance(record.data, dict):
        return usual, record.error or "the record is not a JSON object"
    format = detect(record.data) or usual
    try:
        return format, format.read(record.data)
    except ValueError as error:
        return format, str(error).replace("`$.", "`")
    except RecursionError:
        return format, "the JSON is nested too deeply"


def _lacks_identity(reading: Reading) -> bool:
    return any(f.id is None and isinstance(f, ModelCall | ToolCall | Marker | Result | Declared) for f in reading.facts)


def _unstored_text(format: Format, record: Record) -> str:
    assert isinstance(record.data, dict)
    return as_json(list(format.texts(record.data)))


def _filed(row: EventRow, reading: Reading | str, context: Context) -> EventRow:
    if isinstance(reading, str):
        return row._replace(scope=0, context=as_json(context), reading=None, error=reading)
    return row._replace(
        scope=_scope(reading, context, row.event_id),
        context=as_json(context),
        reading=as_json(reading) if reading.facts else None,
        error=None,
        links=list(_links(reading, context)),
    )


def _scope(reading: Reading, context: Context, event_id: str) -> int:
    if session := reading.session or context.session:
        return key("session", session)
    if reading.run:
        return key("run", reading.run)
    match reading.facts:
        case [Deploy(), *_]:
            return DEPLOYS_SCOPE
        case [Outcome() as outcome, *_]:
            return key("outcome", reading.labels.ticket or outcome.run_id)
        case [Declared(), *_]:
            return key("unnamed run", context.key or event_id)
    return key("thread", context.thread)


def _links(reading: Reading, context: Context) -> Iterator[int]:
    if reading.run:
        yield key("run", reading.run)
    if reading.product is None:  # step ids in our own records are local to their run
        return
    for fact in reading.facts:
        if isinstance(fact, ModelCall) and fact.id and fact.usage:
            yield key("call", fact.id, fact.usage.context)
        elif isinstance(fact, ToolCall) and (fact.at is None or not reading.session):
            # The Python SDK's tool results name no session; cut off from their file, only this finds them.
            yield key("tool", fact.id)
