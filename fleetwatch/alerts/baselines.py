"""A baseline that is bad in itself. The tests that learn would take it for normal, so it is reported once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from fleetwatch import display
from fleetwatch.alerts.sequential import WORDS
from fleetwatch.alerts.verdicts import Baseline, Reading, Verdict
from fleetwatch.config import Rule
from fleetwatch.display import rough_share
from fleetwatch.metrics.intervals import wilson

COST = "cost_p50"
CEILINGS = {"error_rate": 0.25, "max_turns_share": 0.3, "budget_breach_rate": 0.3, "denial_rate": 0.5, COST: 50.0}
# Against the other agents: so many times their usual, and over this whatever theirs is.
_TIMES_THE_RATE, _LEAST_RATE = 4, 0.15
_TIMES_THE_COST, _LEAST_USD = 20, 10.0
_LEAST_OTHER_RUNS = 100


def verdicts(rule: Rule, learned: Iterable[Verdict]) -> Iterator[Verdict]:
    """One for each agent and metric that a rule has learned a baseline for."""
    found: dict[str, dict[str | None, Baseline]] = defaultdict(dict)
    for own, group, reading in learned:
        if reading.baseline and list(group) == ["agent"] and (metric := own.metric or COST) in CEILINGS:
            found[metric][group["agent"]] = reading.baseline
    for metric, agents in found.items():
        for agent, baseline in agents.items():
            others = [other for name, other in agents.items() if name != agent]
            yield Verdict(rule, {"agent": agent}, _reading(metric, baseline, others))


def _reading(metric: str, baseline: Baseline, others: Sequence[Baseline]) -> Reading:
    usual, n, ceiling = baseline.usual, baseline.n, CEILINGS[metric]
    other_runs = sum(other.n for other in others)
    shown: Callable[[float], str]
    if metric == COST:
        at_least, shown, what = usual, display.money, f"a run usually costs {display.money(usual)}"
        rest = median(other.usual for other in others) if other_runs >= _LEAST_OTHER_RUNS else None
        is_apart = rest is not None and usual > max(_TIMES_THE_COST * rest, _LEAST_USD)
    else:
        at_least, shown, what = wilson(usual, n)[0], rough_share, f"{rough_share(usual)} of runs {WORDS[metric]}"
        rest = sum(other.usual * other.n for other in others) / other_runs if other_runs >= _LEAST_OTHER_RUNS else None
        is_apart = rest is not None and at_least > max(_TIMES_THE_RATE * rest, _LEAST_RATE)
    if not (at_least > ceiling or is_apart):
        return Reading("healthy" if usual <= ceiling else "too_little_data", what, subject=metric)
    against = "; ".join([f"ceiling {shown(ceiling)}", *([] if rest is None else [f"other agents {shown(rest)}"])])
    message = f"Its baseline is bad: {what} (n={n:,}; {against}). The rules take that as usual, and fire only above it"
    return Reading("breached", message, baseline.since, baseline.at, usual, ceiling, n, subject=metric)


def accepted(learned: Iterable[Verdict], at: int) -> list[str]:
    """What a resume at this time makes usual."""
    found = []
    for rule, group, reading in learned:
        if (baseline := reading.baseline) and baseline.accepted_at == at:
            what = f"a cost of {display.money(baseline.usual)} a run"
            if rule.metric:
                what = f"{rough_share(baseline.usual)} of runs that {WORDS.get(rule.metric, 'missed the cache')}"
            found.append(
                f"This second resume accepts {what} as usual for {display.scope(group)}: "
                f"{rule.name} now fires only above that."
            )
    return found
