"""The Session page: what happened in a run, and where the money went."""

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import filters, postmortem, steps, turn_charts
from fleetwatch.dashboard.address import NOWHERE, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, show, tag
from fleetwatch.dashboard.parts import OF_A_RUN, breached, heading, notice, pager, runs_table, stop, tile
from fleetwatch.model.runs import Run
from fleetwatch.operations import session_page, showing
from fleetwatch.operations.naming import Ambiguous
from fleetwatch.operations.service import Service
from fleetwatch.operations.session_page import Session
from fleetwatch.operations.showing import BUDGET_UNITS, Budget, TicketOutcome

_COST_SOURCES = {
    "reported": "reported by the source",
    "priced": "priced from its tokens",
    "partial": "only partly known",
    "unknown": "the source does not tell",
}
_MEANINGS = OF_A_RUN | {
    "Tool calls": "Those of the main agent and of its subagents.",
    "Tokens": "Four kinds that do not overlap, with the subagents'. Output holds reasoning.",
}
_MOST_FILES = 20
_MOST_OUTCOMES = 6


def render(service: Service, at: Address) -> None:
    top = st.container(horizontal=True, vertical_alignment="center")
    with top:
        filters.text_box(at, "id", "Session, run or ticket", "A session, run, ticket or pull request", alone=True)
    if not (name := at.get("id")):
        return show(notice("Paste an id above, or choose one of the ", link(at.scope().to(RUNS), "runs"), "."))
    seq = at.number("step")
    try:
        found = session_page.session(service, name, at.get("run"), at.number("page") or 1, at.number("runs_page"), seq)
    except Ambiguous as error:
        choices = (tag("li", link(at.scope().to(SESSION, id=one), one)) for one in error.candidates)
        return show(notice(error.what, ":", tag("ul.candidates", choices), kind="warn"))
    named = at.scope().and_(id=name)
    here = named.and_(run=found.run.run_id)
    if seq is not None:
        return steps.opened(showing.open_step(service, showing.StepRequest(found.run.run_id, seq)), found, here)
    if (number := at.number("records")) is not None:
        return steps.records(*session_page.records(service, found.run.run_id, number), here)
    if at.get("page") and found.steps:  # a reader who turns the pages wants the steps, without scrolling to them
        back = link(here.to(SESSION), "← Back to the run")
        return show(heading(f"Run {found.run.run_id}", back), steps.timeline(found, here))
    with top:
        postmortem.download(service, found.run.run_id, run_id=found.run.run_id)
    return _overview(found, named, here)


def _overview(found: Session, named: Address, here: Address) -> None:
    run, attempts = found.run, None
    if found.runs_page.total > 1:
        one_ticket = run.ticket_id and all(other.ticket_id == run.ticket_id for other in found.runs)
        title = f"Attempts at {run.ticket_id}" if one_ticket else "Related runs"
        turning = pager(found.runs_page, "run", here, SESSION, "runs_page")
        attempts = heading(title, aside=turning), runs_table(found.runs, named, chosen=run.run_id)
    show(
        heading(f"Run {run.run_id}", link(here.to(SESSION, records=1), "Source records")),
        _tiles(run, found.budgets),
        _facts(run, found.outcomes),
        attempts,
        tag("div.beside", postmortem.findings(found, here), postmortem.cost(found, here)),
    )
    charts = st.container()  # filled last, since they take longest
    missing = notice(
        "Its source lists no steps, or they expired or were erased. "
        "For steps, send a run's stream or transcript, or its model and tool calls."
    )
    show(steps.timeline(found, here) if found.steps else missing)
    with charts:
        if found.bars:
            for column, chart in zip(
                st.columns(3), (turn_charts.cost, turn_charts.context, turn_charts.cache), strict=True
            ):
                with column:
                    chart(found, here)
        elif found.steps:
            show(notice("Its source lists no turns. For the cost and context size of each, send its model calls."))


def _used(budget: Budget) -> str:
    limit = display.figure(budget.limit, BUDGET_UNITS[budget.kind], display.money_places([budget.limit]))
    return f"limit {limit}" if budget.share is None else f"{display.share(budget.share)} of the limit of {limit}"


def _tiles(run: Run, budgets: list[Budget]) -> Html:
    used = {budget.kind: _used(budget) for budget in budgets}
    detail = run.stop_detail if run.stop_detail != run.stop_reason else None
    how = "inferred" if run.stop_inferred or run.stop_reason == "lost" else "reported"
    number, places = display.number, display.money_places([run.cost_usd])
    tiles: dict[str, tuple[Content, ...]] = {
        "Stop": (
            stop(run.stop_reason),
            None if run.stop_reason in ("running", "unknown") else how,
            detail and tag("div.clamped", "source: ", tag("code", detail)),
        ),
        "Cost": (
            display.run_cost(run.cost_usd, run.cost_source, places),
            _COST_SOURCES[run.cost_source],
            f"subagents {display.money(run.subagent_cost_usd, places)}" if run.subagent_cost_usd else None,
            used.get("cost"),
        ),
        "Turns": (
            number(run.turns),
            used.get("turns"),
            f"subagents {run.subagent_turns:,}" if run.subagent_turns else None,
        ),
        "Took": (display.span(run.duration_s), f"started {display.time(run.started_at)}", used.get("time")),
        "Tool calls": (number(run.tool_calls), f"failed {number(run.tool_errors)} · denied {number(run.denials)}"),
        "Tokens": (
            joined(number(run.output_tokens), " ", tag("small.dim", "output")),
            f"cache read {number(run.cache_read_tokens)}",
            f"cache write {number(run.cache_write_tokens)} · uncached {number(run.input_tokens)}",
            used.get("tokens"),
        ),
    }
    return tag("div.tiles", (tile(defining(title, _MEANINGS[title]), *lines) for title, lines in tiles.items()))


def _facts(run: Run, outcomes: list[TicketOutcome]) -> Html:
    def opens(name: str | None) -> Content:
        return name and link(NOWHERE.to(SESSION, id=name), name)

    def others(key: str, value: str | None) -> Content:
        return value and link(NOWHERE.to(RUNS, **{key: value}), value)

    facts: list[tuple[str, Content]] = [
        ("Ticket", run.ticket_id and joined(opens(run.ticket_id), f" ({run.ticket_status})")),
        ("Session", opens(run.session_id)),
        ("Agent", others("agent", run.agent)),
        ("Deploy", others("deploy", run.deploy)),
        ("Model", others("model", run.model)),
        ("Tenant", others("tenant", run.tenant)),
        ("Breached", breached(run)),
        ("Outcome", "; ".join(map(_outcome, outcomes[-_MOST_OUTCOMES:]))),
        ("Tests", display.words(run.tests or "not reported")),
        ("Review", run.review),
        ("No price for", ", ".join(run.unpriced_models)),
        ("Files changed", "cannot tell" if run.files_changed is None else _files(run.files_changed) or "none"),
        ("Outside its scope", _files(run.files_outside_scope)),
        *((key, link(NOWHERE.to(RUNS, label=f"{key}={value}"), value)) for key, value in run.labels.items()),
    ]
    return tag("dl.facts", (tag("div", tag("dt", title), tag("dd", value)) for title, value in facts if value))


def _outcome(outcome: TicketOutcome) -> str:
    return " ".join(filter(None, (outcome.status, display.time(outcome.at) if outcome.at else None, outcome.url)))


def _files(paths: list[str] | None) -> str | None:
    more = f"… ({len(paths):,} in all)" if paths and len(paths) > _MOST_FILES else ""
    return ", ".join(paths[:_MOST_FILES]) + more if paths else None
