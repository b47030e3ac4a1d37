"""Settings, read from a TOML file."""

from fleetwatch.config.loading import DEFAULT_DB, DEFAULT_FILE, load_settings, settings_file
from fleetwatch.config.rules import Rule
from fleetwatch.config.section import suggestion
from fleetwatch.config.settings import TRACKER_COLUMNS, AgentLimits, Outcomes, Price, Settings

__all__ = [
    "DEFAULT_DB",
    "DEFAULT_FILE",
    "TRACKER_COLUMNS",
    "AgentLimits",
    "Outcomes",
    "Price",
    "Rule",
    "Settings",
    "load_settings",
    "settings_file",
    "suggestion",
]
