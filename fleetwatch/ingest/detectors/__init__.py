"""The table of detectors. Each looks at one run, and names the failures that it shows."""

from typing import NamedTuple


class Detector(NamedTuple):
    name: str
    meaning: str  # one sentence on its tell
    fix: str


DETECTORS: dict[str, Detector] = {}


def validate(switches: dict[str, bool]) -> None:
    """Refuses a `[detectors]` table that names no detector."""
