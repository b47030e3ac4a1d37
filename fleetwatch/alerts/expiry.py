"""An agent whose claims are granted, and whose runs never report: the rules are blind to it."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from fleetwatch.alerts.verdicts import Reading, Verdict
from fleetwatch.config import Rule
from fleetwatch.metrics.watched import micros
from fleetwatch.store.claims import ClaimTable

LEAST_CLAIMS = 20  # in a row, since a harness may claim a ticket and then drop it
_LOOKED_BACK = timedelta(days=7)


def verdicts(claims: ClaimTable, rule: Rule, now: datetime) -> Iterator[Verdict]:
    for agent, expired, first, last in claims.expired_in_a_row(now - _LOOKED_BACK, now) if claims.has_any else ():
        if expired >= LEAST_CLAIMS:
            message = f"The last {expired:,} claims expired with no run, so no rule can see this work"
            reading = Reading("breached", message, micros(first), micros(last), expired, LEAST_CLAIMS, expired)
        else:
            reading = Reading("healthy", f"the last {expired} claims had no run" if expired else "claims have runs")
        yield Verdict(rule, {"agent": agent}, reading)
