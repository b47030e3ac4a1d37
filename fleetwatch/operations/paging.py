"""The API's listings, by limit and offset."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from fleetwatch.metrics import listings
from fleetwatch.metrics.listings import Order
from fleetwatch.model.filters import Filters
from fleetwatch.model.runs import Run
from fleetwatch.operations import gating
from fleetwatch.operations.long_list import LongList
from fleetwatch.operations.service import Service

_MOST = 10**12
_Count = Annotated[int, Meta(ge=0, le=_MOST)]


class Paging(Struct, frozen=True, kw_only=True):
    limit: _Count | None = None
    offset: _Count = 0


class RunsPaging(Paging, frozen=True, kw_only=True):
    order: Order = "oldest"


class Part(NamedTuple):
    rows: Sequence[object] | LongList[Run]
    more: bool


def of(rows: Sequence[object], paging: Paging) -> Part:
    end = len(rows) if paging.limit is None else paging.offset + paging.limit
    return Part(rows[paging.offset : end], end < len(rows))


def runs(service: Service, filters: Filters, paging: RunsPaging) -> Part:
    limit = (_MOST if paging.offset else None) if paging.limit is None else paging.limit + 1
    selection = service.select(filters)
    with closing(listings.each_run(service.store.db, selection, paging.order, limit, paging.offset)) as found:
        return Part(LongList.of(Run, islice(found, paging.limit)), bool(list(found)))


def audit(service: Service, filters: Filters, paging: Paging) -> Part:
    """Pages go back from the newest entry, and each lists its oldest first."""
    limit = None if paging.limit is None else paging.offset + paging.limit + 1
    page = of(gating.audit(service, gating.AuditRequest(filters, limit))[::-1], paging)
    return Part(list(page.rows)[::-1], page.more)
