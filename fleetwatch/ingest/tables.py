"""Records from the rows of CSV, Excel and Parquet files."""

import csv
import io
import json
import re
import shutil
from collections.abc import Iterator, Set
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from typing import IO, Any

from fleetwatch.ingest import workbooks
from fleetwatch.ingest.masking_rules import MASK, strength
from fleetwatch.ingest.readers import values
from fleetwatch.ingest.readers.record_fields import NUMBER_FIELDS, field_name
from fleetwatch.ingest.record import LINE_LIMIT, Record
from fleetwatch.model.encodings import text_of
from fleetwatch.store.scratch import scratch_file

HEAD_LINES = 50  # the header is among these

_TYPED = re.compile(r"\d+\.\d*[1-9]")  # a cell that ends in a zero, as 12.000 does, is text
_IN_MEMORY = 64 * 2**20
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)


def csv_header(head: list[str], columns: Set[str]) -> tuple[int, str] | None:
    """The header's line and its separator. A title may stand above it."""
    found = []
    for number, line in enumerate(head):
        for separator in ",;\t|":
            cells = [cell.strip(" \"'") for cell in line[:100_000].split(separator)]
            known = len(columns & set(map(field_name, cells)))
            if known and len(cells) > 1 and not line.lstrip().startswith("{"):
                found.append((-known, number, separator))
    return min(found)[1:] if found else None


def csv_rows(lines: Iterator[str], header_line: int, separator: str, columns: Set[str]) -> Iterator[Record]:
    csv.field_size_limit(LINE_LIMIT)
    taken: list[str] = []  # the lines of the row in hand
    again: list[str] = []  # lines that a stray quote swallowed, last first

    def feed() -> Iterator[str]:
        while line := again.pop() if again else next(lines, ""):
            taken.append(line)
            yield line

    for _ in range(header_line):
        next(lines)
    header = [cell.strip() for cell in next(csv.reader([next(lines)], delimiter=separator, skipinitialspace=True))]
    names = [field_name(cell) for cell in header if cell]
    if doubled := next((name for name in names if name in columns and names.count(name) > 1), None):
        yield Record(header_line + 1, separator.join(header), error=f"two columns are named `{doubled}`")
        return
    width = max(i for i, cell in enumerate(header) if cell) + 1
    line, sums = header_line + 2, _Sums(header)
    has_secrets = any(strength(name) for name in names)

    def unread() -> str:
        """In a row that cannot be cut into cells, nothing tells which is the secret."""
        return f"line {line}: {MASK}" if has_secrets else "".join(taken)

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=separator != "\t", strict=True))
        except StopIteration:
            return
        except csv.Error as error:
            again.extend(reversed(taken[1:]))
            del taken[1:]
            cut = not taken[0].endswith("\n")
            yield Record(line, unread(), error=None if cut else f"a quote is out of place: {error}", unfinished=cut)
        else:
            if len(cells) < width and not taken[-1].endswith("\n"):
                yield Record(line, "".join(taken), unfinished=True)
            elif _is_not_data([cell.strip() for cell in cells], header) or sums.are(cells):
                pass
            elif len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                yield Record(line, unread(), error=f"the row has {len(cells)} cells and the header {width}")
            else:
                yield _row(line, {key: cell for key, cell in zip(header, cells, strict=False) if key and cell})
        line += len(taken)


class _Sums:
    """Tells a row of totals that has no label: its first cell is empty, and its figures are the sums so far."""

    def __init__(self, header: list[str]) -> None:
        self._sums = {place: 0.0 for place, cell in enumerate(header) if field_name(cell) in ("cost_usd", "turns")}
        self._rows = 0

    def are(self, cells: list[str]) -> bool:
        figures = {}
        for place in self._sums:
            with suppress(ValueError, IndexError):
                figures[place] = values.amount(cells[place])
        adds_up = all(abs(figure - self._sums[place]) < 0.011 for place, figure in figures.items())
        if self._rows > 1 and any(figures.values()) and adds_up and not re.search("[A-Za-z]", "".join(cells)):
            return not cells[0].strip()
        self._rows += 1
        for place, figure in figures.items():
            self._sums[place] += figure
        return False


def _is_not_data(cells: list[str], header: list[str]) -> bool:
    """An empty row, the header again, or a spreadsheet's row of totals."""
    first, *rest = [cell for cell in cells if cell] or [""]
    sums = _TOTAL.fullmatch(first) and not any(re.search(r"[A-Za-z]", cell) for cell in rest)
    return not first or cells == header or bool(sums)


def workbook_rows(content: bytes, columns: Set[str]) -> Iterator[Record]:
    """Of the sheets with the most of `columns`, and of any other that names runs or outcomes. A summary does not."""
    try:
        sheets = workbooks.sheets(content) if workbooks.is_workbook(content) else []
    except ValueError as cause:
        yield Record(1, "", error=f"the workbook cannot be read: {cause}; save the sheet as CSV")
        return
    found = [(sheet, *_sheet_header(sheet, columns)) for sheet in sheets if sheet]
    most = max((len(names & columns) for _, _, names in found), default=0)
    if not most:
        first_row = next((row for sheet in sheets for row in sheet if any(row)), [])
        yield Record(1, _csv_line(first_row), error="not JSON: no row has a column that is known")
        return
    has_runs = any("run_id" in names for _, _, names in found)
    for sheet, header_line, names in found:
        is_fullest = len(names & columns) == most and not has_runs
        if is_fullest or "run_id" in names or {"ticket_id", "status"} <= names or {"type", "deploy"} <= names:
            yield from map(_with_numbers, csv_rows(map(_csv_line, sheet), header_line, ",", columns))


def _sheet_header(sheet: workbooks.Sheet, columns: Set[str]) -> tuple[int, set[str]]:
    rows = ({field_name(cell) for cell in row} for row in sheet[:HEAD_LINES])
    return max(enumerate(rows), key=lambda row: len(row[1] & columns))


def _csv_line(cells: list[str]) -> str:
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue()


def _with_numbers(record: Record) -> Record:
    """A workbook's numbers have a decimal point in any language, so `--decimal` must not apply to them."""
    if not isinstance(record.data, dict):
        return record
    numbers = (key for key, cell in record.data.items() if field_name(key) in NUMBER_FIELDS and _TYPED.fullmatch(cell))
    return _row(record.line, record.data | {key: float(record.data[key]) for key in numbers})


def parquet_rows(stream: IO[bytes]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    with scratch_file(_IN_MEMORY) as file:  # its index is at the end, which a pipe cannot seek to
        shutil.copyfileobj(stream, file)
        try:
            for batch in pq.ParquetFile(file).iter_batches(batch_size=2048):
                for row in batch.to_pylist(maps_as_pydicts="lossy"):
                    number += 1
                    yield _row(number, {key: _plain(value) for key, value in row.items() if value is not None})
        except (pa.ArrowException, OSError) as error:
            yield Record(number + 1, "", error=f"the Parquet file is damaged: {error}")


def _plain(value: object) -> object:
    match value:
        case date():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal():
            return float(value)
        case bytes():
            return text_of(value)
        case dict():
            return {str(key): _plain(item) for key, item in value.items() if item is not None}
        case list():
            return [_plain(item) for item in value]
    return value


def _row(line: int, cells: dict[str, Any]) -> Record:
    return Record(line, json.dumps(cells, ensure_ascii=False, default=str), cells)
