"""Prints JSON, CSV and tables. Text from traces stays text in each."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

import msgspec

from fleetwatch import display
from fleetwatch.model.errors import UsageError
from fleetwatch.operations.csv_text import inert_json, write_csv


def print_json(value: object) -> None:
    sys.stdout.buffer.write(inert_json(msgspec.json.format(msgspec.json.encode(value))).encode() + b"\n")


def say(text: str = "") -> None:
    print(display.printable(text))


def note(text: str) -> None:
    print(display.printable(text), file=sys.stderr)


def paragraph(text: str) -> None:
    say(textwrap.fill(one_line(text, 2000), 80, subsequent_indent="  ", break_on_hyphens=False))


def one_line(text: str, most: int = 1000) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= most else flat[: most - 1] + "…"


def print_csv(rows: Iterable[object], columns: Sequence[str]) -> None:
    write_csv(sys.stdout, rows, columns)


def printed_as_data(rows: Sequence[object], columns: Sequence[str], json: bool, csv: bool) -> bool:
    """Prints a listing if --json or --csv asks for it, and says whether it did."""
    if json and csv:
        raise UsageError("give --json or --csv, not both")
    if json:
        print_json(rows)
    elif csv:
        print_csv(rows, columns)
    return json or csv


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
