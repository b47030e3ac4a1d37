"""The Session page: what happened in a run, and where the money went."""

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import filters, steps, turn_charts
from fleetwatch.dashboard.address import NOWHERE, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, joined, link, show, tag
from fleetwatch.dashboard.parts import breached, heading, notice, pager, runs_table, stop, words
from fleetwatch.model.runs import Run
from fleetwatch.operations import pages, showing
from fleetwatch.operations.service import Service

_COST_SOURCES = {
    "reported": "reported by the source",
    "priced": "priced from its tokens",
    "partial": "only partly known",
    "unknown": "the source does not tell",
}
_MOST_FILES = 20


def render(service: Service, at: Address) -> None:
    filters.text_box(at, "id", "Session, run or ticket", "A session, run or ticket id", alone=True)
    if not (name := at.get("id")):
        return show(notice("Paste an id above, or choose one of the ", link(at.scope().to(RUNS), "runs"), "."))
    found = pages.session(service, name, at.get("run"), at.number("page") or 1, at.number("runs_page"))
    run, named = found.run, at.scope().and_(id=name)
    here = named.and_(run=run.run_id)
    if (seq := at.number("step")) is not None:
        opened = showing.open_step(service, showing.StepRequest(run.run_id, seq))
        return steps.opened(opened, here.and_(page=at.get("page")))
    if (number := at.number("records")) is not None:
        return steps.records(*pages.records(service, run.run_id, number), here)

    if found.runs_page.total > 1:
        listing = runs_table(found.runs, named, chosen=run.run_id)
        show(heading(name, pager(found.runs_page, "run", here, SESSION, "runs_page")), listing)
    show(heading(f"Run {run.run_id}", link(here.to(SESSION, records=1), "Source records")), _tiles(run), _facts(run))
    if found.bars:
        for column, chart in zip(st.columns(2), (turn_charts.cost, turn_charts.context), strict=True):
            with column:
                chart(found, here)
    elif found.steps:
        show(notice("Its source lists no turns. For the cost and context size of each, send its model calls."))
    if not found.steps:
        return show(notice("Its source lists no steps. Send its stream or transcript, or its model and tool calls."))
    listed = steps.listing(found.steps, here.and_(page=at.get("page")))
    turning = pager(found.steps_page, "step", here, SESSION)
    return show(heading("Steps", turning), listed, tag("p", turning) if found.steps_page.next else None)


def _tiles(run: Run) -> Html:
    detail = run.stop_detail if run.stop_detail != run.stop_reason else None
    number = display.number
    tiles: dict[str, tuple[Content, ...]] = {
        "Stop": (stop(run.stop_reason), "inferred" if run.stop_inferred else None, detail and f"source: {detail}"),
        "Cost": (
            display.run_cost(run.cost_usd, run.cost_source),
            _COST_SOURCES[run.cost_source],
            f"subagents {display.money(run.subagent_cost_usd)}" if run.subagent_cost_usd else None,
            f"limit {display.money(run.max_budget_usd)}" if run.max_budget_usd else None,
        ),
        "Turns": (
            number(run.turns),
            f"limit {run.max_turns:,}" if run.max_turns else None,
            f"subagents {run.subagent_turns:,}" if run.subagent_turns else None,
        ),
        "Took": (display.span(run.duration_s), f"started {display.time(run.started_at)}"),
        "Tool calls": (number(run.tool_calls), f"failed {number(run.tool_errors)} · denied {number(run.denials)}"),
        "Tokens": (
            joined(number(run.output_tokens), " ", tag("small.dim", "output")),
            f"cache read {number(run.cache_read_tokens)}",
            f"cache write {number(run.cache_write_tokens)} · uncached {number(run.input_tokens)}",
        ),
    }
    return tag(
        "div.tiles",
        (
            tag("div.tile", title, tag("div.value", value), (tag("div.dim.clamped", line) for line in lines if line))
            for title, (value, *lines) in tiles.items()
        ),
    )


def _facts(run: Run) -> Html:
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
        ("Tests", words(run.tests or "")),
        ("Review", run.review),
        ("No price for", ", ".join(run.unpriced_models)),
        ("Files changed", _files(run.files_changed)),
        ("Outside its scope", _files(run.files_outside_scope)),
        *((key, link(NOWHERE.to(RUNS, label=f"{key}={value}"), value)) for key, value in run.labels.items()),
    ]
    return tag("dl.facts", (tag("div", tag("dt", title), tag("dd", value)) for title, value in facts if value))


def _files(paths: list[str] | None) -> str | None:
    more = f"… ({len(paths):,} in all)" if paths and len(paths) > _MOST_FILES else ""
    return ", ".join(paths[:_MOST_FILES]) + more if paths else None
