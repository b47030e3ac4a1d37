"""The Review page: the queue for the weekly read, and the form that marks a run."""

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import signed_in
from fleetwatch.dashboard.address import REVIEW, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, listing, show, tag
from fleetwatch.dashboard.parts import causes, heading, notice, one_of, pager, runs_table, stop, switch, tile
from fleetwatch.metrics.review_queue import REASONS, QueuedRun, Reason, State, Tally
from fleetwatch.model.errors import Failure
from fleetwatch.model.findings import Finding
from fleetwatch.model.reviews import Mark, Remark
from fleetwatch.operations import reviewing
from fleetwatch.operations.pages import RUNS_A_PAGE
from fleetwatch.operations.reviewing import MarkRequest, Queue, QueueRequest, Reviewed, ReviewRequest
from fleetwatch.operations.service import Service

_STATES: dict[State, str] = {"unread": "To read", "read": "Read", "all": "All"}
_REASONS: dict[Reason | None, tuple[str, str]] = {
    None: ("Whole queue", "Each run counts once here, though it may have several reasons."),
    "denied": ("Denied", "Runs that had a tool call denied, or that a guard ended."),
    "capped": ("Capped", "Runs that a limit stopped, or that went past one."),
    "flagged": ("Flagged", "Runs with a finding."),
    "sample": ("Clean, at random", "A few of the other runs, to catch what no detector sees."),
    "picked": ("Picked by hand", "Other runs that somebody marked or wrote a note on."),
}
_BUTTONS: dict[Mark | None, str] = {
    "fine": "Fine",
    "problem": "Problem",
    "false_alarm": "False alarm",
    None: "Save the note only",
    "unread": "Mark as unread",
}


def render(service: Service, at: Address) -> None:
    state: State = one_of(at, "tab", _STATES, "unread")
    reason = one_of(at, "by", REASONS, None)
    request = QueueRequest(view=at.view(), state=state, reason=reason, limit=RUNS_A_PAGE, page=at.number("page") or 1)
    queue, chosen = reviewing.review(service, request), None
    if name := at.get("id"):
        reviewed = reviewing.reviewed(service, ReviewRequest(name))
        chosen = reviewed.run.run_id
        with st.container(border=True):
            show(_run(reviewed, queue, at))
            signed_in.invite(reviewing.mark_run, "Marking a run", at.to(REVIEW))
            _form(service, reviewed)
    tallies: dict[Reason | None, Tally] = {None: queue.whole}
    tallies.update(queue.reasons.items())
    whole = at.without(("id", "page"))
    states = switch(*((whole.to(REVIEW, tab=key), name, key == state) for key, name in _STATES.items()))
    week = f"since {display.time(queue.since)}" if queue.since else None
    columns = {"Mark": "", "Started (UTC)": "", "Run": "name", "Ticket": "name", "Agent": "name", "Stop": ""}
    columns |= {"Why it is here": "prose", "Latest note": "name", "Cost": "number"}
    places = display.money_places(run.cost_usd for run in queue.runs)
    rows = [_row(run, at, places) for run in queue.runs]
    current = next((place for place, run in enumerate(queue.runs) if run.run_id == chosen), None)
    show(
        tag("div.tiles", (_tile(key, tally, whole, key == reason) for key, tally in tallies.items())),
        heading("Review queue", week, aside=(states, pager(queue.page, "run", at, REVIEW))),
        listing("review", columns, rows, current=current)
        if rows
        else notice("Nothing is left to read here." if state == "unread" else "No run here has a mark."),
    )


def _tile(reason: Reason | None, tally: Tally, at: Address, current: bool) -> Html | None:
    if reason == "picked" and not (tally.unread or tally.read):
        return None
    unread = link(at.to(REVIEW, by=reason, tab=None), f"{tally.unread:,}", tag("small", " to read"))
    read = link(at.to(REVIEW, by=reason, tab="read"), f"{tally.read:,} read")
    return tile(defining(*_REASONS[reason]), unread, read, kind="current" if current else "")


def _row(run: QueuedRun, at: Address, places: int) -> tuple[Content, ...]:
    why: dict[Reason, str] = {
        "denied": display.counted(run.denials, "denial") if run.denials else "blocked",
        "capped": f"capped: {', '.join(run.breaches)}" if run.breaches else "capped",
        "flagged": causes(run.findings, None, at),
        "sample": "clean, at random",
        "picked": "picked by hand",
    }
    note = next((remark.note for remark in reversed(run.remarks) if remark.note), None)
    return (
        link(at.to(REVIEW, id=run.run_id), "Mark…" if run.mark == "unread" else _mark(run.mark)),
        display.stamp(run.started_at),
        link(at.scope().to(SESSION, id=run.run_id), run.run_id, title=run.run_id),
        run.ticket_id,
        run.agent,
        stop(run.stop_reason),
        joined(*(why[reason] for reason in run.reasons), between=" · "),
        note,
        display.run_cost(run.cost_usd, run.cost_source, places),
    )


def _mark(mark: Mark) -> Html:
    return tag("b.bad" if mark == "problem" else "b", display.words(mark))


def _run(reviewed: Reviewed, queue: Queue, at: Address) -> Html:
    run = reviewed.run
    following = next((r.run_id for r in queue.runs if r.mark == "unread" and r.run_id != run.run_id), None)
    return joined(
        heading(
            ("This run is ", _mark(reviewed.mark)) if reviewed.mark == "unread" else ("Marked: ", _mark(reviewed.mark)),
            link(at.scope().to(SESSION, id=run.run_id), "Read its steps"),
            following and link(at.to(REVIEW, id=following), "Next to read →"),
            link(at.to(REVIEW, id=None), "Close"),
        ),
        runs_table([run], at.scope()),
        (_finding(finding, at.scope()) for finding in reviewed.findings),
        map(_remark, reviewed.remarks),
    )


def _finding(finding: Finding, at: Address) -> Html:
    href = at.to(SESSION, id=finding.run_id, step=next(iter(finding.steps), None))
    return tag("p", link(href, display.words(finding.kind)), ": ", finding.tell)


def _remark(remark: Remark) -> Html:
    return notice(
        tag("span.dim", f"{remark.by}, {display.time(remark.at)}: "),
        remark.mark and _mark(remark.mark),
        tag("div.note", remark.note),
        kind="remark",
    )


def _form(service: Service, reviewed: Reviewed) -> None:
    run_id = reviewed.run.run_id
    # A form of its own for each run, so that a half-typed note does not follow the reader to the next.
    # A save empties it by giving it a new key, so that a refusal keeps what was typed.
    form = f"mark-{run_id.encode().hex()}-{st.session_state.get('marks-saved', 0)}"
    with st.form(form, enter_to_submit=False, border=False):
        note = st.text_area("Note", max_chars=reviewing.NOTE_CHARS, height=68, placeholder="What you saw, if anything")
        signed_in.ask_name(form)
        with st.container(horizontal=True):
            offered = (mark for mark in _BUTTONS if mark != "unread" or reviewed.mark != "unread")
            pressed = [mark for mark in offered if st.form_submit_button(_BUTTONS[mark])]
    for mark in pressed:
        try:
            request = MarkRequest(run_id, by=signed_in.name(form), mark=mark, note=note)
            signed_in.call(service, reviewing.mark_run, request)
        except Failure as error:
            show(notice(f"Nothing was saved: {error}.", kind="warn"))
        else:
            st.session_state["marks-saved"] = st.session_state.get("marks-saved", 0) + 1
            st.rerun()
