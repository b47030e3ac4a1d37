"""The Data page: can these numbers be trusted?"""

from datetime import datetime

from fleetwatch import display
from fleetwatch.dashboard import gaps
from fleetwatch.dashboard.address import DATA, NOWHERE, RUNS, Address
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, listing, numbers, show, tag, with_code
from fleetwatch.dashboard.parts import heading, notice, pager, tile
from fleetwatch.operations import pages
from fleetwatch.operations.doctor import VIA_NAMES, Diagnosis
from fleetwatch.operations.service import Service
from fleetwatch.operations.views import Page

_ROWS = 50
_MEANINGS = {
    "Runs": "All stored runs, running ones too.",
    "Newest data": "The newest time in any run's records. Times in the future are ignored. "
    "A file's time counts only for a live agent with no dated run.",
    "Last outcome": "When a ticket was last said to be shipped, rejected, reverted or open.",
    "Figures and rules": "Whether every stored record has been counted, and live data is being judged.",
    "Rules last evaluated": "The server's last pass over the rules, which needs no open page.",
    "Last event": "The newest time in its records, not when its file was written.",
    "Lag": "How old the newest record of the last delivery was when it was stored.",
    "Repeats dropped": "Records that were stored already. They change no figure.",
    "Rejected": "Records that could not be read.",
    "Longest pause": "Its longest silence in the 30 days before its last event.",
    "Gap": "The reported cost less the priced, as a share of the priced.",
}


def render(service: Service, at: Address) -> None:
    found, page = pages.data(service, at.number("page") or 1)
    tiles = _tiles(found, is_judged=not service.gate.health.overdue(service.settings, found.now))
    show(heading("Can these numbers be trusted?", "the whole database, whatever the filters"), tiles)
    show(_findings(found))
    show(_sources(found))
    show(_channels(found))
    show(tag("div.beside", tag("div", _agents(found)), tag("div", _costs(found), _unpriced(found))))
    show(_faults(found), _rejected(found, page, at), _unmatched(found))


def _age(at: datetime | None, found: Diagnosis) -> Html:
    return tag("span", display.age(at, found.now), title=display.time(at)) if at else tag("span.dim", display.UNKNOWN)


def _runs(count: int, **query: str) -> Html:
    return link(NOWHERE.to(RUNS, **query), f"{count:,}") if count else tag("span.dim", "0")


def _some(shown: int, total: int) -> str | None:
    return f"{shown:,} of {total:,}; fleetwatch doctor --limit lists more" if total > shown else None


def _tile(title: str, *lines: Content) -> Html:
    return tile(defining(title, _MEANINGS[title]), *lines)


def _tiles(found: Diagnosis, *, is_judged: bool) -> Html:
    outcomes = found.outcomes
    waiting = link(NOWHERE.to(RUNS, **outcomes.query), display.counted(outcomes.runs_since, "run"))
    return tag(
        "div.tiles",
        _tile("Runs", _runs(found.runs), f"from {display.counted(len(found.sources), 'source')}"),
        _tile(
            "Newest data",
            _age(found.last_event_at, found),
            display.time(found.last_event_at) + display.BY_A_FILE * found.last_event_guessed
            if found.last_event_at
            else None,
        ),
        _tile(
            "Last outcome",
            tag(
                "span.warn" if outcomes.warning else "span", _age(outcomes.last_at, found) if outcomes.count else "none"
            ),
            joined(
                display.counted(outcomes.count, "outcome") if outcomes.count else None,
                f"{outcomes.untimed:,} with no time" if outcomes.untimed else None,
                (waiting, " waiting since" if outcomes.last_at else " waiting") if outcomes.runs_since else None,
                between=" · ",
            ),
        ),
        _tile("Figures and rules", *_progress(found, is_judged=is_judged)),
        _tile(
            "Rules last evaluated",
            _age(found.rules_evaluated_at, found) if found.rules_evaluated_at else "not yet",
            display.time(found.rules_evaluated_at) if found.rules_evaluated_at else None,
        ),
    )


def _progress(found: Diagnosis, *, is_judged: bool) -> tuple[Content, Content]:
    if (lag := found.fold_lag).records:
        return f"{display.span(lag.seconds)} behind", f"{display.counted(lag.records, 'record')} not yet counted"
    if not is_judged:
        return tag("b.bad", "not judged"), "the top of the page says why"
    return "up to date", "no record is waiting"


def _findings(found: Diagnosis) -> Html:
    items = [*map(gaps.problem, found.problems), *(gaps.gap(gap, NOWHERE) for gap in found.gaps)]
    if items:
        return joined(heading("Gaps, and how to close them"), tag("ul.gaps", (tag("li", item) for item in items)))
    if found.warnings or not found.runs:  # the first line of the page says what is amiss
        return joined()
    return notice(
        "No gap found: every record was read, and every run has its ticket, deploy, stop and cost.", kind="good"
    )


