"""What a pass of the default rules, and a back-test, cost with many runs stored, beside one plain scan of them.

    python benchmarks/rule_speed.py [--runs 1000000]

The runs are simulated: 30 days of four agents, written straight into the table of runs.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import print_table

from fleetwatch.config import Rule, Settings
from fleetwatch.model.filters import Filters
from fleetwatch.operations import alerting, reading
from fleetwatch.operations.service import Service

RUNS = """insert into run_rows by name
    select 'r' || i as run_id, i as scope, '' as anchor, 1 + i // 1000 as last_batch, 'T-' || i as ticket_id,
        'agent-' || i % 4 as agent, 'v1' as deploy, true as deploy_stated, map {} as labels,
        $start + to_microseconds(i * $gap) as ended_at, ended_at - interval 4 minute as started_at,
        started_at as placed_at, ended_at as last_event_at, ended_at as settled_at,
        case when hash(i) % 100 < 5 then 'max_turns' when hash(i) % 100 < 8 then 'error' else 'completed' end as stop,
        'lost' as silent_stop, false as stop_inferred, (hash(i, 1) % 20 = 0)::integer as denials,
        1000 as input_tokens, 6000 + hash(i, 2) % 6000 as cache_read_tokens, 0.1 + hash(i, 3) % 100 / 100 as cost_usd,
        'priced' as cost_source, [] as unpriced_models,
        case when stop = 'max_turns' then ['turns'] else [] end as breaches,
        [] as silent_breaches, false as canned, false as fragment, map {} as cache_hits, map {} as cache_lookups,
        case when stop = 'error' then 'API error 500' end as error_fingerprint, stop = 'completed' as ships,
        case when ships then 'shipped' else 'rejected' end as ticket_outcome, ended_at as ticket_last_at
    from range($first, $last) t(i)"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    count, rows = parser.parse_args().runs, []
    now = datetime(2027, 1, 1, tzinfo=UTC)
    start, gap = now - timedelta(days=30), 30 * 86_400 * 10**6 // count

    def timed(name: str, work: Callable[[], object], times: int = 1) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(times):
            work()
        rows.append([name, *(f"{s / times:.3f}" for s in (time.perf_counter() - wall, time.process_time() - cpu))])

    with (
        TemporaryDirectory() as folder,
        closing(Service(Path(folder) / "f.duckdb", Settings(), lambda: now)) as service,
    ):
        db = service.store.db
        db.execute(RUNS, {"start": start, "gap": gap, "first": 0, "last": count})
        db.execute("checkpoint")

        def one_pass() -> None:
            service.lookout.evaluate(service.settings)
            assert not [alert for alert in service.store.alerts.firing() if alert.broken]

        def pass_after_new_runs() -> None:
            nonlocal now
            now += timedelta(seconds=1)
            db.set_counter("folded_batch", db.counter("folded_batch") + 1)
            one_pass()

        timed(
            "Baseline: `metrics --by agent`",
            lambda: reading.metrics(service, reading.MetricsRequest(Filters(), ("agent",))),
        )
        timed("The first pass, or `check` with no server", one_pass)
        timed("A pass with nothing new", one_pass, 10)
        db.execute(RUNS, {"start": start - timedelta(minutes=2), "gap": gap, "first": count, "last": count + 20})
        timed("A pass after new runs", pass_after_new_runs, 10)
        timed("Back-test of the default rules", lambda: alerting.backtest(service, alerting.BacktestRequest()))
        rule = Rule(name="fixed", metric="max_turns_share", above=0.15, min_runs=20, action="pause")
        request = alerting.BacktestRequest(rules=alerting.RuleSet((rule,), default_rules=False))
        timed("Back-test of one threshold rule", lambda: alerting.backtest(service, request))
    print_table([f"With {count:,} runs", "Seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
