"""One alert, explained."""

from fleetwatch import display
from fleetwatch.model.alerts import Alert
from fleetwatch.model.briefs import Brief
from fleetwatch.operations.service import Service


def brief(service: Service, alert: Alert) -> Brief:
    """For a notification, of an alert that has fired or has resolved."""
    return Brief(title=f"{alert.rule} for {display.scope(alert.group)}", lines=[alert.message])
