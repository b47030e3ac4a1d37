"""The Gate page: the holds and their probes, the operator's buttons, who asks, and who changed what."""

from collections.abc import Callable
from datetime import datetime

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import signed_in
from fleetwatch.dashboard.address import ALERT, GATE, NOWHERE, SESSION, Address
from fleetwatch.dashboard.health import alert_links, deferred, ignored
from fleetwatch.dashboard.markup import Content, Html, link, listing, show, tag, with_code
from fleetwatch.dashboard.parts import heading, notice
from fleetwatch.model.claims import ClaimCounts
from fleetwatch.model.control import AuditEntry, GateAnswer, Hold, Place, Probe, Progress, ticket_of
from fleetwatch.model.errors import Failure, UsageError
from fleetwatch.model.filters import label_pairs
from fleetwatch.operations import gating, pages, pausing, resuming
from fleetwatch.operations.service import Service

_SCOPES_SHOWN = 20
_ENTRIES_SHOWN = 100


def render(service: Service, at: Address) -> None:
    now, activity, held = service.clock(), pages.activity(service), gating.held(service)
    tickets = [each for each in held if ticket_of(each.scope)]
    wider = [each for each in held if not ticket_of(each.scope)]
    left, right = st.container(key="gate").columns([3, 2], gap="large")
    with left:
        warnings = map(ignored, activity.ignored, activity.lines[1:])
        none = None if wider else _no_hold(is_open=service.gate.ask({}).open, skipping=bool(tickets))
        show(heading("Holds", _how_many(wider)), warnings, _notes(service, "resume"), none)
        if held:
            signed_in.invite(resuming.resume, "Resuming", GATE)
        for each in wider[:_SCOPES_SHOWN]:
            _resume_form(service, each, now)
    with left.container(key="gate-rest"):  # on a phone, this comes after the form that pauses
        if tickets:
            show(heading("Skipped tickets", _how_many(tickets) or "workers skip these, and take others"))
        for each in tickets[:_SCOPES_SHOWN]:
            _resume_form(service, each, now)
        show(heading("Last asked", "by each agent's harness"), _asks(activity, now))
        show(_claims(service.gate.claims.counts(now)))
    with right:
        show(heading("Pause intake", "with no field filled, the whole fleet's"))
        signed_in.invite(pausing.pause, "Pausing", GATE)
        _pause_form(service)
        show(_notes(service, "pause"))
    entries = gating.audit(service, gating.AuditRequest(limit=_ENTRIES_SHOWN))
    whole = (
        with_code(f"the last {_ENTRIES_SHOWN}; `fleetwatch audit` has all") if entries[_ENTRIES_SHOWN - 1 :] else None
    )
    show(heading("Audit log", "newest first", whole), _audit(entries))


def _how_many(held: list[gating.Held]) -> str | None:
    return f"the oldest {_SCOPES_SHOWN} of {len(held):,}" if len(held) > _SCOPES_SHOWN else None


def _no_hold(*, is_open: bool, skipping: bool) -> Html:
    if not is_open:  # the top of the page gives the cause
        return notice("There is nothing to resume: the gate is shut only until live data is judged again.")
    if skipping:
        return notice("No hold on the fleet: a harness may take any ticket that is not skipped.", kind="good")
    return notice("No hold: every harness that asks may take a ticket.", kind="good")


def _hold_ids(service: Service) -> set[str]:
    return {hold.id for hold in service.gate.state.holds}


def _notes(service: Service, of: str) -> Html | None:
    """What the last pause covers, or what the last resume left or accepted, until the holds change again."""
    kind, ids, notes = st.session_state.get("gate-notes", ("", None, ()))
    if not (kind == of and notes and ids == _hold_ids(service)):
        return None
    return notice((tag("div", with_code(note)) for note in notes), kind="warn.notes")


def _claims(counts: ClaimCounts) -> Html:
    expired = f"; {counts.expired:,} of the {counts.ended:,} that ended in the last day had no run" * bool(counts.ended)
    return tag("p.dim.claims", f"{display.counted(counts.in_flight, 'claim')} in flight{expired}.")


def _press(service: Service, form: str, change: Callable[[str], GateAnswer]) -> None:
    """A refusal stays beside its form, with what was typed, until the next press."""
    state = st.session_state
    try:
        if not (note := state[f"{form}-note"].strip()):
            raise UsageError("Write a note first: it goes into the audit log.")
        notes = change(note).notes
        state["gate-notes"] = ("pause" if form == "pause" else "resume", _hold_ids(service), notes)
    except Failure as failure:
        state[f"{form}-refusal"] = str(failure)[:1].upper() + str(failure)[1:]
    else:
        state[f"{form}-refusal"] = state[f"{form}-note"] = ""


def _refusal(form: str) -> Html | None:
    text = st.session_state.get(f"{form}-refusal")
    return notice(with_code(text), kind="bad.refusal") if text else None


