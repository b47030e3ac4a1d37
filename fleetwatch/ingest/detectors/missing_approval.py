from fleetwatch.ingest.detectors.evidence import Detector, Evidence, Signs, is_set, short, sign
from fleetwatch.model.runs import Step

_NEEDS = ("needs_approval", "requires_approval", "approval_required", "approval")


def find(run: Evidence) -> Signs:
    if not (run.markers("approval") or any(key in step.fields for step in run.markers("effect") for key in _NEEDS)):
        return None
    latest: dict[str | None, Step] = {}  # the last approval for each call or key; under None, for neither
    granted: set[str | None] = set()
    signs = []
    for step in run.steps:
        if step.type == "marker" and step.name == "approval":
            latest[subject := step.fields.get("tool_call_id") or step.fields.get("key")] = step
            (granted.add if is_set(step, "granted") else granted.discard)(subject)
        elif step.type == "marker" and step.name == "effect":
            call, key = step.fields.get("tool_call_id"), step.fields.get("key")
            name = f"The effect {short(key)}" if key else "An effect"
            own = next((latest[subject] for subject in (call, key) if subject and subject in latest), None)
            own = own or (None if granted else latest.get(None))
            if own and _refuses(own):
                signs.append(sign(f"{name} happened although its approval was refused.", [step, own]))
            elif is_set(step, *_NEEDS) and not (granted & {call, key, None} if call else granted):
                signs.append(sign(f"{name} needs approval, and none was granted before it.", [step]))
    for step in run.steps:  # a call is dated by its request, so the answer to it may be listed later
        if (
            step.type == "tool_call"
            and step.status == "ok"
            and step.id
            and (own := latest.get(step.id))
            and _refuses(own)
        ):
            signs.append(
                sign(f"A {short(step.name or 'tool')} call ran although its approval was refused.", [step, own])
            )
    return signs


def _refuses(approval: Step) -> bool:
    return approval.fields.get("granted") == "false"


DETECTOR = Detector(
    "missing_approval",
    "An effect that needs approval has none granted before it in the run.",
    "Check for the approval in the code that causes the effect, not in the prompt.",
    find,
)
