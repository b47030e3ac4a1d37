"""Whether outcomes, or one agent's runs, have stopped coming, judged against the fleet's own rhythm."""

from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from fleetwatch import display
from fleetwatch.metrics import gaps
from fleetwatch.metrics.listings import ALL_UNDATED, LAST_HEARD
from fleetwatch.metrics.selection import Selection
from fleetwatch.model.times import CLOCK_SKEW
from fleetwatch.store.database import Database

_HOUR = timedelta(hours=1)
_HISTORY = timedelta(days=30)  # an old outage must not excuse every later one
_STILL_COMING = timedelta(days=3)  # with no run for this long, the fleet is paused or the data is an archive
_USUAL = 2  # a silence is unusual at this many times the longest before it
_LEAST_WAIT_H = 24  # of working time
_AWAKE_H = 8  # how long after a run the fleet still counts as working
_LEAST_TICKETS = 10
_LEAST_RUNS, _LEAST_OTHER_RUNS = 20, 5
_RETIRED = timedelta(days=14)

# A worker reports its own pull request as open, which says nothing of the feed that tells of merges.
_DECIDED = "not (status = 'open' and run_id is not null and scope <> -1)"
_FIX = "Send `outcome` records, or check the job that runs `fleetwatch outcomes`."


class Outcomes(Struct, kw_only=True):
    """`none`: there are none, and it is too early or too late to miss them. `never` and `stopped` are stale."""

    state: Literal["ok", "none", "never", "stopped"]
    count: int
    untimed: int
    last_at: datetime | None  # one with no time counts from when its file was written
    runs_since: int  # begun since then, on tickets with no outcome
    query: dict[str, str]  # selects those runs on the Runs page
    warning: str | None = None
    fix: str | None = None


class Agent(Struct):
    agent: str | None
    runs: int
    last_event_at: datetime | None
    longest_pause_s: float | None  # between its runs, in the 30 days before its last
    quiet: bool
    last_event_guessed: bool | None = False  # none of its runs has a time, so that is a file's


def outcomes(db: Database, selection: Selection) -> Outcomes:
    """`selection` is every run: a feed serves the whole fleet."""
    now = selection.now
    [(count, untimed)] = db.rows('select count(*), count(*) - count("at") from outcome_rows where ' + _DECIDED)
    came = _arrivals(db, now, untimed=bool(untimed))
    last = came[-1] if came else None
    query = {"gap": "no_outcome"} | ({"since": last.isoformat().replace("+00:00", "Z")} if last else {})
    unanswered = f"from {selection.sql} where {gaps.named('no_outcome')}" + bool(last) * " and placed_at >= $last"
    params = selection.params | {"last": last, "latest": now + CLOCK_SKEW}
    newest = "max(case when placed_at <= $latest then placed_at end)"
    [(runs, tickets, newest_at)] = db.rows(f"select count(*), count(distinct ticket_id), {newest} {unanswered}", params)
    found = Outcomes(
        state="ok" if count else "none", count=count, untimed=untimed, last_at=last, runs_since=runs, query=query
    )
    if count and not last:  # all are dated in the future, so nothing can be told
        return found
    if tickets < _LEAST_TICKETS or newest_at is None or now - newest_at > _STILL_COMING:
        return found
    # The wait counts from when enough tickets were waiting, so a trickle raises no alarm.
    nth = f"select min(placed_at) {unanswered} group by ticket_id order by 1 limit 1 offset {_LEAST_TICKETS - 1}"
    if (waiting_from := db.value(nth, params)) is None or not _overdue(db, came, waiting_from, newest_at):
        return found
    begun = f"{display.counted(tickets, 'ticket')} begun"
    if last:
        found.state = "stopped"
        found.warning = (
            f"Outcomes have stopped: the last came {display.age(last, now)}, and none for the {begun} since. "
            "Cost per shipped ticket may be too high."
        )
    else:
        found.state = "never"
        found.warning = f"No outcome has ever come for the {begun}, so cost per shipped ticket cannot be told."
    found.fix = _FIX
    return found


