"""Stands in for Claude Code: replays the stream at $RECORDING as if it happened now, under new ids.

If telemetry is turned on, the log events recorded with it go where the environment says. It sends no spans.
"""

import hashlib
import json
import os
import re
import sys
import time
import urllib.request
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

TIME = r"\d{4}-\d\d-\d\dT[\d:.]+Z"
ID = r"\b(?:(msg_|req_|toolu_)\w{8,}|[0-9a-f]{8}(?=-[0-9a-f]{4}-))"
SALT = os.urandom(8)


def renewed(text, shift):
    def later(found):
        return (datetime.fromisoformat(found[0]) + shift).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def other(found):
        return (found[1] or "") + hashlib.sha256(SALT + found[0].encode()).hexdigest()[: 24 if found[1] else 8]

    return re.sub(ID, other, re.sub(TIME, later, text))


def pairs(variable):
    return dict(map(unquote, pair.split("=", 1)) for pair in os.environ[variable].split(",") if pair)


def export(file, shift):
    request, own = ExportLogsServiceRequest.FromString(file.read_bytes()), pairs("OTEL_RESOURCE_ATTRIBUTES")
    for resource in request.resource_logs:
        records = [record for scope in resource.scope_logs for record in scope.log_records]
        for record in records:
            record.time_unix_nano += round(shift.total_seconds() * 1e9)
            record.observed_time_unix_nano = record.time_unix_nano
            record.trace_id = record.span_id = b""
        for attributes in (resource.resource.attributes, *(record.attributes for record in records)):
            for attribute in list(attributes):
                if attribute.key in own or attribute.key.startswith(("fleetwatch.", "ticket.")):
                    attributes.remove(attribute)
                elif attribute.value.string_value:
                    attribute.value.string_value = renewed(attribute.value.string_value, shift)
            for key, value in own.items():
                attributes.add(key=key).value.string_value = value
    headers = {"Content-Type": "application/x-protobuf", **pairs("OTEL_EXPORTER_OTLP_LOGS_HEADERS")}
    url = os.environ["OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"]
    urllib.request.urlopen(urllib.request.Request(url, request.SerializeToString(), headers), timeout=60).close()


def await_the_prompt():
    for message in map(json.loads, sys.stdin):
        if message["type"] == "user":
            return
        response = {"subtype": "success", "request_id": message["request_id"], "response": {}}
        print(json.dumps({"type": "control_response", "response": response}), flush=True)


def main():
    if sys.argv[1:] == ["-v"]:
        return print("2.1.358 (Claude Code)")
    if "--input-format" in sys.argv:
        await_the_prompt()
    recording = Path(os.environ["RECORDING"])
    lines = recording.read_text().splitlines()
    times = [min(map(datetime.fromisoformat, re.findall(TIME, line)), default=None) for line in lines]
    shift = timedelta(seconds=time.time() + 0.3 - min(filter(None, times)).timestamp())
    for line, at in zip(lines, times, strict=True):
        if at:
            time.sleep(max(0, (at + shift).timestamp() - time.time()))
        print(renewed(line, shift), flush=True)
    if os.environ.get("CLAUDE_CODE_ENABLE_TELEMETRY") == "1" and os.environ["OTEL_LOGS_EXPORTER"] == "otlp":
        for file in sorted(recording.parent.glob("otlp/logs-*.pb")):
            export(file, shift)
    return int(json.loads(lines[-1]).get("is_error", False))


if __name__ == "__main__":
    sys.exit(main())
