import json
import os
from typing import NamedTuple

import pytest

from fleetwatch.cli import run


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def fw(tmp_path, monkeypatch, capfd):
    """Runs the command in an empty folder, in this process."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FLEETWATCH_")]:
        monkeypatch.delenv(name)

    def fw(*args):
        return Done(run([*map(str, args)]), *capfd.readouterr())

    return fw


@pytest.fixture
def load(fw, tmp_path):
    def load(*records):
        (tmp_path / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        assert fw("ingest", "records.jsonl").status == 0

    return load
