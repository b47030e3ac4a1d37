"""A framework's spans and a child's telemetry join the run, and the app's own telemetry is left as it was."""

import sys

from opentelemetry.sdk.resources import OTELResourceDetector

from fleetwatch_client import Fleet
from harness import ROOT
from workers import Front, finished, script

FRAMEWORK = """
from opentelemetry import trace
from pydantic_ai import Agent, InstrumentationSettings
from pydantic_ai.models.test import TestModel

def work(provider):
    Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
    helper = Agent(TestModel(), name="helper")
    helper.tool_plain(name="look")(lambda: "ok")
    with fleet.run(ticket="T-1"):
        print(sum(helper.run_sync(prompt).usage.output_tokens for prompt in ("first", "second")))
"""


def joined(done):
    assert done.returncode == 0, done.stderr
    figures = {"turns": 4, "tool_calls": 2, "output_tokens": int(done.stdout)}
    return {"ticket_id": "T-1", "stop_reason": "completed", **figures}


def backend_variables(backend):
    signals = {f"OTEL_EXPORTER_OTLP_{s}ENDPOINT": backend.url for s in ("", "LOGS_", "TRACES_")}
    secrets = {f"OTEL_EXPORTER_OTLP_{s}HEADERS": "x-api-key=secret" for s in ("", "LOGS_", "TRACES_")}
    limits = {"OTEL_ATTRIBUTE_COUNT_LIMIT": "1", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "3"}
    return {**signals, **secrets, **limits, "OTEL_SDK_DISABLED": "true", "OTEL_TRACES_SAMPLER": "always_off"}


def test_the_fleets_provider_ignores_the_apps_variables(server, front, agent):
    code = FRAMEWORK + "work(fleet.tracer_provider)\n"
    code += "assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)"
    with Front(server.url) as backend:
        done = finished(*script(agent, code), url=front.url, **backend_variables(backend))
    server.expect(agent, joined(done))
    assert backend.requests == []
    assert {request.headers["x-api-key"] for request in front.requests} == {None}


def test_spans_of_the_apps_own_provider_join_and_it_gains_no_processor(server, agent):
    code = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

own = TracerProvider()
own.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
own.add_span_processor = None
trace.set_tracer_provider(own)
with own.get_tracer("app").start_as_current_span("poll the queue") as outer:
    work(None)
    assert trace.get_current_span() is outer
"""
    done = finished(*script(agent, FRAMEWORK + code), url=server.url, OTEL_EXPORTER_OTLP_ENDPOINT=server.url)
    server.expect(agent, joined(done))


def test_a_childs_stock_sdk_joins_the_run_whatever_it_inherits(server, front, agent):
    with Front(server.url) as backend, Fleet(agent=agent, url=front.url, token="t0ken/+=").run(ticket="T-1") as run:
        code = "import os, subprocess, sys; from fleetwatch_client import Fleet\n"
        code += f"run = Fleet(token='t0ken/+=').run(run_id={run.id!r})\n"
        code += "subprocess.run([sys.executable, sys.argv[1]], env=os.environ | run.env(), check=True)"
        example = ROOT / "examples/plain_otlp_agent.py"
        done = finished(sys.executable, "-c", code, example, url=front.url, **backend_variables(backend))
    assert done.returncode == 0, done.stderr
    server.expect(agent, {"ticket_id": "T-1", "turns": 2, "tool_calls": 1})
    assert backend.requests == []
    assert {(r.headers["x-api-key"], r.headers["Authorization"]) for r in front.requests} == {(None, "Bearer t0ken/+=")}


def test_resource_attributes_are_encoded_and_merged(server, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.pod.name=a%20b, ticket.id=old,stray")
    run = Fleet(url=server.url).run(ticket="T 1", labels={"note": "a=b, 100% é"})
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", run.env()["OTEL_RESOURCE_ATTRIBUTES"])
    assert dict(OTELResourceDetector().detect().attributes) == {
        "k8s.pod.name": "a b",
        "fleetwatch.run.id": run.id,
        "ticket.id": "T 1",
        "fleetwatch.label.note": "a=b, 100% é",
    }


def test_spend_shows_before_its_parent_span_ends_however_long_the_conversation(server, agent):
    client = Fleet(agent=agent, url=server.url)
    tracer = client.tracer_provider.get_tracer("app")
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7}
    with client.run(), tracer.start_as_current_span("an unfinished step"):
        tracer.start_span("chat", attributes=chat | {f"message.{n}": "x " * 20_000 for n in range(200)}).end()
        server.expect(agent, {"stop_reason": "running", "turns": 1, "input_tokens": 7})


def test_a_loop_may_report_its_tools_while_spans_report_its_model_calls(server, agent):
    client = Fleet(agent=agent, url=server.url)
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 7}
    with client.run() as run:
        for status in ("ok", "denied"):
            client.tracer_provider.get_tracer("app").start_span("chat", attributes=chat).end()
            run.tool_call("Read", status=status)
    server.expect(agent, {"turns": 2, "input_tokens": 14, "tool_calls": 2, "denials": 1})
