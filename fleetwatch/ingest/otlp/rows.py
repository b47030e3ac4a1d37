"""From items to rows of the event table. An item of the client's carries a source record, stored in its place."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from fleetwatch.ingest.batching import batches
from fleetwatch.ingest.filing import digest, filed, read_record, reader_fault
from fleetwatch.ingest.formats import FORMATS
from fleetwatch.ingest.framing import json_record
from fleetwatch.ingest.masking import masked_bodies
from fleetwatch.ingest.masking_rules import unquoted
from fleetwatch.ingest.otlp import claude_code, spans
from fleetwatch.ingest.otlp.items import Item, Unreadable, count, text, time
from fleetwatch.ingest.otlp.labels import as_text, reading_of
from fleetwatch.ingest.record import Record
from fleetwatch.model.events import Context, Labels, Reading
from fleetwatch.model.times import EARLIEST
from fleetwatch.store.events import EventRow, as_json

FORWARDED = "fleetwatch.record"
_FROM_AGENT = "fleetwatch.from_agent"

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Item).decode


def rows(items: Iterable[Item | Unreadable], source: str, line: int, given: Labels) -> Iterator[EventRow]:
    """A row's `seen_at` is its item's own time, so that one sent again is the same row."""
    context = Context(given=given)
    salt = _encode(given)
    for item, body in _masked(items):
        try:
            row = _row(item, body, source, line, context, salt)
        except Exception as error:  # a fault of ours must cost no other item, nor block the spool
            row = EventRow(digest(salt, body), 0, spans.FORMAT.name, source, line, EARLIEST, "", None, None, body)
            row = filed(row, reader_fault(error), context)
        if row:
            yield row


def _masked(items: Iterable[Item | Unreadable]) -> Iterator[tuple[Item | Unreadable, str]]:
    written = ((item, item.text if isinstance(item, Unreadable) else _encode(item).decode()) for item in items)
    for batch in batches(written, lambda pair: len(pair[1])):
        for place, body in masked_bodies([body for _, body in batch]).items():
            item = batch[place][0]
            try:
                item = Unreadable(body, unquoted(item.cause)) if isinstance(item, Unreadable) else _decode(body)
            except (msgspec.DecodeError, RecursionError):
                item = Unreadable(body, "it cannot be read once its secrets are masked")
            batch[place] = item, body
        yield from batch


def _row(item: Item | Unreadable, body: str, source: str, line: int, context: Context, salt: bytes) -> EventRow | None:
    format, at = spans.FORMAT, EARLIEST
    reading: Reading | str
    if isinstance(item, Unreadable):
        reading = item.cause
    elif fault := item.fault:
        reading = f"{item.otlp} {item.name[:80]!r}: {fault}"
    elif item.otlp == "log" and FORWARDED in (item.name, item.attributes.get("event.name")):
        return _forwarded(item, source)
    elif claude_code.is_own(item.scope, item.name):
        format, at, reading = claude_code.FORMAT, time(item.end), claude_code.read_item(item)
    else:
        at, reading = time(item.end or item.start), spans.read_item(item)
    if isinstance(item, Item) and _FROM_AGENT in item.attributes and _is_from_agent(item):
        context = replace(context, from_agent=True, run=reading_of(item, []).run)
    event_id = blake2b(salt + body.encode(), digest_size=16).hexdigest()
    row = EventRow(event_id, 0, format.name, source, line, at, "", None, None, body)
    return filed(row, reading, context)


def _is_from_agent(item: Item) -> bool:
    return str(item.attributes.get(_FROM_AGENT)).lower() == "true"


def _forwarded(item: Item, source: str) -> EventRow | None:
    about = reading_of(item, [])
    stream, number = text(item.attributes, "fleetwatch.stream"), count(item.attributes, "fleetwatch.sequence")
    record: Record = json_record(item.end // 1000 if number is None else number, as_text(item.value))
    context = Context(given=about.labels, thread=stream or about.run, session=about.session, run=about.run, live=True)
    if _is_from_agent(item):
        context = replace(context, from_agent=True)
    elif about.run and item.trace_id.strip("0"):
        context = replace(context, trace=item.trace_id, span=item.span_id)
    identity = digest(record.body, as_json(context), record.line, item.end)
    context = replace(context, key=identity[:16])
    format, reading = read_record(record, FORMATS["claude-stream" if about.run else "records"], context)
    if about.run and format.name == "records" and isinstance(record.data, dict) and "type" not in record.data:
        return None  # a wrapped command's own log line, which only shares a key with our records
    row = EventRow(identity, 0, format.name, source, record.line, time(item.end), "", None, None, record.body)
    return filed(row, reading, context)
