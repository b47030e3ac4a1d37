"""The Session page's two answers: what went wrong, and where the money went. And the same as a file."""

from collections.abc import Iterable

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard.address import NOWHERE, REVIEW, RUNS, SESSION, Address, server_url
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, table, tag
from fleetwatch.dashboard.parts import heading, notice, swatch
from fleetwatch.dashboard.theme import AMBER, BLUE, BROWN, GREY, RED, TEAL, VIOLET
from fleetwatch.metrics.cost_split import PARTS, Carried, CostSplit
from fleetwatch.model.filters import Filters
from fleetwatch.model.findings import Finding
from fleetwatch.operations import reporting
from fleetwatch.operations.service import Service
from fleetwatch.operations.session_page import Session

_COLOURS = dict(zip(PARTS, (BLUE, VIOLET, TEAL, RED, AMBER, BROWN, GREY), strict=True))
_MOST_CITED = 12


def download(service: Service, name: str, *, run_id: str | None = None, filters: Filters | None = None) -> None:
    request = reporting.ReportRequest(id=run_id, filters=filters or Filters(), server=server_url())
    st.download_button(
        "Download the postmortem",
        lambda: reporting.report(service, request).markdown,
        file_name=reporting.file_name(name),
        mime="text/markdown",
        on_click="ignore",
        icon=":material/download:",
    )


def findings(session: Session, at: Address) -> Html:
    run, fingerprint = session.run, session.run.error_fingerprint
    error = fingerprint and notice(
        joined(joined(tag("b", "Error: "), tag("code", fingerprint)), _others(fingerprint=fingerprint), between=" · "),
        kind="bad.error",
    )
    return tag(
        "div.findings",
        heading("What went wrong", link(NOWHERE.to(REVIEW, id=run.run_id), "Mark it or add a note")),
        (finding(found, at) for found in session.findings),
        None if session.findings else notice("No findings."),
        error,
        _classes("clean", "Clean", session.clean),
        _classes("untold", "Cannot tell from this source", run.cannot_tell),
    )


def finding(found: Finding, at: Address) -> Html:
    cited = joined(*(link(at.to(SESSION, step=seq), str(seq)) for seq in found.steps[:_MOST_CITED]), between=", ")
    more = f" … ({len(found.steps):,} in all)" if len(found.steps) > _MOST_CITED else None
    steps = joined("step " if len(found.steps) == 1 else "steps ", cited, more) if cited else None
    return notice(
        tag(
            "div",
            joined(tag("b", display.words(found.kind).capitalize()), steps, _others(finding=found.kind), between=" · "),
        ),
        tag("div", found.tell),
        tag("div.dim", "Usual fix: ", found.fix) if found.fix else None,
        kind="bad.finding",
    )


def _others(**like: str) -> Html:
    return link(NOWHERE.to(RUNS, **like), "others like this")


def _classes(kind: str, title: str, classes: Iterable[str]) -> Content:
    named = ", ".join(map(display.words, classes))
    return named and tag(f"p.dim.{kind}", tag("b", title, ": "), named)


def cost(session: Session, at: Address) -> Html:
    split, places = session.split, display.money_places([session.run.cost_usd])
    total = display.run_cost(session.run.cost_usd, session.run.cost_source, places)
    shown = [key for key, usd in split.parts.items() if usd or key not in ("side_calls", "unexplained")]
    bar = (tag("i", style=f"flex:{part:.5f};background:{_COLOURS[key]}") for key, part in split.shares.items() if part)
    parts = (
        tag("div.shares", bar),
        tag("div.scroll", tag("table.split", tag("tbody", (_part(split, k, places) for k in shown)))),
    )
    carrying = defining("Dearest results to carry", "A tool's result is paid for again in each turn that reads it.")
    head = (tag("th", carrying), (tag("th.number", name) for name in ("Tokens", "Turns", "Cost")))
    return tag(
        "div.spend",
        heading(f"Why did this run cost {total}?" if split.total_usd else f"Cost: {total}"),
        parts if split.total_usd else None,
        (tag("p.dim", note) for note in split.notes),
        table("dearest", head, (_carried(r, at, places) for r in split.dearest_results))
        if split.dearest_results
        else None,
    )


def _part(split: CostSplit, key: str, places: int) -> Html:
    (title, meaning), usd = PARTS[key], split.parts[key]
    return tag(
        "tr",
        tag("td", swatch(_COLOURS[key]), title),
        tag("td.dim.prose", meaning),
        tag("td.number.dim", "cannot tell")
        if usd is None
        else tag("td.number", display.money(usd, places), data_part=key),
        tag("td.number", None if usd is None else display.share(split.shares[key])),
    )


def _carried(result: Carried, at: Address, places: int) -> Html:
    return tag(
        "tr",
        tag(
            "td.what",
            link(at.to(SESSION, step=result.seq), f"Step {result.seq}"),
            " ",
            result.tool,
            " ",
            tag("span.dim", result.input),
        ),
        tag("td.number", display.number(result.tokens)),
        tag("td.number", display.number(result.turns)),
        tag("td.number", display.money(result.cost_usd, places)),
    )
