"""Alerts and the gate."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

# Keys are agent, deploy, tenant or a label's name. None stands for the runs that have no such value.
Scope = dict[str, str | None]


class Alert(Struct, kw_only=True):
    """One period in which a rule held for one group of runs."""

    id: str
    rule: str
    group: Scope
    action: Literal["pause", "notify"]
    metric: str
    value: float
    threshold: float
    n: int
    message: str
    since: datetime  # the start of the window that it first fired on
    fired_at: datetime
    resolved_at: datetime | None = None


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
