"""The keys by which one log finds the others that tell of its run."""

from collections.abc import Iterator

from fleetwatch.model.events import Context, Grade, Log, ModelCall, Reading, ToolCall, Trail


def task_and_cost(fact: object, reading: Reading) -> tuple[str, float] | None:
    """What a row of a results table has in common with the trajectory that it sums up."""
    if isinstance(fact, Grade | Log) and fact.cost_usd:
        task = fact.id if isinstance(fact, Grade) else reading.labels.ticket
        return (task, round(fact.cost_usd, 5)) if task else None
    return None


def shared_keys(format: str, reading: Reading, context: Context) -> Iterator[tuple[object, ...]]:
    trail = context.trail or Trail()
    if reading.origin and context.trial:
        yield "trial", context.trial
    if format == "openhands-index" and context.path:
        yield "table", context.path
    if trail.subagent:
        yield "log", trail.session
    for fact in reading.facts if format != "langfuse" else ():
        if spent := task_and_cost(fact, reading):
            yield "task", *spent
        if isinstance(fact, Log):
            yield from (("log", log) for log in (fact.id, fact.parent, fact.continues, *fact.children) if log)
            yield from (("trial", trial) for trial in fact.trials)
        elif isinstance(fact, ModelCall) and context.trail:
            # Unrelated threads may open with equal token counts, but not at the same instant.
            yield "replay", fact.id, None if trail.before else fact.at
        elif isinstance(fact, ToolCall) and format == "gemini-cli" and fact.call_id:
            yield "log", fact.call_id
        elif isinstance(fact, ToolCall) and format == "codex-rollout" and fact.name:
            yield "replay", fact.id
