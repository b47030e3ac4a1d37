"""Loading a file for a caller, whose token may be an agent's, and bound to a tenant."""

import re
from collections.abc import Iterable
from functools import partial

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


def upload(service: Service, caller: Caller, request: IngestRequest, files: Iterable[Source]) -> LoadReport:
    if caller.role == "ingest":
        if request.labels.get(PATTERN_LABEL):
            raise Forbidden("a ticket pattern for pull requests needs an operator token")
        request = _Untrusted(**asdict(request))
    if not caller.tenant:
        return loading.ingest(service, request, files)
    service.fold()  # ids are checked against the runs
    bind = partial(tenancy.bound, service.store, tenant=caller.tenant)
    return loading.ingest(service, replace(request, tenant=caller.tenant), files, bind=bind)
