"""Reads spooled requests into events. One is removed only after its commit, and reading it twice adds nothing."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from fleetwatch.config import Settings
from fleetwatch.ingest.masking_rows import private
from fleetwatch.model.errors import Failure
from fleetwatch.store import faults
from fleetwatch.store.events import EventRow
from fleetwatch.store.spool import UNREADABLE, Spooled
from fleetwatch.store.store import Store

if TYPE_CHECKING:
    from fleetwatch.ingest.otlp.parser import Export, Parsed

_SPANS_AT_ONCE = 4000
_BYTES_AT_ONCE = 16 * 2**20

log = logging.getLogger(__name__)


def unspool(store: Store, settings: Settings, parser: "Callable[[Export], Parsed] | None" = None) -> bool:
    """Reads the oldest requests. Returns whether there were any."""
    if not (waiting := store.spool.waiting()):
        return False
    from fleetwatch.ingest.otlp.parser import parse  # protobuf, which most commands never need

    rows: list[EventRow] = []
    read: list[Spooled] = []
    for request in waiting:
        try:
            parsed = _parsed(parser or parse, request.path.read_bytes())
        except FileNotFoundError:
            store.spool.remove(request)
            raise Failure(f"{request.path} was deleted before it was read, so its spans are lost") from None
        if parsed.refusal:
            store.spool.remove(request, keep_as=UNREADABLE)
            log.error("%s is set aside: %s", request.path.with_suffix(UNREADABLE), parsed.refusal)
            continue
        rows += private(parsed.rows, settings)
        read.append(request)
        if len(rows) >= _SPANS_AT_ONCE or sum(request.size for request in read) >= _BYTES_AT_ONCE:
            break
    store.events.append(rows, settings.caps, dated=True)
    for request in read:
        store.spool.remove(request)
    return True


def _parsed(parser: "Callable[[Export], Parsed]", body: bytes) -> "Parsed":
    from fleetwatch.ingest.otlp.parser import Export, Parsed

    try:
        return parser(Export("traces", body))
    except Exception:
        parser(Export("traces", b""))  # if this fails too, the request is not to blame
    try:
        return parser(Export("traces", body))
    except Exception as error:
        return Parsed(refusal=faults.described(error))
