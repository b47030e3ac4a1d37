"""Finds the tickets that have failed `max_attempts` times in a row."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from fleetwatch import display
from fleetwatch.alerts.rules import QUARANTINE
from fleetwatch.alerts.verdicts import FRESH, Reading, Verdict
from fleetwatch.config import AgentLimits, Settings
from fleetwatch.ingest.fingerprints import is_provider_error
from fleetwatch.ingest.fold.usage import whole_sum
from fleetwatch.metrics import attempts
from fleetwatch.metrics.attempts import Attempt
from fleetwatch.metrics.watched import Watched, micros
from fleetwatch.model.control import Resume, Scope, inside, ticket_of
from fleetwatch.store.database import Database

SUBJECT = "max_attempts"
_ABORTED = "asked to stop"  # how the client begins the detail of a run that `pause --abort` ended


class Streak(NamedTuple):
    """A ticket's failures since its last success."""

    scope: Scope
    failures: list[Attempt]

    @property
    def cost_usd(self) -> float | None:
        return whole_sum(run.cost_usd for run in self.failures)


def verdicts(db: Database, settings: Settings, resumes: Sequence[Resume], runs: Watched) -> Iterator[Verdict]:
    least = min(limits.max_attempts for limits in (AgentLimits(), *settings.limits.values()))
    for streak in _streaks(attempts.of_failing_tickets(db, runs, FRESH, least), resumes):
        most = settings.limits.get(streak.scope.get("agent") or "", AgentLimits()).max_attempts
        if (n := len(streak.failures)) >= most:
            first, last = streak.failures[0], streak.failures[-1]
            cost = "" if streak.cost_usd is None else f", for {display.money(streak.cost_usd)}"
            message = f"Quarantined: {display.counted(n, 'run')} in a row failed{cost} (max_attempts is {most})"
            reading = Reading("breached", message, first.at - 1, last.at, 0, 0, n, subject=SUBJECT)
            yield Verdict(QUARANTINE, streak.scope, reading)


def streaks(
    db: Database, settings: Settings, resumes: Sequence[Resume], now: datetime, tickets: Collection[str]
) -> list[Streak]:
    return list(_streaks(attempts.of_tickets(db, Watched(settings, now), tickets), resumes))


def _streaks(runs: Sequence[Attempt], resumes: Sequence[Resume]) -> Iterator[Streak]:
    releases = [r for r in resumes if ticket_of(r.scope) or QUARANTINE.name in (r.rules or ())]
    tickets = defaultdict(list)
    for run in runs:
        tickets[run.agent, run.tenant, run.ticket_id].append(run)
    for names, own in tickets.items():
        scope: Scope = {key: value for key, value in zip(("agent", "tenant", "ticket"), names, strict=True) if value}
        released_at = max((micros(resume.at) for resume in releases if inside(scope, resume.scope)), default=0)
        failures: list[Attempt] = []
        for run in (run for run in own if run.at > released_at):
            if run.succeeded:
                failures = []
            elif _is_its_own_fault(run):
                failures.append(run)
        yield Streak(scope, failures)


def _is_its_own_fault(run: Attempt) -> bool:
    if run.stop_reason == "error":
        return not is_provider_error(run.error_fingerprint)
    return not (run.stop_reason == "interrupted" and (run.stop_detail or "").startswith(_ABORTED))
