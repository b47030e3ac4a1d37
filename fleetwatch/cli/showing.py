"""`show`."""

from collections import defaultdict

from fleetwatch import display
from fleetwatch.cli.options import HERE, LOOK, Json, Where, app
from fleetwatch.cli.output import one_line, print_json, print_table, say
from fleetwatch.model.runs import Run, ShownStep
from fleetwatch.operations import showing


@app.command(group=LOOK)
def show(id: str, /, *, full: bool = False, json: Json = False, where: Where = HERE) -> None:
    """Show a session, a run or a ticket, step by step.

    Parameters
    ----------
    id
        Its id. The start of a session's or a run's is enough.
    full
        Give each step's input and output whole.
    """
    shown = where.call(showing.show, showing.ShowRequest(id, None if full else 2000))
    if json:
        return print_json(shown)
    steps = defaultdict(list)
    for step in shown.steps:
        steps[step.run_id].append(step)
    for run in shown.runs:
        for line in _header(run):
            say(one_line(line))
        if steps[run.run_id]:
            print_table(("UTC", "Step", "Context", "Cost"), map(_row, steps[run.run_id]), numbers_from=2)
        for step in steps[run.run_id] if full else ():
            for name, text in (("input", step.input), ("output", step.output)):
                if text:
                    say(f"\n--- step {step.seq + 1}, {one_line(step.name or step.type)}: {name}\n{text}")
        say()
    return None


def _header(run: Run) -> list[str]:
    named = {"session": run.session_id, "ticket": run.ticket_id, "agent": run.agent, "deploy": run.deploy}
    named |= {"model": run.model, "tests": run.tests, "breaches": ", ".join(run.breaches), **run.labels}
    how = " (inferred)" if run.stop_inferred else ""
    detail = f": {run.stop_detail}" if run.stop_detail not in (None, run.stop_reason) else ""
    return [
        f"Run {run.run_id} · {run.stop_reason}{how}{detail}",
        " · ".join(f"{key} {value}" for key, value in named.items() if value),
        f"started {display.time(run.started_at)} · took {display.span(run.duration_s)}"
        f" · turns {display.number(run.turns)}"
        f" · cost {display.run_cost(run.cost_usd, run.cost_source)} ({run.cost_source})",
    ]


def _row(step: ShownStep) -> tuple[str, ...]:
    if step.type == "model_call":
        kind = f"turn {step.turn}" if step.turn else "side call" if step.side_call else "subagent turn"
        words = [kind, step.output or step.model]
    elif step.type == "tool_call":
        words = [step.name, None if step.status == "ok" else f"[{step.status or 'no result'}]", step.input]
    else:
        words = [
            f"{step.name}:",
            step.input,
            step.model,
            *(f"{key}={value}" for key, value in step.fields.items()),
        ]
    depth = bool(step.subagent) + (step.type == "tool_call")
    return (
        f"{step.at:%H:%M:%S}" if step.at else "",
        "· " * depth + one_line(" ".join(filter(None, words)), 50 - 2 * depth),
        "" if step.context_tokens is None else f"{step.context_tokens:,}",
        "" if step.cost_usd is None else display.money(step.cost_usd),
    )
