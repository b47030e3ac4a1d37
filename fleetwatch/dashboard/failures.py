"""The Failures page: what goes wrong, since when, at what cost, and which tickets to requeue."""

from datetime import datetime
from functools import partial

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import requeue
from fleetwatch.dashboard.address import FAILURES, FLEET, NOWHERE, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, joined, link, show, table, tag
from fleetwatch.dashboard.parts import heading, notice, one_of, pager, stop, switch, tile, words
from fleetwatch.metrics.failures import FailureGroup, Totals
from fleetwatch.operations import failures
from fleetwatch.operations.failures import Failures, Listing, at_least
from fleetwatch.operations.service import Service

_TABS = {"causes": "Causes", "requeue": "Tickets to requeue"}
_ERRORS_A_PAGE = 15


def render(service: Service, at: Address) -> None:
    view, tab = at.view(), one_of(at, "tab", _TABS, "causes")
    body = requeue.section(service, at) if tab == "requeue" else _causes(service, at)
    tabs = switch(*((at.filters().to(FAILURES, tab=key), name, key == tab) for key, name in _TABS.items()))
    with st.container(horizontal=True, vertical_alignment="center"):
        show(tag("div.views", tabs))
        st.download_button(
            "Download tickets to requeue (CSV)",
            partial(failures.requeue_csv, service, view),  # worked out at the click, so it is never stale
            "requeue.csv",
            "text/csv",
            on_click="ignore",
        )
    show(body)


def _causes(service: Service, at: Address) -> Content:
    found = failures.failures(service, Listing(view=at.view(), limit=_ERRORS_A_PAGE, page=at.number("page") or 1))
    if not found.totals.runs:
        return notice("No run matches these filters. ", link(FAILURES, "Show all data"))
    runs = at.filters()
    seen = [group for group in found.classes if group.runs]
    return (
        _tiles(found.totals, runs),
        heading("Failure classes", "a run may have several, so they do not add up"),
        _table("classes", "Class, and its usual fix", seen, runs) or tag("p", "No run here has a finding."),
        _unseen(found, runs),
        heading("Errors", pager(found.errors_page, "fingerprint", at, FAILURES), "without ids, numbers and paths"),
        _table("errors", "Fingerprint", found.errors, runs) or tag("p", "No run here failed with an error."),
        heading("Failed with no finding and no error", "by stop reason") if found.stops else None,
        _table("stops", "Stop", found.stops, runs),
        tag("p.dim", "First seen and first deploy look back over all stored runs of the chosen agent and tenant."),
    )


def _tiles(totals: Totals, at: Address) -> Html:
    def count(number: int, name: str) -> Html:
        return link(at.to(RUNS, gap=name), f"{number:,}")

    spend = at_least(totals.failed_cost_usd if totals.failed else 0, totals.failed_unpriced)
    unpriced = f"{display.counted(totals.failed_unpriced, 'run')} not fully priced" if totals.failed_unpriced else None
    return tag(
        "div.tiles",
        tile("Failed runs", count(totals.failed, "failed"), ("of ", link(at.to(RUNS), f"{totals.runs:,}"))),
        tile("Spent on them", link(at.to(RUNS, gap="failed", order="dearest"), spend), unpriced),
        tile("Runs with a finding", count(totals.flagged, "flagged"), "also those that ended as done"),
        tile("Unexplained", count(totals.unexplained, "unexplained"), "failed, with no finding and no error"),
    )


def _unseen(found: Failures, at: Address) -> Html:
    def untold(group: FailureGroup) -> Html:
        runs = link(at.to(RUNS, lacks=group.name), f"{group.cannot_tell or 0:,}")
        return joined(words(group.name), (" (", runs, " cannot tell)") if group.cannot_tell else None)

    lines: dict[str, list[Content]] = {
        "Not seen: ": [untold(group) for group in found.classes if group.runs == 0],
        "No run here can tell: ": [words(group.name) for group in found.classes if group.runs is None],
        "Switched off: ": [words(name) for name in found.switched_off],
    }
    return joined(tag("p.dim", tag("b", what), joined(*names, between=", ")) for what, names in lines.items() if names)


def _table(name: str, first: str, groups: list[FailureGroup], at: Address) -> Html | None:
    head = (
        tag("th.cause", first),
        (tag("th.number", title) for title in ("Runs", "Failed", "Tickets", "Cost")),
        tag("th.number", "Cannot tell" if name == "classes" else None),
        (tag("th", title) for title in ("First seen (UTC)", "First deploy", "Last seen (UTC)")),
    )
    return table(f"failures.{name}", head, (_row(group, at) for group in groups)) if groups else None


def _row(group: FailureGroup, whole: Address) -> Html:
    title: Content
    if group.kind == "class":
        at, title = whole.and_(finding=group.name), tag("b", words(group.name))
    elif group.kind == "error":
        at, title = whole.and_(fingerprint=group.name), tag("code", group.name)
    else:
        at, title = whole.and_(gap="unexplained", stop_reason=group.name), stop(group.name)
    why = "Its tests failed, it passed a limit, or it gave a canned answer." if group.kind == "stop" else None
    deploy = group.first_deploy and link(NOWHERE.to(FLEET, deploy=group.first_deploy), group.first_deploy)
    untold = group.cannot_tell and link(whole.to(RUNS, lacks=group.name), f"{group.cannot_tell:,}")
    return tag(
        "tr",
        tag(
            "td.cause",
            link(at.to(RUNS), title, title=group.meaning),
            tag("b.new", "new", title="No earlier run has it.") if group.new else None,
            tag("div.dim", why if group.name in ("completed", "unknown") and why else group.fix),
        ),
        tag("td.number", link(at.to(RUNS), display.number(group.runs))),
        tag("td.number", link(at.to(RUNS, gap="failed"), f"{group.failed_runs:,}")),
        tag("td.number", link(at.to(FAILURES, tab="requeue"), f"{group.tickets:,}")),
        tag("td.number", link(at.to(RUNS, order="dearest"), at_least(group.cost_usd, group.unpriced_runs))),
        tag("td.number", untold or ("0" if group.kind == "class" else None)),
        tag("td", _seen(group.first_seen_at, group.first_run_id, whole)),
        tag("td.name", deploy or display.UNKNOWN, title=group.first_deploy),
        tag("td", _seen(group.last_seen_at, group.last_run_id, whole)),
    )


def _seen(when: datetime | None, run_id: str | None, at: Address) -> Html | None:
    return link(at.scope().to(SESSION, id=run_id), f"{when:%Y-%m-%d %H:%M}", title=run_id) if when else None
