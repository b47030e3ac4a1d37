"""The rules and their alerts."""

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch.alerts import rules
from fleetwatch.alerts.lookout import continued
from fleetwatch.config import Rule
from fleetwatch.model.alerts import Alert
from fleetwatch.model.errors import UsageError
from fleetwatch.model.times import moment
from fleetwatch.operations.service import Service, operation


class CheckRequest(Struct, frozen=True):
    at: str | None = None
    rules: tuple[Rule, ...] | None = None  # in place of the settings' own


@operation
def check(service: Service, request: CheckRequest) -> list[Alert]:
    settings = service.settings if request.rules is None else replace(service.settings, rules=request.rules)
    rules.validate(settings)
    try:
        now = moment(request.at, service.clock()) if request.at else service.clock()
    except ValueError as error:
        raise UsageError(f"at: {error}") from None
    control = service.store.control
    firing = [alert for alert in service.store.alerts.firing() if alert.fired_at <= now]
    resumes = [resume for resume in control.resumes() if not request.at or resume.at <= now]
    alerts = []
    for verdict in rules.verdicts(service.store.db, settings, resumes, now):
        if alert := verdict.alert:
            known = next((a for a in firing if (a.rule, a.group) == (alert.rule, alert.group)), None)
            alerts.append(continued(known, alert) if known else alert)
    return alerts
