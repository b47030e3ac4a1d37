"""Navigation between the pages, and what they all do: the first line, the filters, and saying what went wrong."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from fleetwatch.dashboard import data, deploys, filters, fleet, health, runs, session
from fleetwatch.dashboard.address import DATA, DEPLOYS, FLEET, RUNS, SESSION, Address, server_url
from fleetwatch.dashboard.markup import link, show, tag, with_code
from fleetwatch.dashboard.parts import notice
from fleetwatch.dashboard.theme import SCRIPT, STYLE
from fleetwatch.model.errors import Failure, NotFound, UsageError
from fleetwatch.operations import pages
from fleetwatch.operations.service import Service

_BODIES: dict[str, Callable[[Service, Address], None]] = {
    FLEET: fleet.render,
    DEPLOYS: deploys.render,
    RUNS: runs.render,
    SESSION: session.render,
    DATA: data.render,
}
# Listings hold still while they are read.
_REFRESH_S = {FLEET: 10, DEPLOYS: 30, DATA: 30}


def render(service: Service) -> None:
    every = [
        st.Page(partial(_page, service, path), title=title, url_path=title.lower(), default=path == FLEET)
        for path, title in health.TITLES.items()
    ]
    st.navigation(every, position="hidden").run()


def _page(service: Service, path: str) -> None:
    st.set_page_config(page_title=f"{health.TITLES[path]} · fleetwatch", layout="wide")
    st.html(STYLE)
    # Read once for the whole page: a refresh that was asked for just before a filter changed has the old URL.
    at = Address.current()
    health.render(service, path, at)
    st.fragment(_body, run_every=_REFRESH_S.get(path))(service, path, at)
    st.html(SCRIPT, unsafe_allow_javascript=True)


def _body(service: Service, path: str, at: Address) -> None:
    try:
        # Records that made no run are just what the Data page is for.
        if not (pages.has_runs(service) or (path == DATA and pages.has_events(service))):
            return _first_steps(stored=pages.has_events(service))
        if path not in (SESSION, DATA):
            filters.render(at, path, pages.choices(service))
        _BODIES[path](service, at)
    except Failure as error:
        asked_wrongly = isinstance(error, UsageError | NotFound)
        title = "This view cannot be opened: " if asked_wrongly else "The figures cannot be read: "
        again = link(path, "Start again")
        show(notice(tag("b", title), with_code(str(error).rstrip(".")), " · ", again, kind="bad.failure"))
    return None


def _first_steps(*, stored: bool) -> None:
    url = server_url()
    ways = {
        "Load your agents' logs, or your harness's records:": f"fleetwatch ingest PATH --url {url}",
        "Send a file from another program:": f"curl --data-binary @runs.jsonl {url}/api/v1/ingest",
        "Or look round a simulated fleet first:": "fleetwatch demo --port 0",
    }
    steps = ((tag("p", what), tag("pre", tag("code.command", command))) for what, command in ways.items())
    why = (
        notice("Records have come, but no run yet. ", link(DATA, "See what was read"), kind="warn") if stored else None
    )
    show(tag("div.empty", tag("h2", "No runs yet"), why, steps, tag("p.dim", "The pages fill in as runs arrive.")))
