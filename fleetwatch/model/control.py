"""The gate, and who moved it."""

from datetime import datetime

from msgspec import Struct

# Keys are agent, deploy, tenant or a label's name. None stands for the runs that have no such value.
Scope = dict[str, str | None]


class Hold(Struct, kw_only=True):
    """One reason to keep intake shut."""

    id: str
    scope: Scope
    reason: str
    by: str
    at: datetime
    alert_id: str | None = None
    abort: bool = False  # it also asks running work to stop


class Resume(Struct, kw_only=True):
    scope: Scope
    reason: str
    by: str
    at: datetime


class GateAnswer(Struct):
    open: bool
    reasons: list[str]
    holds: list[Hold]


class AuditEntry(Struct, kw_only=True):
    at: datetime
    by: str
    action: str  # such as pause, resume, probe, snooze
    scope: Scope = {}
    reason: str = ""
    alert_id: str | None = None
