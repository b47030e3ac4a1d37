"""The tools that each agent was given, against those that it ever used."""

from msgspec import Struct

from fleetwatch.metrics.selection import Selection
from fleetwatch.store.database import Database

# Claude Code 2.x lists its subagent tool as Task, and calls it as Agent.
_CALLED_AS = {"Task": "Agent"}


class Tools(Struct):
    given: list[str] | None = None  # to its newest run that says
    used: dict[str, int] = {}  # calls in all its stored runs, whatever the filters; the most called first
    never_used: list[str] | None = None  # None where either side is unknown
    runs_with_steps: int = 0


def tool_lists(db: Database, selection: Selection) -> dict[str | None, Tools]:
    sql = f"select agent, arg_max(tools_given, (placed_at, run_id)) from {selection.sql} group by agent"
    found = {agent: Tools(given) for agent, given in db.rows(sql, selection.params)}
    sql = """select agent, name, count(*) from step_rows join run_rows using (run_id)
        where type = 'tool_call' group by agent, name order by 3 desc, name"""
    for agent, name, calls in db.rows(sql):
        if agent in found:
            found[agent].used[name] = calls
    sql = """select agent, count(*) from run_rows
        where tool_calls = 0 or run_id in (select run_id from step_rows where type = 'tool_call') group by agent"""
    for agent, runs in db.rows(sql):
        if (tools := found.get(agent)) is not None:
            tools.runs_with_steps = runs
            if tools.given is not None:
                tools.never_used = [
                    t for t in tools.given if t not in tools.used and _CALLED_AS.get(t) not in tools.used
                ]
    return found
