"""The Alerts page: what fires, the rules in plain sentences, snoozes, history, and the back-test."""

from collections.abc import Sequence
from datetime import datetime

import altair as alt
import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import signed_in
from fleetwatch.dashboard.address import ALERT, ALERTS, NOWHERE, RUNS, Address
from fleetwatch.dashboard.charts import chart_of, draw, tips
from fleetwatch.dashboard.markup import Content, Html, joined, link, show, table, tag, with_code
from fleetwatch.dashboard.parts import heading, notice, tile, words
from fleetwatch.dashboard.theme import AMBER, STOPS
from fleetwatch.model.alerts import Alert, Snooze
from fleetwatch.model.control import Scope
from fleetwatch.model.errors import Failure, UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.operations import alerting, backtesting, snoozing
from fleetwatch.operations.alerting import RuleState
from fleetwatch.operations.backtesting import Backtested
from fleetwatch.operations.service import Service

_TABS = {"rules": "Rules", "history": "History", "backtest": "Back-test"}
_DAYS = (1, 7, 30, 90)
_LENGTHS = {"1 hour": "1h", "4 hours": "4h", "1 day": "1d", "7 days": "7d"}
_TONES = {"breached": "b.bad", "error": "b.bad", "healthy": "span", "too_little_data": "span.dim"}
_LISTED, _LISTED_GROUPS = 200, 4


def render(service: Service, at: Address) -> None:
    if (tab := at.get("tab") or "rules") not in _TABS:
        raise UsageError(f"tab: expected {', '.join(_TABS)}")
    st.fragment(_firing, run_every=5)(service)
    show(tag("div.alerts-tabs", _choices(at.without(["days"]), "tab", _TABS, tab)))
    if tab == "rules":
        st.fragment(_rules, run_every=15)(service)
        _snoozing(service)
    elif tab == "history":
        _history(alerting.list_alerts(service, alerting.AlertsRequest(rule=at.get("id"))), at.get("id"))
    else:
        _backtest(service, at)


def _choices(at: Address, key: str, names: dict[str, str], chosen: str) -> Html:
    links = (
        tag(
            "a",
            name,
            href=at.without(["id"]).to(ALERTS, **{key: value}),
            aria_current="true" if value == chosen else None,
        )
        for value, name in names.items()
    )
    return tag("span.orders", links)


def _firing(service: Service) -> None:
    firing = alerting.list_alerts(service, alerting.AlertsRequest(firing=True))
    notices = (
        notice(
            link(NOWHERE.to(ALERT, id=alert.id), tag("b", f"{alert.rule} for {display.scope(alert.group)}")),
            f": {alert.message} ",
            tag("span.dim", f"(fired {display.time(alert.fired_at)})"),
            kind="bad" if alert.action == "pause" or alert.broken else "warn",
        )
        for alert in firing[:_LISTED]
    )
    show(tag("div.listed", notices) if firing else notice("No alert is firing."))


def _rules(service: Service) -> None:
    rules = alerting.list_rules(service, alerting.CheckRequest())
    if not rules:
        return show(notice(with_code("No rule is on: the settings say `default_rules = false`."), kind="warn"))
    head = (tag("th", name) for name in ("Rule", "What it does", "What it says now"))
    return show(table("rules", head, map(_rule, rules)))


def _rule(rule: RuleState) -> Html:
    lines = [
        tag(
            "div",
            link(_runs(group.group).to(RUNS), display.scope(group.group)) if group.group else None,
            " ",
            tag(_TONES[group.result], words(group.result)),
            tag("span.dim", f" · {group.message}"),
        )
        for group in rule.groups[:_LISTED_GROUPS]
    ]
    more = rule.groups[_LISTED_GROUPS:]
    return tag(
        "tr",
        tag(
            "td",
            link(NOWHERE.to(ALERTS, tab="history", id=rule.name), rule.name, title="Its history"),
            tag("div.dim", "default" if rule.default else "from the settings"),
        ),
        tag("td.prose", rule.sentence, (tag("div.warn", _snoozed(snooze)) for snooze in rule.snoozes)),
        tag(
            "td.prose",
            lines or tag("span.dim", "too little data"),
            tag("div.dim", with_code(f"and {len(more):,} more: see `fleetwatch rules --json`")) if more else None,
        ),
    )


def _runs(group: Scope) -> Address:
    at = NOWHERE
    for key, value in group.items():
        own = key in ("agent", "deploy", "tenant", "model", "ticket", "stop_reason", "fingerprint")
        at = at.and_(**({key: value or ""} if own else {"label": f"{key}={value or ''}"}))
    return at


def _snoozed(snooze: Snooze) -> str:
    return (
        f"Snoozed for {display.scope(snooze.scope)} until {display.time(snooze.until)} by {snooze.by}: {snooze.reason}"
    )


