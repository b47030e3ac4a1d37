"""What the Session page shows."""

from msgspec import Struct

from fleetwatch.metrics import charts, findings, listings, marks
from fleetwatch.metrics.charts import TurnBar
from fleetwatch.metrics.cost_split import CostSplit, cost_split
from fleetwatch.metrics.marks import Mark
from fleetwatch.model.errors import NotFound
from fleetwatch.model.findings import Finding
from fleetwatch.model.runs import Run, ShownStep
from fleetwatch.operations import showing
from fleetwatch.operations.service import Service
from fleetwatch.operations.showing import Budget, SourceRecord, TicketOutcome
from fleetwatch.operations.views import Page, page_of

STEPS_A_PAGE, RECORDS_A_PAGE, SIBLINGS_A_PAGE = 100, 20, 10
_STEP_CHARS = 1500


class Subagent(Struct):
    turns: int
    cost_usd: float | None


class Session(Struct, kw_only=True):
    run: Run
    runs: list[Run]  # a page of all that the id names, and of the other attempts at this run's ticket
    runs_page: Page
    budgets: list[Budget]
    outcomes: list[TicketOutcome]
    findings: list[Finding]
    clean: list[str]  # the failure classes that were looked for and not found
    marks: list[Mark]
    split: CostSplit
    bars: list[TurnBar]
    unlisted_cost_usd: float | None  # spend that belongs to no turn
    subagents: dict[str, Subagent]
    steps: list[ShownStep]
    steps_page: Page


def session(
    service: Service, name: str, run_id: str | None, number: int, runs_number: int | None, seq: int | None = None
) -> Session:
    """One run of those that `name` stands for: the one asked for, else the latest. `seq` picks the page of steps."""
    db = service.store.db
    with db.transaction():  # the fold may replace the run meanwhile
        named = showing.runs_named(service, name)
        run = _chosen(service, name, named, run_id)
        runs = showing.with_attempts(service, named, [run])
        steps, found = listings.steps(db, [run.run_id]), findings.of_runs(db, [run.run_id])
    place = [other.run_id for other in runs].index(run.run_id)
    runs_page = page_of(runs_number or place // SIBLINGS_A_PAGE + 1, len(runs), SIBLINGS_A_PAGE)
    timeline = marks.nested(steps)
    number = next((i // STEPS_A_PAGE + 1 for i, step in enumerate(timeline) if step.seq == seq), number)
    page = page_of(number, len(steps), STEPS_A_PAGE)
    split = cost_split(run, steps, service.prices)
    dearest = {result.seq for result in split.dearest_results}
    showing.read_texts(service, timeline[page.part] + [step for step in steps if step.seq in dearest], _STEP_CHARS)
    showing.name_dearest(split, steps)
    return Session(
        run=run,
        runs=runs[runs_page.part],
        runs_page=runs_page,
        budgets=showing.budgets(run),
        outcomes=showing.outcomes(service, [run]),
        findings=found,
        clean=showing.clean(service, run),
        marks=marks.of_run(steps, found),
        split=split,
        bars=charts.turn_bars(steps),
        unlisted_cost_usd=sum(step.cost_usd or 0 for step in steps if step.type != "model_call") or None,
        subagents=_subagents(steps),
        steps=timeline[page.part],
        steps_page=page,
    )


def _chosen(service: Service, name: str, named: list[Run], run_id: str | None) -> Run:
    if not run_id:
        return named[-1]
    ids = {run_id, listings.present_id(service.store.db, run_id)}  # an id that the run has since lost still finds it
    runs = named if any(run.run_id in ids for run in named) else showing.with_attempts(service, named, named)
    if (run := next((run for run in runs if run.run_id in ids), None)) is None:
        raise NotFound(f"{name} has no such run")
    return run


def _subagents(steps: list[ShownStep]) -> dict[str, Subagent]:
    calls: dict[str, list[ShownStep]] = {}
    for step in steps:
        if step.subagent and step.type == "model_call":
            calls.setdefault(step.subagent, []).append(step)
    return {name: Subagent(sum(not c.side_call for c in own), charts.cost_of(own)) for name, own in calls.items()}


def records(service: Service, run_id: str, number: int) -> tuple[list[SourceRecord], Page]:
    """Every record that was folded with a run, so also those that are no step: its result, or its row of a CSV."""
    store = service.store
    units = store.links.units(listings.scopes(store.db, [run_id]), by_owner=True)
    scopes = [scope for unit in units for scope in unit]
    page = page_of(number, store.events.good_count(scopes), RECORDS_A_PAGE)
    return [SourceRecord(*row) for row in store.events.texts(scopes, RECORDS_A_PAGE, page.first - 1)], page
