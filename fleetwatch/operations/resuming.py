"""Lifting holds, at once or after a probe, and saying what a resume leaves in place or accepts."""

from collections.abc import Sequence
from contextlib import suppress

from fleetwatch import display
from fleetwatch.gate import probes
from fleetwatch.ingest.masking_text import masked_text
from fleetwatch.model.control import GateAnswer, Hold, Resume, Scope, inside, ticket_of
from fleetwatch.model.errors import Failure, NotFound, UsageError
from fleetwatch.operations.gating import Noted
from fleetwatch.operations.pausing import hold_scope
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service

PROBE_PLACES = probes.PLACES
MOST_PLACES = 1000


class ResumeRequest(Noted, frozen=True, kw_only=True):
    probe: int | bool = False  # how many tickets to try first; true is the usual number
    holds: tuple[str, ...] = ()  # ids: only these of the holds inside the scope
    quarantined: bool = False  # also end the quarantines inside the scope

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.probe is not False and not 1 <= self.probe <= MOST_PLACES:
            raise UsageError(f"`probe` is a number of tickets from 1 to {MOST_PLACES:,}, not {self.probe}")


class Resumed(GateAnswer, kw_only=True):
    lifted: list[Hold]
    probed: list[Hold]


@operation
def resume(service: Service, request: ResumeRequest) -> Resumed:
    """Lifts the holds inside the scope, and ends their alerts and probes."""
    gate, settings = service.gate, service.settings
    scope = hold_scope(service, request)
    reason, by = (masked_text(text, settings) for text in (request.reason, request.by))
    asked = Resume(scope=scope, reason=reason, by=by, at=service.clock())
    chosen = _chosen(gate.state.holds, scope, request)
    exceeded = _exceeded_caps(service, chosen)
    accepted = [] if request.probe else _accepted(service, asked, [h for h in chosen if h.id not in exceeded])
    with gate.changing():
        # A cap that has fired since is exceeded too.
        known = {hold.id for hold in chosen}
        holds = [h for h in _chosen(gate.state.holds, scope, request) if h.id in known or not h.cap]
        gate.ledger.defer([hold for hold in holds if hold.id in exceeded], asked)
        holds = [hold for hold in holds if hold.id not in exceeded]
        if request.probe:
            size = PROBE_PLACES if request.probe is True else request.probe
            for group in probes.by_scope(holds):
                gate.ledger.start(group, 1 if ticket_of(group[0].scope) else size, asked.reason, asked.by)
        elif request.holds:
            for group in probes.by_scope(holds):
                gate.ledger.resume(group[0].scope, group, asked, accepted)
        else:
            gate.ledger.resume(scope, holds, asked, accepted)
    left = gate.ask({})
    notes = [*exceeded.values(), *accepted, *_quarantines_left(gate.state.holds, scope, holds)]
    lifted, probed = ([], holds) if request.probe else (holds, [])
    return Resumed(left.open, left.reasons, left.holds, left.probes, notes=notes, lifted=lifted, probed=probed)


def _chosen(holds: Sequence[Hold], scope: Scope, request: ResumeRequest) -> list[Hold]:
    """A drill must not give a ticket that always fails more attempts, so a quarantine has to be named."""
    found = [hold for hold in holds if inside(hold.scope, scope)]
    if not request.holds:
        return [hold for hold in found if request.quarantined or ticket_of(scope) or not hold.quarantine]
    if gone := set(request.holds) - {hold.id for hold in found}:
        raise NotFound(f"there is no hold {min(gone)}: it may have been lifted already")
    return [hold for hold in found if hold.id in request.holds]


def _exceeded_caps(service: Service, holds: Sequence[Hold]) -> dict[str, str]:
    """By hold id, what to tell whoever resumes."""
    if not any(hold.alert_id for hold in holds):
        return {}
    from fleetwatch.alerts import caps

    return caps.exceeded(service.store, service.settings, service.clock(), holds)


def _accepted(service: Service, asked: Resume, holds: Sequence[Hold]) -> list[str]:
    if any(hold.alert_id and not (hold.cap or hold.quarantine) for hold in holds):
        with suppress(Failure):  # a store that is down must not keep on-call from resuming
            return service.lookout.accepted_by(service.settings, asked.lifting(holds))
    return []


def _quarantines_left(holds: Sequence[Hold], scope: Scope, handled: Sequence[Hold]) -> list[str]:
    ids = {hold.id for hold in handled}
    left = sum(hold.quarantine and hold.id not in ids and inside(hold.scope, scope) for hold in holds)
    how = "`resume --ticket T` releases one, and `resume --quarantined` all"
    return [f"Still in quarantine: {display.counted(left, 'ticket')}. {how}."] if left else []
