"""Time and peak memory of `fleetwatch ingest` on simulated files, at one and ten times a size.

The baseline decodes every line with msgspec and keeps nothing. Totals are checked against the generator's.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import FLEETWATCH, measure, print_table

BASELINE = """
import msgspec, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    for line in file.open("rb"):
        msgspec.json.decode(line)
"""
Totals = dict[str, int]


def transcripts(folder: Path, megabytes: int) -> Totals:
    generator = Path(__file__).with_name("make_transcripts.py")
    made = json.loads(measure(sys.executable, generator, folder, "--megabytes", str(megabytes)).output)
    return {"runs": made["prompts"], "turns": made["model_calls"], "output_tokens": made["output_tokens"]}


def one_transcript_file(folder: Path, megabytes: int) -> Totals:
    totals = transcripts(folder, megabytes)
    with (folder / "all.jsonl").open("wb") as whole:
        for file in sorted((folder / "projects").rglob("*.jsonl")):
            whole.write(file.read_bytes())
    shutil.rmtree(folder / "projects")
    return totals


def one_records_file(folder: Path, megabytes: int) -> Totals:
    rng, totals = random.Random(1), {"runs": 0, "turns": 0, "output_tokens": 0}
    with (folder / "records.jsonl").open("w") as file:
        while file.tell() < megabytes * 1e5:  # records are dense, so a tenth of the bytes is more work
            run = f"r{totals['runs']}"
            at = f"2026-11-{rng.randint(1, 30):02}T{rng.randrange(24):02}:00"
            head = {"run_id": run, "ticket_id": f"T-{run}", "started_at": f"{at}:00Z", "stop_reason": "completed"}
            print(json.dumps(head), file=file)
            totals["runs"] += 1
            for turn in range(rng.randint(1, 20)):
                output = rng.randrange(900)
                call = {"type": "model_call", "run_id": run, "id": f"m{turn}", "at": f"{at}:{turn:02}Z"}
                usage = {"model": "claude-sonnet-4-5", "input_tokens": 9, "output_tokens": output}
                print(json.dumps(call | usage), file=file)
                totals["turns"] += 1
                totals["output_tokens"] += output
    return totals


def row(make: Callable[[Path, int], Totals], megabytes: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "logs")).mkdir()
        db = Path(scratch, "fleet.duckdb")
        truth = make(folder, megabytes)
        size = sum(file.stat().st_size for file in folder.rglob("*.jsonl")) / 1e6
        floor = measure(sys.executable, "-c", BASELINE, folder)
        ours = measure(*FLEETWATCH, "ingest", folder, "--db", db, "--json")
        runs = json.loads(measure(*FLEETWATCH, "runs", "--db", db, "--json").output)
        found = {key: len(runs) if key == "runs" else sum(run[key] for run in runs) for key in truth}
        if found != truth:
            raise SystemExit(f"{make.__name__}: loaded {found}, but the files hold {truth}")
        return [
            f"{make.__name__.replace('_', ' ')}, {size:.0f} MB",
            f"{json.loads(ours.output)['events']:,}",
            f"{ours.wall_s:.1f} s",
            f"{ours.peak_mb:.0f} MB",
            f"{db.stat().st_size / 1e6:.0f} MB",
            f"{floor.wall_s:.1f} s",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60, help="the smaller size")
    smaller = parser.parse_args().megabytes
    rows = [row(make, smaller * times) for make in (one_transcript_file, one_records_file) for times in (1, 10)]
    print_table(["Input", "Events", "Time", "Peak memory", "Database", "Baseline"], rows)


if __name__ == "__main__":
    main()
