"""Lets only a probe's few tickets past the holds that it tries."""

from fleetwatch.gate import probes
from fleetwatch.gate.policies.request import Refusal, Request
from fleetwatch.model.control import inside


def check(request: Request) -> Refusal | None:
    for probe in request.facing.probes:
        if request.token_tenant and not inside(probe.scope, {"tenant": request.token_tenant}):
            return Refusal("a tenant's token takes no place in the probe of a hold that is wider than its tenant")
        if not probes.admits(probe, request.scope, is_claim=request.is_claim):
            return Refusal()
    return None
