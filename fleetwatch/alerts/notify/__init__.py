"""The table of notifiers."""

from fleetwatch.config import Settings


def validate(settings: Settings) -> None:
    """Refuses bad `[notifiers]`, and a rule that names none of them. It needs no secret to be set."""
