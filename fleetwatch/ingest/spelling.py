"""Settles dates and numbers that could be read two ways, as the user says or the other cells show.

The settled record is the one stored.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from fleetwatch.ingest.masking import batches
from fleetwatch.ingest.readers.records import NUMBER_FIELDS, TIME_FIELDS, field_name
from fleetwatch.ingest.record import Record

DateOrder = Literal["dmy", "mdy"]
Decimal = Literal["point", "comma"]

_DATE = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d\d)\b,?(.*)")
_GROUPED = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")
# Numbers whose decimal mark is beyond doubt.
_DECIMAL_MARK = re.compile(r"\D*(?:0([.,])\d+|[\d.,' ]*\d([.,])(?:\d\d?|\d{4,}))\D*")


class Spelling(Struct, frozen=True):
    date_order: DateOrder | None = None
    decimal: Decimal | None = None

    def time(self, cell: str) -> str:
        if not (self.date_order and (found := _DATE.fullmatch(cell.strip()))):
            return cell
        day, month = (found[1], found[3]) if self.date_order == "dmy" else (found[3], found[1])
        return f"{found[4] if len(found[4]) == 4 else '20' + found[4]}-{int(month):02}-{int(day):02}{found[5]}"

    def number(self, cell: str) -> str:
        if not (self.decimal and _GROUPED.fullmatch(cell)):
            return cell
        thousands, decimal = ",." if self.decimal == "point" else ".,"
        return cell.replace(thousands, "").replace(decimal, ".")


_BY_COMMA = Spelling(decimal="comma")


def settled(records: Iterable[Record], spelling: Spelling) -> Iterator[Record]:
    def settle(key: str, value: object, by_comma: bool) -> object:
        if not isinstance(value, str):
            return value
        if (name := field_name(key)) in NUMBER_FIELDS:
            return (_BY_COMMA if by_comma and "," not in value else spelling).number(value)
        return spelling.time(value) if name in TIME_FIELDS else value

    is_said = spelling != Spelling()
    marks: set[str] = set()
    for batch in batches(records, lambda record: record.body):
        marks.update(_decimal_marks(batch))
        by_comma = not spelling.decimal and marks == {","}
        for record in batch:
            if (is_said or by_comma) and isinstance(record.data, dict):
                cells = {key: settle(key, value, by_comma) for key, value in record.data.items()}
                if cells != record.data:
                    record = record._replace(body=json.dumps(cells, ensure_ascii=False, default=str), data=cells)
            yield record


def _decimal_marks(records: Iterable[Record]) -> Iterator[str]:
    """Of rows in which all is text, as in a CSV."""
    for row in (record.data for record in records):
        if isinstance(row, dict) and all(isinstance(cell, str) for cell in row.values()):
            for key, cell in row.items():
                if field_name(key) in NUMBER_FIELDS and (found := _DECIMAL_MARK.fullmatch(cell[:40])):
                    yield found[1] or found[2]
