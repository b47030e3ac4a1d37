"""Loading a file for a caller, whose token may be an agent's, and bound to a tenant or a claim."""

import re
from collections.abc import Iterable
from functools import partial

from msgspec.structs import asdict, replace

from fleetwatch.ingest import binding
from fleetwatch.ingest.loader import LoadReport, Source
from fleetwatch.model.access import Caller, Forbidden
from fleetwatch.model.changes import PATTERN_LABEL
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import loading
from fleetwatch.operations.loading import IngestRequest
from fleetwatch.operations.service import Service


class _Untrusted(IngestRequest, frozen=True, kw_only=True):
    """Its pattern runs in RE2. Python's own can be made to hold the interpreter, and the gate with it, for hours."""

    def _matches(self, pattern: str, path: str) -> Iterable[re.Match[str]]:
        import re2

        options = re2.Options()
        options.log_errors = False
        try:
            return list(re2.compile(pattern, options).finditer(path))
        except re2.error as error:
            cause = error.args[0].decode(errors="replace")
            raise UsageError(f"with an ingest or run token, the ticket pattern is one of RE2's: {cause}") from None


def upload(service: Service, caller: Caller, request: IngestRequest, files: Iterable[Source]) -> LoadReport:
    if caller.role in ("ingest", "run"):
        if request.labels.get(PATTERN_LABEL):
            raise Forbidden("a ticket pattern for pull requests needs an operator token")
        request = _Untrusted(**asdict(request))
    if not binding.is_bound(caller):
        return loading.ingest(service, request, files)
    bind = partial(binding.bound, sender=caller)
    return loading.ingest(service, replace(request, tenant=caller.tenant), files, bind=bind)
