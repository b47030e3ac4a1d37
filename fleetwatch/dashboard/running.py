"""The Running now page: what is stuck or burning."""

from fleetwatch import display
from fleetwatch.dashboard.address import RUNNING, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, listing, numbers, show, tag
from fleetwatch.dashboard.parts import OF_A_RUN, causes, heading, notice, one_of, pager, switch, tile
from fleetwatch.metrics.running import Burn, Order, RunningRun
from fleetwatch.operations import failures
from fleetwatch.operations.failures import RunningRequest, at_least
from fleetwatch.operations.pages import RUNS_A_PAGE
from fleetwatch.operations.service import Service

_ORDERS: dict[Order, str] = {"rate": "Dollars a minute", "budget": "Budget used", "silence": "Silence"}
_MEANINGS = {
    "A minute": "A run's cost so far over its age, counted as at least one minute.",
    "Turns": OF_A_RUN["Turns"],
    "Silent": "The time since the run's last record.",
    "Budget used": "How much of each known limit the run has used.",
}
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
    columns = {"Run and ticket": "name", "Agent and deploy": "name"}
    columns |= numbers("A minute", "So far", "Turns", "Age", "Silent")
    columns |= {"Budget used": "prose", "Repeating call, and findings": "repeat"}
    places = display.money_places(run.usd_per_minute for run in found.runs)
    return show(
        tiles,
        heading("Running now", aside=(orders, pager(found.page, "run", at, RUNNING))),
        listing("running", columns, (_row(run, at.scope(), places) for run in found.runs), meanings=_MEANINGS),
    )


def _tiles(burn: Burn, at: Address, silence: str) -> Html:
    def count(reason: str, runs: int) -> Html:
        return link(at.to(RUNS, stop_reason=reason), f"{runs:,}")

    def spend(title: Html, usd: float | None, unknown: int) -> Html:
        value = link(at.to(RUNS, stop_reason="running", order="dearest"), at_least(usd if burn.runs else 0, unknown))
        return tile(title, value, f"not fully known for {display.counted(unknown, 'run')}" if unknown else None)

    rate = defining("Dollars a minute", "The sum, over the running runs, of this:", _MEANINGS["A minute"])
    return tag(
        "div.tiles",
        tile(
            defining("Running", "Runs that have begun, and neither ended nor been lost."), count("running", burn.runs)
        ),
        spend(rate, burn.usd_per_minute, burn.unrated),
        spend(defining("Spent so far", "The cost of the running runs."), burn.cost_usd, burn.unpriced),
        tile(
            defining("Lost", "Runs that went silent with no end record. They stay in every share's n."),
            count("lost", burn.lost),
            f"no end, and silent for {silence}",
        ),
    )


def _row(run: RunningRun, at: Address, places: int) -> tuple[Content, ...]:
    ticket = run.ticket_id and link(at.to(SESSION, id=run.ticket_id), run.ticket_id)
    partial = run.cost_source == "partial"
    return (
        (link(at.to(SESSION, id=run.run_id), run.run_id, title=run.run_id), tag("div.dim", ticket)),
        (run.agent, tag("div.dim", run.deploy)),
        tag("b", at_least(run.usd_per_minute, partial, places)),
        at_least(run.cost_usd, partial, places),
        display.number(run.turns),
        display.span(run.elapsed_s),
        tag("b.warn" if run.silent_s >= _LONG_SILENCE_S else "span", display.span(run.silent_s)),
        [_budget(name, used, partial) for name, used in run.budgets.items()] or tag("span.dim", "not known"),
        (_repeat(run, at), causes(run.findings, None, at)),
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
