"""The Running now page: what is stuck or burning."""

from fleetwatch import display
from fleetwatch.dashboard.address import RUNNING, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Html, joined, link, show, table, tag
from fleetwatch.dashboard.parts import causes, heading, notice, one_of, pager, switch, tile
from fleetwatch.metrics.running import Burn, Order, RunningRun
from fleetwatch.operations import failures
from fleetwatch.operations.failures import RunningRequest, at_least
from fleetwatch.operations.pages import RUNS_A_PAGE
from fleetwatch.operations.service import Service

_ORDERS: dict[Order, str] = {"rate": "Dollars a minute", "budget": "Budget used", "silence": "Silence"}
_NEAR_A_LIMIT = 0.8
_LONG_SILENCE_S = 300


def render(service: Service, at: Address) -> None:
    order = one_of(at, "order", _ORDERS, "rate")
    request = RunningRequest(view=at.view(), order=order, limit=RUNS_A_PAGE, page=at.number("page") or 1)
    found = failures.running(service, request)
    tiles = _tiles(found.burn, at.filters(), display.span(service.settings.silence.total_seconds()))
    if not found.runs:
        return show(tiles, notice("No run is in flight. A source that sends a run only at its end never shows here."))
    orders = switch(*((at.to(RUNNING, order=key, page=None), name, key == order) for key, name in _ORDERS.items()))
    head = (
        (tag("th", name) for name in ("Run and ticket", "Agent and deploy")),
        (tag("th.number", name) for name in ("A minute", "So far", "Turns", "Age", "Silent")),
        (tag("th", name) for name in ("Budget used", "Repeating call, and findings")),
    )
    return show(
        tiles,
        heading("Running now", pager(found.page, "run", at, RUNNING), joined("Order: ", orders)),
        table("running", head, (_row(run, at.scope()) for run in found.runs)),
        tag("p.dim", "Dollars a minute is a run's cost so far over its age, counted as at least one minute."),
    )


def _tiles(burn: Burn, at: Address, silence: str) -> Html:
    def spend(title: str, usd: float | None, unknown: int) -> Html:
        value = link(at.to(RUNS, stop_reason="running", order="dearest"), at_least(usd if burn.runs else 0, unknown))
        return tile(title, value, f"not fully known for {display.counted(unknown, 'run')}" if unknown else None)

    return tag(
        "div.tiles",
        tile("Running", link(at.to(RUNS, stop_reason="running"), f"{burn.runs:,}")),
        spend("Dollars a minute", burn.usd_per_minute, burn.unrated),
        spend("Spent so far", burn.cost_usd, burn.unpriced),
        tile("Lost", link(at.to(RUNS, stop_reason="lost"), f"{burn.lost:,}"), f"no end, and silent for {silence}"),
    )


def _row(run: RunningRun, at: Address) -> Html:
    ticket = run.ticket_id and link(at.to(SESSION, id=run.ticket_id), run.ticket_id)
    partial = run.cost_source == "partial"
    return tag(
        "tr",
        tag("td.name", link(at.to(SESSION, id=run.run_id), run.run_id, title=run.run_id), tag("div.dim", ticket)),
        tag("td.name", run.agent, tag("div.dim", run.deploy)),
        tag("td.number", tag("b", at_least(run.usd_per_minute, partial))),
        tag("td.number", at_least(run.cost_usd, partial)),
        tag("td.number", display.number(run.turns)),
        tag("td.number", display.span(run.elapsed_s)),
        tag("td.number.warn" if run.silent_s >= _LONG_SILENCE_S else "td.number", display.span(run.silent_s)),
        tag("td", [_budget(name, used, partial) for name, used in run.budgets.items()] or tag("span.dim", "not known")),
        tag("td.repeat", _repeat(run, at), causes(run.findings, None, at)),
    )


def _budget(name: str, used: float, partial: bool) -> Html:
    return tag(
        "div.used.near" if used >= _NEAR_A_LIMIT else "div.used",
        tag("span.dim", name),
        tag("span.gauge", tag("i", style=f"--used:{used}")),
        tag("span", "≥" if partial and name == "cost" else None, display.share(used)),
    )


def _repeat(run: RunningRun, at: Address) -> Html | None:
    if not (repeat := run.repeating):
        return None
    return joined(
        tag("div.call", repeat.tool, " ", tag("code", repeat.input), title=repeat.input),
        tag(
            "div",
            tag(
                "a.bad" if repeat.same_result else "a",
                repeat.verdict,
                href=at.to(SESSION, id=run.run_id, step=repeat.step),
            ),
        ),
    )
