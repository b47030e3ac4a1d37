"""Alerts."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from fleetwatch.model.control import Scope, inside

Result = Literal["breached", "healthy", "too_little_data", "error"]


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
    since: datetime  # the runs behind it settled after this: its first window's start, or the change point
    fired_at: datetime
    resolved_at: datetime | None = None
    hits: int | None = None  # of the n runs, where the metric is a share of runs
    usual: float | None = None  # the metric's value before it began, where the rule has learned one
    fingerprint: str | None = None  # the error that it is about
    notify: tuple[str, ...] = ()  # the notifiers that its rule names; none means all
    broken: bool = False  # it says that the rule itself fails, and nothing of the fleet


class AlertChange(Struct, kw_only=True):
    """What notifiers are told of, in order."""

    seq: int
    kind: Literal["fired", "resolved"]
    alert: Alert


class Snooze(Struct, kw_only=True):
    """Until it expires, the rule begins no alert inside the scope."""

    id: str
    rule: str
    scope: Scope
    reason: str
    by: str
    at: datetime
    until: datetime

    def covers(self, rule: str, group: Scope) -> bool:
        return rule == self.rule and inside(group, self.scope)
