"""From files to batches of rows that are ready to store, with a receipt for each file."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import islice
from typing import IO, NamedTuple

from msgspec import Struct

from fleetwatch.config import Settings
from fleetwatch.ingest import framing
from fleetwatch.ingest.filing import digest
from fleetwatch.ingest.following import Counted, counted
from fleetwatch.ingest.loader import Bind, Source
from fleetwatch.ingest.masking_rows import private
from fleetwatch.ingest.masking_text import masked_file_name
from fleetwatch.ingest.parsing import UnknownFormat, parse
from fleetwatch.ingest.receipts import ERRORS_LISTED, Receipt, Rejection
from fleetwatch.ingest.record import Bookmark, Record
from fleetwatch.ingest.settling import settled
from fleetwatch.ingest.spelling import Spelling
from fleetwatch.model.events import Labels
from fleetwatch.store.events import EventRow, rejected_in

_BATCH_CHARS = 16 * 2**20
_BATCH_EVENTS = 20_000
_FOLLOWED_FROM = 2**16  # bytes; a smaller file is as soon read whole


class Terms(NamedTuple):
    settings: Settings
    spelling: Spelling
    now: datetime
    follow: bool  # whether to note where a file can be read on from


class Job(NamedTuple):
    file: Source
    labels: Labels
    earlier: Receipt | None


class Batch(Struct):
    rows: list[EventRow] = []
    receipts: list[tuple[str, Receipt]] = []  # of the files that end in it, by their names
    ends: list[int] = []  # where each of those files' rows end
    unread: dict[str, int] = {}  # events that were loaded before, by their format
    size: int = 0  # bytes of the files
    begun: dict[str, str | None] = {}  # files read from their start in it: their rows' `source` and `rejected_in`


def read(jobs: Iterable[Job], terms: Terms, bind: Bind | None = None) -> Iterator[Batch]:
    batch, chars = Batch(), 0
    owners: list[Receipt] = []
    for job in jobs:
        receipt, left = Receipt(job.file.stamp), job.file.size
        for row in _rows(job, terms, receipt, batch):
            batch.rows.append(row)
            owners.append(receipt)
            chars += len(row.body)
            del row  # it may be huge
            if chars >= _BATCH_CHARS or len(owners) >= _BATCH_EVENTS:
                batch.size += (part := min(left, max(chars - batch.size, 0)))
                yield _finished(batch, owners, terms, bind)
                batch, chars, owners, left = Batch(), 0, [], left - part
        batch.receipts.append((job.file.name, receipt))
        batch.ends.append(len(batch.rows))
        batch.size += left
    yield _finished(batch, owners, terms, bind)


def _finished(batch: Batch, owners: list[Receipt], terms: Terms, bind: Bind | None) -> Batch:
    batch.rows = private(bind(batch.rows) if bind else batch.rows, terms.settings)
    for row, receipt in zip(batch.rows, owners, strict=True):
        if row.error:
            _reject(receipt, row.source, row.position, row.error)
        else:
            receipt.good[row.format] = receipt.good.get(row.format, 0) + 1
    return batch


def _reject(receipt: Receipt, file: str, line: int | None, cause: str) -> None:
    receipt.rejected += 1
    if len(receipt.errors) < ERRORS_LISTED:
        receipt.errors.append(Rejection(file, line, cause))


def _rows(job: Job, terms: Terms, receipt: Receipt, batch: Batch) -> Iterator[EventRow]:
    """`batch` is the one that the file begins in."""
    file, labels, earlier = job
    unread = batch.unread
    try:
        with file.open() as stream:
            is_followed = terms.follow and file.stamp is not None and file.size >= _FOLLOWED_FROM
            lines = counted(stream, earlier.tail if earlier else None) if is_followed else None
            if lines and lines.offset and earlier:
                receipt.good, receipt.rejected, receipt.errors = earlier.good, earlier.rejected, earlier.errors
                unread |= {format: unread.get(format, 0) + count for format, count in earlier.good.items()}
            mark = lines.mark if lines else file.mark or Bookmark()
            is_from_start = not mark.format
            records = settled(_read_sheets(_records(file, stream, lines), receipt, terms), terms.spelling, mark)
            read = parse(records, file.name, min(file.written_at or terms.now, terms.now), labels, mark)
            place = digest(path)[:16] if (path := file.real_path) else None
            rows = filter(None, map(partial(_finished_row, receipt, place), read))
            first = list(islice(rows, 1))
            if is_from_start and (first or file.size):  # an empty file may be about to be written again
                batch.begun[masked_file_name(file.name, terms.settings)] = place
            while first:
                yield first.pop()  # it may be huge
            yield from rows
            receipt.tail = lines.tail(last_is_unread=bool(receipt.unfinished)) if lines else None
    except UnknownFormat:
        receipt.outcome = "unknown"
    except OSError as error:
        receipt.outcome = "failed"
        _reject(receipt, file.name, None, error.strerror or str(error))


def _finished_row(receipt: Receipt, place: str | None, row: EventRow | Record) -> EventRow | None:
    if isinstance(row, EventRow):
        return rejected_in(row, place) if row.error and place else row
    receipt.unfinished += 1
    return None


def _read_sheets(records: Iterator[Record], receipt: Receipt, terms: Terms) -> Iterator[Record]:
    for record in records:
        if record.skipped:
            receipt.skipped_sheets.append(masked_file_name(record.sheet or "", terms.settings))
        else:
            yield record


def _records(file: Source, stream: IO[bytes], lines: Counted | None) -> Iterator[Record]:
    return lines.records() if lines else (file.records or framing.records)(stream)
