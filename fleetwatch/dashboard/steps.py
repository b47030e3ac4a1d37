"""A run's steps, and the source records under them."""

from fleetwatch import display
from fleetwatch.dashboard.address import SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, joined, link, show, table, tag
from fleetwatch.dashboard.parts import heading, notice, pager, stop, words
from fleetwatch.dashboard.theme import STOPS
from fleetwatch.model.runs import ShownStep
from fleetwatch.operations.pages import Page
from fleetwatch.operations.showing import OpenedStep, SourceRecord

_TOOL_STATUS = {"ok": None, "error": "failed", "denied": "denied", None: "no result"}
_MOST_CHARS = 100_000  # of one text; a browser stalls on megabytes
_GIST_CHARS = 200


def listing(steps: list[ShownStep], at: Address) -> Html:
    numbers = (tag("th.number", title) for title in ("Context", "Output", "Cost"))
    head = (tag("th", "UTC"), tag("th", "Step"), tag("th", "What"), numbers, tag("th", "Source"))
    return table("steps", head, (_row(step, at) for step in steps))


def opened(found: OpenedStep, at: Address) -> None:
    show(
        heading(_title(found.step), f"run {found.step.run_id}", link(at.to(SESSION), "← Back to the run")),
        listing([found.step], at),
        _texts(found.step),
        heading("Source records", display.counted(len(found.records), "record")),
        map(_record, found.records),
        None if found.records else notice("This step is the part of the run's totals that no listed call explains."),
    )


def records(found: list[SourceRecord], page: Page, at: Address) -> None:
    turning = pager(page, "record", at, SESSION, "records")
    show(
        heading("Source records", turning, link(at.to(SESSION), "← Back to the run")),
        tag("p.dim", "Every record read with this run, so also those of runs that share its session."),
        map(_record, found),
    )


def _row(step: ShownStep, at: Address) -> Html:
    call = step.type == "model_call"
    fields = ", ".join(f"{words(key)}: {value}" for key, value in step.fields.items())
    gist = ((step.output or step.model) if call else (step.input or fields or step.output or step.model)) or ""
    what = tag("span.gist", gist[:_GIST_CHARS])
    nesting = (".nested" if step.subagent else "") + (".tool" if step.type == "tool_call" else "")
    return tag(
        "tr",
        tag("td.dim", f"{step.at:%H:%M:%S}" if step.at else None),
        tag(f"td.name{nesting}", _title(step)),
        tag("td.what", tag("details", tag("summary", what), _texts(step)) if step.input or step.output else what),
        tag("td.number", display.number(step.context_tokens) if call else None),
        tag("td.number", display.number(step.output_tokens) if call else None),
        tag("td.number", display.money(step.cost_usd) if call or step.cost_usd is not None else None),
        tag("td", link(at.to(SESSION, step=step.seq), "records") if step.event_ids else None),
    )


def _title(step: ShownStep) -> Content:
    if step.type == "model_call":
        return tag("b", f"Turn {step.turn:,}") if step.turn else "Side call" if step.side_call else "Subagent turn"
    if step.type == "tool_call":
        trouble = _TOOL_STATUS.get(step.status, step.status)
        return joined(step.name or "Tool call", trouble and tag("b.bad", trouble), between=" ")
    return stop(step.status) if step.status in STOPS else words(step.name or "marker").capitalize()


def _texts(step: ShownStep) -> Html:
    named = (("Input", step.input), ("Output", step.output))
    return joined((tag("div.dim", title), _verbatim(text)) for title, text in named if text)


def _record(record: SourceRecord) -> Html:
    return tag("div.record", tag("div.dim", f"{record.source}, line {record.line:,}"), _verbatim(record.body))


def _verbatim(text: str) -> Html:
    cut = len(text) > _MOST_CHARS
    note = tag("div.warn", f"Only the first {_MOST_CHARS:,} of {len(text):,} characters are shown.") if cut else None
    return joined(tag("pre", text[:_MOST_CHARS]), note)
