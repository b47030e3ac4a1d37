"""A 95% interval must hold the truth about 95% of the time."""

import math
import random

import pytest

from fleetwatch.metrics import METRICS


@pytest.mark.parametrize(("key", "q"), [("turns_p50", 0.5), ("turns_p90", 0.9)])
def test_a_percentiles_bounds_hold_it_for_any_distribution(fleet, key, q):
    sizes = [*range(1, 13), 20, 35, 50, 120]
    run = {"stop_reason": "completed"}
    fleet.load([run | {"run_id": f"{n}-{i}", "size": n, "turns": i} for n in sizes for i in range(1, n + 1)])
    for group in fleet.metrics("size"):
        n, (low, high) = group["runs"], group["intervals"].get(key, [None, None])  # each value is its own rank
        held = sum(math.comb(n, k) * q**k * (1 - q) ** (n - k) for k in range(low or 0, high or n + 1))
        assert 0.95 <= held <= (0.99 if n > 100 else 1.001), n


@pytest.mark.parametrize("n", [3, 10, 200])
def test_the_cache_hit_rates_interval_allows_for_runs_that_differ(n):
    rng, held = random.Random(n), 0
    for _ in range(1000):
        sizes = [rng.uniform(20_000, 80_000) for _ in range(n)]
        pairs = [(size * rng.betavariate(7, 3), size) for size in sizes]
        sums = [sum(column) for column in zip(*((a, b, a * a, a * b, b * b) for a, b in pairs), strict=True)]
        found = METRICS["cache_hit_rate"].measure([n, *sums])
        held += found.low <= 0.7 <= found.high
    assert 920 <= held <= 980
