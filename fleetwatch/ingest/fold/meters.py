"""A session that sent metrics and nothing else: its spend, with no turns and no stop reason."""

from collections import Counter, defaultdict

from fleetwatch.ingest.fold.timeline import Seen
from fleetwatch.model.events import Meter, Result, Spend, Totals, Usage


def as_result(seen: list[Seen]) -> list[Seen]:
    meters = [item.fact for item in seen if isinstance(item.fact, Meter)]
    used: dict[str, Counter[str]] = defaultdict(Counter)
    costs: dict[str, float] = defaultdict(float)
    for meter in {meter.id: meter for meter in sorted(meters, key=lambda meter: meter.amount)}.values():
        used[meter.model][meter.kind] += int(meter.amount)
        costs[meter.model] += meter.amount if meter.kind == "cost" else 0
    models = {
        model: Spend(
            usage=Usage(
                input=counts["input"],
                cache_read=counts["cacheRead"],
                cache_write=counts["cacheCreation"],
                output=counts["output"],
            ),
            cost_usd=costs[model] or None,
            guessed="claude" not in model.lower(),
        )
        for model, counts in sorted(used.items())
    }
    totals = Totals(models=models, cost_usd=sum(costs.values()) or None)
    last = seen[-1]
    result = Result(id="metrics", at=last.at, reason="unknown", detail="only metrics came", own=totals, running=totals)
    return [item._replace(fact=result, at=last.at, order=last.order) for item in seen]
