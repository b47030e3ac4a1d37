"""`status`, `runs`, `tickets` and `metrics`."""

from typing import Annotated

from cyclopts import Parameter, validators

from fleetwatch import display
from fleetwatch.cli.options import EVERYTHING, HERE, LOOK, Csv, Json, Where, Which, app
from fleetwatch.cli.output import note, one_line, print_csv, print_json, print_table, say
from fleetwatch.metrics import METRICS
from fleetwatch.metrics.listings import Order
from fleetwatch.model.errors import UsageError
from fleetwatch.model.figures import Figures
from fleetwatch.model.runs import Run, Ticket
from fleetwatch.operations import reading

_LISTED = 3  # holds or alerts, so that `status` fits one screen
_LINE_CHARS = 230
_CERTAINTY = ("n", "low", "high")


def _printed(rows: list[object], columns: list[str], json: bool, csv: bool) -> bool:
    if json and csv:
        raise UsageError("give --json or --csv, not both")
    if json:
        print_json(rows)
    elif csv:
        print_csv(rows, columns)
    elif not rows:
        note("Nothing matches.")
    return json or csv or not rows


@app.command(group=LOOK)
def status(*, json: Json = False, which: Which = EVERYTHING, where: Where = HERE) -> None:
    """Say whether the fleet is healthy: the gate, alerts and headline figures."""
    found = where.call(reading.status, which.filters)
    figures = found.metrics
    if json:
        fields = {key: getattr(found, key) for key in ("gate", "alerts", "last_event_at", "warnings", "outcomes")}
        return print_json({**fields, "metrics": figures.flat()})

    def value(key: str) -> str:
        return display.figure(figures.measures[key].value, METRICS[key].unit)

    fresh = f"newest data {display.age(found.last_event_at, found.now)}" if found.last_event_at else "no data yet"
    say(f"{'OPEN' if found.gate.open else 'PAUSED'} · {fresh}")
    alerts = [f"{a.rule} ({a.id}) for {display.scope(a.group)}: {a.message}" for a in found.alerts]
    stale = found.outcomes.warning  # said beside the figure that it spoils
    notes = [warning for warning in found.warnings if warning != stale]
    for kind, lines in (("Hold", found.gate.reasons), ("Alert", alerts), ("Note", notes)):
        shown = lines if len(lines) <= _LISTED else [*lines[: _LISTED - 1], f"and {len(lines) - _LISTED + 1} more"]
        for line in shown:
            say(f"{kind}: {_abridged(one_line(line, len(line)))}")
    if not figures.stop_reasons and found.last_event_at:
        return say("No run matches these filters.")
    if not figures.stop_reasons:
        return say("No runs. Load some with `fleetwatch ingest PATH`, or try `fleetwatch demo`.")
    stops = ", ".join(f"{count:,} {reason}" for reason, count in figures.stop_reasons.items())
    rates = (
        "success_rate",
        "max_turns_share",
        "error_rate",
        "budget_breach_rate",
        "denial_rate",
        "cache_hit_rate",
    )
    rows = [
        ("Runs", f"{value('runs')}: {stops}"),
        *((METRICS[key].title, f"{value(key)} {_certainty(figures, key)}") for key in rates),
        ("Turns per run", f"p50 {value('turns_p50')}, p90 {value('turns_p90')}"),
        ("Cost per run", f"p50 {value('cost_p50')}, p90 {value('cost_p90')}"),
        (
            "Spend",
            f"{value('cost_usd')}: {value('pending_cost_usd')} pending, {value('unattributed_cost_usd')} unattributed",
        ),
        (
            "Cost per shipped ticket",
            f"{value('cost_per_shipped_ticket')} ({value('shipped_tickets')} shipped, {value('open_tickets')} open)",
        ),
    ]
    say()
    for title, text in rows:
        say(f"{title:<25}{text}")
    if stale:
        say(f"Note: {stale} See `fleetwatch doctor`.")
    return None


def _abridged(line: str) -> str:
    """Cut in the middle, since a hold's line ends with who placed it, and when."""
    half = _LINE_CHARS // 2
    return line if len(line) <= _LINE_CHARS else f"{line[:half]}…{line[-half:]}"


def _certainty(figures: Figures, key: str) -> str:
    measure = figures.measures[key]
    bounds = display.interval(measure.low, measure.high, METRICS[key].unit)
    return f"(n={measure.n:,}{'; ' + bounds if bounds else ''})"


@app.command(group=LOOK)
def runs(
    *,
    order: Order = "oldest",
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=10**12))] = None,
    json: Json = False,
    csv: Csv = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """List runs, oldest first.

    Parameters
    ----------
    order
        Which come first.
    limit
        List at most this many.
    """
    found = where.call(reading.runs, reading.RunsRequest(which.filters, order, limit))
    if not _printed(list(found), list(Run.__struct_fields__), json, csv):
        rows = (
            (
                f"{run.started_at:%Y-%m-%d %H:%M}" if run.started_at else display.UNKNOWN,
                run.run_id,
                run.agent or "",
                run.ticket_id or "",
                run.stop_reason,
                display.number(run.turns),
                display.run_cost(run.cost_usd, run.cost_source),
            )
            for run in found
        )
        print_table(("Started (UTC)", "Run", "Agent", "Ticket", "Stop", "Turns", "Cost"), rows, numbers_from=5)


@app.command(group=LOOK)
def tickets(*, json: Json = False, csv: Csv = False, which: Which = EVERYTHING, where: Where = HERE) -> None:
    """List tickets with their status and what their runs cost."""
    found = where.call(reading.tickets, which.filters)
    if not _printed(list(found), list(Ticket.__struct_fields__), json, csv):
        rows = (
            (
                t.ticket_id,
                t.status,
                str(t.runs),
                display.number(t.turns),
                display.money(t.cost_usd),
                display.number(t.review_minutes),
            )
            for t in found
        )
        print_table(("Ticket", "Status", "Runs", "Turns", "Cost", "Review min"), rows, numbers_from=2)


def _certainties(figures: Figures) -> dict[str, object]:
    return {f"{key}_{part}": getattr(m, part) for key, m in figures.measures.items() for part in _CERTAINTY}


@app.command(group=LOOK)
def metrics(
    *,
    by: list[str] | None = None,
    json: Json = False,
    csv: Csv = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """Print every metric, with its n and 95% interval.

    Parameters
    ----------
    by
        Group by these, with commas between: agent, deploy, tenant, model, ticket, hour, day, week, or a label.
    """
    keys = tuple(dict.fromkeys(key.strip() for keys in by or () for key in keys.split(",") if key.strip()))
    groups = where.call(reading.metrics, reading.MetricsRequest(which.filters, keys))
    columns = [*keys, *METRICS, "stop_reasons", *(f"{key}_{part}" for key in METRICS for part in _CERTAINTY)]
    if _printed([figures.flat() | (_certainties(figures) if csv else {}) for figures in groups], columns, json, csv):
        return
    for figures in groups:
        if keys:
            say(f"\n{one_line(display.scope(figures.group))}")
        measured = [(key, METRICS[key].unit, measure) for key, measure in figures.measures.items()]
        measured += [(f"cache: {name}", "share", measure) for name, measure in figures.named_caches.items()]
        rows = [
            (key, display.figure(m.value, unit), f"{m.n:,}", display.interval(m.low, m.high, unit))
            for key, unit, m in measured
        ]
        rows[1:1] = [(f"· {reason}", f"{count:,}", "", "") for reason, count in figures.stop_reasons.items()]
        print_table(("Metric", "Value", "n", "95% interval"), rows, numbers_from=1)
