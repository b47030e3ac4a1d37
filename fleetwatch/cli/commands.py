"""The table of commands. A command's module is imported only when it is run or described."""

from typing import NamedTuple

from cyclopts import App, Group, Parameter

import fleetwatch.cli.options  # noqa: F401  (it tells cyclopts of the shared flags)


class Command(NamedTuple):
    function: str  # module:name, in this package
    examples: tuple[str, ...]  # the arguments after the command's name


def _at(function: str, *examples: str) -> Command:
    return Command(function, examples)


GROUPS = {
    "Get started": {
        "demo": _at("serving:demo", "", "--port 0 --seed 2"),
        "init": _at("loading:init", ""),
        "serve": _at("serving:serve", "", "--watch logs/ --agent coder"),
        "ingest": _at("loading:ingest", "logs/ --agent coder --deploy v42", r"logs/ --ticket-pattern 'PROJ-\d+'"),
        "outcomes": _at("outcomes:outcomes", "--git .", "--github acme/shop", "jira.csv --status Done=shipped"),
    },
    "On call: is it healthy, and should it stop?": {
        "status": _at("reading:status", "", "--agent coder --since 24h"),
        "explain": _at("reading:explain", "turn-limit-share"),
        "running": _at("failures:running", "--order silence --limit 10"),
        "gate": _at("asking:gate", "--agent coder", "--agent coder --claim PROJ-7"),
        "pause": _at("gating:pause", "--agent coder --reason 'v42 loops'"),
        "resume": _at("gating:resume", "--agent coder --reason 'rolled back' --probe"),
        "alerts": _at("alerting:alerts", "--firing"),
        "snooze": _at("alerting:snooze", "denial-rate --for 2h --reason 'new sandbox'", "denial-rate --end"),
        "rules": _at("alerting:rules", ""),
        "check": _at("alerting:check", "", "--at 2h"),
    },
    "Postmortem: what happened, and why?": {
        "runs": _at("reading:runs", "--since 24h --stop-reason max_turns", "--order dearest --limit 10"),
        "show": _at("showing:show", "PROJ-7", "acme/shop#7 --full"),
        "failures": _at("failures:failures", "--since 7d"),
        "review": _at("failures:review", "", "run-7 --mark fine --note 'a flaky test'"),
        "requeue": _at("failures:requeue", "--deploy v42 --csv"),
        "report": _at("reporting:report", "PROJ-7", "--since 24h", "--month 2026-11"),
        "audit": _at("gating:audit", "--since 7d"),
        "export": _at("exporting:export", "PROJ-7 --out case.jsonl"),
        "sql": _at("querying:sql", "'select agent, sum(cost_usd) from runs group by 1'"),
    },
    "Planning: what does it cost, and what should change?": {
        "metrics": _at("reading:metrics", "--by deploy,agent --since 7d"),
        "tickets": _at("reading:tickets", "--since 30d --csv"),
        "costs": _at("costs:costs", "", "--before v41 --after v42"),
        "compare": _at("comparing:compare", "v41 v42 --agent coder"),
        "caps": _at("capping:caps", "--agent coder --margin 0.5"),
        "agents": _at("capping:agents", "--by-tenant"),
        "backtest": _at("alerting:backtest", "--since 30d"),
    },
    "Operating fleetwatch": {
        "doctor": _at("doctor:doctor", ""),
        "test-page": _at("notifying:page", "oncall --resolve"),
        "token": _at("tokens:token", "create workers --role ingest", "list"),
        "backup": _at("recovering:backup", "monday.duckdb"),
        "restore": _at("recovering:restore", "monday.duckdb"),
        "rebuild": _at("loading:rebuild", ""),
        "expire": _at("erasing:expire", "--dry-run"),
        "erase": _at("erasing:erase", "--ticket PROJ-7 --dry-run"),
    },
}


def _version() -> str:
    from importlib.metadata import version

    return version("fleetwatch")


def _app() -> App:
    app = App(
        name="fleetwatch",
        help="The circuit breaker and flight recorder for fleets of agents.",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False, json_list=False, json_dict=False),
    )
    for title, commands in GROUPS.items():
        group = Group.create_ordered(title)
        for place, (name, command) in enumerate(commands.items()):
            app.command(f"fleetwatch.cli.{command.function}", name=name, group=group, sort_key=place)
    return app


app = _app()
