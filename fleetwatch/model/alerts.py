"""Alerts."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from fleetwatch.model.control import Scope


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
    hits: int | None = None  # of the n runs, where the metric is a share of runs
    usual: float | None = None  # the metric's value before it began, where the rule has learned one
    fingerprint: str | None = None  # the error that it is about
    notify: tuple[str, ...] = ()  # the notifiers that its rule names; none means all


class AlertChange(Struct, kw_only=True):
    """What notifiers are told of, in order."""

    seq: int
    kind: Literal["fired", "resolved"]
    alert: Alert
