"""The verdicts of every rule at one time, and what they mean for the alerts. Nothing here changes anything."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from fleetwatch.alerts import thresholds, trends
from fleetwatch.alerts.replay import Checkpoints, is_tracked
from fleetwatch.alerts.rules import active_rules, group_keys, is_trend
from fleetwatch.alerts.verdicts import FRESH, Present, Reading, Verdict, failed, key_of
from fleetwatch.config import Rule, Settings
from fleetwatch.metrics import census, watched
from fleetwatch.metrics.watched import HOUR, MINUTE, Watched, Windows, micros
from fleetwatch.model.alerts import Alert, Snooze
from fleetwatch.model.control import Hold, Resume, Scope, overlap
from fleetwatch.store.database import Database

_MANY_RUNS = 20_000  # from here on, the rules on outcomes are too dear for every pass
_OUTCOMES_EVERY = 10 * MINUTE
_SILENCE_FRESH = 6 * HOUR


class Interventions(NamedTuple):
    """What was done about the fleet, which its runs do not show."""

    resumes: list[Resume]
    holds: list[Hold]
    snoozes: list[Snooze]

    def excused_until(self, group: Scope, now: int) -> int:
        if any(overlap(hold.scope, group) and micros(hold.at) <= now for hold in self.holds):
            return now
        return max((micros(r.at) for r in self.resumes if overlap(r.scope, group) and micros(r.at) <= now), default=0)


def sharing_keys(rules: Iterable[Rule]) -> list[tuple[Rule, ...]]:
    """The tracked rules, in sets that can read the runs together."""
    found = defaultdict(list)
    for rule in filter(is_tracked, rules):
        found[group_keys(rule)].append(rule)
    return [tuple(rules) for rules in found.values()]


def guarded(rules: Sequence[Rule], work: Callable[[], Iterable[Verdict]]) -> list[Verdict]:
    try:
        return list(work())
    except Exception as error:  # the other rules go on
        return [failed(rule, error) for rule in rules]


class Evaluator:
    """What it keeps between calls only saves time. One thread at a time may use it."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._checkpoints: dict[object, Checkpoints] = {}
        self._slow: dict[Rule, tuple[int, list[Verdict]]] = {}

    @property
    def moved_at(self) -> float:
        """When a replay last got further. Any thread may ask."""
        return max((kept.moved_at for kept in self._checkpoints.values()), default=0)

    def verdicts(self, settings: Settings, interventions: Interventions, now: datetime) -> list[Verdict]:
        rules, found = active_rules(settings), []
        sets = {(together, settings.silence): together for together in sharing_keys(rules)}
        self._checkpoints = {key: self._checkpoints.get(key) or Checkpoints(sets[key]) for key in sets}
        for key, together in sets.items():
            found += guarded(together, partial(self._tracked, self._checkpoints[key], settings, interventions, now))
        for rule in rules:
            if rule.test == "threshold":
                runs, ticks = Windows(settings, now), range(micros(now), micros(now) + 1)
                judge = partial(thresholds.verdicts, self._db, rule, runs, interventions.resumes, ticks)
                found += guarded([rule], judge)
            elif not is_tracked(rule):
                found += guarded([rule], partial(self._on_outcomes, rule, settings, now))
        return found

    def _tracked(
        self, kept: Checkpoints, settings: Settings, interventions: Interventions, now: datetime
    ) -> Iterator[Verdict]:
        at, running = micros(now), defaultdict(list)
        with self._db.transaction():
            replay = kept.replayed(self._db, partial(Watched, settings, now), interventions.resumes, at)
            for row in watched.under_way(self._db, Watched(settings, now), replay.keys, at):
                running[row[3:]].append(row[:3])
        for values in sorted(replay.tracks, key=repr):
            group = replay.group(values)
            present = Present(running[values], interventions.excused_until(group, at))
            for rule, track in zip(replay.rules, replay.tracks[values], strict=True):
                try:
                    if rule.name not in replay.errors:
                        yield from [Verdict(rule, group, reading) for reading in track.judge(at, present)]
                except Exception as error:
                    replay.errors[rule.name] = error
        yield from (failed(rule, replay.errors[rule.name]) for rule in replay.rules if rule.name in replay.errors)

    def _on_outcomes(self, rule: Rule, settings: Settings, now: datetime) -> list[Verdict]:
        db, at = self._db, micros(now)
        if rule in self._slow and 0 <= at - self._slow[rule][0] < _OUTCOMES_EVERY:
            return self._slow[rule][1]
        if is_trend(rule):
            found = [hourly[-1] for hourly in trends.ticket_costs(db, rule, Watched(settings, now), at)]
        else:
            found = [trends.outcomes(db, rule, Watched(settings, now))]
        for place, (_, group, reading) in enumerate(found):
            if reading.result == "breached":  # it is news only of a fleet that is at work
                runs = Watched(settings, now)
                heard = watched.newest(db, runs.where(runs.matching(group)), at)
                found[place] = Verdict(rule, group, reading._replace(at=heard or 0))
        if census.stored(db) > _MANY_RUNS:
            self._slow[rule] = at, found
        return found


class Changes(NamedTuple):
    begun: list[Alert]
    going_on: list[Alert]
    resolved: list[Alert]


def changes(
    settings: Settings, verdicts: Sequence[Verdict], firing: Iterable[Alert], snoozes: Sequence[Snooze], now: datetime
) -> Changes:
    rules = {rule.name: (set(group_keys(rule)), rule.action) for rule in active_rules(settings)}
    latest, found = {verdict.key: verdict for verdict in verdicts}, Changes([], [], [])
    for alert in firing:
        name, group, _, broken = key = key_of(alert)
        verdict = latest.get(key) or latest.get((name, group, None, broken))
        if broken:
            over = verdict is None
        else:  # a rule that was removed or changed has nothing more to say of it
            over = rules.get(name) != (set(alert.group), alert.action)
            over = over or (verdict is not None and verdict.reading.result == "healthy")
        if over:
            found.resolved.append(replace(alert, resolved_at=now))
        else:
            own = latest.pop(key, None)
            found.going_on.append(_continued(alert, own) if own else alert)
    for verdict in latest.values():
        if is_news(verdict.rule, verdict.reading, micros(now)) and not any(
            snooze.covers(verdict.rule.name, verdict.group) for snooze in snoozes
        ):
            found.begun.append(verdict.alert(now))
    return found


def is_news(rule: Rule, reading: Reading, now: int) -> bool:
    fresh = _SILENCE_FRESH if rule.test == "no_runs" else FRESH
    return reading.result == "error" or (reading.result == "breached" and now - reading.at <= fresh)


def _continued(alert: Alert, verdict: Verdict) -> Alert:
    if verdict.reading.result not in ("breached", "error"):
        return alert
    latest = replace(verdict.alert(alert.fired_at), id=alert.id)
    if verdict.rule.test != "worsens" or is_trend(verdict.rule):
        return replace(latest, since=alert.since)
    # A late run may move the change point. A later stretch has counts that are not those since this alert's.
    return latest if latest.since < alert.fired_at else alert
