"""How long each kind of data is kept."""

from datetime import timedelta
from itertools import combinations

from fleetwatch.config.section import Duration, Section, check_durations
from fleetwatch.model.times import duration

_IN_ORDER = ("bodies", "steps", "runs")


class Retention(Section, frozen=True, kw_only=True):
    bodies: Duration | None = None
    steps: Duration | None = None
    runs: Duration | None = None

    def __post_init__(self) -> None:
        check_durations(self, *_IN_ORDER)
        given = [(name, age) for name in _IN_ORDER if (age := getattr(self, name)) is not None]
        for (part, its), (whole, limit) in combinations(given, 2):
            if duration(its) > duration(limit):
                raise ValueError(
                    f"`{part}` ({its}) cannot be kept longer than `{whole}` ({limit}): "
                    f"shorten `{part}` or lengthen `{whole}`"
                )

    @property
    def ages(self) -> dict[str, timedelta]:
        """One that is left out goes with the next."""
        found = {}
        age = None
        for name in reversed(_IN_ORDER):
            if age := getattr(self, name) or age:
                found[name] = duration(age)
        return found
