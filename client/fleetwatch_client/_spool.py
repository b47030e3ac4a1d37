"""Unsent records as files. A file's first frame counts its records by run, and each other frame is one record."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from fleetwatch_client._delivery import BATCH_BYTES, LOGS, SIGNALS, Signal
from fleetwatch_client._log_records import log_record, template
from fleetwatch_client._pruning import RECORDS, STEPS, VITAL
from fleetwatch_client._state import StateFolder


class Item:
    """One queued record, span or request."""

    __slots__ = ("content", "is_done", "is_saved", "queued_at", "run_id", "signal", "vital")

    def __init__(self, signal: Signal, content: bytes, run_id: str | None = None, *, vital: bool = False) -> None:
        self.signal, self.content, self.run_id, self.vital = signal, content, run_id, vital
        self.queued_at = time.monotonic()
        self.is_done = False  # the server has stored or refused it
        self.is_saved = False


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + len(item.content)) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def file_name(at_ns: int, writer: str, number: int, *, vital: bool) -> str:
    """Names sort in the order of sending. Of files written together, the steps come before their run's end."""
    return f"{RECORDS}{at_ns:020}-{writer}-{int(vital)}{number:06}{VITAL if vital else STEPS}"


def write(state: StateFolder, name: str, items: list[Item], *, header_only: bool = False) -> None:
    runs = list(dict.fromkeys(item.run_id for item in items))
    places = {run_id: place for place, run_id in enumerate(runs)}
    header = {"at_ns": time.time_ns(), "runs": runs, "items": [places[item.run_id] for item in items]}
    frames = [] if header_only else [bytes([SIGNALS.index(item.signal)]) + item.content for item in items]
    state.write(name, [json.dumps(header, separators=(",", ":")).encode(), *frames])


def read(state: StateFolder, name: str, file: BinaryIO) -> tuple[list[Item], bool]:
    """What to send, and whether the file was whole. A run that has lost records gets a label in their place."""
    frames = state.frames(name, file)
    if (first := next(frames, None)) is None:
        return [], False
    header, items = json.loads(first), [Item(SIGNALS[frame[0]], frame[1:]) for frame in frames]
    lost = Counter(header["runs"][place] for place in header["items"][len(items) :])
    for run_id, count in lost.items():
        if run_id:
            note = json.dumps({"type": "run", "run_id": run_id, "labels": {"dropped_records": count}})
            shared = template({"fleetwatch.run.id": run_id})
            items.append(Item(LOGS, log_record(shared, note, header["at_ns"], name, len(items))))
    return items, not lost
