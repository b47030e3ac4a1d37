import sys

import pytest

from harness import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from scoreboard import Disagreement, agree


def test_totals_that_differ_from_the_generators_fail_the_benchmark():
    truth = {"spans": 20_000, "input_tokens": 10**12, "cost_usd": 32.45707}
    agree("a peer", {"spans": 20_000, "cost_usd": 32.457097}, truth)
    for found, said in [
        ({"spans": 19_999}, "spans is 19999, not 20000"),
        ({"spans": 20_000, "input_tokens": 10**12 + 1}, "input_tokens is 1000000000001"),
        ({"cost_usd": 32.47}, "cost_usd is 32.47"),
        ({"input_tokens": None}, "input_tokens is None"),
        ({}, "it gave no totals"),
    ]:
        with pytest.raises(Disagreement, match=f"a peer disagrees with the generator: {said}"):
            agree("a peer", found, truth)
