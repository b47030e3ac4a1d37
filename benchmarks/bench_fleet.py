"""Pages, commands and rules with a large simulated fleet stored, and with a tenth of it."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import large_fleet
from measuring import peak_memory, tree_cpu_s, until
from page_speed import data_times, paint_times
from rule_speed import rule_times
from scoreboard import Row, against, agree, growth
from servers import Fleetwatch, command, serving

RUNS, DEPLOYS, ROUNDS = 1_000_000, 1000, 3
PAGE_MS, PAINT_S, PAUSED = 300, 2, 75
COMMAND_GOALS_S = {"gate": 0.3, "status": 1}
RULE_GOALS_MS = {"The first pass, or `check` with no server": 0, "A later pass": 200}
RULE_GOALS_MS |= {"Back-test of the default rules": 10_000}
DEPLOY_PAGES = ("Fleet", "Deploys", "A comparison")


class Commands(NamedTuple):
    seconds: dict[tuple[str, str], float]
    server_mb: float


def stored(home: Path, runs: int, deploys: int = 10) -> str:
    home.mkdir()
    db = large_fleet.make(home / "fleetwatch.duckdb", runs, deploys=deploys)
    [metrics] = json.loads(command(home, "metrics", "--json").output)
    agree("fleetwatch", {"runs": metrics["runs"]}, {"runs": runs})
    return str(db)


def page_ms(db: str) -> dict[str, float]:
    """Without the baseline and the commands, which page_speed.py times too."""
    times = data_times(db, rounds=ROUNDS)
    return {name: 1000 * spent.wall_s for name, spent in times.items() if not name.startswith(("Baseline", "`", "/"))}


def _is_quiet(pid: int) -> bool:
    used = tree_cpu_s(pid)
    time.sleep(0.5)
    return tree_cpu_s(pid) - used < 0.1


def commands(home: Path) -> Commands:
    def each(how: str) -> dict[tuple[str, str], float]:
        return {
            (name, how): median(command(home, name, statuses=(0, PAUSED)).wall_s for _ in range(ROUNDS))
            for name in COMMAND_GOALS_S
        }

    seconds = each("no server")
    with serving(Fleetwatch(home)) as (_, pid, _), peak_memory(pid) as peak:
        with suppress(SystemExit):  # a server that never rests is timed as it is
            until(lambda: _is_quiet(pid), "the first pass of the rules", 30)
        return Commands(seconds | each("a server"), peak())


def fleet(folder: Path, scale: float) -> Iterator[Row]:
    runs = max(1000, round(RUNS * scale / 10))
    one, ten, work = stored(folder / "one", runs), stored(folder / "ten", 10 * runs), f"{10 * runs:,} runs"
    deployed, many = stored(folder / "deploys", runs, DEPLOYS), f"{DEPLOYS:,} deploys in {runs:,} runs"

    tenth = page_ms(one)
    for name, spent in page_ms(ten).items():
        yield growth(f"{work}, a page's data: {name}", "ms", tenth[name], spent, limit=PAGE_MS)
    pages = page_ms(deployed)
    for name in dict.fromkeys([*DEPLOY_PAGES, max(pages, key=pages.__getitem__)]):
        yield against(f"{many}, a page's data: {name}", "ms", pages[name], "10 deploys", tenth[name], limit=PAGE_MS)

    rules = rule_times(one), rule_times(ten)
    for name, goal in RULE_GOALS_MS.items():
        less, more = (1000 * each[name].wall_s for each in rules)
        yield growth(f"{work}, rules: {name}", "ms", less, more, limit=goal)

    small, large = commands(folder / "one"), commands(folder / "ten")
    for (name, how), spent in large.seconds.items():
        yield growth(f"{work}: `{name}` with {how}", "s", small.seconds[name, how], spent, limit=COMMAND_GOALS_S[name])
    yield growth(f"{work}: that server's peak memory", "MB", small.server_mb, large.server_mb)

    base = paint_times(one)
    for title, other, paints in (
        (work, "a tenth of it", paint_times(ten)),
        (many, "10 deploys", paint_times(deployed, DEPLOY_PAGES)),
    ):
        for index, (what, goal) in enumerate((("first paint", PAINT_S), ("whole page", 0))):
            spent, name = max((paint[index], name) for name, paint in paints.items())
            yield against(f"{title}, the slowest {what}: {name}", "s", spent, other, base[name][index], limit=goal)
