"""Folds many units at once, here or in child processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future

import msgspec

from fleetwatch.ingest.batching import batches
from fleetwatch.ingest.changes.sightings import holds_changes
from fleetwatch.ingest.fold import tenants
from fleetwatch.ingest.fold.basis import Basis
from fleetwatch.ingest.fold.restoring import fold_with_exports
from fleetwatch.ingest.fold.strays import redated
from fleetwatch.ingest.fold.unit import Folded
from fleetwatch.ingest.workers import Workers
from fleetwatch.model.events import Event
from fleetwatch.store.events import Extent, StoredEvent, decoded
from fleetwatch.store.links import BOUND

_PIECE_EVENTS = 1000  # handed to a child at once

_unpack = msgspec.msgpack.Decoder(dict[int, list[StoredEvent]]).decode


def fold_unit(events: Mapping[int, list[Event]], basis: Basis, displaced: Set[int]) -> Folded:
    unit = {scope: redated(own) for scope, own in events.items()}
    if max(unit, default=0) < BOUND:
        return fold_with_exports(unit, basis)
    return joined(_fold_part(part, tenant, basis) for tenant, part in tenants.parts(unit, displaced).items())


def _fold_part(part: tenants.Unit, tenant: str | None, basis: Basis) -> Folded:
    folded = fold_with_exports(part, basis)
    folded.links.extend(tenants.joining(part))
    if tenant:
        tenants.mark_bound(folded, tenant)
    return folded


def joined(parts: Iterable[Folded]) -> Folded:
    whole = Folded.empty()
    for part in parts:
        whole.runs.extend(part.runs)
        whole.steps.extend(part.steps)
        whole.outcomes.extend(part.outcomes)
        whole.run_of_event.update(part.run_of_event)
        whole.findings.extend(part.findings)
        whole.faults.extend(part.faults)
        whole.arrivals.update(part.arrivals)
        whole.links.extend(part.links)
        whole.members.update(part.members)
    return whole


def size(unit: Iterable[int], extents: Mapping[int, Extent]) -> int:
    return sum(extents[scope].events for scope in unit)


def chunks(units: Iterable[set[int]], extents: Mapping[int, Extent], events: int) -> Iterator[list[set[int]]]:
    return batches(units, lambda unit: size(unit, extents), full_at=events, most=events)


def handed_out(
    workers: Workers,
    units: Sequence[set[int]],
    extents: Mapping[int, Extent],
    stored: Mapping[int, list[StoredEvent]],
    basis: Basis,
    displaced: set[int],
) -> Callable[[], Folded | None]:
    """Returns what waits for their rows. That gives None if they must be folded here, as when one has a fault."""
    pieces: list[Future[Folded | None]] = []
    for piece in chunks(units, extents, _PIECE_EVENTS):
        packed = [msgspec.msgpack.encode({scope: stored.get(scope, []) for scope in unit}) for unit in piece]
        pieces.append(workers.submit(_fold_packed, packed, basis, displaced))

    def result() -> Folded | None:
        try:
            parts = [piece.result() for piece in pieces]
        except (OSError, msgspec.DecodeError):
            return None
        return None if None in parts else joined(filter(None, parts))

    return result


def _fold_packed(units: list[bytes], basis: Basis, displaced: set[int]) -> Folded | None:
    parts = []
    try:
        for unit in units:
            events = {scope: decoded(stored) for scope, stored in _unpack(unit).items()}
            if any(map(holds_changes, events.values())) or (part := fold_unit(events, basis, displaced)).faults:
                return None
            parts.append(part)
    except Exception:  # the parent meets it again, and finds the record to blame
        return None
    return joined(parts)
