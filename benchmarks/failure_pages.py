"""Times the data of Failures, Running now and Review beside the Fleet page's, on a simulated database.

python benchmarks/failure_pages.py [RUNS]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from fleetwatch.config import Settings
from fleetwatch.operations import failures, pages, reviewing
from fleetwatch.operations.pages import View
from fleetwatch.operations.service import Service

NOW = datetime(2027, 1, 1, tzinfo=UTC)

# A run every 8 s, 40 of them in flight. One in 7 fails, one in 9 is flagged, and each has 10 steps.
_RUNS = """insert into run_rows by name
    select md5(i::varchar) as run_id, (hash(i) >> 1)::bigint as scope, '' as anchor, 1 as last_batch,
        'T-' || i // 2 as ticket_id,
        'agent' || i % 4 as agent, 'v' || i // 20000 as deploy, true as deploy_stated, map {} as labels,
        $now - to_seconds(($runs - i) * 8) as placed_at, placed_at as started_at, placed_at as last_event_at,
        case when i >= $runs - 40 then null when i % 21 = 0 then 'max_turns' when i % 7 = 0 then 'error'
            else 'completed' end as stop,
        case when stop is not null then placed_at end as settled_at, 'lost' as silent_stop, false as stop_inferred,
        i % 30 as turns, (i % 50 = 0)::integer as denials, i % 100 / 50 as cost_usd, 'reported' as cost_source,
        [] as unpriced_models, [] as breaches, [] as silent_breaches, false as canned, false as fragment,
        map {} as cache_hits, map {} as cache_lookups, case when i // 2 % 5 > 0 then 'shipped' end as ticket_outcome,
        case when i % 9 = 0 then ['loop'] else [] end as findings, ['repeated_effect', 'tainted_memory'] as cannot_tell,
        case when stop = 'error' then 'Error of kind ' || i % 500 end as error_fingerprint
    from range($runs) t(i)"""
_STEPS = """insert into step_rows by name
    select md5((i // 10)::varchar) as run_id, (hash(i // 10) >> 1)::bigint as scope, i % 10 as seq,
        'tool_call' as type, 'Bash' as name,
        $now - to_seconds(($runs - i // 10) * 8) as "at",
        false as side_call, map {} as fields, [] as event_ids, i % 2 as call_key, 1 as result_key
    from range($runs * 10) t(i)"""


def best(work: Callable[[], object]) -> tuple[float, float]:
    """Wall and CPU milliseconds, the least of three."""
    times = []
    for _ in range(3):
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return 1000 * min(wall for wall, _ in times), 1000 * min(cpu for _, cpu in times)


def main(runs: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Service(Path(folder, "db"), Settings(), lambda: NOW)) as s:
        for sql in (_RUNS, _STEPS, "checkpoint"):
            s.store.db.execute(sql, {"now": NOW, "runs": runs})
        works: dict[str, Callable[[], object]] = {
            "Fleet (the baseline)": lambda: pages.overview(s, View()),
            "Failures": lambda: failures.failures(s, failures.Listing(limit=15)),
            "Tickets to requeue": lambda: failures.requeue(s, failures.RequeueRequest(limit=50)),
            "Running now": lambda: failures.running(s, failures.RunningRequest(limit=50)),
            "Review": lambda: reviewing.review(s, reviewing.QueueRequest(limit=50)),
        }
        for name, work in works.items():
            print("{:<22}{:8.0f} ms{:8.0f} ms of CPU".format(name, *best(work)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
