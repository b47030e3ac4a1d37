"""The review queue, and people's marks and notes."""

from collections import defaultdict
from datetime import datetime

from msgspec import Struct

from fleetwatch.ingest.masking_text import masked_text
from fleetwatch.metrics import findings, listings, review_queue
from fleetwatch.metrics.review_queue import QueuedRun, Reason, State, Tally
from fleetwatch.model.errors import NotFound, UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.model.findings import Finding
from fleetwatch.model.reviews import Mark, Remark
from fleetwatch.model.runs import Run
from fleetwatch.operations.failures import Listing
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service
from fleetwatch.operations.views import Page, select

NOTE_CHARS = 4000
_NAMED = 5


class QueueRequest(Listing, frozen=True, kw_only=True):
    state: State = "unread"
    reason: Reason | None = None


class Queue(Struct):
    runs: list[QueuedRun]
    page: Page
    since: datetime | None  # the week's start, if the filters gave none
    whole: Tally
    reasons: dict[Reason, Tally]


class ReviewRequest(Struct, frozen=True):
    id: str  # a run, the start of its id, or a session or ticket with one run


class MarkRequest(ReviewRequest, frozen=True, kw_only=True):
    by: str
    mark: Mark | None = None
    note: str | None = None

    def __post_init__(self) -> None:
        if not self.by.strip():
            raise UsageError("`by` is empty: say who")
        if not (self.mark or (self.note or "").strip()):
            raise UsageError("give a mark, or a note that is not empty")
        if len(self.note or "") > NOTE_CHARS:
            raise UsageError(f"the note is longer than {NOTE_CHARS:,} characters")


class Reviewed(Struct):
    run: Run
    mark: Mark
    remarks: list[Remark]  # the oldest first
    findings: list[Finding]


@operation
def review(service: Service, request: QueueRequest) -> Queue:
    db, selection, filters = service.store.db, select(service, request.view), request.view.filters
    with db.transaction():
        since = None if filters.since or filters.alert or filters.ticket else review_queue.week_start(db, selection)
        if since:
            selection.where(f"placed_at >= {selection.bind(since)}")
        table = review_queue.queue(selection, review_queue.sample(db, selection))
        tallies = review_queue.tallies(db, selection, table)
        unread, read = tallies[request.reason].unread, tallies[request.reason].read
        page = request.part({"unread": unread, "read": read, "all": unread + read}[request.state])
        runs = review_queue.runs(db, selection, table, request.state, request.reason, request.limit, page.first - 1)
        remarks = defaultdict(list)
        for remark in service.store.reviews.of_runs([run.run_id for run in runs]):
            remarks[remark.run_id].append(remark)
    for run in runs:
        run.remarks = remarks[run.run_id]
    return Queue(runs, page, since, tallies[None], {reason: tally for reason, tally in tallies.items() if reason})


@operation
def reviewed(service: Service, request: ReviewRequest) -> Reviewed:
    return _reviewed(service, _one_run(service, request.id.strip()))


@operation
def mark_run(service: Service, request: MarkRequest) -> Reviewed:
    run, note = _one_run(service, request.id.strip()), masked_text(request.note or "", service.settings).strip() or None
    service.store.reviews.add(Remark(run.run_id, service.clock(), request.by.strip(), request.mark, note))
    return _reviewed(service, run)


def _reviewed(service: Service, run: Run) -> Reviewed:
    remarks = service.store.reviews.of_runs([run.run_id])
    mark: Mark = next((remark.mark for remark in reversed(remarks) if remark.mark), "unread")
    return Reviewed(run, mark, remarks, findings.of_runs(service.store.db, [run.run_id]))


def _one_run(service: Service, name: str) -> Run:
    db, selection = service.store.db, service.select(Filters())
    named = " or ".join(f"{column} = {selection.bind(found)}" for column, found in listings.named(db, name))
    runs = listings.runs(db, selection.where(named or "false"), limit=_NAMED + 1)
    if not runs:
        raise NotFound(f"no run is named {name}")
    if runs[1:]:
        ids = ", ".join(run.run_id for run in runs[:_NAMED]) + (" and more" if runs[_NAMED:] else "")
        raise UsageError(f"{name} stands for several runs, so name one: {ids}")
    return runs[0]
