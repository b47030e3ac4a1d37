"""One session, run or ticket, step by step, down to its source records."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from fleetwatch.ingest.formats import FORMATS
from fleetwatch.ingest.framing import parse_json
from fleetwatch.ingest.readers.format import Text
from fleetwatch.metrics import listings
from fleetwatch.model.errors import NotFound
from fleetwatch.model.filters import Filters
from fleetwatch.model.runs import Run, ShownStep
from fleetwatch.operations.service import Service, operation
from fleetwatch.store.events import EventRow

_RECORDS_AT_ONCE = 500


class ShowRequest(Struct, frozen=True):
    id: str
    text_chars: int | None = 2000  # of each step's input and output; 0 for none, None for all


class Shown(Struct):
    runs: list[Run]
    steps: list[ShownStep]
    findings: list[str] = []


class StepRequest(Struct, frozen=True):
    run_id: str
    seq: int


class SourceRecord(Struct):
    source: str
    line: int
    format: str
    body: str


class OpenedStep(Struct):
    step: ShownStep
    records: list[SourceRecord]


@operation
def show(service: Service, request: ShowRequest) -> Shown:
    db = service.store.db
    match listings.named(db, request.id.strip()):
        case []:
            raise NotFound(f"no session, run or ticket is named {request.id}")
        case [(column, name)]:
            selection = service.select(Filters())
            runs = listings.runs(db, selection.where(f"{column} = {selection.bind(name)}"))
        case several:
            raise NotFound(f"{request.id} is the start of several ids: {', '.join(name for _, name in several)}")
    steps = listings.steps(db, [run.run_id for run in runs])
    for some in _stretches(steps) if request.text_chars != 0 else ():
        add_texts(some, service.store.events.by_id([*{i for step in some for i in step.event_ids}]), request.text_chars)
    return Shown(runs, steps)


def _stretches(steps: list[ShownStep]) -> Iterator[list[ShownStep]]:
    """Steps with so many source records between them. A trajectory's steps share one, which is read once."""
    start, events = 0, set()
    for end, step in enumerate(steps, 1):
        events.update(step.event_ids)
        if len(events) >= _RECORDS_AT_ONCE or end == len(steps):
            yield steps[start:end]
            start, events = end, set()


@operation
def open_step(service: Service, request: StepRequest) -> OpenedStep:
    for step in listings.steps(service.store.db, [request.run_id]):
        if step.seq == request.seq:
            rows = service.store.events.by_id(step.event_ids)
            add_texts([step], rows, None)
            return OpenedStep(step, [SourceRecord(row.source, row.position, row.format, row.body) for row in rows])
    raise NotFound(f"run {request.run_id} has no step {request.seq}")


def add_texts(steps: list[ShownStep], rows: list[EventRow], most: int | None) -> None:
    texts: dict[tuple[str, str | None], list[tuple[int, int, Text]]] = defaultdict(list)
    for place, row in enumerate(rows):
        if isinstance(record := parse_json(row.body), dict):
            for number, text in enumerate(FORMATS[row.format].texts(record)):
                texts[row.event_id, text.step_id].append((place, number, text))
    for step in steps:
        found = (entry for event in step.event_ids for name in {step.id, None} for entry in texts[event, name])
        own = [text for *_, text in sorted(found, key=lambda entry: entry[:2])]
        step.input = _joined([text.input for text in own], most)
        step.output = _joined([text.output for text in own], most)


def _joined(parts: list[str | None], most: int | None) -> str | None:
    text = "\n".join(dict.fromkeys(filter(None, parts)))  # several views repeat the same words
    if most is not None and len(text) > most:
        return f"{text[:most]}… [{len(text) - most:,} more characters]"
    return text or None
