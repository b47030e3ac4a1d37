"""The one-alert page: is it real, how bad, why, and which sessions to read."""

from fleetwatch import display
from fleetwatch.dashboard import postmortem
from fleetwatch.dashboard.address import ALERTS, DEPLOYS, FAILURES, NOWHERE, Address
from fleetwatch.dashboard.health import effect
from fleetwatch.dashboard.markup import Html, defining, joined, link, show, table, tag, with_code
from fleetwatch.dashboard.parts import heading, notice
from fleetwatch.model.filters import Filters
from fleetwatch.operations import explaining
from fleetwatch.operations.explaining import Example, Explanation
from fleetwatch.operations.incident_words import FACTOR_HEAD, FactorRow, explained_share
from fleetwatch.operations.phrases import Line
from fleetwatch.operations.service import Service


def render(service: Service, at: Address) -> None:
    if not (name := at.get("id")):
        return show(notice("Choose one of the ", link(ALERTS, "alerts"), "."))
    found = explaining.explain(service, explaining.ExplainRequest(name))
    show(_headline(found), _facts(found))
    show(_sessions(found))
    if found.factors:
        show(_factors(found))
    postmortem.download(service, found.alert.id, filters=Filters(alert=found.alert.id))
    return None


def _said(line: Line) -> Html:
    texts = ((phrase.to, tag("span.quoted", phrase.text) if phrase.quoted else phrase.text) for phrase in line)
    return joined(link(to, text) if to else text for to, text in texts)


def _headline(found: Explanation) -> Html:
    alert = found.alert
    state = f"Resolved {display.time(alert.resolved_at)}" if alert.resolved_at else "Firing"
    views = [link(found.window, "Its runs")]
    if found.incident.excess:
        views += [
            link(NOWHERE.to(path, alert=alert.id), name)
            for path, name in ((DEPLOYS, "By deploy"), (FAILURES, "Failures"))
        ]
    return notice(
        heading(found.title, state, effect(alert), alert.id),
        tag("div.message", found.message),
        joined(*views, between=" · ") if found.examples else None,
        kind=f"incident.{'good' if alert.resolved_at else 'bad' if alert.action == 'pause' else 'warn'}",
    )


def _facts(found: Explanation) -> Html:
    return tag("dl.incident-facts", ((tag("dt", name), tag("dd", _said(fact))) for name, fact in found.facts.items()))


def _sessions(found: Explanation) -> Html:
    return joined(heading(with_code(found.advice)), tag("div.examples", map(_example, found.examples)))


def _example(example: Example) -> Html:
    return tag(
        "div.example",
        tag("div.name", link(example.page, example.run_id, title=example.run_id)),
        tag("div.dim", _said(example.summary)),
        (tag("p", _said(finding)) for finding in example.findings),
    )


def _factors(found: Explanation) -> Html:
    explains = "The part of the bad runs beyond the usual that this factor's worst value has. Factors overlap."
    head = (tag("th.number", defining(t, explains)) if t == "Explains" else tag("th", t) for t in FACTOR_HEAD)
    return joined(
        heading("What explains the excess", "each factor's worst value, against the other runs"),
        table("factors", head, map(_factor, found.factors)),
    )


def _factor(row: FactorRow) -> Html:
    return tag(
        "tr.standing" if row.stands_out else "tr",
        tag("td.name", _said(row.name)),
        tag("td.number", explained_share(row)),
        (tag("td.prose", _said(cell)) for cell in (row.during, row.before, row.verdict)),
    )