def _arrivals(db: Database, now: datetime, *, untimed: bool) -> list[datetime]:
    """The last outcome of each hour that had any, over the history before the very last."""
    times = 'select "at" as came from outcome_rows where "at" <= $latest and ' + _DECIDED
    if untimed:
        times += """ union all select least(max(seen_at), $now) from events
            where scope in (select scope from outcome_rows where "at" is null) or scope in (
                select scope from change_rows where exists (from outcome_rows where "at" is null and scope = -1)
            ) group by scope"""
    sql = f"""select max(came) as latest from ({times}) group by date_trunc('hour', came)
        qualify latest >= max(latest) over () - $history order by 1"""
    return db.column(sql, {"now": now, "latest": now + CLOCK_SKEW, "history": _HISTORY})


def _overdue(db: Database, came: list[datetime], waiting_from: datetime, newest_at: datetime) -> bool:
    sql = """select distinct date_trunc('hour', placed_at) from run_rows
        where ticket_id is not null and placed_at between $first and $last order by 1"""
    first = (came[-1] if came else waiting_from) - _HISTORY
    busy: list[datetime] = db.column(sql, {"first": first, "last": newest_at})
    worked = _working_hours(busy)
    # The wait for the very first outcome tells how long reviews take, before there is any other rhythm.
    marks = [bisect_right(worked, at) for at in (*busy[:1], *came)]
    longest = max((later - earlier for earlier, later in pairwise(marks)), default=0)
    waited = bisect_right(worked, newest_at) - bisect_right(worked, waiting_from)
    return waited > max(_LEAST_WAIT_H, _USUAL * longest)


def _working_hours(busy: Iterable[datetime]) -> list[datetime]:
    """A clock that stands still at weekends, when nobody reviews, and while the fleet is idle or paused."""
    awake = {hour + later * _HOUR for hour in busy for later in range(_AWAKE_H)}
    return sorted(hour for hour in awake if hour.weekday() < 5)


def agents(db: Database, now: datetime, least_silence: timedelta) -> list[Agent]:
    """An agent is quiet when it is silent for unusually long, while the others go on. The quiet come first."""
    sql = f"""
        with heard as (
            select agent, started_at, ended_at, placed_at, last_event_at from run_rows where last_event_at <= $latest
        ), latest as (
            select agent, {LAST_HEARD} as last_at, {ALL_UNDATED} as guessed from heard group by agent
        ), minutes as (
            select h.agent, epoch_us(placed_at) // 60000000 as minute, count(*) as runs,
                min(placed_at) as began, max(last_event_at) as ended
            from heard h join latest l on h.agent is not distinct from l.agent
            where last_event_at between last_at - $history and last_at group by all
        ), rhythms as (
            select agent, sum(runs) as recent, max(greatest(epoch(began - busy_until), 0))
                filter (busy_until is not null) as pause
            from (
                select *, max(ended) over (
                    partition by agent order by minute rows between unbounded preceding and 1 preceding
                ) as busy_until from minutes
            ) group by agent
        )
        select a.agent, a.runs, last_at as last_event_at, pause as longest_pause_s, coalesce(
            recent >= $least_runs and last_at > $retired
            -- Measured to the others' latest runs, so that a whole fleet at rest makes nobody quiet.
            and epoch($others_at - last_at) > greatest($least_s, $usual * pause), false
        ) as quiet, guessed as last_event_guessed
        from (select agent, count(*) as runs from run_rows group by agent) a
        left join latest l on a.agent is not distinct from l.agent
        left join rhythms r on a.agent is not distinct from r.agent
        order by quiet desc, last_at desc nulls last, a.agent
    """
    latest = {"latest": now + CLOCK_SKEW}
    others = """select placed_at from run_rows where placed_at <= $latest and not undated_history
        order by 1 desc limit 1 offset """
    params = {
        "others_at": db.value(f"{others}{_LEAST_OTHER_RUNS - 1}", latest) or now - _RETIRED,
        "history": _HISTORY,
        "retired": now - _RETIRED,
        "least_runs": _LEAST_RUNS,
        "least_s": least_silence.total_seconds(),
        "usual": _USUAL,
    }
    return db.structs(Agent, sql, params | latest)
