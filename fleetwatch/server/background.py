"""Work that goes on with no browser open: the spool, the fold, the rules, and picking up changed settings."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fleetwatch import display
from fleetwatch.config import settings_file
from fleetwatch.ingest.unspooling import unspool
from fleetwatch.model.errors import Failure
from fleetwatch.operations import judging
from fleetwatch.operations.configuring import checked_settings
from fleetwatch.operations.retaining import Sweeper
from fleetwatch.operations.service import Service

_LAST_WAIT_S = 10  # at shutdown, for a job that hangs
_LOG_LEFT_BYTES = 2**20
_MERGES, _MERGE_EVERY_S = 4, 300  # for each table

log = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    every_s: float
    work: Callable[[], object]  # returns True to be run again at once


class Checkpoints:
    """The log is not compressed, so it is worked into the file once a burst is over."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._seen = self._tried = self._merged = -1
        self._merged_at = time.monotonic()
        service.store.db.put_off_merges()

    def step(self) -> None:
        db, batch = self._service.store.db, self._service.store.events.last_batch
        is_quiet, self._seen = self._seen == batch == self._service.deriver.watermark, batch
        if batch != self._merged and time.monotonic() - self._merged_at > _MERGE_EVERY_S:
            self._merged, self._merged_at = batch, time.monotonic()
            db.checkpoint(_MERGES)
        elif is_quiet and batch != self._tried and db.log_bytes > _LOG_LEFT_BYTES:
            self._tried = batch  # stays if it fails: on a full disk, each try has the database opened again
            db.checkpoint(merges=0)
            self._tried = -1  # it may have given way to a write


def standard_jobs(service: Service, config: Path | None) -> list[Job]:
    def rules() -> None:
        with service.rules_lock:
            begun = judging.judge(service)
        for alert in begun:
            what = "is broken" if alert.broken else "pauses intake" if alert.action == "pause" else "fires"
            log.warning(display.printable(f"{alert.rule} {what} for {display.scope(alert.group)}: {alert.message}"))

    def settings() -> None:
        nonlocal config
        if not config and (config := settings_file(None)):
            log.warning("%s has appeared, and is read from now on", config.absolute())
        if config:
            service.settings = checked_settings(config)

    def spool() -> bool:
        if not (more := unspool(service.store, service.settings, service.deriver.workers)):
            service.deriver.workers.close_if_idle()
        return more

    def writer() -> None:
        # A load balancer sends nothing to a server that is unhealthy, so only trying finds that room is back.
        if service.store.db.trouble or service.store.backlog.refusal or "receiver" in service.problems:
            service.store.backlog.retry()
            service.store.db.try_writing()
            if not service.stalls.has_stalled("receiver"):
                service.problems.pop("receiver", None)

    swapped_at = 0.0

    def watchdog() -> None:
        nonlocal swapped_at
        # All wait for an erasure, and a restart would only begin it again.
        if service.store.db.is_rewriting or service.store.erasures.under_way:
            swapped_at = time.monotonic()
        made = {"fold": service.made_deriver, "rules": service.made_lookout}
        service.stalls.check({name: part.moved_at for name, part in made.items() if part}, swapped_at)
        judging.find_cause(service)

    return [
        Job("spool", 0.05, spool),
        Job("fold", 0.1, lambda: service.deriver.keep_up(service.settings)),
        Job("large sessions", 0.2, lambda: service.deriver.fold_put_off(service.settings)),
        Job("rules", 1, rules),
        Job("checkpoint", 1, Checkpoints(service).step),
        Job("writer", 1, writer),
        Job("watchdog", 0.5, watchdog),
        Job("retention", 5, Sweeper(service).step),
        Job("probes", 1, service.gate.tend),
        Job("claims", 1, lambda: judging.tend_claims(service)),
        Job("outage alerts", 1, judging.OutageAlerts(service).step),
        Job("settings", 2, settings),
    ]


@contextmanager
def running(service: Service, jobs: list[Job]) -> Iterator[None]:
    stopping = threading.Event()
    threads = [
        threading.Thread(target=_repeat, args=(job, service, stopping), name=job.name, daemon=True) for job in jobs
    ]
    judging.start_serving(service)
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        if service.made_deriver:
            service.made_deriver.stopping = True
        deadline = time.monotonic() + _LAST_WAIT_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        judging.stop_serving(service)


def _repeat(job: Job, service: Service, stopping: threading.Event) -> None:
    """A failure shows in `status`, on the Fleet page and at /healthz until the job works again."""
    while not stopping.is_set():
        more = False
        try:
            with service.stalls.working(job.name):
                more = job.work() is True
            service.problems.pop(job.name, None)
        except Exception as error:
            problem = f"The server's {job.name} job is failing: {error}"
            if service.note_problem(job.name, problem) and not stopping.is_set():
                log.error(problem, exc_info=not isinstance(error, Failure))
        stopping.wait(0 if more else job.every_s)
