"""Writes each change to holds and probes together with its audit entry. The gate supplies the transaction."""

import secrets
from collections.abc import Callable, Sequence
from datetime import datetime

from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.gate import probes
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import ITSELF, AuditEntry, Hold, Place, Probe, Resume, Scope, inside
from fleetwatch.store.store import Store


class Ledger:
    def __init__(self, store: Store, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._control = store.control
        self._clock = clock

    def pause(self, hold: Hold) -> None:
        """A person's hold, which ends the probes inside it."""
        self._place(hold)
        for probe in self._control.probes():
            if inside(probe.scope, hold.scope):
                self._cancel(probe, hold)

    def _place(self, hold: Hold) -> None:
        self._control.add_hold(hold)
        detail = "running work was asked to stop" if hold.abort else ""
        self._audit("pause", [hold], hold.by, hold.reason, detail, at=hold.at)

    def hold_for(self, alert: Alert, *, provider_failed: bool) -> None:
        if _is_held(alert, self._control.holds()):
            return
        by = _author(alert)
        hold = Hold(id=alert.id, scope=alert.group, reason=alert.message, by=by, at=alert.fired_at, alert_id=alert.id)
        recent = [p for p in self._control.probes(alert.fired_at - probes.LONGEST_WAIT) if p.scope == hold.scope]
        if provider_failed:
            # A provider that fails again just after a probe passed has not recovered, so the wait goes on growing.
            back_offs = max((probe.back_offs + 1 for probe in recent if probe.automatic), default=0)
            hold = replace(hold, probe_at=hold.at + probes.wait(back_offs), back_offs=back_offs)
        self._place(hold)
        for probe in (probe for probe in recent if not probe.ended_at):
            if probe.automatic and not hold.probe_at:
                self._cancel(probe, hold)
            else:  # stragglers from before the pause must not outvote the probe; its own runs can fire the rule again
                self._control.save_probe(replace(probe, hold_ids=[*probe.hold_ids, hold.id]))

    def resume(self, scope: Scope, holds: list[Hold], reason: str, by: str) -> None:
        now = self._clock()
        self._lift(Resume(scope=scope, reason=reason, by=by, at=now), holds)
        self._audit("resume", holds, by, reason)
        if not holds:  # it still forgives the runs before it
            entry = AuditEntry(at=now, by=by, action="resume", scope=scope, reason=reason, detail="no hold was lifted")
            self._store.audit.add(entry)

    def _lift(self, resume: Resume, holds: Sequence[Hold]) -> None:
        now = self._clock()
        self._control.add_resume(resume, list(holds))
        left = self._control.holds()
        for alert in self._store.alerts.firing():
            if alert.action == "pause" and inside(alert.group, resume.scope) and not _is_held(alert, left):
                self._store.alerts.save(replace(alert, resolved_at=now))
        for probe in self._control.probes():
            ids = [hold.id for hold in left if hold.id in probe.hold_ids]
            if ids != probe.hold_ids:
                self._control.save_probe(replace(probe, hold_ids=ids) if ids else replace(probe, ended_at=now))

    def start(self, holds: Sequence[Hold], size: int, reason: str, by: str | None) -> None:
        """With nobody as `by`, it is automatic. Asking twice lets no more tickets through than asking once."""
        scope, ids = holds[0].scope, [hold.id for hold in holds]
        probe = Probe(
            id=secrets.token_hex(5),
            scope=scope,
            hold_ids=ids,
            size=size,
            reason=reason,
            by=by or ITSELF,
            at=self._clock(),
            automatic=by is None,
            back_offs=max(hold.back_offs for hold in holds),
        )
        if begun := next((other for other in self._control.probes() if other.scope == scope), None):
            probe = replace(
                probe, id=begun.id, at=begun.at, places=begun.places, hold_ids=[*dict.fromkeys(begun.hold_ids + ids)]
            )
        self._control.save_probe(probe)
        self._audit("probe", holds, probe.by, reason, f"up to {display.counted(size, 'ticket')}")

    def give_place(self, probe: Probe, scope: Scope) -> None:
        from fleetwatch.metrics import intake

        ticket = scope.get("ticket")
        place = Place(scope=scope, at=self._clock(), old_runs=intake.run_ids(self._store.db, ticket) if ticket else [])
        others = [other for other in probe.places if not ticket or other.ticket != ticket]
        self._control.save_probe(replace(probe, places=[*others, place]))
        self._audit("probe_claimed", self._holds_of(probe)[:1], "harness", f"{_named(place)} took a place")

    def _holds_of(self, probe: Probe) -> list[Hold]:
        return [hold for hold in self._control.holds() if hold.id in probe.hold_ids]

    def _cancel(self, probe: Probe, cause: Hold) -> None:
        self._control.save_probe(replace(probe, ended_at=self._clock()))
        self._audit("probe_cancelled", self._holds_of(probe), cause.by, cause.reason, str(probes.progress(probe)))

    def record(self, before: Probe, probe: Probe, holds: Sequence[Hold]) -> None:
        """Stores a probe as it has been judged: one failure shuts the gate again, and enough passes open it."""
        if probe != before:
            self._control.save_probe(probe)
        for number, place in enumerate(probe.places):
            if number >= len(before.places):
                self._audit(
                    "probe_claimed", holds[:1], ITSELF, f"{_named(place)} began with no claim, and took a place"
                )
            elif place.state == "freed" != before.places[number].state:
                self._audit("probe_freed", holds[:1], ITSELF, f"{_named(place)} {place.why}")
        progress = probes.progress(probe)
        if failed := next((place for place in probe.places if place.state == "failed"), None):
            self._fail(probe, holds, f"{_named(failed)} {failed.why}")
        elif progress.done >= probe.size and all(place.state != "waiting" for place in probe.places):
            # Dated at the probe's start, so that the rules judge its runs and none from before it.
            self._lift(Resume(scope=probe.scope, reason=probe.reason, by=probe.by, at=probe.at), holds)
            self._audit("probe_passed", holds, ITSELF, str(progress), "the hold was lifted")

    def _fail(self, probe: Probe, holds: Sequence[Hold], why: str) -> None:
        now, progress = self._clock(), probes.progress(probe)
        self._control.save_probe(replace(probe, ended_at=now))
        for hold in holds:
            again = {"probe_at": now + probes.wait(hold.back_offs + 1), "back_offs": hold.back_offs + 1}
            failed = replace(hold, last_probe=f"probe failed, {progress}: {why}")
            self._control.update_hold(replace(failed, **again) if hold.probe_at else failed)
        self._audit("probe_failed", holds, ITSELF, f"{progress}: {why}", "the hold stays")

    def _audit(
        self, action: str, holds: Sequence[Hold], by: str, reason: str, detail: str = "", at: datetime | None = None
    ) -> None:
        """An entry for each scope and alert among the holds."""
        entry = AuditEntry(at=at or self._clock(), by=by, action=action, reason=reason, detail=detail)
        for group in probes.by_scope(holds):
            alert_ids: list[str | None] = [hold.alert_id for hold in group if hold.alert_id]
            for alert_id in alert_ids or [None]:
                self._store.audit.add(replace(entry, scope=group[0].scope, alert_id=alert_id))


def _author(alert: Alert) -> str:
    return f"rule {alert.rule}"


def _is_held(alert: Alert, holds: Sequence[Hold]) -> bool:
    """By its own hold, or by one that an earlier alert of its rule and group left."""
    return any((hold.by, hold.scope) == (_author(alert), alert.group) for hold in holds)


def _named(place: Place) -> str:
    return place.ticket or (f"run {place.run_id}" if place.run_id else "a claim with no ticket")
