"""Shows settled runs, in order, to the tests that learn. Their state follows from the runs and the resumes alone."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fleetwatch.alerts.narrowing import Narrowing
from fleetwatch.alerts.novelty import Novelty
from fleetwatch.alerts.rhythm import Rhythm
from fleetwatch.alerts.rules import group_keys, is_trend, part_keys
from fleetwatch.alerts.runaway import Runaway
from fleetwatch.alerts.sequential import UNKNOWN, Sequential
from fleetwatch.alerts.verdicts import PART_KEYS, Track
from fleetwatch.config import Rule
from fleetwatch.metrics import metric_named, watched
from fleetwatch.metrics.watched import DAY, FIRST_VALUE, HOUR, MINUTE, SPEND, Row, Watched, micros
from fleetwatch.model.control import Resume, Scope, folded, inside
from fleetwatch.store.database import Database

Values = tuple[str | None, ...]  # of a group's keys
BEGINNING = -1
_PERIOD = 10 * MINUTE
_KEPT_AGES = (7 * DAY, DAY, 3 * HOUR, HOUR, _PERIOD)  # a late run is replayed from the last of these before it
_LIVE = 3 * HOUR
_SLOW_S, _REST = 2, 5  # after a slow replay of old runs, the next waits so many times as long


def is_tracked(rule: Rule) -> bool:
    return rule.test in ("worsens", "runaway_spend", "new_error", "no_runs") and not is_trend(rule)


def new_track(rule: Rule) -> Track:
    if rule.metric:
        return Narrowing(rule.metric) if part_keys(rule) else Sequential(rule.metric)
    kinds: dict[str, type[Track]] = {"runaway_spend": Runaway, "new_error": Novelty, "no_runs": Rhythm}
    return kinds[rule.test]()


def _value(rule: Rule) -> str:
    """The SQL for what the rule's track is shown of a run."""
    if rule.metric is None:
        error = "case when stop_reason = 'error' then error_fingerprint end"
        return {"runaway_spend": SPEND, "new_error": error}.get(rule.test, "null")
    metric = metric_named(rule.metric)
    if per := getattr(metric, "per", None):
        return f"case when {metric.among} then 1 - ({metric.of}) / ({per}) end"
    bad = metric.of if metric.worse == "higher" else f"not ({metric.of})"
    if metric.key == "budget_breach_rate":  # one incident must not page twice
        bad += " and stop_reason <> 'max_turns'"
    unknown = f"when stop_reason = 'unknown' then {UNKNOWN}" if "stop_reason" in metric.among else ""
    return f"case when {metric.among} then ({bad})::integer {unknown} end"


class Replay:
    """Of rules that share their keys."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules, self.keys = rules, group_keys(rules[0])
        self.tracks: dict[Values, list[Track]] = {}
        self.errors: dict[str, Exception] = {}
        self.resumes: list[Resume] = []  # those applied

    def group(self, values: Values) -> Scope:
        return dict(zip(self.keys, values, strict=True))

    def batches(self, db: Database, runs: Watched, after: int, until: int) -> Iterator[list[Row]]:
        return watched.settled(db, runs, self.keys, [_value(rule) for rule in self.rules], after, until)

    def tracks_of(self, values: Values) -> list[Track]:
        if values not in self.tracks:
            self.tracks[values] = [new_track(rule) for rule in self.rules]
            for resume in self.resumes:
                self._resume(values, resume)
        return self.tracks[values]

    def show(self, rows: list[Row], each: Callable[[Rule, Values, Track, list[Row], int], None] | None = None) -> None:
        """`each` shows a group's rows to one track in a way of its own."""
        groups, first_key = defaultdict(list), FIRST_VALUE + len(self.rules)
        for row in rows:
            groups[row[first_key:]].append(row)
        for values, own in groups.items():
            for column, (rule, track) in enumerate(zip(self.rules, self.tracks_of(values), strict=True), FIRST_VALUE):
                try:
                    if each:
                        each(rule, values, track, own, column)
                    else:
                        track.show(own, column)
                except Exception as error:  # the other rules go on
                    self.errors[rule.name] = error

    def resume(self, resume: Resume) -> None:
        if folded(resume.scope).keys() <= folded(dict.fromkeys((*self.keys, *PART_KEYS))).keys():
            kind = resume.scope, resume.forgives_spend, resume.probe
            self.resumes = [*(r for r in self.resumes if (r.scope, r.forgives_spend, r.probe) != kind), resume]
            for values in self.tracks:
                self._resume(values, resume)

    def _resume(self, values: Values, resume: Resume) -> None:
        group = self.group(values)
        for rule, track in zip(self.rules, self.tracks[values], strict=True):
            if rule.action == "pause":
                track.resume(resume, group)
            elif resume.probe and inside(group, resume.scope):  # a straggler must not page during a probe either
                track.forgiven = max(track.forgiven, micros(resume.at))


class Checkpoints:
    """Earlier states of a replay, each kept until a run or a resume from before it changes. Only a cache."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._states: dict[int, bytes] = {}
        self._digests: dict[int, Row] = {}
        self._resumes: list[Resume] = []
        self.moved_at = 0.0  # when a replay last got further, by the monotonic clock
        self._rested_at = 0.0  # and from when it may read old runs again

    def replayed(self, db: Database, runs: Callable[[], Watched], resumes: list[Resume], now: int) -> Replay:
        """Call it in one transaction, so that the digests are those of the runs that it reads."""
        digests, began = watched.digests(db, runs(), _PERIOD), time.monotonic()
        if began < self._rested_at:  # what a load of history has changed can wait, and live runs cannot
            digests = {at: row for at, row in self._digests.items() if at < now - _LIVE} | {
                at: row for at, row in digests.items() if at >= now - _LIVE
            }
        changed = [at for at, _ in digests.items() ^ self._digests.items()]
        changed += [micros(r.at) for r in (*resumes, *self._resumes) if (r in resumes) != (r in self._resumes)]
        self._digests, self._resumes = digests, resumes
        # Between the oldest states that are wanted, one a day will do; then one an hour.
        valid = sorted(at for at in self._states if at < min([now, *changed]))
        sizes = {at: DAY if at < now - DAY else HOUR if at < now - HOUR else _PERIOD for at in valid}
        kept = sorted({(size, at // size): at for at, size in reversed(sizes.items())}.values())[-45:]
        self._states = {at: self._states[at] for at in {*kept, *valid[-1:]}}
        start = max(self._states, default=BEGINNING)
        replay: Replay = pickle.loads(self._states[start]) if self._states else Replay(self._rules)

        stops: list[tuple[int, Callable[[], None]]] = [
            (micros(resume.at), partial(replay.resume, resume)) for resume in resumes if micros(resume.at) > start
        ]
        marks = {(now - age) // _PERIOD * _PERIOD - 1 for age in _KEPT_AGES}
        stops += [(mark, partial(self._keep, replay, mark)) for mark in marks if mark > start]
        stops.sort(key=lambda stop: stop[0])
        for rows in replay.batches(db, runs(), start, now):
            while stops and stops[0][0] < rows[-1][0]:
                at, act = stops.pop(0)
                replay.show([row for row in rows if row[0] <= at])
                rows = [row for row in rows if row[0] > at]
                act()
            replay.show(rows)
            self.moved_at = time.monotonic()
        for _, act in stops:
            act()
        if start < now - 2 * _LIVE and (took := time.monotonic() - began) > _SLOW_S:
            self._rested_at = time.monotonic() + _REST * took
        return replay

    def _keep(self, replay: Replay, at: int) -> None:
        if not replay.errors:
            self._states[at] = pickle.dumps(replay)
