"""Spreads the reading of many files over child processes. Their batches come back in the files' order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, islice

from fleetwatch.ingest.framing import is_packed
from fleetwatch.ingest.reading import Batch, Job, Terms, read
from fleetwatch.ingest.workers import Workers

_SHARE_BYTES = 12 * 2**20  # handed to a child at once
_FILE_BYTES = 4096  # what it takes to begin a file, in bytes that could be read in that time
_LARGEST_FILE = 24 * 2**20  # a child answers once, so a larger one is read here, a batch at a time
_MOST_BATCHES = 4
_WORTH_STARTING = 3  # shares


def read_spread(jobs: Iterable[Job], terms: Terms, workers: Workers) -> Iterator[Batch]:
    shares = _shares(jobs)
    first = list(islice(shares, _WORTH_STARTING))
    if workers.count < 2 or len(first) < _WORTH_STARTING:
        yield from read(chain.from_iterable(chain(first, shares)), terms)
        return
    waiting: deque[tuple[list[Job], Future[list[Batch]] | None]] = deque()
    for share in chain(first, shares):
        waiting.append((share, workers.submit(_read_all, share, terms, os.getcwd()) if _can_go(share[0]) else None))
        if len(waiting) > workers.count + 1:  # so that no child waits while a batch is stored
            yield from _batches(*waiting.popleft(), terms)
    while waiting:
        yield from _batches(*waiting.popleft(), terms)


def _can_go(job: Job) -> bool:
    return job.file.stamp is not None and job.file.size <= _LARGEST_FILE


def _shares(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    share: list[Job] = []
    size = 0
    for job in jobs:
        weight = job.file.size + _FILE_BYTES
        if share and (size + weight > _SHARE_BYTES or _can_go(job) != _can_go(share[0])):
            yield share
            share, size = [], 0
        share.append(job)
        size += weight
    if share:
        yield share


def _batches(share: list[Job], result: Future[list[Batch]] | None, terms: Terms) -> Iterable[Batch]:
    """What no child could read is read here."""
    with suppress(OSError):
        if result and (batches := result.result()):
            return batches
    return read(share, terms)


def _read_all(jobs: list[Job], terms: Terms, folder: str) -> list[Batch]:
    """None at all where they may not fit in a child's memory."""
    try:
        os.chdir(folder)
        for job in jobs:
            with job.file.open() as stream:
                if is_packed(stream.read(4)):
                    return []
        batches = list(islice(read(jobs, terms), _MOST_BATCHES + 1))
    except Exception:  # the parent meets it again
        return []
    return batches if len(batches) <= _MOST_BATCHES else []
