"""Keeps a hold as narrow as its evidence: a deploy or tenant that alone is failing gets a test of its own."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import comb, log
from typing import NamedTuple

from fleetwatch.alerts.sequential import Sequential
from fleetwatch.alerts.verdicts import FRESH, PART_KEYS, Part, Present, Reading, Track
from fleetwatch.metrics.watched import Row
from fleetwatch.model.control import Resume, Scope, inside

_RECENT = 600  # runs
_CHANCE = 0.01  # that runs which all fail alike would split so unevenly
_MOST_SUSPECTS, _LEAST_BAD = 3, 3
_MOST_PARTS = 50
_CALM_RUNS = 400  # after these, a part is judged with the rest again
_LEAST_OTHERS = 10
# Each deploy and tenant is also held to the ceiling, by a test of 30% against 70%.
_STEP, _LIMIT = log(0.7 / 0.3), 11


class _Run(NamedTuple):
    at: int
    began: int
    value: float
    parts: tuple[str | None, ...]


class Narrowing(Track):
    """A CUSUM for the whole group, and one for each part that has been set apart from it."""

    def __init__(self, metric: str) -> None:
        self.whole = Sequential(metric)
        self.parts: dict[Part, Sequential] = {}
        self.breached_after: dict[Part, int] = {}  # each part's count of runs when it was last in doubt
        self.recent: deque[Row] = deque(maxlen=_RECENT)  # the runs that `whole` has seen
        self.column = 0
        self.levels: dict[Part, tuple[float, int]] = {}  # against the ceiling, and since when

    def changes(self, rows: Sequence[Row], column: int) -> Iterator[int]:
        whole, levels, self.column = self.whole, self.levels, column
        for row in rows:
            if (value := row[column]) is None:
                continue
            if self.parts and (part := next((part for part in _parts(row) if part in self.parts), None)):
                if self._show_part(part, row, value):
                    yield row[0]
                continue
            self.recent.append(row)
            was_calm = not whole.doubt
            if whole.see(row[0], row[1], row[2], value):
                if was_calm and not self._set_apart(whole.since):
                    self.parts.clear()  # the fault is the whole group's
                yield row[0]
            elif (value > 0 or levels) and was_calm and self._hold_to_ceiling(row, value):
                yield row[0]

    def _show_part(self, part: Part, row: Row, value: float) -> bool:
        track = self.parts[part]
        changed = bool(track.see(row[0], row[1], row[2], value))
        if track.doubt:
            self.breached_after[part] = track.told
        elif (
            not (track.level or track.former) and track.told - self.breached_after.get(part, -_CALM_RUNS) >= _CALM_RUNS
        ):
            del self.parts[part]
            self.breached_after.pop(part, None)
        return changed

    def _hold_to_ceiling(self, row: Row, value: float) -> bool:
        """A small part can fail most of its runs and hardly move the whole."""
        if not self.whole.ceiling or row[1] < self.whole.forgiven:
            return False
        for part in _parts(row):
            if value <= 0 and part not in self.levels:
                continue
            level, since = self.levels.get(part, (0.0, row[0] - 1))
            if (level := level + (_STEP if value > 0 else -_STEP)) < _STEP / 2:
                self.levels.pop(part, None)
            elif level < _LIMIT:
                self.levels[part] = level, since
            else:
                del self.levels[part]
                if self._set_apart(since, only=part):
                    return True
        if len(self.levels) > _RECENT:
            del self.levels[next(iter(self.levels))]
        return False

    def _set_apart(self, since: int, only: Part | None = None) -> bool:
        """Gives a test of its own to each part that explains the runs since a time. False if none does."""
        whole, column = self.whole, self.column
        runs = [_Run(row[0], row[1], max(row[column], 0), row[3:5]) for row in self.recent if row[1] >= whole.forgiven]
        choices = [[only]] if only else [some for place in range(len(PART_KEYS)) for some in _worst(runs, since, place)]
        is_first = not any(track.doubt for track in self.parts.values())
        chances = [(_chance(runs, since, some, whole.even, looks_back=is_first), some) for some in choices]
        chance, suspects = min(chances, key=lambda pair: (pair[0] >= _CHANCE, len(pair[1]), pair[0]), default=(1, []))
        if chance >= _CHANCE:
            return False
        rest_since = whole.since if whole.level else None
        whole.restart()
        new = {part: whole.offshoot() for part in suspects}
        kept: deque[Row] = deque(maxlen=_RECENT)
        for row in self.recent:
            if part := next((part for part in _parts(row) if part in new), None):
                if row[0] > since:
                    new[part].show([row], column)
            else:
                kept.append(row)
                if rest_since is not None and row[0] > rest_since:
                    whole.show([row], column)
        self.recent, self.parts = kept, dict([*self.parts.items(), *new.items()][-_MOST_PARTS:])
        self.breached_after = {part: track.told for part, track in self.parts.items() if track.doubt} | {
            part: told for part, told in self.breached_after.items() if part in self.parts
        }
        return True

    def judge(self, now: int, present: Present) -> list[Reading]:
        own = (
            reading._replace(part=part) for part, track in self.parts.items() for reading in track.judge(now, present)
        )
        return [*self.whole.judge(now, present), *own]

    def resume(self, resume: Resume, group: Scope) -> None:
        if inside(group, resume.scope):
            self.whole.resume(resume, group)
            self.levels.clear()
        for (key, value), track in self.parts.items():
            track.resume(resume, group | {key: value})


def _parts(row: Row) -> list[Part]:
    return _named(row[3], row[4])


@lru_cache(maxsize=1024)
def _named(*values: str | None) -> list[Part]:
    return [(key, value) for key, value in zip(PART_KEYS, values, strict=True) if value is not None]


def _worst(runs: Sequence[_Run], since: int, place: int) -> list[list[Part]]:
    """The value of one key that has the most bad runs, then that with the next, and so on."""
    bad = Counter(value for run in runs if run.at > since and run.value and (value := run.parts[place]))
    worst = [(PART_KEYS[place], value) for value, count in bad.most_common(_MOST_SUSPECTS) if count >= _LEAST_BAD]
    return [worst[: size + 1] for size in range(len(worst))]


def _chance(runs: Sequence[_Run], since: int, suspects: Sequence[Part], even: float, *, looks_back: bool) -> float:
    """Fisher's exact test of the suspects against the rest. It is 1 unless the rest are at work, and healthy.

    `looks_back`: where the rest have hardly run since the failures began, their last hour speaks for them.
    """
    key, values = suspects[0][0], {value for _, value in suspects}
    place = PART_KEYS.index(key)
    theirs = [run for run in runs if run.parts[place] in values]
    # A deploy that has been replaced says nothing of the one after it.
    began = min((run.began for run in theirs), default=0) if key == "deploy" else 0
    others = [run for run in runs if run.parts[place] not in values and run.began > began]
    own, rest = [run for run in theirs if run.at > since], [run for run in others if run.at > since]
    if sum(run.value for run in rest) > even * len(rest):
        return 1
    if looks_back and len(rest) < _LEAST_OTHERS:
        rest = [run for run in others if run.at > since - FRESH][-5 * _LEAST_OTHERS :]
    rest_bad = round(sum(run.value for run in rest))
    bad, total = round(sum(run.value for run in own)) + rest_bad, len(own) + len(rest)
    ways = sum(comb(bad, hits) * comb(total - bad, len(rest) - hits) for hits in range(rest_bad + 1))
    return ways / comb(total, len(rest))
