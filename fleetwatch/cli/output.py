"""Prints JSON, CSV and tables. Text from traces stays text in each."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from fleetwatch import display

# JSON allows these unescaped, and a terminal obeys them.
_OBEYED = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _escaped(document: bytes) -> str:
    return _OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", document.decode())


def print_json(value: object) -> None:
    sys.stdout.buffer.write(_escaped(msgspec.json.format(msgspec.json.encode(value))).encode() + b"\n")


def say(text: str = "") -> None:
    print(display.printable(text))


def note(text: str) -> None:
    print(display.printable(text), file=sys.stderr)


def one_line(text: str, most: int = 1000) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= most else flat[: most - 1] + "…"


def print_csv(rows: Iterable[object], columns: Sequence[str]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for row in rows:
        fields: Mapping[str, Any] = msgspec.to_builtins(row)
        writer.writerow(_cell(fields[column]) for column in columns)


def _cell(value: object) -> object:
    if isinstance(value, list | dict | bool):
        return _escaped(msgspec.json.encode(value))
    if isinstance(value, str):
        # A spreadsheet would run it as a formula.
        return display.printable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)
    return value


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int) -> None:
    """Columns from `numbers_from` on are set to the right."""
    lines = [[display.printable(one_line(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(width) if place >= numbers_from else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
