"""Checks that each way in gives a scenario's prompts a run each, with the figures that the model served."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from harness import Fleet

VIEWS = ("stream", "log", "otlp")
ROUTES = [*((view,) for view in VIEWS), ("stream", "log"), ("stream", "otlp"), ("log", "otlp"), VIEWS]
TOKENS = ("input_tokens", "cache_read_tokens", "output_tokens")


def check(runs, scenario, views):
    """`runs` are dicts. A view may leave a figure other than the tokens unknown, but all the views together may not."""
    wanted = [prompt.figures for prompt in scenario.prompts]
    if all(view in scenario.incomplete for view in views):
        assert len(runs) == len(wanted) or (views == ("otlp",) and not runs), views
        if "otlp" not in views[:1]:
            assert {run["stop_reason"] for run in runs} <= {"unknown", *(one["stop_reason"] for one in wanted)}, views
        return
    runs = sorted(runs, key=lambda run: run["input_tokens"] or 0)
    may_lack = set() if len(views) >= len(VIEWS) else set(wanted[0]) - set(TOKENS)
    wanted.sort(key=lambda figures: figures["input_tokens"])
    found = [
        {key: value if key in may_lack and run[key] in (None, "unknown") else run[key] for key, value in one.items()}
        for run, one in zip(runs, wanted, strict=False)
    ]
    assert (found, len(runs)) == (wanted, len(wanted)), f"{views}: {len(runs)} runs, {found}, not {wanted}"


def as_dicts(runs):
    return [{field: getattr(run, field) for field in run.__struct_fields__} for run in runs]


def check_files(folder, scenario):
    costs = set()
    for views in ROUTES:
        with closing(Fleet(now=datetime.now(UTC) + timedelta(days=1))) as fleet:
            report = fleet.load(*(file for view in views for file in sorted((folder / view).glob("*"))))
            assert (report.errors, report.skipped) == ([], []), views
            check(as_dicts(runs := fleet.runs()), scenario, views)
            # A run with no time is priced as of its file's.
            if set(views) - set(scenario.incomplete) and all(run.cost_usd and run.started_at for run in runs):
                costs.add(sum(run.cost_usd for run in runs))
    assert min(costs) == pytest.approx(max(costs))
