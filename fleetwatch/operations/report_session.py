"""The postmortem of a session, a run or a ticket."""

from collections.abc import Iterator
from datetime import datetime

from fleetwatch import display
from fleetwatch.metrics.cost_split import PARTS, CostSplit
from fleetwatch.model.runs import Run, ShownStep
from fleetwatch.operations import incident_words as words
from fleetwatch.operations.phrases import Document, Line, Phrase, line, listed, page, quoted
from fleetwatch.operations.showing import BUDGET_UNITS, Shown, by_run

STEP_CHARS = 200
_MOST_RUNS = 20
_MOST_OF_A_MARK = 5
_MOST_FILES = 10


def written(name: str, shown: Shown, base: str, now: datetime) -> str:
    out = Document(base)
    out.heading("Postmortem: ", quoted(name, page("session", id=name)), level=1)
    if len(shown.runs) > 1:
        _listing(out, shown.runs)
    if len(shown.runs) > _MOST_RUNS:
        out.paragraph(f"The last {_MOST_RUNS} of these runs follow in full.")
    steps, findings = by_run(shown.steps), by_run(shown.findings)
    for run, split in list(zip(shown.runs, shown.cost_splits, strict=True))[-_MOST_RUNS:]:
        out.heading("Run ", words.session(run))
        out.bullets(_facts(run, shown))
        out.heading("Findings", level=3)
        out.bullets(map(words.finding, findings[run.run_id]))
        out.paragraph(
            None if findings[run.run_id] else "None. ",
            f"Its source cannot tell: {', '.join(run.cannot_tell)}." if run.cannot_tell else None,
        )
        out.heading("Timeline (UTC)", level=3)
        moments = _moments(run, shown, {step.seq: step for step in steps[run.run_id]})
        out.table(("UTC", "What happened"), ((line(_time(at)), what) for at, what in moments))
        if not steps[run.run_id]:
            out.paragraph("Its source lists no steps. Send its stream or transcript, or its model and tool calls.")
        _money(out, run, split)
    if shown.other_attempts:
        out.heading("Other attempts")
        _listing(out, shown.other_attempts)
    out.paragraph(f"Written by fleetwatch at {display.time(now)}.")
    return out.text


def _time(at: datetime | None) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}" if at else display.UNKNOWN


def _listing(out: Document, runs: list[Run]) -> None:
    rows = ((line(_time(run.started_at)), line(words.session(run)), words.ended(run)) for run in runs)
    out.table(("Started (UTC)", "Run", "How it ended"), rows)


def _facts(run: Run, shown: Shown) -> Iterator[Line]:
    yield line(
        "Stop: ",
        Phrase(run.stop_reason, page("session", id=run.run_id, records=1)),
        " (inferred)" if run.stop_inferred else None,
        words.source_says(run),
    )
    cost = Phrase(display.run_cost(run.cost_usd, run.cost_source), page("session", id=run.run_id))
    yield line(
        "Cost: ", cost, f" ({run.cost_source}); turns {display.number(run.turns)}; took {display.span(run.duration_s)}"
    )
    named = {"agent": run.agent, "deploy": run.deploy, "model": run.model, "tenant": run.tenant}
    if known := [
        line(f"{key} ", quoted(value, page("runs", ((key, value),)))) for key, value in named.items() if value
    ]:
        yield line("Ran with: ", listed(known))
    if run.ticket_id:
        yield line("Ticket: ", quoted(run.ticket_id, page("session", id=run.ticket_id)), f", {run.ticket_status}")
    for budget in shown.budgets[run.run_id]:
        used, limit = (display.figure(amount, BUDGET_UNITS[budget.kind]) for amount in (budget.used, budget.limit))
        yield line(
            f"Budget for {budget.kind}: {used} of {limit}", ", breached" if budget.kind in run.breaches else None
        )
    if run.tests:
        yield line(f"The harness's tests: {run.tests}")
    for title, paths in (("Files changed", run.files_changed), ("Outside its scope", run.files_outside_scope)):
        if paths:
            more = f" and {len(paths) - _MOST_FILES:,} more" if len(paths) > _MOST_FILES else None
            yield line(f"{title}: ", listed(map(quoted, paths[:_MOST_FILES])), more)
    if run.error_fingerprint:
        others = Phrase("others like this", page("runs", fingerprint=run.error_fingerprint))
        yield line("Error: ", quoted(run.error_fingerprint, most=200), " (", others, ")")


def _moments(run: Run, shown: Shown, steps: dict[int, ShownStep]) -> Iterator[tuple[datetime | None, Line]]:
    yield run.started_at, line(Phrase("Started", page("session", id=run.run_id)))
    marked: dict[str, list[int]] = {}
    for mark in (mark for mark in shown.marks if mark.run_id == run.run_id):
        marked.setdefault(mark.kind.replace("_", " "), []).append(mark.seq)
    for found in shown.findings:
        if found.run_id == run.run_id and found.steps and found.kind != "loop":
            marked.setdefault(f"start of {found.kind}", []).append(found.steps[0])
    firsts = sorted(
        (seq, kind, place) for kind, seqs in marked.items() for place, seq in enumerate(seqs[:_MOST_OF_A_MARK], 1)
    )
    for seq, kind, place in (first for first in firsts if first[0] in steps):
        step, later = steps[seq], len(marked[kind]) - place
        texts = (step.name, step.input, step.output if step.status in ("error", "denied") else None)
        said = [quoted(text, most=STEP_CHARS) for text in texts if text and step.type != "model_call"]
        what = line(f"{kind.capitalize()} at ", words.step(run.run_id, seq), line(": ", listed(said)) if said else None)
        yield step.at, line(what, f" ({later:,} more follow)" if later and place == _MOST_OF_A_MARK else None)
    state = "Still running; last heard" if run.stop_reason == "running" else f"Stopped: {run.stop_reason}"
    guess = None if run.started_at or run.ended_at else display.BY_A_FILE
    yield run.ended_at or run.last_event_at, line(Phrase(state, page("session", id=run.run_id)), guess)
    for outcome in shown.outcomes:
        if outcome.at and (outcome.run_id == run.run_id or (not outcome.run_id and outcome.ticket_id == run.ticket_id)):
            yield (
                outcome.at,
                line(f"Outcome: {outcome.status}", line(", ", quoted(outcome.url, most=200)) if outcome.url else None),
            )


def _money(out: Document, run: Run, split: CostSplit) -> None:
    out.heading("Where the money went", level=3)
    if split.total_usd is None:
        return out.paragraph("Its cost is unknown.")
    parts = (
        (
            line(Phrase(PARTS[key][0], page("session", id=run.run_id)), f": {PARTS[key][1]}"),
            line(display.money(usd)),
            line(display.share(split.shares[key])),
        )
        for key, usd in split.parts.items()
        if usd
    )
    out.table(("Part", "Cost", "Share"), parts)
    for note in split.notes:
        out.paragraph(f"Note: {display.one_line(note, 300)}")
    dearest = (
        (
            line(words.step(run.run_id, result.seq), " ", quoted(f"{result.tool or ''} {result.input or ''}")),
            line(f"{result.tokens:,}"),
            line(f"{result.turns:,}"),
            line(display.money(result.cost_usd)),
        )
        for result in split.dearest_results
    )
    return out.table(("Dearest results to carry", "Tokens", "Turns carried", "Cost"), dearest)
