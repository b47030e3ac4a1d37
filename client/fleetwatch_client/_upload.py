"""Uploads files for the server to read."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from fleetwatch_client._scope import Scope
from fleetwatch_client._server import Server, Unreachable

_TIMEOUT_S = 900  # the answer comes when the runs can be queried


def upload(server: Server, scope: Scope, paths: list[str]) -> dict[str, Any]:
    """The server's report. A tar archive keeps the names and times, which some formats need."""
    query = [*scope.names.items(), *(("label", f"{key}={value}") for key, value in scope.labels)]
    if scope.ticket:
        query.append(("ticket", scope.ticket))
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path in _files(paths):
                if path == "-":
                    _add(tar, "<stdin>", sys.stdin.buffer)
                else:
                    with open(path, "rb") as file:
                        _add(tar, path, file)
        archive.seek(0)
        body = iter(partial(archive.read, 2**20), b"")
        reply = server.request(
            "/api/v1/ingest", query=query, body=body, media_type="application/x-tar", timeout=_TIMEOUT_S
        )
    if reply.status != 200:
        raise Unreachable(f"the server answered {reply.problem}")
    try:
        report = json.loads(reply.body)
    except ValueError:
        report = None
    if not (isinstance(report, dict) and {"files", "runs", "events", "rejected"} <= report.keys()):
        raise Unreachable("what answered is not fleetwatch")
    return report


def _files(paths: list[str]) -> Iterator[str]:
    for path in paths:
        if path != "-" and os.path.isdir(path):
            yield from (str(found) for found in sorted(Path(path).rglob("*")) if found.is_file())
        else:
            yield path


def _add(tar: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    # A header needs the size first, and a pipe or a growing log has none.
    with tempfile.SpooledTemporaryFile(2**22) as copy:
        shutil.copyfileobj(file, copy)
        member = tarfile.TarInfo(name)
        member.size, member.mtime = copy.tell(), os.fstat(file.fileno()).st_mtime
        copy.seek(0)
        tar.addfile(member, copy)
