"""Whose name each change carries, through a server and with none."""

import getpass
import json
import os
import pwd
from contextlib import nullcontext

import pytest

from fleetwatch.cli import run
from harness import jsonl, serving

KEY = "sk-ant-api03-" + "a1B2" * 20


@pytest.mark.parametrize("served", [True, False])
def test_every_change_names_the_credential_and_masks_the_claimed_name(tmp_path, monkeypatch, capfd, served):
    def fw(line):
        status, said = run(line.split()), capfd.readouterr()
        assert status == 0, said.err
        return said.out

    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FLEETWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(getpass, "getuser", lambda: f"alice {KEY}")  # anyone can set USER
    (tmp_path / "runs.jsonl").write_bytes(jsonl([{"run_id": "r", "ticket_id": "T"}]))
    with serving("serve", cwd=tmp_path) if served else nullcontext():
        fw("ingest runs.jsonl")
        names = [json.loads(fw("review r --mark fine --json"))["remarks"][0]["by"]]
        names.append(json.loads(fw("token create ci --role viewer --json"))["created_by"])
        for line in ("pause", "resume --probe", "resume", "snooze error-rate --for 1h"):
            fw(f"{line} --reason why")
        fw("token revoke ci")
        fw("erase --ticket T --yes")
        entries = json.loads(fw("audit --json"))
    actions = {"token_created", "pause", "probe", "resume", "snooze", "token_revoked", "erase"}
    assert {entry["action"] for entry in entries} == actions
    credential = "token local" if served else f"local user {pwd.getpwuid(os.getuid()).pw_name}"
    assert {*names, *(entry["by"] for entry in entries)} == {f"{credential}, for alice [masked] (unverified)"}
