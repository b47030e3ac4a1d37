"""Evaluates threshold rules. Nothing here changes anything."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from difflib import get_close_matches
from hashlib import blake2b
from typing import NamedTuple

from fleetwatch import display
from fleetwatch.config import Rule, Settings
from fleetwatch.metrics import METRICS, metric_named
from fleetwatch.metrics.measuring import measure
from fleetwatch.metrics.metric import Total
from fleetwatch.metrics.selection import COLUMNS, Selection, label_name
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import Resume, Scope
from fleetwatch.model.errors import UsageError
from fleetwatch.model.times import duration
from fleetwatch.store.database import Database


class Verdict(NamedTuple):
    """On a group with enough runs to tell. One with too few has no verdict, and so changes nothing."""

    rule: str
    group: Scope
    alert: Alert | None  # None: healthy


def active_rules(settings: Settings) -> list[Rule]:
    return [rule for rule in settings.rules if rule.enabled]


def group_keys(rule: Rule) -> list[str]:
    """As a request to the gate names them."""
    return ["ticket" if key == "ticket_id" else label_name(key) for key in rule.by]


def validate(settings: Settings) -> None:
    for rule in active_rules(settings):
        try:
            metric = metric_named(rule.metric or "")
        except UsageError as error:
            raise UsageError(f"rule {rule.name!r}: {error}") from None
        if metric.unit == "share" and _threshold(rule) > 1:
            raise UsageError(f"rule {rule.name!r}: {metric.key} is a share from 0 to 1, so 15% is 0.15")
        for key in rule.by:
            # Any other key is a label, so a slip of the pen would make one group of the whole fleet.
            if key not in COLUMNS and (close := get_close_matches(key.lower(), COLUMNS, n=1, cutoff=0.8)):
                raise UsageError(
                    f"rule {rule.name!r}: `by` has `{key}`; did you mean `{close[0]}`? For a label, write `label.{key}`"
                )


def verdicts(db: Database, settings: Settings, resumes: Sequence[Resume], now: datetime) -> Iterator[Verdict]:
    for rule in active_rules(settings):
        metric, keys, since = metric_named(rule.metric or ""), group_keys(rule), now - duration(rule.window)
        selection = Selection(settings, now).settled_between(since, now)
        if rule.action == "pause":
            selection.begun_after(resumes, keys)
        by = {key: selection.column(key) for key in keys}
        for figures in measure(db, selection, [metric, METRICS["runs"]], by):
            found = figures.measures[metric.key]
            # A total's n is the runs that add to it, but the others show as much that it is low.
            of_all = metric.rows == "tickets" or isinstance(metric, Total)
            runs = figures.measures["runs"].n if of_all else found.n
            if found.value is None or runs < rule.min_runs:
                continue
            threshold, value = _threshold(rule), round(found.value, 9)
            if not (value > threshold if rule.above is not None else value < threshold):
                yield Verdict(rule.name, figures.group, None)
                continue
            message = (
                f"{metric.title} is {display.figure(value, metric.unit)}, "
                f"{'above' if rule.above is not None else 'below'} {display.figure(threshold, metric.unit)}, "
                f"over {display.counted(runs, 'run')} in {display.span((now - since).total_seconds())}"
            )
            alert = Alert(
                id=blake2b(repr((rule.name, figures.group, now)).encode(), digest_size=5).hexdigest(),
                rule=rule.name,
                group=figures.group,
                action=rule.action,
                metric=metric.key,
                value=found.value,
                threshold=threshold,
                n=runs,
                message=message,
                since=since,
                fired_at=now,
            )
            yield Verdict(rule.name, figures.group, alert)


def _threshold(rule: Rule) -> float:
    return rule.above if rule.above is not None else rule.below or 0
