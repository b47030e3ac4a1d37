"""Where a ticket stands, and which run its ship is credited to."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from fleetwatch.ingest.fold.usage import whole_sum
from fleetwatch.model.runs import OutcomeStatus
from fleetwatch.model.times import EARLIEST, LATEST
from fleetwatch.store.derived import Attempt, OutcomeRow, Standing

_UNTIMED_ORDER = get_args(OutcomeStatus)


def standings(attempts: list[Attempt], outcomes: list[OutcomeRow]) -> Iterator[Standing]:
    runs_of: dict[str | None, list[Attempt]] = defaultdict(list)
    outcomes_of: dict[str | None, list[OutcomeRow]] = defaultdict(list)
    for attempt in sorted(attempts, key=lambda run: (run.started_at or EARLIEST, run.run_id)):
        runs_of[attempt.ticket_id].append(attempt)
    for outcome in sorted(outcomes, key=_in_order):
        outcomes_of[outcome.ticket_id].append(outcome)
    for ticket, runs in runs_of.items():
        # An outcome that names a deploy makes that deploy's runs a ticket of their own.
        named = {outcome.deploy for outcome in outcomes_of[ticket]}
        parts = defaultdict(list)
        for run in runs:
            parts[run.deploy if run.deploy in named else None].append(run)
        for deploy, part in parts.items():
            heard = [outcome for outcome in outcomes_of[ticket] if outcome.deploy in (None, deploy)]
            yield from _stand(part, heard, runs)


def _in_order(outcome: OutcomeRow) -> tuple[object, ...]:
    # With no time, an opening comes before all else, and a revert after.
    at = outcome.at or (LATEST if outcome.status == "reverted" else EARLIEST)
    return at, _UNTIMED_ORDER.index(outcome.status), outcome.url or "", outcome.run_id or ""


def _stand(runs: list[Attempt], outcomes: list[OutcomeRow], all_runs: list[Attempt]) -> Iterator[Standing]:
    ships = _standing_ships(outcomes)
    others = [outcome.status for outcome in outcomes if outcome.status != "shipped"]
    status: OutcomeStatus | None = "shipped" if ships else others[-1] if others else None
    credited = _credited(ships[0], runs if ships[0].deploy else all_runs) if ships else None
    last_at = max(run.last_event_at for run in runs)
    whole = runs if ships and ships[0].deploy else all_runs
    for run in runs:
        if run is credited:
            cost, turns = whole_sum(run.cost_usd for run in whole), whole_sum(run.turns for run in whole)
            yield Standing(run.run_id, status, last_at, cost, turns, ships=True)
        else:
            yield Standing(run.run_id, status, last_at, None, None, ships=False)


def _standing_ships(outcomes: list[OutcomeRow]) -> list[OutcomeRow]:
    """The changes that are shipped and not reverted, oldest first."""
    ships: dict[str | None, OutcomeRow] = {}
    for outcome in outcomes:
        if outcome.status == "shipped":
            ships.setdefault(outcome.url, outcome)
        elif outcome.status == "reverted" and outcome.url is None:
            ships.clear()
        elif outcome.status == "reverted":
            ships.pop(outcome.url if outcome.url in ships else None, None)
    return list(ships.values())


def _credited(ship: OutcomeRow, runs: list[Attempt]) -> Attempt:
    begun = [run for run in runs if not (ship.at and run.started_at and run.started_at > ship.at)]
    return next((run for run in runs if run.run_id == ship.run_id), begun[-1] if begun else runs[0])
