"""The top of every page: OPEN or PAUSED, the age of the newest data, the holds and the alerts."""

import shlex

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard.address import (
    ALERT,
    ALERTS,
    DEPLOYS,
    FLEET,
    GATE,
    NOWHERE,
    RUNS,
    SESSION,
    Address,
    server_url,
)
from fleetwatch.dashboard.markup import Html, joined, link, show, tag, with_code
from fleetwatch.dashboard.navigation import tabs
from fleetwatch.dashboard.parts import notice
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import GateAnswer, Hold, IgnoredHold
from fleetwatch.model.errors import Failure
from fleetwatch.operations import gating, pages
from fleetwatch.operations.pages import Health
from fleetwatch.operations.service import Service

_REFRESH_S = 3


@st.fragment(run_every=_REFRESH_S)
def render(service: Service, path: str, at: Address) -> None:
    try:
        health = pages.health(service)
        activity = gating.activity(service) if path == FLEET and health.gate.holds else None
    except Failure as error:
        return show(notice("The gate cannot be read: ", with_code(str(error)), kind="bad"))
    # Each is an element of its own, so that a changing age does not undo the selection of a command.
    with st.container(key="health", gap=None):
        with st.container(horizontal=True, vertical_alignment="center"):
            show(_state(health))
            show(tabs(path, at))
        if path == FLEET:
            show(tag("div.listed", (_hold(hold, health.gate) for hold in health.gate.holds)))
            show(_heeded(activity) if activity else None)
            show(tag("div.listed", map(_alert, health.alerts)))
        show(notice(with_code(problem), kind="warn") for problem in health.problems)
    return None


def _state(health: Health) -> Html:
    last = health.last_event_at
    fresh = f"newest data {display.age(last, health.now)}" if last else "no data yet"
    if health.alerts:
        alerts = tag("a.bad", f"{display.counted(len(health.alerts), 'alert')} firing", href=ALERTS)
    else:
        alerts = tag("span.dim", "no alert firing" if health.rules else "no rule is set")
    return tag(
        "div.state",
        tag("strong.gate.open", "OPEN") if health.gate.open else tag("strong.gate.paused", "PAUSED"),
        tag("a.probing", "probing", href=GATE) if health.gate.probes else None,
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


def _heeded(activity: gating.Activity) -> Html:
    asked = tag(
        "p.asked.dim" if activity.last_asked_at else "p.asked.warn",
        activity.lines[0],
        " ",
        link(GATE, "Open the Gate page"),
    )
    return tag("div.listed", map(ignored, activity.ignored, activity.lines[1:]), asked)


def ignored(found: IgnoredHold, warning: str) -> Html:
    named = {key: value or "" for key, value in found.hold.scope.items()}
    pairs = [
        (k, v) if k in ("agent", "deploy", "tenant", "model", "ticket") else ("label", f"{k}={v}")
        for k, v in named.items()
    ]
    return notice(
        tag("b", warning),
        " Some harness does not ask the gate, or does not heed it. ",
        link(Address(tuple(pairs)).to(RUNS, since=found.since.isoformat()), "Runs since the first"),
        " · ",
        link(NOWHERE.to(SESSION, id=found.last_run_id), "The last"),
        kind="warn.ignored",
    )


def hold_links(hold: Hold) -> Html | None:
    if not hold.alert_id:
        return None
    return joined(
        link(NOWHERE.to(ALERT, id=hold.alert_id), "Why it fired"),
        link(NOWHERE.to(RUNS, alert=hold.alert_id), "Its runs"),
        between=" · ",
    )


def _hold(hold: Hold, gate: GateAnswer) -> Html:
    probe = next((probe for probe in gate.probes if probe.scope == hold.scope), None)
    command, wider = resume_command(hold, server_url())
    return notice(
        tag(
            "div",
            (link(GATE, tag("b.progress", f"Probing: {probe}")), " · ") if probe else None,
            tag("b", f"Hold on {display.scope(hold.scope)}: "),
            hold.reason,
            " ",
            tag("span.dim", f"(by {hold.by}, {display.time(hold.at)})"),
            " ",
            hold_links(hold),
        ),
        tag("div.progress", "Its last ", hold.last_probe) if hold.last_probe and not probe else None,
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
        tag("span.dim", f"(fired {display.time(alert.fired_at)})"),
        " ",
        link(NOWHERE.to(ALERT, id=alert.id), "Why it fired"),
        " · ",
        link(NOWHERE.to(RUNS, alert=alert.id), "Its runs"),
        " · ",
        link(NOWHERE.to(DEPLOYS, alert=alert.id), "By deploy"),
        kind="warn.alert",
    )
