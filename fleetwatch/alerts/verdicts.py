"""What a test says of one group of runs, and how that becomes an alert."""

from collections.abc import Sequence
from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple

from fleetwatch.config import Rule
from fleetwatch.metrics.watched import HOUR, when
from fleetwatch.model.alerts import Alert, Result
from fleetwatch.model.control import Scope

FRESH = HOUR  # a breach that no run has borne out for this long is history: it begins no alert
MOST_UNKNOWN = 0.2
Key = tuple[str, frozenset[tuple[str, str | None]], str | None, bool]


class Reading(NamedTuple):
    result: Result
    message: str
    since: int = 0
    at: int = 0  # when a breach was last borne out
    value: float = 0
    threshold: float = 0
    n: int = 0
    hits: int | None = None
    usual: float | None = None
    fingerprint: str | None = None


class Verdict(NamedTuple):
    rule: Rule
    group: Scope
    reading: Reading

    @property
    def key(self) -> Key:
        return self.rule.name, frozenset(self.group.items()), self.reading.fingerprint, self.reading.result == "error"

    def alert(self, now: datetime) -> Alert:
        rule, reading = self.rule, self.reading
        broken = reading.result == "error"
        metric = rule.metric or {"runaway_spend": "cost_usd", "new_error": "error_rate"}.get(rule.test, rule.test)
        identity = (rule.name, self.group, reading.fingerprint, broken, now)
        return Alert(
            id=blake2b(repr(identity).encode(), digest_size=5).hexdigest(),
            rule=rule.name,
            group=self.group,
            action="notify" if broken else rule.action,
            metric="rule_error" if broken else metric,
            value=reading.value,
            threshold=reading.threshold,
            n=reading.n,
            message=reading.message,
            since=now if broken else when(max(reading.since, 0)),
            fired_at=now,
            hits=reading.hits,
            usual=reading.usual,
            fingerprint=reading.fingerprint,
            notify=rule.notify,
            broken=broken,
        )


def key_of(alert: Alert) -> Key:
    return alert.rule, frozenset(alert.group.items()), alert.fingerprint, alert.broken


def failed(rule: Rule, error: Exception) -> Verdict:
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return Verdict(rule, {}, Reading("error", f"The rule cannot be evaluated, so it guards nothing: {cause}"))


class Present(NamedTuple):
    """What a group's settled runs cannot tell."""

    running: Sequence[tuple[int, int, float | None]] = ()  # when each began, when it was last heard, its cost so far
    excused_until: int = 0  # intake was held until then, so silence means nothing


class Track:
    """One test on one group, shown each settled run in order. It knows no clock and no database."""

    forgiven = -1 << 62  # runs that began before this are no evidence

    def see(self, at: int, began: int, ticket: int | None, value: Any) -> bool | None:
        """True if the verdict may have changed."""
        raise NotImplementedError

    def judge(self, now: int, present: Present) -> list[Reading]:
        raise NotImplementedError

    def resume(self, at: int, *, by_person: bool) -> None:
        self.forgiven = max(self.forgiven, at)
