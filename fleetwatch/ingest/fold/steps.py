"""A run's steps, in order, with costs that sum to the run's."""

from fleetwatch.ingest.fold.episode import STREAM, Episode
from fleetwatch.ingest.fold.merging import Merged
from fleetwatch.ingest.fold.spend import Charge
from fleetwatch.model.events import Marker, ModelCall, Prompt, Stop, ToolCall, Usage
from fleetwatch.model.facts import Fact
from fleetwatch.model.runs import Step

_KINDS = (Prompt, ModelCall, ToolCall, Marker, Stop)


def steps(run_id: str, episodes: list[Episode], charges: list[Charge]) -> tuple[list[Step], list[Fact]]:
    """With the fact of each, but for the steps of unlisted spend at the end."""
    charge_of = {id(charge.call): charge for charge in charges if charge.call}
    listed: list[Merged[Fact]] = []
    for episode in episodes:
        typed = [prompt for prompt in episode.prompts if prompt.seen[0].event.format != STREAM]
        signs = [stop for stop in episode.stops if stop.fact.reason != "lost"]
        listed += [*typed, *episode.calls, *episode.tools, *episode.markers, *signs]  # type: ignore[list-item]
    if all(episode.in_given_order for episode in episodes):
        listed.sort(key=lambda m: m.seen[0].order)
    else:  # at one instant a call comes before the tools that it asks for
        listed.sort(key=lambda m: (m.fact.at or m.seen[0].order[0], _tie(m), m.seen[0].order))
    found = [_step(merged, charge_of.get(id(merged))) for merged in listed]
    for charge in charges:
        if not charge.call and (charge.cost or (charge.usage and (charge.usage.context or charge.usage.output))):
            step = Step(type="marker", name="unlisted_spend", subagent=_spender(charge, found))
            found.append(_charged(step, charge))
    turn = 0
    for seq, step in enumerate(found):
        step.run_id, step.seq = run_id, seq
        if step.type == "model_call" and not (step.subagent or step.side_call):
            step.turn = turn = turn + 1
    return found, [merged.fact for merged in listed]


def _spender(charge: Charge, steps: list[Step]) -> str | None:
    """Of a subagent's unlisted spend: the last that used its model."""
    if not charge.subagent:
        return None
    return next((step.subagent for step in reversed(steps) if step.subagent and step.model == charge.model), "subagent")


def _tie(merged: Merged[Fact]) -> tuple[int, str]:
    fact, seen = merged
    if seen[0].fact.at is None and all(item.fact.at is None for item in seen):
        return 9, ""  # only its place in the file is known
    return _KINDS.index(type(fact)), fact.id or ""


def _step(merged: Merged[Fact], charge: Charge | None) -> Step:
    fact, seen = merged
    events = sorted({item.event.id for item in seen}) if len(seen) > 1 else [seen[0].event.id]
    step = Step(type="marker", id=fact.id, at=fact.at, subagent=fact.subagent, worker=fact.worker, event_ids=events)
    match fact:
        case ModelCall():
            step.type, step.status, step.side_call, step.duration_s = (
                "model_call",
                fact.finish,
                fact.side,
                fact.duration_s,
            )
            step.model = fact.model
            if charge:
                _charged(step, charge)
                step.context_tokens = fact.usage.context if fact.usage else None
        case ToolCall():
            step.type, step.name, step.status, step.duration_s = (
                "tool_call",
                fact.name,
                fact.status,
                fact.duration_s,
            )
            step.call_key = fact.asked.key if fact.asked else None
            if fact.answered:
                step.result_key, step.output_chars = fact.answered.key, fact.answered.chars
        case Marker():
            step.name = fact.kind
            step.fields = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in fact.fields.items()}
        case Stop():
            step.name, step.status, step.fields = "stop", fact.reason, {"detail": fact.detail or fact.reason}
        case Prompt():
            step.name = "prompt"
    return step


def _charged(step: Step, charge: Charge) -> Step:
    usage = charge.usage or Usage()
    step.model, step.cost_usd = charge.model, charge.cost
    step.input_tokens, step.cache_read_tokens, step.cache_write_tokens = (
        usage.input,
        usage.cache_read,
        usage.cache_write,
    )
    step.output_tokens = None if charge.call and charge.call.fact.partial else usage.output
    return step
