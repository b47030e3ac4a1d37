"""The real Claude Code, Codex and Gemini CLI against a scripted model. Only `make test-agents` runs these."""

import time

import pytest

from agents import routes
from agents.recording import copy_logs, record, replies_of, run_prompts
from agents.scenarios import SCENARIOS
from agents.scripted_model import ScriptedModel
from harness import serving
from workers import CLIENT, Api, Front, finished

pytestmark = pytest.mark.parametrize("name", SCENARIOS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving("serve", cwd=tmp_path_factory.mktemp("server")) as process:
        yield Api(process.url)


def test_its_output_its_logs_and_its_telemetry(name, tmp_path):
    record(SCENARIOS[name], tmp_path)
    routes.check_files(tmp_path, SCENARIOS[name])


@pytest.mark.parametrize("how", ["claimed", "unclaimed", "no telemetry"])
def test_through_exec(name, how, server, tmp_path):
    scenario, agent = SCENARIOS[name], f"{name}-{how}".replace(" ", "-")

    def refuse_claims(request):
        return (503, b"") if how == "unclaimed" and "/gate" in request.path else None

    with ScriptedModel(replies_of(scenario)) as model, Front(server.url, with_tokens=True) as front:
        front.meddle = refuse_claims
        program = scenario.program(
            tmp_path, model.url, None if how == "no telemetry" else server.url, scenario.settings
        )

        def wrapper(number):
            names = ("--agent", agent, "--ticket", f"{agent}-{number}")
            return CLIENT, "exec", *names, "--when-unreachable", "open", "--"

        printed = [done.stdout for done in run_prompts(scenario, program, wrapper, FLEETWATCH_URL=front.url)]
    views = ("exec",) if how == "no telemetry" else ("exec", "otlp")
    runs = settled(server, scenario, agent, views)
    assert {run["claim_id"] is None for run in runs} == {how == "unclaimed"}

    copy_logs(program, tmp_path / "files")
    for number, text in enumerate(printed):
        (tmp_path / "files" / f"printed-{number}.json").write_text(text)
    before = len(server.get("runs"))
    assert finished(CLIENT, "send", tmp_path / "files", url=server.url).returncode == 0
    settled(server, scenario, agent, (*views, "stream", "log"))
    assert len(server.get("runs")) == before


def settled(server, scenario, agent, views):
    deadline = time.monotonic() + 15
    while True:
        try:
            routes.check(runs := server.get("runs", agent=agent), scenario, views)
            return runs
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
