"""Runs a command and reads what it cost from the kernel."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

FLEETWATCH = (sys.executable, "-m", "fleetwatch")


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: str


def measure(*argv: str | Path) -> Cost:
    began = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, argv))} ended with status {process.returncode}")
    peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(time.perf_counter() - began, used.ru_utime + used.ru_stime, peak, output)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