def _pause_form(service: Service) -> None:
    def pause(note: str) -> GateAnswer:
        scope = {key: st.session_state[f"pause-{key}"].strip() or None for key in keys}
        label, abort = st.session_state["pause-label"].strip(), st.session_state["pause-abort"]
        labels, by = label_pairs([label] if label else []), signed_in.name("pause")
        request = pausing.PauseRequest(**scope, labels=labels, reason=note, by=by, abort=abort)
        answer = signed_in.call(service, pausing.pause, request)
        # A scope that was left behind would narrow the next pause.
        st.session_state.update({f"pause-{key}": "" for key in (*keys, "label")} | {"pause-abort": False})
        return answer

    keys = ("agent", "deploy", "tenant", "ticket")
    with st.form("pause", enter_to_submit=False):
        show(_refusal("pause"))
        for column, key in zip(st.columns(len(keys)), keys, strict=True):
            column.text_input(key.capitalize(), key=f"pause-{key}", placeholder="any")
        st.text_input("Label", key="pause-label", placeholder="KEY=VALUE")
        st.text_input("Why pause", key="pause-note", placeholder="Required. Harnesses get it back from the gate.")
        signed_in.ask_name("pause")
        with st.container(horizontal=True, vertical_alignment="center"):
            st.form_submit_button("Pause", type="primary", on_click=_press, args=(service, "pause", pause))
            st.checkbox("Also ask running work to stop", key="pause-abort")


def _resume_form(service: Service, held: gating.Held, now: datetime) -> None:
    # Only the holds that were on the screen are lifted, never one placed since.
    ids, form = tuple(hold.id for hold in held.holds), f"hold-{held.holds[0].id}"

    def resume(note: str, probe: int | bool = False) -> GateAnswer:
        return signed_in.call(service, resuming.resume, resuming.ResumeRequest(reason=note, holds=ids, probe=probe))

    def probe(note: str) -> GateAnswer:
        return resume(note, st.session_state.get(f"{form}-places", True))

    holds = (_hold(hold, probed=held.probe is not None) for hold in held.holds)
    if all(hold.deferred for hold in held.holds):  # another resume would change nothing
        with st.container(border=True):
            show(tag("h2", display.scope(held.scope)), holds)
        return
    with st.form(form, enter_to_submit=False):
        show(tag("h2", display.scope(held.scope)), holds, _trial(held, now), _refusal(form))
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.text_input("Why it is safe to go on", key=f"{form}-note", placeholder="Required")
            if not ticket_of(held.scope):
                most, usual = resuming.MOST_PLACES, resuming.PROBE_PLACES
                st.number_input("Tickets to probe", 1, most, usual, key=f"{form}-places", width=110)
            st.form_submit_button("Probe first", type="primary", on_click=_press, args=(service, form, probe))
            st.form_submit_button("Resume", on_click=_press, args=(service, form, resume))


def _hold(hold: Hold, *, probed: bool) -> Html:
    who = tag("span.dim", f"(by {hold.by}, {display.time(hold.at)})")
    abort = tag("b", " Running work is asked to stop.") if hold.abort and not probed else None
    kind = "warn.hold" if ticket_of(hold.scope) else "bad.hold"
    return notice(hold.reason, " ", who, abort, " ", alert_links(hold.alert_id), deferred(hold), kind=kind)


def _trial(held: gating.Held, now: datetime) -> Html | None:
    if held.probe and held.progress:
        return _probe(held.probe, held.progress, now)
    failed = next((hold.last_probe for hold in held.holds if hold.last_probe), None)
    at = held.next_probe_at
    lines = [
        failed and f"The last {failed}.",
        at and f"A provider's errors: a probe starts by itself at {at:%H:%M:%S} UTC.",
    ]
    return notice((tag("div", line) for line in lines if line), kind="progress") if any(lines) else None


def _probe(probe: Probe, progress: Progress, now: datetime) -> Html:
    free = display.counted(progress.free, "place")
    about = f" · {free} free · by {probe.by}, {display.age(probe.at, now)}: {probe.reason}"
    columns = {"Ticket": "name", "Let through": "", "State": "", "Run": "name"}
    places = listing("places", columns, (_place(place, now) for place in probe.places[-30:])) if probe.places else None
    return notice(tag("b", f"Probing: {progress}"), tag("span.dim", about), places, kind="warn.progress")


def _place(place: Place, now: datetime) -> tuple[Content, ...]:
    return (
        place.ticket or tag("span.dim", "none named"),
        display.age(place.at, now),
        (place.state, place.why and tag("span.dim", f" · {place.why}")),
        place.run_id and link(NOWHERE.to(SESSION, id=place.run_id), place.run_id),
    )


def _asks(activity: gating.Activity, now: datetime) -> Html:
    if not activity.asks:
        advice = "A pause stops nothing until each worker runs `fleetwatch gate --claim TICKET` before it starts one."
        return notice(activity.lines[0], " ", with_code(advice), kind="warn.asked")
    rows = (
        (
            display.scope(ask.scope),
            tag("span", display.age(ask.at, now), title=display.time(ask.at)),
            "open" if ask.open else tag("b", "refused" if ticket_of(ask.scope) else "paused"),
        )
        for ask in activity.asks
    )
    return tag("div.listed", listing("asked", {"For": "prose", "When": "", "Was told": ""}, rows))


def _audit(entries: list[AuditEntry]) -> Html:
    rows = (
        (
            display.stamp(entry.at, seconds=True),
            display.words(entry.action),
            display.scope(entry.scope),
            entry.by,
            (entry.reason, entry.detail and tag("span.dim", f" ({entry.detail})")),
            entry.alert_id and link(NOWHERE.to(ALERT, id=entry.alert_id), entry.alert_id),
        )
        for entry in reversed(entries)
    )
    columns = {"When (UTC)": "", "What": "", "Scope": "name", "Who": "prose", "Why": "prose", "Alert": ""}
    return listing("audit", columns, rows) if entries else notice("Nobody has moved the gate yet.")
