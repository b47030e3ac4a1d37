"""Caps from evidence: what an agent's successful runs needed, and what each cap would have cut and saved."""

from collections.abc import Callable
from math import ceil
from typing import Literal, NamedTuple

from msgspec import Struct

from fleetwatch.display import Unit
from fleetwatch.metrics.metric import Percentile
from fleetwatch.metrics.selection import Selection
from fleetwatch.model.figures import Measure
from fleetwatch.model.runs import Limits
from fleetwatch.store.database import Database

FEWEST_SUCCESSES = 30  # with fewer, even the longest of them is under the true p90 one time in twenty
_POINTS = 30
_TO_READ = 3

Setting = Literal["max_turns", "max_budget_usd", "deadline_s"]


class Budget(NamedTuple):
    title: str
    used: str  # the column that it bounds
    breach: str
    unit: Unit
    step: Callable[[float], float]  # what a cap of about this size is rounded up to


BUDGETS: dict[Setting, Budget] = {
    "max_turns": Budget("Turns", "turns", "turns", "count", lambda _: 1),
    "max_budget_usd": Budget("Cost", "cost_usd", "cost", "usd", lambda usd: 0.01 if usd >= 0.05 else 0.001),
    "deadline_s": Budget("Time", "duration_s", "time", "seconds", lambda seconds: 60 if seconds >= 300 else 1),
}


class Point(Struct):
    """What one cap would have done to the runs as they went."""

    cap: float
    successes_cut: int
    successes_cut_share: float
    saved_usd: float | None  # an estimate: each run's cost is taken to be even over its turns and its time
    saved_on_failures_usd: float | None


class Cap(Struct, kw_only=True):
    setting: Setting
    today: float | None
    newest_run: float | None  # its cap, which a source may state whatever the settings say
    p90: Measure  # of successful runs; its n is their count
    proposed: float | None = None  # None: too few runs to advise on
    more_successes_needed: int = 0
    capped_runs: int  # stopped by this cap, or gone past it
    hides_tail: bool = False  # had the capped runs all gone on to succeed, the p90 would be among them
    read_first: list[str] = []  # capped runs, each of another ticket
    at_proposed: Point | None = None
    curve: list[Point] = []


def caps(
    db: Database, selection: Selection, set_limits: dict[str, Limits], margin: float
) -> dict[str | None, list[Cap]]:
    """For each agent. Today's cap is that of the settings, else that of its newest run."""
    found: dict[str | None, list[Cap]] = {}
    for setting, budget in BUDGETS.items():
        runs = _runs(selection, setting)
        p90 = Percentile("p90", "", "", of="used", among="succeeded", q=0.9)
        sql = f"""select agent, arg_max(cap, (placed_at, run_id)), max(used), count(case when capped then 1 end),
            {", ".join(p90.aggregates())} from {runs} group by agent order by agent"""
        tried: dict[str | None, tuple[Cap, list[float]]] = {}
        for agent, stated, most, capped, *ranks in db.rows(sql, selection.params):
            today = getattr(set_limits.get(agent, Limits()), setting)
            cap = Cap(
                setting=setting,
                today=stated if today is None else today,
                newest_run=stated,
                p90=p90.measure(ranks),
                capped_runs=capped,
            )
            cap.more_successes_needed = max(FEWEST_SUCCESSES - cap.p90.n, 0)
            cap.hides_tail = capped > 0 and capped >= 0.1 * (capped + cap.p90.n)
            if not cap.more_successes_needed and cap.p90.value:
                cap.proposed = _rounded_up(cap.p90.value * (1 + margin), budget)
                tried[agent] = cap, _candidates(cap, most, budget)
            found.setdefault(agent, []).append(cap)
        _add_curves(db, selection, runs, tried)
        sql = f"""select agent, run_id from (
                select agent, arg_max(run_id, (placed_at, run_id)) as run_id, max(placed_at) as latest
                from {runs} where capped group by agent, coalesce(ticket_id, run_id)
            ) qualify row_number() over (partition by agent order by latest desc, run_id) <= {_TO_READ}
            order by latest desc, run_id"""
        for agent, run_id in db.rows(sql, selection.params):
            found[agent][-1].read_first.append(run_id)
    return found


def _runs(selection: Selection, setting: Setting) -> str:
    budget = BUDGETS[setting]
    # A cost that is only partly known would pull the cap down.
    whole = "cost_source <> 'partial'" if budget.used == "cost_usd" else "true"
    return f"""(select agent, run_id, ticket_id, placed_at, succeeded, cost_usd, {setting} as cap,
            case when {whole} then {budget.used} end as used, list_contains(breaches, '{budget.breach}') as capped
        from {selection.sql} where settled and not fragment)"""


def _rounded_up(amount: float, budget: Budget) -> float:
    step = budget.step(amount)
    return round(ceil(round(amount / step, 6)) * step, 6)


def _candidates(cap: Cap, most: float, budget: Budget) -> list[float]:
    """From a third of the p90 up. Past a cap that stops runs nothing is known, so the curve ends there."""
    p90 = cap.p90.value or 0
    end = min(most, 4 * p90, cap.newest_run if cap.newest_run and cap.capped_runs else most)
    spread = (_rounded_up(p90 / 3 + (end - p90 / 3) * i / _POINTS, budget) for i in range(_POINTS + 1))
    marked = cap.proposed, cap.today if cap.today and cap.today <= 4 * p90 else None
    return sorted({*(c for c in spread if c <= end), *filter(None, marked)})


def _add_curves(
    db: Database, selection: Selection, runs: str, tried: dict[str | None, tuple[Cap, list[float]]]
) -> None:
    for agent, (cap, candidates) in tried.items():
        # Each run falls in one band between two candidates, so the bands' sums give every point.
        band = " + ".join(f"(used > {float(candidate)!r}::double)::integer" for candidate in candidates)
        sql = f"""select {band}, succeeded, count(*), sum(cost_usd), sum(cost_usd / used) from {runs}
            where used > 0 and {selection.matching({"agent": agent})} group by 1, 2"""
        bands = db.rows(sql, selection.params)
        priced = any(cost is not None for _, _, _, cost, _ in bands)
        for place, candidate in enumerate(candidates):
            over = [(ok, n, (cost or 0) - candidate * (rate or 0)) for b, ok, n, cost, rate in bands if b > place]
            cut = sum(n for ok, n, _ in over if ok)
            saved = round(sum(usd for *_, usd in over), 6), round(sum(usd for ok, _, usd in over if ok is False), 6)
            cap.curve.append(Point(candidate, cut, cut / cap.p90.n, *(saved if priced else (None, None))))
        cap.at_proposed = next(point for point in cap.curve if point.cap == cap.proposed)