def _snoozing(service: Service) -> None:
    if not (rules := alerting.list_rules(service, alerting.CheckRequest())):
        return
    show(
        heading(
            "Snooze a rule", "until it expires, the rule neither pages nor pauses; its alerts and holds so far stay"
        )
    )
    signed_in.invite(snoozing.snooze, "Snoozing", ALERTS)
    agents = sorted({agent for rule in rules for group in rule.groups if (agent := group.group.get("agent"))})
    with st.form("snooze", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.selectbox("Rule", [rule.name for rule in rules], width=230)
        agent = st.selectbox("Agent", agents, index=None, placeholder="All", width=200)
        length = st.selectbox("For", list(_LENGTHS), width=120)
        reason = st.text_input("Reason")
        asked = st.form_submit_button("Snooze")
    if asked:
        _change(service, name, {"agent": agent} if agent else {}, _LENGTHS[length], reason)
    for snooze in (snooze for rule in rules for snooze in rule.snoozes):
        with st.container(horizontal=True, vertical_alignment="center"):
            show(notice(tag("b", snooze.rule, ": "), _snoozed(snooze), kind="warn.snooze"))
            if st.button("End now", key=f"end-{snooze.id}"):
                _change(service, snooze.rule, snooze.scope, None, "")


def _change(service: Service, rule: str, scope: Scope, length: str | None, reason: str) -> None:
    labels = {key: value for key, value in scope.items() if value}
    try:
        request = snoozing.SnoozeRequest(rule=rule, labels=labels, duration=length, reason=reason, by="dashboard")
        signed_in.call(service, snoozing.snooze, request)
    except Failure as error:
        show(notice(with_code(str(error)), kind="bad"))
    else:
        st.rerun()


def _history(alerts: Sequence[Alert], rule: str | None) -> None:
    every = link(NOWHERE.to(ALERTS, tab="history"), "all rules") if rule else None
    show(heading(f"Alerts of {rule}" if rule else "Alerts", _how_many(alerts), every))
    if not alerts:
        return show(tag("p.dim", "None has fired. The back-test shows what the rules would have said of history."))
    return show(_alerts_table(alerts, stored=True))


def _how_many(alerts: Sequence[Alert]) -> str:
    return f"the newest {_LISTED} of {len(alerts):,}" if alerts[_LISTED:] else f"{len(alerts):,}, newest first"


def _evidence(alert: Alert) -> str:
    """A simulated alert has no page, so it opens onto the runs that started in its time."""
    return _runs(alert.group).during(alert.since, alert.resolved_at or alert.fired_at).to(RUNS)


def _alerts_table(alerts: Sequence[Alert], *, stored: bool) -> Html:
    def row(alert: Alert) -> Html:
        href = NOWHERE.to(ALERT, id=alert.id) if stored else _evidence(alert)
        ended: Content = display.time(alert.resolved_at) if alert.resolved_at else tag("b.bad", "firing")
        cells = (link(href, display.time(alert.fired_at)), ended, alert.rule, alert.action)
        group = display.scope(alert.group)
        return tag(
            "tr", (tag("td", c) for c in cells), tag("td.name", group, title=group), tag("td.prose", alert.message)
        )

    head = (tag("th", name) for name in ("Fired", "Ended", "Rule", "Action", "Scope", "What it saw"))
    return table("alerts", head, map(row, reversed(alerts[-_LISTED:])))


def _backtest(service: Service, at: Address) -> None:
    days = at.number("days") or 30
    periods = _choices(at, "days", {str(n): display.counted(n, "day") for n in _DAYS}, str(days))
    show(heading("What today's rules would have done", periods, "a simulated pause lifts after 30 minutes"))
    with st.spinner("Replaying the rules"):
        found = backtesting.backtest(service, backtesting.BacktestRequest(Filters(since=f"{days}d")))
    held = joined(display.money(found.spend_held_back_usd), " spent on them")
    tiles = (
        tile("Firings", f"{found.firings:,}"),
        tile("Minutes paused", f"{found.minutes_paused:,.0f}"),
        tile("Runs held back", f"{found.runs_held_back:,}", held),
        tile("Spend saved (estimate)", display.money(found.estimated_spend_saved_usd), "on those that did not succeed"),
    )
    show(tag("div.tiles", tiles))
    if found.alerts:
        _chart(found)
        show(heading("Simulated alerts", _how_many(found.alerts)), _alerts_table(found.alerts, stored=False))
    else:
        show(notice("No rule would have fired in this period."))
    show(tag("p.dim", with_code("To try other rules: `fleetwatch backtest --config new.toml --since 30d`.")))


def _chart(found: Backtested) -> None:
    def instant(at: datetime) -> float:
        return at.timestamp() * 1000  # Streamlit would move a column of times into the browser's zone

    rows = [
        {
            "start": instant(alert.fired_at),
            "end": instant(alert.resolved_at or found.until),
            "Rule": display.printable(alert.rule),
            "Action": alert.action,
            "Scope": display.printable(display.scope(alert.group)),
            "Fired": display.time(alert.fired_at),
            "Saw": display.printable(alert.message),
            "href": _evidence(alert),
        }
        for alert in found.alerts[-2000:]
    ]
    x = alt.X("start:T", title="UTC", scale=alt.Scale(type="utc", nice=False), axis=alt.Axis(tickCount=8))
    names = [display.printable(name) for name in found.rules]
    y = alt.Y("Rule:N", title=None, scale=alt.Scale(domain=names), axis=alt.Axis(grid=True, labelLimit=200))
    colours = alt.Scale(domain=["pause", "notify"], range=[STOPS["error"].colour, AMBER])
    legend = alt.Legend(title=None, orient="top", labelColor="currentColor")
    marks = chart_of(rows).encode(
        x=x, y=y, color=alt.Color("Action:N", scale=colours, legend=legend), **tips("Rule", "Scope", "Fired", "Saw")
    )
    ends = chart_of([{"start": instant(at)} for at in (found.since, found.until) if at])
    layers = [
        ends.mark_rule(opacity=0, aria=False).encode(x=x),
        marks.mark_rule(strokeWidth=6, opacity=0.5, aria=False).encode(x2="end:T"),
        marks.mark_circle(size=90, opacity=1),
    ]
    draw(layers, 100 + 24 * len(names), "When each rule would have fired, and for how long")
