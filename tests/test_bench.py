import sys

import pytest

from harness import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from scoreboard import Absent, Disagreement, Scoreboard, against, agree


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


def test_a_goal_is_met_only_where_it_was_measured_and_holds():
    assert [against("w", "s", 30, "peer", theirs, at_least=3)[-1] for theirs in (10, 11, Absent("is missing"))] == [
        "met",
        "**missed**",
        "not measured",
    ]
    assert against("w", "s", 30, "peer", 10, at_most=10, limit=29)[-1] == "**missed**"


def test_a_part_that_fails_or_is_cut_short_loses_no_row():
    board = Scoreboard()

    def part(name, then):
        yield [name]
        then()

    board.run("wrong", lambda: part("a", lambda: agree("a peer", {"spans": 1}, {"spans": 2})))
    board.run("sound", lambda: part("b", lambda: None))
    board.run("slow", lambda: part("c", board.cut_short))
    board.run("late", lambda: part("d", lambda: None))
    cut = "**not finished**: cut short"
    wrong = "**failed**: a peer disagrees with the generator: spans is 1, not 2"
    assert [row[-1] for row in board.rows] == ["a", wrong, "b", "c", cut, cut]
    assert board.failed == ["wrong", "slow", "late"]
