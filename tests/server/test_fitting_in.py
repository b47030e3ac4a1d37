"""One real server, with what stands round it: Prometheus, a notebook, `sql`, a log collector."""

import json
import logging
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlsplit

import httpx
import polars as pl
import pytest

import fleetwatch
from fleetwatch.cli import app
from fleetwatch.frames import Which
from fleetwatch.model.filters import Filters
from fleetwatch.model.runs import STOP_REASONS, Run
from fleetwatch.server import logs
from harness import ROOT, SAMPLES, command, eventually, jsonl, missing, serving

FORGED = 'x\n{"level": "error"}\r\u2028\x1b[2J\x9b2026-01-01T00:00:00.000Z ERROR forged'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def server(folder):
    with serving("serve", cwd=folder) as server, httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        http.post("/api/v1/ingest", content=(SAMPLES / "records.jsonl").read_bytes()).raise_for_status()
        server.http = http
        yield server


def test_prometheus_scrapes_it(server, tmp_path):
    if not shutil.which("prometheus"):
        missing("prometheus")
    job = {"job_name": "fleetwatch", "static_configs": [{"targets": [urlsplit(server.url).netloc]}]}
    (tmp_path / "own.yml").write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}))
    server.http.get("/metrics").raise_for_status()
    flags = ["--config.file=own.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "log"
    with log.open("w") as out, subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=out) as prometheus:
        try:
            address = eventually(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))[1]

            def scraped():
                query = {"query": 'fleetwatch_runs{window="all"}'}
                reply = httpx.get(f"http://{address}/api/v1/query", params=query, timeout=60, trust_env=False)
                return reply.is_success and reply.json()["data"]["result"]

            found = {series["metric"]["stop_reason"]: int(series["value"][1]) for series in eventually(scraped, 60)}
        finally:
            prometheus.kill()
    [figures] = server.http.get("/api/v1/metrics").json()
    assert found == dict.fromkeys(STOP_REASONS, 0) | figures["stop_reasons"]


def test_frames_while_a_server_owns_the_database(server, folder):
    fleet = fleetwatch.connect(folder / "fleetwatch.duckdb")
    runs, none = fleet.runs(), fleetwatch.connect(url=server.url).runs(since=datetime(2999, 1, 1, tzinfo=UTC))
    assert runs["run_id"].to_list() == [run["run_id"] for run in server.http.get("/api/v1/runs").json()]
    assert (runs.columns, runs.schema["started_at"]) == (list(Run.__struct_fields__), pl.Datetime("us", "UTC"))
    assert (none.height, none.schema) == (0, runs.schema)
    by_agent = fleet.metrics("agent")
    assert by_agent["runs"].sum() == runs.height
    assert by_agent["cost_usd"].sum() == pytest.approx(runs["cost_usd"].sum())
    assert fleet.metrics("agent", agent="nobody").schema == by_agent.schema
    with pytest.raises(fleetwatch.Error, match="unknown filter `agnet`"):
        fleet.steps(agnet="coder")


def test_a_missing_database_is_not_an_empty_one(tmp_path):
    with pytest.raises(fleetwatch.Error, match="no database"):
        fleetwatch.connect(tmp_path / "mistyped.duckdb").runs()
    assert set(Which.__annotations__) == set(Filters.__struct_fields__)


def test_the_package_is_free_to_import():
    code = "import sys, fleetwatch; print([m for m in sys.modules if m.startswith(('fleetwatch.', 'polars'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_sql_prints_a_safe_table(server, folder):
    done = command("sql", "-- a note\nselect chr(27) || '[2J' as a, null as a, 0.1::double * 3 as b;", cwd=folder)
    assert done.stdout.split() == ["a", "a_1", "b", "\ufffd[2J", fleetwatch.display.UNKNOWN, "0.3"], done.stderr


def test_a_heavy_query_leaves_ingest_and_the_gate_working(server):
    heavy = {"query": "select sum(hash(range)) from range(1_000_000_000_000)", "timeout_s": 3}
    with ThreadPoolExecutor(1) as pool:
        query = pool.submit(server.http.post, "/api/v1/operations/sql", json=heavy)
        deploy = {"type": "deploy", "deploy": "v42", "at": "2026-12-01T00:00:00Z"}
        assert server.http.post("/api/v1/ingest", content=jsonl([deploy])).json()["events"] == 1
        assert server.http.get("/api/v1/gate").json()["open"]
        assert not query.done()
        assert "time limit" in query.result().json()["error"]


def test_the_log_is_json_after_its_first_line(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(b"this is not HTTP\r\n\r\n")
        connection.recv(1)
    eventually(lambda: "Invalid HTTP" in server.log.read_text())
    entries = [json.loads(line) for line in server.log.read_text().splitlines()[1:]]
    assert ("uvicorn.error", "warning") in {(entry["logger"], entry["level"]) for entry in entries}


def test_no_message_forges_a_line():
    failure = (ValueError, ValueError(FORGED), None)
    record = logging.LogRecord("fleetwatch", logging.WARNING, "", 0, "%s", (FORGED,), failure)
    [line] = logs.JsonLines().format(record).splitlines()
    assert line.isprintable()
    assert json.loads(line)["message"] == FORGED
    _, *rest = logs.Text().format(record).splitlines()
    assert rest
    assert all(line.startswith("    ") and line.isprintable() for line in rest)


def test_the_deploy_files_start_a_command_that_exists():
    docker = json.loads(re.search(r"(?m)^CMD (.*)", (ROOT / "Dockerfile").read_text())[1])
    unit = shlex.split(re.search(r"ExecStart=\S+ (.*)", (ROOT / "deploy/fleetwatch.service").read_text())[1])
    pod = re.search(r"args: \[(.*)\]", (ROOT / "deploy/kubernetes.yaml").read_text())[1].replace('"', "").split(", ")
    for arguments in (docker, unit, pod):
        assert app.parse_args(arguments, exit_on_error=False)[0].__name__ == "serve"


def test_the_image_is_built_from_all_that_the_wheel_holds():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    kept = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    assert {*wheel["packages"], *wheel["force-include"]} <= set(kept)
