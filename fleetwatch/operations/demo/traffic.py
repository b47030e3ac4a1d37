"""Feeds the simulated fleet to a service: the past month at once, then whatever happens as the clock moves."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import msgspec

from fleetwatch.ingest.loader import Source
from fleetwatch.model.errors import Failure
from fleetwatch.operations import gating, loading
from fleetwatch.operations.demo import records
from fleetwatch.operations.demo.fleet import Fleet
from fleetwatch.operations.demo.records import Record
from fleetwatch.operations.service import Service

SETTINGS = Path(__file__).with_name("settings.toml")

# Steps are thirty times as many records as runs are, so few are loaded before the first page.
_RUNS_WITH_STEPS_AT_FIRST = 30
_RUNS_FILLED_AT_ONCE = 25


def send(service: Service, written: Iterable[Record]) -> None:
    """Loads simulated records as a file would be, which is how history reaches fleetwatch."""
    if content := msgspec.json.Encoder().encode_lines(written):
        report = loading.ingest(service, loading.IngestRequest(), [Source("simulated", lambda: io.BytesIO(content))])
        if report.errors:
            raise Failure(f"a simulated record was rejected: {report.errors[0].cause}")


class Traffic:
    def __init__(self, service: Service, seed: int) -> None:
        self._service = service
        self.fleet = Fleet(seed, service.clock().timestamp())

    def load_month(self) -> None:
        month, unsent = self.fleet.past(), self.fleet.unsent
        # Sent from the end: the loop, the newest runs, those that went wrong, then the rest, each newest first.
        newest = {plan.run_id for plan in unsent[-_RUNS_WITH_STEPS_AT_FIRST:]}
        unsent.sort(key=lambda plan: (plan.ticket.loops, plan.run_id in newest, plan.stop != "completed"))
        send(self._service, [*month, *self._next_steps(_RUNS_WITH_STEPS_AT_FIRST + 1)])

    def move_on(self, deliver: Callable[[list[Record]], None]) -> None:
        now = self._service.clock().timestamp()
        deliver(self.fleet.advance(now, partial(gating.gate, self._service), partial(gating.claim, self._service)))

    def fill_in_steps(self, runs: int = _RUNS_FILLED_AT_ONCE) -> None:
        """Sends the steps of some more past runs. No figure changes by it."""
        send(self._service, self._next_steps(runs))

    def _next_steps(self, runs: int) -> list[Record]:
        plans = self.fleet.unsent[-runs:]
        del self.fleet.unsent[-runs:]
        return [step for plan in plans for _, step in records.steps(plan)]
