"""The manual names all that the product has, and its examples are accepted."""

import re
import shlex

import pytest

from fleetwatch.cli.commands import app, flags_of
from fleetwatch.config import AgentLimits, Price, Rule, Settings
from fleetwatch.metrics import METRICS
from fleetwatch.metrics.selection import COLUMNS
from fleetwatch.model.runs import STOP_REASONS
from fleetwatch.operations.service import checked_settings
from fleetwatch.server import api, otlp_http, prometheus
from harness import ROOT

PAGES = {
    name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("commands", "metrics", "settings", "gate", "http")
}


def section(page, title):
    return PAGES[page].split(f"\n## {title}\n")[1].split("\n## ")[0]


def listed(text):
    """What stands in backquotes in the first column of a table."""
    return [name for cell in re.findall(r"(?m)^\| (.*?) \|", text) for name in re.findall(r"`(.*?)`", cell)]


def examples(language):
    return [block for page in PAGES.values() for block in re.findall(rf"(?s)```{language}\n(.*?)```", page)]


def test_commands_and_their_flags():
    table, rest = PAGES["commands"].split("\n## ", 1)
    rows = {row.split()[0]: row for row in listed(table)}
    assert set(rows) == {name for name in app if not name.startswith("-")}
    for name, row in rows.items():
        assert set(flags_of(name)) <= set(re.findall(r"--[a-z-]+", row + rest)), name


def test_keys_to_group_by():
    assert {key.removesuffix("_id") for key in COLUMNS} <= set(re.findall(r"`(\w+)`", section("commands", "Filters")))


def test_the_table_of_metrics_is_the_declared_one():
    rows = [f"| `{metric.key}` | {metric.unit} | {metric.meaning} |" for metric in METRICS.values()]
    assert re.findall(r"(?m)^\| `.*", section("metrics", "Reference")) == rows, "\n".join(["It should be:", *rows])


def test_stop_reasons():
    assert listed(section("metrics", "Stop reasons")) == list(STOP_REASONS)


@pytest.mark.parametrize(
    ("title", "kind"), [("Top level", Settings), ("Limits", AgentLimits), ("Prices", Price), ("Rules", Rule)]
)
def test_settings(title, kind):
    assert set(listed(section("settings", title))) == set(kind.__struct_fields__)


def test_routes():
    routes = [route for route in api.routes(lambda: None) if "DELETE" not in route.methods]  # those only say 404
    routes += otlp_http.routes(lambda: None) + prometheus.routes(lambda: None)
    served = {f"{method} {route.path}" for route in routes for method in route.methods - {"HEAD"}}
    assert set(listed(PAGES["http"])) == served


def test_example_settings_load(tmp_path):
    assert examples("toml")
    for block in examples("toml"):
        (tmp_path / "example.toml").write_text(block)
        assert checked_settings(tmp_path / "example.toml").rules


def test_example_commands_parse():
    lines = re.findall(r"fleetwatch ([^;\n]+)", "".join(examples("sh")))
    assert lines
    for line in lines:
        app.parse_args(shlex.split(line, comments=True), exit_on_error=False)


def test_links_lead_somewhere():
    links = re.findall(
        r"\]\((\w+\.md)(?:#([\w-]+))?\)", "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    )
    assert links
    for file, anchor in links:
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / "docs" / file).read_text())
        assert not anchor or anchor in [
            re.sub(r"[`,]", "", heading.lower()).replace(" ", "-") for heading in headings
        ], (file, anchor)
