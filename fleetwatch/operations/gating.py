"""The gate and the rules."""

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch.alerts import rules
from fleetwatch.alerts.gate import continued
from fleetwatch.config import Rule
from fleetwatch.model.control import Alert, GateAnswer, Hold, Scope
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import each_once
from fleetwatch.model.times import moment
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


class CheckRequest(Struct, frozen=True):
    at: str | None = None
    rules: tuple[Rule, ...] | None = None  # in place of the settings' own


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


@operation
def check(service: Service, request: CheckRequest) -> list[Alert]:
    settings = service.settings if request.rules is None else replace(service.settings, rules=request.rules)
    rules.validate(settings)
    try:
        now = moment(request.at, service.clock()) if request.at else service.clock()
    except ValueError as error:
        raise UsageError(f"at: {error}") from None
    control = service.store.control
    firing = [alert for alert in control.firing() if alert.fired_at <= now]
    resumes = [resume for resume in control.resumes() if not request.at or resume.at <= now]
    alerts = []
    for verdict in rules.verdicts(service.store.db, settings, resumes, now):
        if alert := verdict.alert:
            known = next((a for a in firing if (a.rule, a.group) == (alert.rule, alert.group)), None)
            alerts.append(continued(known, alert) if known else alert)
    return alerts
