"""`check`, `backtest` and the commands on rules."""

from fleetwatch import display
from fleetwatch.cli.options import GATE, HERE, Json, Where, app
from fleetwatch.cli.output import note, one_line, print_json, say
from fleetwatch.operations import alerting
from fleetwatch.operations.access import Local

RULE_FIRES = 3


@app.command(group=GATE)
def check(*, at: str | None = None, json: Json = False, where: Where = HERE) -> int:
    """Evaluate the rules once, and change nothing. Exits with 3 if one fires.

    Parameters
    ----------
    at
        As of this time: an ISO time, or an age such as 2h.
    """
    rules = where.settings.rules
    with where.opened() as access:
        alerts = access.call(alerting.check, alerting.CheckRequest(at, rules or None))
    if not rules and isinstance(access, Local):
        note("No rules are set. `fleetwatch init` writes a settings file with one to start from.")
    if json:
        print_json(alerts)
    for alert in () if json else alerts:
        say(one_line(f"{alert.rule} ({alert.action}) for {display.scope(alert.group)}: {alert.message}"))
    if not (alerts or json):
        say("No rule fires.")
    return RULE_FIRES if alerts else 0
