"""Refuses work that a hold covers, unless that hold is being probed."""

from fleetwatch.gate.policies.request import Refusal, Request
from fleetwatch.model.control import UNJUDGED, ticket_of


def check(request: Request) -> Refusal | None:
    state = request.facing
    holds = [hold for hold in state.holds if not (hold.id == UNJUDGED or ticket_of(hold.scope) or state.probe_of(hold))]
    if not holds:
        return None
    probes_at = [at for hold in holds if (at := state.next_probe(hold))]
    if len(probes_at) < len(holds):  # it waits for a person
        return Refusal()
    return Refusal(retry_after_s=max((max(probes_at) - request.now).total_seconds(), 1))
