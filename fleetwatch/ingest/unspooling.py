"""Reads spooled requests into events. One is removed only after its commit, and reading it twice adds nothing."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING

from fleetwatch.config import Settings
from fleetwatch.ingest.masking_rows import private
from fleetwatch.ingest.workers import Workers
from fleetwatch.model.errors import Failure
from fleetwatch.store import faults
from fleetwatch.store.events import EventRow
from fleetwatch.store.spool import UNREADABLE, Spooled
from fleetwatch.store.store import Store

if TYPE_CHECKING:
    from fleetwatch.ingest.otlp.parser import Parsed

_SPANS_AT_ONCE = 4000
_BYTES_AT_ONCE = 16 * 2**20
_WORTH_STARTING_BYTES = 2**20  # less is read in less time than a child takes to start

log = logging.getLogger(__name__)


def unspool(store: Store, settings: Settings, workers: Workers | None = None) -> bool:
    """Reads the oldest requests. Returns whether there were any."""
    if not (oldest := _oldest(store.spool.waiting())):
        return False
    if workers and not workers.running and sum(request.size for request in oldest) < _WORTH_STARTING_BYTES:
        workers = None
    rows: list[EventRow] = []
    read: list[Spooled] = []
    for request, result in [(request, _begun(workers, _body(store, request))) for request in oldest]:
        try:
            parsed = result()
        except Exception:
            parsed = _tried_again(workers, _body(store, request))
        if parsed.refusal:
            store.spool.remove(request, keep_as=UNREADABLE)
            log.error("%s is set aside: %s", request.path.with_suffix(UNREADABLE), parsed.refusal)
            continue
        rows += private(parsed.rows, settings)
        read.append(request)
    store.events.append(rows, settings.caps, dated=True, waited_s=max(time.time() - oldest[-1].written_ns / 1e9, 0))
    for request in read:
        store.spool.remove(request)
    return True


def _oldest(waiting: list[Spooled]) -> list[Spooled]:
    spans = size = 0
    for count, request in enumerate(waiting, 1):
        spans, size = spans + request.spans, size + request.size
        if spans >= _SPANS_AT_ONCE or size >= _BYTES_AT_ONCE:
            return waiting[:count]
    return waiting


def _body(store: Store, request: Spooled) -> bytes:
    try:
        return request.path.read_bytes()
    except FileNotFoundError:
        store.spool.remove(request)
        raise Failure(f"{request.path} was deleted before it was read, so its spans are lost") from None


def _begun(workers: Workers | None, body: bytes) -> "Callable[[], Parsed]":
    from fleetwatch.ingest.otlp.parser import Export, parse  # protobuf, which most commands never need

    export = Export("traces", body)
    return workers.submit(parse, export).result if workers else partial(parse, export)


def _tried_again(workers: Workers | None, body: bytes) -> "Parsed":
    from fleetwatch.ingest.otlp.parser import Parsed

    _begun(workers, b"")()  # if this fails too, the request is not to blame
    result = _begun(workers, body)
    try:
        return result()
    except CancelledError:  # the server is stopping
        raise
    except Exception as error:
        return Parsed(refusal=faults.described(error))
