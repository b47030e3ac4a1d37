"""The Failures page."""

from fleetwatch.dashboard.address import Address
from fleetwatch.operations.service import Service


def render(service: Service, at: Address) -> None:
    pass
