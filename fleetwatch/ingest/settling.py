"""Settles dates and numbers that could be read two ways, as the user says or the other cells show.

The settled record is the one stored.
"""

import json
import re
from collections.abc import Iterable, Iterator

from fleetwatch.ingest.batching import batches
from fleetwatch.ingest.readers.record_fields import NUMBER_FIELDS, TIME_FIELDS, field_name
from fleetwatch.ingest.record import Bookmark, Record
from fleetwatch.ingest.spelling import Spelling

# Numbers whose decimal mark is beyond doubt.
_DECIMAL_MARK = re.compile(r"\D*(?:0([.,])\d+|[\d.,' ]*\d([.,])(?:\d\d?|\d{4,}))\D*")
_TEXT = {str}
_BY_COMMA = Spelling(decimal="comma")


def settled(records: Iterable[Record], spelling: Spelling, mark: Bookmark) -> Iterator[Record]:
    def settle(key: str, value: object, by_comma: bool) -> object:
        if not isinstance(value, str):
            return value
        if (name := field_name(key)) in NUMBER_FIELDS:
            return (_BY_COMMA if by_comma and "," not in value else spelling).number(value)
        return spelling.time(value) if name in TIME_FIELDS else value

    is_said = spelling != Spelling()
    for batch in batches(records, lambda record: len(record.body)):
        mark.decimal_marks = sorted({*mark.decimal_marks, *_decimal_marks(batch)})
        by_comma = not spelling.decimal and mark.decimal_marks == [","]
        for record in batch if is_said or by_comma else ():
            if isinstance(record.data, dict):
                cells = {key: settle(key, value, by_comma) for key, value in record.data.items()}
                if cells != record.data:
                    record.body, record.data = json.dumps(cells, ensure_ascii=False, default=str), cells
        yield from batch


def _decimal_marks(records: Iterable[Record]) -> Iterator[str]:
    """Of rows in which all is text, as in a CSV."""
    for record in records:
        if isinstance(row := record.data, dict) and _TEXT.issuperset(map(type, row.values())):
            for key, cell in row.items():
                if field_name(key) in NUMBER_FIELDS and (found := _DECIMAL_MARK.fullmatch(cell[:40])):
                    yield found[1] or found[2]
