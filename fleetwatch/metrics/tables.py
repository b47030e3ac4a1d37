"""The rows that metrics aggregate, each kind made from the selected runs and their group's keys."""

from collections.abc import Sequence

from fleetwatch.metrics.metric import Rows
from fleetwatch.metrics.service import AT_WORK
from fleetwatch.metrics.tickets import TICKET_COLUMNS

_UNTIL = "coalesce(ended_at, last_event_at)"


def table(rows: Rows, runs: str, keys: Sequence[str]) -> str:
    """`runs` has the columns `keys`."""
    key = "".join(f"{name}, " for name in keys)
    match rows:
        case "runs":
            return runs
        case "tickets":
            return f"""(select {key} {TICKET_COLUMNS} from {runs}
                group by {key} ticket_id, case when ticket_id is null then run_id end)"""
        case "steps":
            return f"""(select {key} type, case when type = 'tool_call' then name end as tool, status, s.duration_s
                from step_rows s join {runs} using (run_id) where settled and s.duration_s is not null)"""
        case "tool_uses":
            return f"""(select {key} name as tool, count(*) as calls,
                    case when count(tool_errors) > 0 then count(case when status = 'error' then 1 end) end as errors
                from step_rows join {runs} using (run_id) where settled and type = 'tool_call'
                group by {key} run_id, name)"""
        case "moments":  # at one instant ends come before starts, so that one run after another is not two at once
            return f"""(select *, sum(change) over (partition by {key} 0 order by moment, change) as at_work from (
                select {key} epoch(started_at) as moment, 1 as change from {runs} where {AT_WORK}
                union all select {key} epoch({_UNTIL}), -1 from {runs} where {AT_WORK}))"""
        case "workers":
            return f"""(select {key} count(*) as runs, max(until) - min(since) as present_s,
                    sum(greatest(until - greatest(since, coalesce(busy_until, since)), 0)) as busy_s
                from (
                    select {key} worker, epoch(started_at) as since, epoch({_UNTIL}) as until,
                        max(epoch({_UNTIL})) over (partition by {key} worker order by started_at, run_id
                            rows between unbounded preceding and 1 preceding) as busy_until
                    from {runs} where worker is not null and {AT_WORK}
                ) group by {key} worker)"""
