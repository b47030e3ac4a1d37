"""The top of every page: OPEN or PAUSED, the age of the newest data, the holds and the alerts."""

import shlex

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard.address import DEPLOYS, FLEET, NOWHERE, RUNS, Address, server_url
from fleetwatch.dashboard.markup import Html, link, show, tag, with_code
from fleetwatch.dashboard.navigation import tabs
from fleetwatch.dashboard.parts import notice
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import Hold
from fleetwatch.model.errors import Failure
from fleetwatch.operations import pages
from fleetwatch.operations.pages import Health
from fleetwatch.operations.service import Service

_REFRESH_S = 3


@st.fragment(run_every=_REFRESH_S)
def render(service: Service, path: str, at: Address) -> None:
    try:
        health = pages.health(service)
    except Failure as error:
        return show(notice("The gate cannot be read: ", with_code(str(error)), kind="bad"))
    # Each is an element of its own, so that a changing age does not undo the selection of a command.
    with st.container(key="health", gap=None):
        with st.container(horizontal=True, vertical_alignment="center"):
            show(_state(health))
            show(tabs(path, at))
        if path == FLEET:
            show(tag("div.listed", map(_hold, health.gate.holds)))
            show(tag("div.listed", map(_alert, health.alerts)))
        show(notice(with_code(problem), kind="warn") for problem in health.problems)
    return None


def _state(health: Health) -> Html:
    last = health.last_event_at
    fresh = f"newest data {display.age(last, health.now)}" if last else "no data yet"
    if health.alerts:
        alerts = tag("a.bad", f"{display.counted(len(health.alerts), 'alert')} firing", href=FLEET)
    else:
        alerts = tag("span.dim", "no alert firing" if health.rules else "no rule is set, so no alert can fire")
    return tag(
        "div.state",
        tag("strong.gate.open", "OPEN") if health.gate.open else tag("strong.gate.paused", "PAUSED"),
        tag(
            "span.warn.stale" if health.stale else "span",
            fresh,
            " (stale)" if health.stale else None,
            title=display.time(last) if last else None,
        ),
        tag("strong.warn.behind", "figures behind") if health.behind else None,
        alerts,
        tag("span.dim.clock", f"{health.now:%H:%M:%S} UTC"),
        tag("strong.bad.offline", "Not connected: this page is out of date"),
    )


def _hold(hold: Hold) -> Html:
    command, wider = resume_command(hold, server_url())
    return notice(
        tag(
            "div",
            tag("b", f"Hold on {display.scope(hold.scope)}: "),
            hold.reason,
            " ",
            tag("span.dim", f"(by {hold.by}, {display.time(hold.at)})"),
            " ",
            hold.alert_id and link(NOWHERE.to(RUNS, alert=hold.alert_id), "Its runs"),
        ),
        tag(
            "div",
            "To lift it and every other hold in its scope: " if wider else "To lift it: ",
            tag("code.command", command),
        ),
        kind="bad.hold",
    )


def resume_command(hold: Hold, url: str) -> tuple[str, bool]:
    """The command, and whether it must name a wider scope than the hold's: no flag can say "has no value"."""
    words = ["fleetwatch", "resume"]
    for key, value in hold.scope.items():
        if value:
            flag, text = (f"--{key}", value) if key in ("agent", "deploy", "tenant") else ("--label", f"{key}={value}")
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    command = shlex.join([*words, "--url", url, "--reason", "why it is safe to go on"])
    return command, not (hold.scope and all(hold.scope.values()))


def _alert(alert: Alert) -> Html:
    return notice(
        tag("b", f"Alert {alert.rule} for {display.scope(alert.group)}: "),
        f"{alert.message} ",
        tag("span.dim", f"(since {display.time(alert.fired_at)})"),
        " ",
        link(NOWHERE.to(RUNS, alert=alert.id), "Its runs"),
        " · ",
        link(NOWHERE.to(DEPLOYS, alert=alert.id), "By deploy"),
        kind="warn.alert",
    )
