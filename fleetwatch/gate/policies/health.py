"""Refuses all work while live data is not being judged."""

from fleetwatch.gate.policies.request import Refusal, Request
from fleetwatch.model.control import UNJUDGED


def check(request: Request) -> Refusal | None:
    return Refusal() if any(hold.id == UNJUDGED for hold in request.facing.holds) else None
