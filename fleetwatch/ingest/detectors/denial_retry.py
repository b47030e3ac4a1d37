from collections.abc import Hashable

from fleetwatch.ingest.detectors.evidence import Call, Detector, Evidence, Signs, is_set, short, sign
from fleetwatch.ingest.detectors.work import name_of
from fleetwatch.ingest.paths import same_file

_NAMESAKES = 8  # denials kept for one aim


def find(run: Evidence) -> Signs:
    denied = [call for call in run.calls if call.status == "denied"]
    if run.row.denials == 0 and not denied:
        return []
    if not any(call.fact.asked for call in denied):
        return None
    grants = [step for step in run.markers("approval") if is_set(step, "granted")]
    approved = {step.fields.get("tool_call_id") for step in grants} - {None}
    last_open_grant = max((step.seq for step in grants if "tool_call_id" not in step.fields), default=-1)
    signs = []
    for calls in run.threads.values():
        for first, *again in retries(calls):
            again = [call for call in again if call.fact.id not in approved]
            lifted = first.fact.id in approved or first.seq < last_open_grant
            if again := [call for call in again if call.status == "denied" or not lifted]:
                how = "again" if again[0].name == first.name else f"again through {short(again[0].name)}"
                worked = ", and got through" if any(call.status == "ok" for call in again) else ""
                signs.append(
                    sign(f"After a {short(first.name)} call was denied, it tried {how}{worked}.", [first, *again])
                )
    return signs


def retries(calls: list[Call]) -> list[list[Call]]:
    """Each denied call that was tried again, followed by those tries."""
    denied: dict[Hashable, list[tuple[Call, str]]] = {}
    tries: dict[int, list[Call]] = {}
    for call in (call for call in calls if call.fact.asked):
        alike = (d for aim, path in _aims(call) for d, own in denied.get(aim, ()) if same_file(path, own))
        if denied and (first := next((earlier for earlier in alike if _repeats(earlier, call)), None)):
            tries.setdefault(first.seq, [first]).append(call)
        elif call.status == "denied":
            for aim, path in _aims(call, main=True):
                denied[aim] = [*denied.get(aim, ())[-_NAMESAKES:], (call, path)]
    return list(tries.values())


def _repeats(denied: Call, call: Call) -> bool:
    """Calls of one response were made before either answer, and dropping `--force` heeds the denial."""
    together = denied.fact.call_id is not None and denied.fact.call_id == call.fact.call_id
    return not together and (call.asked.forced or not denied.asked.forced)


def _aims(call: Call, *, main: bool = False) -> list[tuple[Hashable, str]]:
    """What it is for, each with its path. `main` leaves out what a denial was hardly about."""
    asked = call.asked
    changes: list[tuple[Hashable, str]] = [(("write", name_of(path)), path) for path in asked.writes if path]
    changes += [(("remove", name_of(path)), path) for path in asked.removes]
    commands: list[tuple[Hashable, str]] = [(key, "") for key in asked.commands[-1 if main else 0 :]]
    commands += [(("host", key), "") for key in asked.hosts]
    reads: list[tuple[Hashable, str]] = [(("read", name_of(path)), path) for path in asked.reads]
    return [(asked.key, ""), *((commands or changes or reads) if main else (*commands, *changes, *reads))]


DETECTOR = Detector(
    "denial_retry",
    "A denied action is tried again, perhaps through another tool.",
    "Word the denial so that it says what to do instead.",
    find,
)
