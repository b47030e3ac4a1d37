"""`doctor`."""

import shlex
from collections.abc import Sequence
from datetime import datetime

from fleetwatch import display
from fleetwatch.cli.layout import Cell, Dollars, cut
from fleetwatch.cli.options import HERE, Count, Json, Where
from fleetwatch.cli.output import paragraph, print_json, print_table, say
from fleetwatch.display import one_line
from fleetwatch.metrics.gaps import Gap
from fleetwatch.metrics.sources import RejectedLine
from fleetwatch.model.filters import Filters
from fleetwatch.operations import doctor as operation
from fleetwatch.operations.doctor import VIA_NAMES, Diagnosis, DoctorRequest
from fleetwatch.store.faults import Fault

_LISTED, _LISTED_IN_JSON, _MODELS_NAMED = 10, 100, 3


def doctor(
    *,
    limit: Count = None,
    json: Json = False,
    where: Where = HERE,
) -> None:
    """Say whether the figures can be trusted: what each source sent, what is missing, and how to close each gap.

    Parameters
    ----------
    limit
        List at most this many of each kind: 10, or with --json 100 rejected lines and pull requests.
    """
    most = limit if limit is not None else _LISTED_IN_JSON if json else _LISTED
    found = where.call(operation.doctor, DoctorRequest(most))
    if json:
        return print_json(found)
    if found.sources or found.findings:
        _summary(found)
    else:
        say("No data yet. Load some with `fleetwatch ingest PATH`, or try `fleetwatch demo`.")
    _alerting(found)
    _sources(found, most)
    _costs(found, most)
    _lists(found)
    return None


def _summary(found: Diagnosis) -> None:
    verdict = f"{display.counted(found.findings, 'thing')} to look at" if found.findings else "No gap found"
    fresh = f" · newest data {_age(found.last_event_at, found)}" if found.last_event_at else ""
    fresh += display.BY_A_FILE * found.last_event_guessed
    _wrapped(f"{verdict} · {display.counted(found.runs, 'run')}{fresh}")
    if found.findings:
        say()
    for warning in found.warnings:
        _wrapped(warning, "! ")
    for problem in found.problems:
        _wrapped(f"Agent {cut(problem.agent, 60)} {problem.what}" if problem.agent else problem.what, "! ")
        _wrapped(problem.fix, "  ")
    for gap in found.gaps:
        names = ", ".join(cut(name, 60) for name in gap.names[:_MODELS_NAMED]) + ", …" * (
            len(gap.names) > _MODELS_NAMED
        )
        _wrapped(f"{display.counted(gap.runs, 'run')} {gap.what}.", "! ")
        _wrapped(f"{gap.fix} ({names})" if names else gap.fix, "  ")
        _wrapped(f"See: {_listing(gap)}", "  ")
    outcomes, lag = found.outcomes, found.fold_lag
    last = f", the last {_age(outcomes.last_at, found)}" if outcomes.last_at else ""
    untimed = f"; {outcomes.untimed:,} with no time of their own" if outcomes.untimed else ""
    behind = f"{display.span(lag.seconds)} behind, {display.counted(lag.records, 'record')} waiting"
    say()
    _wrapped(f"{outcomes.count:,}{last}{untimed}" if outcomes.count else "none", "Outcomes  ")
    _wrapped(behind if lag.records else "up to date", "Figures   ")
    _wrapped(f"{found.price_table.name}, {display.counted(found.price_table.age_days, 'day')} old", "Prices    ")


def _alerting(found: Diagnosis) -> None:
    last = (
        f"last evaluated {_age(found.rules_evaluated_at, found)}" if found.rules_evaluated_at else "not yet evaluated"
    )
    _wrapped(last if found.serving else "not being evaluated: no server runs", "Rules     ")
    if not found.channels:
        _wrapped("no notifier is set, so an alert pages nobody", "Delivery  ")
    channels = [
        (
            channel.name,
            channel.kind,
            _age(channel.delivered_at, found) if channel.delivered_at else "never",
            f"{channel.waiting:,}",
            f"{channel.dropped:,}",
            "failing" if channel.error else "",
        )
        for channel in found.channels
    ]
    _table(("Channel", "Kind", "Last delivery", "Waiting", "Dropped", ""), channels, len(channels))


def _listing(gap: Gap) -> str:
    """The command that lists a gap's runs, or its page where no flag selects them."""
    [(key, value)] = gap.query.items()
    if key in Filters.__struct_fields__:
        return shlex.join(["fleetwatch", "runs", f"--{key.replace('_', '-')}", value])
    return f"/runs?{key}={value} in the dashboard"


def _sources(found: Diagnosis, most: int) -> None:
    sources = [
        (
            f"{source.format}, {VIA_NAMES[source.via].removeprefix('the ')}",
            f"{source.events:,}",
            _age(source.last_event_at, found),
            display.span(source.lag_s),
            f"{source.repeats:,}",
            f"{source.rejected:,}",
        )
        for source in found.sources
    ]
    _table(("Source", "Events", "Last event", "Lag", "Repeats", "Rejected"), sources, len(sources))
    agents = [
        (
            a.agent or "(no agent)",
            f"{a.runs:,}",
            _age(a.last_event_at, found) + display.BY_A_FILE * bool(a.last_event_guessed),
            "quiet" * a.quiet,
        )
        for a in found.agents
    ]
    _table(("Agent", "Runs", "Last event", ""), agents, most)


def _costs(found: Diagnosis, most: int) -> None:
    _table(("Model with no price", "Runs"), [(each.model, f"{each.runs:,}") for each in found.unpriced_models], most)
    costs = [
        (
            check.model or "(no model)",
            f"{check.runs:,}",
            Dollars(check.reported_cost_usd),
            Dollars(check.priced_cost_usd),
            check.signed_gap,
            f"{check.differing_runs:,}",
        )
        for check in found.costs
    ]
    _table(("Cost by model", "Runs", "Reported", "Priced", "Gap", "Differing"), costs, most)


def _lists(found: Diagnosis) -> None:
    if found.fault_count:
        say("\nRecords that fleetwatch failed on")
        _places(found.faults, found.fault_count)
    if found.rejected:
        say("\nRejected lines")
        _places(found.rejected_lines, found.rejected)
    if found.unmatched:
        say("\nPull requests and other changes that match no ticket")
        for change in found.unmatched_changes:
            _wrapped(f"{cut(change.url, 300)} ({change.state}) {cut(change.title, 76)}", "- ")
            _wrapped(change.why, "  ")
        _more(found.unmatched - len(found.unmatched_changes))


def _places(lines: Sequence[RejectedLine | Fault], total: int) -> None:
    for line in lines:
        place = line.file if line.line is None else f"{line.file}:{line.line}"
        _wrapped(f"{one_line(place, 600)}: {one_line(line.cause, 300)}", "- ")
    _more(total - len(lines))


def _age(at: datetime | None, found: Diagnosis) -> str:
    return display.age(at, found.now) if at else display.UNKNOWN


def _more(count: int) -> None:
    if count > 0:
        say(f"and {count:,} more, which a higher --limit lists")


def _table(header: Sequence[str], rows: Sequence[Sequence[Cell]], most: int) -> None:
    if rows:
        say()
        print_table(header, [(cut(str(name), 60), *figures) for name, *figures in rows[:most]], numbers_from=1)
        _more(len(rows) - most)


def _wrapped(text: str, lead: str = "") -> None:
    paragraph(text, lead, " " * len(lead))
