"""`show`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from fleetwatch import display
from fleetwatch.cli.layout import Cell, Dollars, cut
from fleetwatch.cli.options import HERE, Json, Where
from fleetwatch.cli.output import paragraph, print_json, print_table, say
from fleetwatch.display import one_line
from fleetwatch.metrics.cost_split import PARTS, CostSplit
from fleetwatch.metrics.marks import Mark, nested
from fleetwatch.model.findings import Finding
from fleetwatch.model.runs import Run, ShownStep
from fleetwatch.operations import showing
from fleetwatch.operations.showing import BUDGET_UNITS, Shown, by_run

_MOST_LISTED = 12
_WHAT_CHARS = 42


def show(id: str, /, *, full: bool = False, json: Json = False, where: Where = HERE) -> None:
    """Show a session, a run or a ticket: what went wrong, where the money went, and each step.

    Parameters
    ----------
    id
        Its id, the start of a session's or a run's, or a pull request: a URL, owner/repo#7, #7 or "PR 7".
    full
        Give each step's input and output whole.
    """
    shown = where.call(showing.show, showing.ShowRequest(id, None if full else 2000))
    if json:
        return print_json(shown)
    steps, findings, marks = by_run(shown.steps), by_run(shown.findings), by_run(shown.marks)
    for run, split in zip(shown.runs, shown.cost_splits, strict=True):
        _wrapped(*_header(run, shown))
        say()
        _findings(run, findings[run.run_id], shown.clean[run.run_id])
        say()
        _split(split, run)
        if own := steps[run.run_id]:
            say()
            print_table(("Step", "UTC", "What", "Context", "Cost"), _rows(own, marks[run.run_id]), numbers_from=3)
        if not all(step.text_stored for step in own):
            _wrapped(showing.NO_TEXT)
        if not own:
            say("\nNo steps are stored: its source lists none, or they expired or were erased.")
        for step in own if full else ():
            for name, text in (("input", step.input), ("output", step.output)):
                if text:
                    say(f"\n--- step {step.seq}, {one_line(step.name or step.type)}: {name}\n{text}")
        say()
    if shown.other_attempts:
        head = ("Other attempts", "Started", "Stop", "Turns", "Cost")
        print_table(head, map(_attempt, shown.other_attempts), numbers_from=3)
    return None


def _wrapped(*lines: str, indent: str = "") -> None:
    for line in lines:
        paragraph(line, indent, indent + "  ")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (f" … ({len(names):,} in all)" if len(names) > _MOST_LISTED else "")


def _header(run: Run, shown: Shown) -> Iterator[str]:
    named = {"session": run.session_id, "ticket": run.ticket_id, "agent": run.agent, "deploy": run.deploy}
    named |= {"model": run.model, "tests": run.tests, "review": run.review, "breaches": ", ".join(run.breaches)}
    how = " (inferred)" if run.stop_inferred else "" if run.stop_reason in ("running", "unknown") else " (reported)"
    detail = f": {run.stop_detail}" if run.stop_detail not in (None, run.stop_reason) else ""
    yield f"Run {run.run_id} · {run.stop_reason}{how}{detail}"
    yield " · ".join(f"{key} {value}" for key, value in (*named.items(), *run.labels.items()) if value)
    yield (
        f"started {display.time(run.started_at)} · took {display.span(run.duration_s)}"
        f" · turns {display.number(run.turns)}"
    )
    for budget in shown.budgets[run.run_id]:
        used, limit = (display.figure(amount, BUDGET_UNITS[budget.kind]) for amount in (budget.used, budget.limit))
        yield f"budget for {budget.kind}: {used} of {limit} ({display.share(budget.share)})"
    for title, paths in (("files changed", run.files_changed), ("outside its scope", run.files_outside_scope)):
        if paths:
            yield f"{title}: {_some(paths)}"
    if run.ticket_id:
        urls = dict.fromkeys(o.url for o in shown.outcomes if o.ticket_id == run.ticket_id and o.url)
        yield " · ".join([f"outcome: {run.ticket_status}", *urls])
    if run.error_fingerprint:
        yield f"fingerprint: {run.error_fingerprint}"


def _findings(run: Run, findings: list[Finding], clean: list[str]) -> None:
    for finding in findings:
        cited = f" (step{'s' * (len(finding.steps) > 1)} {_some([*map(str, finding.steps)])})" if finding.steps else ""
        _wrapped(f"{finding.kind}{cited}")
        _wrapped(finding.tell, finding.fix and f"Fix: {finding.fix}", indent="  ")
    if not findings:
        say("No findings.")
    _wrapped(
        *(
            f"{title}: {', '.join(kinds)}"
            for title, kinds in (("Clean", clean), ("Cannot tell", run.cannot_tell))
            if kinds
        )
    )


def _split(split: CostSplit, run: Run) -> None:
    say(f"Cost {display.run_cost(run.cost_usd, run.cost_source)} ({run.cost_source})")
    places = display.money_places(split.parts.values())
    for key, usd in split.parts.items() if split.total_usd else ():
        if usd or key not in ("side_calls", "unexplained"):
            figures = (
                "cannot tell"
                if usd is None
                else f"{display.money(usd, places):>11}{display.share(split.shares[key]):>8}"
            )
            say(f"  {PARTS[key][0]:14}{figures}")
    _wrapped(*split.notes, indent="  ")
    if split.dearest_results:
        say()
        rows = (
            (
                str(r.seq),
                cut(f"{r.tool} {r.input or ''}", _WHAT_CHARS),
                f"{r.tokens:,}",
                f"{r.turns:,}",
                Dollars(r.cost_usd),
            )
            for r in split.dearest_results
        )
        print_table(("Step", "Dearest results to carry", "Tokens", "Turns", "Cost"), rows, numbers_from=2)


def _attempt(run: Run) -> tuple[Cell, ...]:
    cost = Dollars(run.cost_usd, at_least=run.cost_source == "partial")
    return run.run_id, display.time(run.started_at), run.stop_reason, display.number(run.turns), cost


def _rows(steps: list[ShownStep], marks: list[Mark]) -> Iterator[tuple[Cell, ...]]:
    marked = defaultdict(list)
    for mark in marks:
        marked[mark.seq].append(mark)
    subagent = None
    for step in nested(steps):
        if step.subagent not in (None, subagent):
            yield "", "", cut(f"· subagent {step.subagent}", _WHAT_CHARS), "", ""
        subagent = step.subagent
        depth = 2 * bool(step.subagent) + (step.type == "tool_call")
        yield (
            str(step.seq),
            f"{step.at:%H:%M:%S}" if step.at else "",
            cut("· " * depth + " ".join(filter(None, _words(step))), _WHAT_CHARS),
            "" if step.context_tokens is None else f"{step.context_tokens:,}",
            "" if step.cost_usd is None else Dollars(step.cost_usd),
        )
        for mark in marked[step.seq]:
            said = f"^ {mark.kind.replace('_', ' ').upper()} {mark.note or ''}"
            yield from (("", "", line, "", "") for line in textwrap.wrap(said, _WHAT_CHARS))


def _words(step: ShownStep) -> list[str | None]:
    if step.type == "model_call":
        kind = f"turn {step.turn}" if step.turn else "side call" if step.side_call else "subagent turn"
        return [kind, step.output or step.model]
    if step.type == "tool_call":
        return [step.name, None if step.status == "ok" else f"[{step.status or 'no result'}]", step.input]
    return [f"{step.name}:", step.input, step.model, *(f"{key}={value}" for key, value in step.fields.items())]
