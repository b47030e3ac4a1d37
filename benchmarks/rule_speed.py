"""What a pass of the default rules, and a back-test, cost with many runs stored, beside one plain scan of them.

    python benchmarks/rule_speed.py [--runs 1000000] [--db DB]

The fleet is simulated, by large_fleet.py. With `--db` it is one made earlier, in which the rules may save alerts.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import large_fleet
from measuring import print_table
from page_speed import Timing, opened, timed

from fleetwatch.config import Rule
from fleetwatch.model.filters import Filters
from fleetwatch.operations import alerting, reading


def rule_times(db: str) -> dict[str, Timing]:
    with closing(service := opened(db)):
        now, found = service.clock(), {}

        def one_pass() -> None:
            service.lookout.evaluate(service.settings)
            assert not [alert for alert in service.store.alerts.firing() if alert.broken]

        def later_pass() -> None:
            """So long after the last that its verdicts are worked out again."""
            nonlocal now
            now += timedelta(seconds=6)
            service.lookout.verdicts(service.settings, service.lookout.control(now), now)

        rule = Rule(name="fixed", metric="max_turns_share", above=0.15, min_runs=20, action="pause")
        fixed = alerting.BacktestRequest(rules=alerting.RuleSet((rule,), default_rules=False))
        scan = reading.MetricsRequest(Filters(), ("agent",), ("max_turns_share",))
        works: dict[str, tuple[Callable[[], object], int]] = {
            "Baseline: one share, by agent": (lambda: reading.metrics(service, scan), 3),
            "The first pass, or `check` with no server": (one_pass, 1),
            "A later pass": (later_pass, 9),
            "Back-test of the default rules": (lambda: alerting.backtest(service, alerting.BacktestRequest()), 1),
            "Back-test of one threshold rule": (lambda: alerting.backtest(service, fixed), 1),
        }
        for name, (work, rounds) in works.items():
            found[name] = timed(work, rounds)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--db")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        times = rule_times(given.db or str(large_fleet.make(Path(folder, "f.duckdb"), given.runs)))
    print_table(["", "Time"], [[name, str(time)] for name, time in times.items()])


if __name__ == "__main__":
    main()