def _sources(found: Diagnosis) -> Html:
    counts = numbers("Events", "Last event", "Last received", "Lag", "Repeats dropped", "Rejected")
    rows = (
        (
            source.format,
            VIA_NAMES[source.via],
            f"{source.events:,}",
            _age(source.last_event_at, found),
            _age(source.received_at, found),
            display.span(source.lag_s),
            f"{source.repeats:,}",
            tag("b.bad", f"{source.rejected:,}") if source.rejected else "0",
        )
        for source in found.sources
    )
    return joined(
        heading("Sources"),
        listing("sources", {"Format": "name", "Came by": ""} | counts, rows, meanings=_MEANINGS),
    )


def _channels(found: Diagnosis) -> Html:
    if not found.channels:
        advice = "No notifier is set, so an alert pages nobody. Add a `[notifiers.NAME]` table to the settings."
        return joined(heading("Delivery"), tag("p.dim", with_code(advice)))
    rows = (
        (
            channel.name,
            channel.kind,
            _age(channel.delivered_at, found) if channel.delivered_at else tag("span.dim", "never"),
            _age(channel.failed_at, found) if channel.failed_at else tag("span.dim", "never"),
            f"{channel.waiting:,}",
            tag("b.bad", f"{channel.dropped:,}") if channel.dropped else "0",
            tag("b.bad", with_code(channel.error)) if channel.error else None,
        )
        for channel in found.channels
    )
    counts = numbers("Last delivery", "Last failure", "Waiting", "Dropped")
    return joined(
        heading("Delivery", with_code("`fleetwatch test-page` tries each notifier")),
        listing("channels", {"Channel": "name", "Kind": ""} | counts | {"Trouble": "prose"}, rows),
    )


def _agents(found: Diagnosis) -> Html | None:
    skewed = {skew.agent for skew in found.clock_skews}
    rows = [
        (
            agent.agent or "(no agent)",
            _runs(agent.runs, agent=agent.agent or ""),
            joined(
                tag("b.warn", "quiet") if agent.quiet else None,
                tag("b.warn", "clock skew") if agent.agent in skewed else None,
                (_age(agent.last_event_at, found), display.BY_A_FILE if agent.last_event_guessed else None),
                between=" · ",
            ),
            display.span(agent.longest_pause_s),
        )
        for agent in found.agents[:_ROWS]
    ]
    head = {"Agent": "name"} | numbers("Runs", "Last event", "Longest pause")
    title = heading("Agents", _some(len(rows), len(found.agents)))
    return (
        joined(title, listing("agents", head, rows, meanings={"Longest pause": _MEANINGS["Longest pause"]}))
        if rows
        else None
    )


def _costs(found: Diagnosis) -> Html | None:
    places = display.money_places(check.priced_cost_usd for check in found.costs)
    rows = [
        (
            check.model or "(no model)",
            _runs(check.runs, model=check.model or "", gap="cost_compared"),
            display.money(check.reported_cost_usd, places),
            display.money(check.priced_cost_usd, places),
            tag("b.warn", check.signed_gap) if check.flagged else check.signed_gap,
            _runs(check.differing_runs, model=check.model or "", gap="cost_differs"),
        )
        for check in found.costs[:_ROWS]
    ]
    head = {"Model": "name"} | numbers("Runs", "Reported", "Priced", "Gap", "Runs that differ")
    unchecked = tag("p.dim", "No settled run has both its source's cost and priced tokens, so neither is checked.")
    title = heading("Reported against priced cost", _some(len(rows), len(found.costs)))
    return (
        joined(title, listing("costs", head, rows, meanings={"Gap": _MEANINGS["Gap"]}) if rows else unchecked)
        if found.runs
        else None
    )


def _unpriced(found: Diagnosis) -> Html | None:
    rows = [(each.model, _runs(each.runs, unpriced=each.model)) for each in found.unpriced_models[:_ROWS]]
    title = heading("Models with no price", _some(len(rows), len(found.unpriced_models)))
    return joined(title, listing("unpriced", {"Model": "name", "Runs": "number"}, rows)) if rows else None


def _faults(found: Diagnosis) -> Html | None:
    rows = [(fault.file, None if fault.line is None else str(fault.line), fault.cause) for fault in found.faults]
    head = {"File or route": "prose.place", "Line": "number", "Cause": "prose"}
    title = heading("Records that fleetwatch failed on", _some(len(rows), found.fault_count))
    return joined(title, listing("faults", head, rows)) if rows else None


def _rejected(found: Diagnosis, page: Page, at: Address) -> Html | None:
    rows = [
        (line.file, None if line.line is None else str(line.line), line.format, tag("div.clamped", line.cause))
        for line in found.rejected_lines
    ]
    head = {"File or route": "prose.place", "Line": "number", "Format": "", "Cause": "prose"}
    title = heading("Rejected lines", "the latest load first", aside=pager(page, "line", at, DATA))
    return joined(title, listing("rejected", head, rows)) if rows else None


def _unmatched(found: Diagnosis) -> Html | None:
    # An address from a file is shown and not linked: it could lead anywhere.
    rows = [(change.url, change.title, change.state, change.why) for change in found.unmatched_changes]
    head = {"Change": "prose.place", "Title": "name", "State": "", "Why": "prose"}
    title = heading("Pull requests and other changes that match no ticket", _some(len(rows), found.unmatched))
    return joined(title, listing("unmatched", head, rows)) if rows else None
