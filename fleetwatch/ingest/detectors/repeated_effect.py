from collections import Counter, defaultdict

from fleetwatch.ingest.detectors.evidence import Detector, Evidence, Sign, Signs, short, sign
from fleetwatch.model.runs import Step


def find(run: Evidence) -> Signs:
    return (run.session.signs(_repeats, run) or run.ticket.signs(_repeats, run)) if _effects(run) else None


def _effects(run: Evidence) -> dict[str, list[Step]]:
    by_key = defaultdict(list)
    for step in run.markers("effect"):
        if key := step.fields.get("key"):
            by_key[key].append(step)
    return by_key


def _repeats(runs: list[Evidence]) -> dict[str, list[Sign]]:
    signs = defaultdict(list)
    times: Counter[str] = Counter()
    for run in runs:
        for key, steps in _effects(run).items():
            times[key] += len(steps)
            if times[key] > 1:
                where = "this run" if times[key] == len(steps) else "this run and earlier ones"
                tell = f"The effect {short(key)} happened {times[key]} times in {where}."
                signs[run.row.run_id].append(sign(tell, steps))
    return signs


DETECTOR = Detector(
    "repeated_effect",
    "One effect key appears twice in a run, its session or its ticket.",
    "Store each effect's key before acting, and skip a key that is already there.",
    find,
)
