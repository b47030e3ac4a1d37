"""Loading a file for a caller, whose token may be an agent's, and bound to a tenant."""

import re
from collections.abc import Iterable
from copy import copy
from typing import Any, cast

from msgspec.structs import asdict, replace

from fleetwatch.ingest import tenancy
from fleetwatch.ingest.loader import LoadReport, Source
from fleetwatch.model.access import Caller, Forbidden
from fleetwatch.model.changes import PATTERN_LABEL
from fleetwatch.model.errors import UsageError
from fleetwatch.model.events import Labels
from fleetwatch.operations import loading
from fleetwatch.operations.loading import IngestRequest
from fleetwatch.operations.service import Service
from fleetwatch.store.events import EventLog, EventRow
from fleetwatch.store.store import Store


class _Untrusted(IngestRequest, frozen=True, kw_only=True):
    """Its pattern runs in RE2. Python's own can be made to hold the interpreter, and the gate with it, for hours."""

    def labels_for(self, path: str) -> Labels:
        ticket = _last_match(self.ticket_pattern, path) if self.ticket_pattern else None
        return IngestRequest.labels_for(replace(self, ticket_pattern=None, ticket=ticket or self.ticket), path)


def _last_match(pattern: str, path: str) -> str | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    groups = "\2".join(f"\\{number}" for number in (*range(1, re.compile(pattern).groups + 1)[:9], 0))
    try:
        marked: str = pc.replace_substring_regex(path, pattern, f"\1{groups}\1").as_py()
    except pa.ArrowInvalid as error:
        raise UsageError(f"with an ingest token, the ticket pattern is one of RE2's: {error}") from None
    return next((part for match in reversed(marked.split("\1")[1::2]) for part in match.split("\2") if part), None)


class _BoundLog:
    """The event log, as a tenant's token writes to it."""

    def __init__(self, store: Store, tenant: str) -> None:
        self._store, self._tenant = store, tenant
        self.refused = LoadReport()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store.events, name)

    def append(self, rows: Iterable[EventRow], *args: Any, **options: Any) -> int:
        bound = tenancy.bound(self._store, sent := list(rows), self._tenant)
        for before, row in zip(sent, bound, strict=True):
            if row.error and not before.error:
                self.refused.reject(row.source, row.position, row.error)
                self.refused.repeats -= 1  # the loader took it for a good one
        return self._store.events.append(bound, *args, **options)


def upload(service: Service, caller: Caller, request: IngestRequest, files: Iterable[Source]) -> LoadReport:
    if caller.role == "ingest":
        if request.labels.get(PATTERN_LABEL):
            raise Forbidden("a ticket pattern for pull requests needs an operator token")
        request = _Untrusted(**asdict(request))
    if not caller.tenant:
        return loading.ingest(service, request, files)
    service.fold()  # ids are checked against the runs
    log, bound = _BoundLog(service.store, caller.tenant), copy(service)
    bound.store = copy(service.store)
    bound.store.events = cast(EventLog, log)
    report = loading.ingest(bound, replace(request, tenant=caller.tenant), files)
    report.add(log.refused)
    return report
