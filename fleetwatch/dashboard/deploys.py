"""The Deploys page: a verdict on two deploys, and the same figures side by side for each one."""

from fleetwatch import display
from fleetwatch.dashboard import comparison
from fleetwatch.dashboard.address import DEPLOYS, FLEET, RUNS, Address
from fleetwatch.dashboard.markup import Html, link, show, table, tag
from fleetwatch.dashboard.parts import bounds, defined, figure, heading, notice, pager, stop
from fleetwatch.dashboard.theme import STOPS
from fleetwatch.metrics import METRICS
from fleetwatch.model.figures import Figures
from fleetwatch.operations import pages
from fleetwatch.operations.pages import DEPLOY_COLUMNS, DEPLOY_SPEND, Deploy
from fleetwatch.operations.service import Service


def render(service: Service, at: Address) -> None:
    before, after = at.get("before"), at.get("after")
    if before and after:
        comparison.choose(service, at)
        return comparison.render(service, at, before, after)
    deploys, page = pages.deploys(service, at.view(), at.number("page") or 1)
    if not deploys:
        return show(notice("No run matches these filters. ", link(DEPLOYS, "Show all data")))
    comparison.choose(service, at)
    head = (
        tag("th", "Deploy"),
        tag("th", "Runs and their stop reasons"),
        *(tag("th", defined(METRICS[key].title, key)) for key in DEPLOY_COLUMNS),
        tag("th", defined(METRICS[DEPLOY_SPEND[0]].title, *DEPLOY_SPEND)),
    )
    reasons = (reason for reason in STOPS if any(reason in deploy.figures.stop_reasons for deploy in deploys))
    return show(
        comparison.offers(service, at),
        heading(
            "Deploys", pager(page, "deploy", at, DEPLOYS), "newest first", "under each figure: its 95% interval and n"
        ),
        tag("div.legend", map(stop, reasons)),
        table("deploys", head, (_row(deploy, at.filters().and_(deploy=deploy.name or "")) for deploy in deploys)),
        tag(
            "p.dim",
            "Deploys of different agents do different work: choose an agent to compare like with like. "
            "A recent deploy looks dear until its tickets are reviewed, so compare the settled cost.",
        ),
    )


def _row(deploy: Deploy, at: Address) -> Html:
    figures = deploy.figures
    unpriced = figures.measures["unpriced_runs"].value
    mix = (
        tag(
            "a",
            href=at.to(RUNS, stop_reason=reason),
            title=f"{look.name}: {display.counted(count, 'run')}",
            style=f"flex-grow:{count};background:{look.colour}",
        )
        for reason, look in STOPS.items()
        if (count := figures.stop_reasons.get(reason))
    )
    return tag(
        "tr",
        tag(
            "th",
            link(at.to(FLEET), deploy.name or "(no deploy)"),
            tag("small.dim", ", ".join(deploy.agents[:3]), " and more" if deploy.agents[3:] else None),
            tag("small.dim", f"from {display.time(deploy.first_at)}"),
            tag("small", deploy.note, title=deploy.note),
            scope="row",
        ),
        tag(
            "td",
            figure(figures, "runs", at),
            tag("div.mix", mix),
            tag("small.warn", figure(figures, "unpriced_runs", at), " not fully priced") if unpriced else None,
        ),
        (tag("td", _cell(figures, key, at)) for key in DEPLOY_COLUMNS),
        tag(
            "td",
            _cell(figures, DEPLOY_SPEND[0], at),
            tag("small.dim", figure(figures, "pending_cost_usd", at), " pending"),
            tag("small.dim", figure(figures, "unattributed_cost_usd", at), " unattributed"),
        ),
    )


def _cell(figures: Figures, key: str, at: Address) -> tuple[Html | None, ...]:
    measure = figures.measures[key]
    drawn = METRICS[key].unit == "share" and measure.low is not None
    return (
        figure(figures, key, at),
        tag("div.range", tag("i", style=f"--low:{measure.low};--high:{measure.high}")) if drawn else None,
        tag("small.dim", bounds(figures, key)),
        tag("small.dim", f"n={measure.n:,}"),
    )
