"""A fold in child processes gives what a fold in the parent does."""

from contextlib import closing

from fleetwatch.ingest import deriver, folding
from harness import SAMPLES, Fleet

TABLES = ("run_rows", "step_rows", "finding_rows", "outcome_rows")


def derived(fleet):
    return [fleet.service.store.db.rows(f"from {table} order by all") for table in TABLES]


def test_children_fold_as_the_parent_does_and_it_takes_over_if_they_die(monkeypatch):
    with closing(Fleet()) as fleet:
        fleet.load(SAMPLES)
        expected, workers = derived(fleet), fleet.service.deriver.workers
        workers.count = 2
        for name in ("_WORTH_STARTING", "_WORTH_HANDING_OUT"):
            monkeypatch.setattr(deriver, name, 1)
        monkeypatch.setattr(deriver, "_CHUNK_EVENTS", 100)
        here = []
        monkeypatch.setattr(folding, "fold_unit", lambda *args, real=folding.fold_unit: here.append(1) or real(*args))
        fleet.rebuild()
        assert (derived(fleet), here) == (expected, [])

        def died(*args):
            raise ChildProcessError

        monkeypatch.setattr(workers, "_call", died)
        fleet.rebuild()
        assert derived(fleet) == expected
        assert here
