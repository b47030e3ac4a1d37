"""A `[[rules]]` table."""

from typing import Literal

from fleetwatch.config.section import Amount, Count, Duration, Section, check_durations


class Rule(Section, frozen=True, kw_only=True):
    name: str
    metric: str | None = None
    above: Amount | None = None
    below: Amount | None = None
    window: Duration = "30m"
    min_runs: Count = 1
    by: tuple[str, ...] = ("agent",)
    action: Literal["pause", "notify"] = "notify"
    notify: tuple[str, ...] = ()
    enabled: bool = True

    def __post_init__(self) -> None:
        check_durations(self, "window")
        if not self.name.strip():
            raise ValueError("`name` is empty")
        if self.enabled and (self.metric is None or (self.above is None) == (self.below is None)):
            raise ValueError("a rule needs a `metric` and exactly one of `above` and `below`")
