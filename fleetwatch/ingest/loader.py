"""Loads files into the event table, a bounded batch at a time."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

from msgspec import Struct

from fleetwatch.config import Settings
from fleetwatch.ingest import framing
from fleetwatch.ingest.masking import batches
from fleetwatch.ingest.masking_rows import private
from fleetwatch.ingest.parsing import Bookmark, UnknownFormat, parse
from fleetwatch.ingest.record import Record
from fleetwatch.ingest.spelling import Spelling, settled
from fleetwatch.model.errors import Failure
from fleetwatch.model.events import Labels
from fleetwatch.store.events import EventRow
from fleetwatch.store.store import Store

_BATCH_CHARS = 16 * 2**20
_BATCH_EVENTS = 20_000
_ERRORS_LISTED = 100
_AS_WRITTEN = Spelling()


class Source(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    size: int = 0
    written_at: datetime | None = None
    records: Callable[[IO[bytes]], Iterator[Record]] = framing.records
    mark: Bookmark | None = None  # where a part of a file goes on from


class Rejection(Struct):
    file: str
    line: int | None
    cause: str


class LoadReport(Struct):
    files: int = 0
    runs: int = 0  # made or changed
    events: int = 0  # new
    rejected: int = 0
    repeats: int = 0  # stored already
    errors: list[Rejection] = []  # the first of those rejected
    skipped: list[str] = []  # files of no known format
    unfinished: list[str] = []  # files whose last record is still being written

    def reject(self, file: str, line: int | None, cause: str) -> None:
        self.rejected += 1
        if len(self.errors) < _ERRORS_LISTED:
            self.errors.append(Rejection(file, line, cause))

    def add(self, other: "LoadReport") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        del self.errors[_ERRORS_LISTED:]


def sources(paths: Iterable[str]) -> list[Source]:
    """Files, every file under folders, and `-` for standard input."""
    found = []
    for path in paths:
        if path == "-":
            found.append(Source("<stdin>", lambda: open(sys.stdin.fileno(), "rb", closefd=False)))  # noqa: SIM115
        elif not os.path.exists(path):
            raise Failure(f"{path}: no such file or folder")
        else:
            found.extend(map(file_source, walk(Path(path), _unreadable) if os.path.isdir(path) else [Path(path)]))
    return found


def _unreadable(error: OSError) -> None:
    raise Failure(f"{error.filename}: {error.strerror}")


def walk(folder: Path, unreadable: Callable[[OSError], None]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in set(folders) - {".git", ".venv", "node_modules"} if ".duckdb" not in name)
        # Closing a file drops every POSIX lock on it, so the database must never be opened here.
        paths = (Path(parent, name) for name in sorted(names) if ".duckdb" not in name)
        yield from filter(Path.is_file, paths)


def name_of(path: Path) -> str:
    return str(path).encode(errors="replace").decode()


def file_source(path: Path) -> Source:
    stat = path.stat()
    return Source(name_of(path), lambda: path.open("rb"), stat.st_size, datetime.fromtimestamp(stat.st_mtime, UTC))


def load(
    store: Store,
    settings: Settings,
    files: Iterable[Source],
    labels: Callable[[str], Labels],
    now: datetime,
    advance: Callable[[int], None] = lambda size: None,
    spelling: Spelling = _AS_WRITTEN,
    bind: Callable[[list[EventRow]], list[EventRow]] = list,
) -> LoadReport:
    """Stores the files' events. `labels` gets a file's name; `advance` gets each count of bytes read.

    `bind` may change rows while they still have their text.
    """
    report = LoadReport()
    rows = (row for file in files for row in _rows(file, labels(file.name), spelling, now, report, advance))
    good = 0
    for read in batches(rows, lambda row: row.body, _BATCH_CHARS, _BATCH_EVENTS):
        batch = private(bind(read), settings)
        for row in batch:
            if row.error:
                report.reject(row.source, row.position, row.error)
            good += row.error is None
        report.events += store.events.append(batch, settings.caps)
        del read, batch  # before the next is read
    report.repeats = good - report.events
    return report


def _rows(
    file: Source, labels: Labels, spelling: Spelling, now: datetime, report: LoadReport, advance: Callable[[int], None]
) -> Iterator[EventRow]:
    done = 0
    try:
        with file.open() as stream:
            records = settled(file.records(stream), spelling)
            for row in parse(records, file.name, min(file.written_at or now, now), labels, file.mark):
                if isinstance(row, Record):
                    report.unfinished.append(file.name)
                    continue
                if row.position % 256 == 0 and not stream.closed and stream.seekable():
                    advance(stream.tell() - done)
                    done = stream.tell()
                yield row
        report.files += 1
    except UnknownFormat:
        report.skipped.append(file.name)
    except OSError as error:
        report.reject(file.name, None, error.strerror or str(error))
    advance(max(file.size - done, 0))
