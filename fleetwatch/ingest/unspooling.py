"""Reads spooled requests into events. One is removed only after its commit, and reading it twice adds nothing."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fleetwatch.config import Settings
from fleetwatch.model.errors import Failure
from fleetwatch.store.events import EventRow
from fleetwatch.store.spool import Spooled
from fleetwatch.store.store import Store

if TYPE_CHECKING:
    from fleetwatch.ingest.otlp.parser import Export, Parsed

_SPANS_AT_ONCE = 4000
_BYTES_AT_ONCE = 16 * 2**20


def unspool(store: Store, settings: Settings, parser: "Callable[[Export], Parsed] | None" = None) -> bool:
    """Reads the oldest requests. Returns whether there were any."""
    if not (waiting := store.spool.waiting()):
        return False
    from fleetwatch.ingest.otlp.parser import Export, parse  # protobuf, which most commands never need

    rows: list[EventRow] = []
    read: list[Spooled] = []
    for request in waiting:
        try:
            parsed = (parser or parse)(Export("traces", request.path.read_bytes()))
        except FileNotFoundError:
            store.spool.remove(request)
            raise Failure(f"{request.path} was deleted before it was read, so its spans are lost") from None
        if parsed.refusal:
            store.spool.remove(request, keep_as=".unreadable")
            raise Failure(f"{request.path.with_suffix('.unreadable')} is set aside: {parsed.refusal}")
        rows += parsed.rows
        read.append(request)
        if len(rows) >= _SPANS_AT_ONCE or sum(request.size for request in read) >= _BYTES_AT_ONCE:
            break
    store.events.append(rows, settings.caps, dated=True)
    for request in read:
        store.spool.remove(request)
    return True
