"""The gate."""

from msgspec import Struct

from fleetwatch.model.control import GateAnswer, Hold, Scope
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import each_once
from fleetwatch.operations.service import Service, operation


class GateRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    agent: str | None = None
    deploy: str | None = None
    tenant: str | None = None
    labels: dict[str, str] = {}

    @property
    def scope(self) -> Scope:
        named = {"agent": self.agent, "deploy": self.deploy, "tenant": self.tenant}
        scope = each_once([*((key, value) for key, value in named.items() if value is not None), *self.labels.items()])
        # An unset shell variable must not widen a resume, nor slip a request past a hold.
        if empty := next((key for key, value in scope.items() if not value.strip()), None):
            raise UsageError(f"`{empty}` is empty: give it a value, or leave it out")
        return dict(scope)


class ClaimRequest(GateRequest, frozen=True, kw_only=True):
    ticket: str | None = None


class ChangeRequest(GateRequest, frozen=True, kw_only=True):
    reason: str
    by: str = "api"

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("`reason` is empty: say why")
        if not self.by.strip():
            raise UsageError("`by` is empty: say who")


class PauseRequest(ChangeRequest, frozen=True, kw_only=True):
    abort: bool = False


class Resumed(GateAnswer):
    lifted: list[Hold]


@operation
def gate(service: Service, request: GateRequest) -> GateAnswer:
    return service.gate.ask(request.scope)


@operation
def claim(service: Service, request: ClaimRequest) -> GateAnswer:
    named: Scope = {"ticket": request.ticket} if request.ticket else {}
    return service.gate.ask(request.scope | named)


@operation
def pause(service: Service, request: PauseRequest) -> GateAnswer:
    service.gate.pause(request.scope, request.reason, request.by, abort=request.abort)
    return service.gate.ask({})


@operation
def resume(service: Service, request: ChangeRequest) -> Resumed:
    lifted = service.gate.resume(request.scope, request.reason, request.by)
    left = service.gate.ask({})
    return Resumed(left.open, left.reasons, left.holds, lifted)
