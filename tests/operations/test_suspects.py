from math import comb

import pytest

from fleetwatch.metrics.suspects import Counts, Factor, Level, Tally, chance, ranked, tell_apart


def verdict(*levels, key="label.repo", repeats=1, before=None):
    during, earlier = (sum((getattr(level, part) for level in levels), Tally()) for part in ("during", "before"))
    counts = Counts(during, before or earlier, repeats)
    return ranked([Factor(key=key, levels=list(levels), values=len(levels))], counts)[0].verdict


def test_chance_is_the_hypergeometric_tail():
    tail = sum(comb(15, bad) * comb(16, 14 - bad) for bad in (13, 14)) / comb(31, 14)
    assert chance(Tally(13, 15), Tally(1, 16)) == pytest.approx(tail)
    assert chance(Tally(1, 16), Tally(13, 15)) == chance(Tally(3, 3), Tally()) == 1


def test_a_run_that_settles_between_the_two_counts_does_not_break_the_table():
    window, counted_later = Tally(72, 100), Level("v42", Tally(73, 99))
    [factor] = ranked([Factor(key="deploy", levels=[counted_later], values=2)], Counts(window, Tally(30, 1000)))
    assert factor.verdict == "stands_out"


def test_a_repository_that_was_always_as_bad_explains_nothing():
    others = Level("b", Tally(12, 60), Tally(0, 300))
    assert verdict(Level("a", Tally(16, 20), Tally(80, 100)), others) is None
    assert verdict(Level("a", Tally(16, 20), Tally(0, 100)), others) == "stands_out"


def test_a_deploy_that_was_healthy_for_long_is_not_blamed():
    healthy = Tally(5, 100)
    assert verdict(Level("v2", Tally(14, 31), healthy, healthy), key="deploy", before=Tally(50, 1000)) is None
    assert verdict(Level("v2", Tally(14, 31), Tally(0, 20), Tally(0, 2)), key="deploy", before=Tally(50, 1000))


def test_retries_are_one_piece_of_evidence():
    levels = Level("a", Tally(10, 12)), Level("b", Tally(0, 10))
    assert (verdict(*levels), verdict(*levels, repeats=5)) == ("stands_out", None)


def test_a_factor_that_only_goes_with_the_cause():
    lead, other = (Factor(key=key, levels=[], values=2, verdict="stands_out") for key in ("deploy", "model"))
    tell_apart(lead, other, {(True, True): Tally(9, 10), (True, False): Tally(5, 5), (False, False): Tally(0, 20)})
    assert (lead.verdict, other.verdict, other.of) == ("stands_out", "follows", "deploy")
