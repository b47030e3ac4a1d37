"""A Pydantic AI agent that reports over plain OTLP, with no fleetwatch code. Its model is simulated.

pip install pydantic-ai-slim opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
OTEL_RESOURCE_ATTRIBUTES=fleetwatch.deploy=v42,ticket.id=T-7 python examples/plain_otlp_agent.py
"""

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

provider = TracerProvider()  # it flushes when the process exits
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
Agent.instrument_all()

agent = Agent(TestModel(), name="triager")


@agent.tool_plain
def read_report(number: int) -> str:
    return f"Report {number}: the date test fails on the last day of a month."


print(agent.run_sync("Which test fails, and when?").output)
