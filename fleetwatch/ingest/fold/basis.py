"""What the fold needs besides a unit's events."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Set
from datetime import datetime

from fleetwatch.config import Settings
from fleetwatch.ingest.detectors import switched_on
from fleetwatch.ingest.prices import Prices
from fleetwatch.model.runs import Limits
from fleetwatch.store.derived import DeployRow
from fleetwatch.store.events import LimitHistory
from fleetwatch.store.price_downloads import Download

NO_LIMITS = Limits()


class Basis:
    def __init__(
        self,
        settings: Settings,
        history: LimitHistory,
        deploys: Collection[DeployRow],
        prices: Download | None,
        members: Set[int],
    ) -> None:
        self._made_from = settings, history, list(deploys), prices, members
        self.members = members  # the keys of the agents that are known to run inside a graph
        self.prices = Prices(settings.prices, prices)
        self.prefer_priced = settings.prefer_priced_cost
        self.outcomes = settings.outcomes
        self.silence = settings.silence
        self.detectors = switched_on(settings.detectors)
        self._history = history
        self._present = settings.caps
        self._deploys: dict[str | None, list[tuple[datetime, str]]] = defaultdict(list)
        for row in sorted(deploys, key=lambda row: (row.at, row.deploy)):
            self._deploys[row.agent].append((row.at, row.deploy))

    def __reduce__(self) -> tuple[object, ...]:
        return Basis, self._made_from  # each process reads the price table for itself, once

    def limits_then(self, agent: str | None, batch: int) -> Limits:
        """The settings' limits when a batch arrived, so that changing one does not rewrite the past."""
        after = bisect_right(self._history, batch, key=lambda entry: entry[0])
        return self._history[after - 1][1].get(agent or "", NO_LIMITS) if after else NO_LIMITS

    def limits_now(self, agent: str | None) -> Limits:
        return self._present.get(agent or "", NO_LIMITS)

    def deploy(self, agent: str | None, started: datetime) -> str | None:
        """A deploy record that names no agent is for all of them."""
        latest = []
        for name in {agent, None}:
            records = self._deploys.get(name, [])
            if after := bisect_right(records, started, key=lambda record: record[0]):
                latest.append((records[after - 1][0], name is not None, records[after - 1][1]))
        return max(latest)[2] if latest else None
