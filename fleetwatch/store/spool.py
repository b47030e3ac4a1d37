"""OTLP requests that are acknowledged and not yet read into events: a file each, in a folder beside the database.

Writing a request as it came takes a tenth of the time that reading it does, so a burst waits here.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_MOST_BYTES = 2 * 2**30


class Spooled(NamedTuple):
    path: Path
    written_ns: int
    spans: int
    size: int


class Spool:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()  # guards the two below
        self._waiting: deque[Spooled] = deque()
        for path in sorted(folder.iterdir()) if folder and folder.is_dir() else ():
            if path.suffix == ".part":  # cut off before it was acknowledged
                path.unlink()
            elif path.suffix == ".pb" and len(parts := path.stem.split("-")) == 2 and all(map(str.isdigit, parts)):
                self._waiting.append(Spooled(path, int(parts[0]), int(parts[1]), path.stat().st_size))
        self._bytes = sum(request.size for request in self._waiting)

    @property
    def has_room(self) -> bool:
        return self._folder is not None and self._bytes < _MOST_BYTES

    def waiting(self) -> list[Spooled]:
        with self._lock:
            return list(self._waiting)

    def add(self, requests: Iterable[tuple[bytes, int]]) -> None:
        """Each is a body and its count of spans. Returns once they would survive a power cut."""
        assert self._folder
        if not self._folder.is_dir():
            self._folder.mkdir(0o700)
            _sync(self._folder.parent)
        for body, spans in requests:
            path = self._folder / f"{(now := time.time_ns())}-{spans}.pb"
            part = path.with_suffix(".part")
            try:
                with part.open("wb") as file:
                    file.write(body)
                    file.flush()
                    os.fsync(file.fileno())
                part.rename(path)
            finally:
                part.unlink(missing_ok=True)
            with self._lock:
                self._waiting.append(Spooled(path, now, spans, len(body)))
                self._bytes += len(body)
        _sync(self._folder)

    def remove(self, request: Spooled, *, keep_as: str | None = None) -> None:
        if keep_as:
            request.path.rename(request.path.with_suffix(keep_as))
        else:
            request.path.unlink(missing_ok=True)
        with self._lock:
            self._waiting.remove(request)
            self._bytes -= request.size

    def close(self) -> None:
        if self._folder and self._folder.is_dir() and not any(self._folder.iterdir()):
            self._folder.rmdir()


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
