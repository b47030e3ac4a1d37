"""Runs fleetwatch and its peers on the same input, checks their totals, and prints the table of docs/benchmarks.md.

A missed goal, or a peer that cannot be installed or run, is a row of the table. The status is 1 where totals
disagree or fleetwatch fails. The peers are kept in $BENCH_PEERS, else in .peers.
"""

import argparse
import os
import platform
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import bench_fleet
import bench_otlp
import bench_shapes
import bench_transcripts
import real_text
from measuring import print_table
from peers import AGENTSVIEW, CCUSAGE, MLFLOW, PEERS, PHOENIX, install
from scoreboard import HEADER, Row
from servers import ROOT

Part = Callable[[Path, float], Iterator[Row]]
NEEDS = {"otlp": (PHOENIX, MLFLOW), "transcripts": (AGENTSVIEW, CCUSAGE), "real": (PHOENIX, MLFLOW, AGENTSVIEW)}


def parts(public: Path) -> dict[str, Part]:
    def real(folder: Path, scale: float) -> Iterator[Row]:
        if not (reels := real_text.read(public)):
            print(f"Real text is skipped: {public} has too little of it. Name a folder with --public.", file=sys.stderr)
            yield ["Real text", "", "", "", "", "skipped: no folder of real logs"]
            return
        yield from bench_otlp.real(folder, scale, reels)
        yield from bench_transcripts.real(folder, scale, reels)

    return {
        "otlp": bench_otlp.generated,
        "transcripts": bench_transcripts.generated,
        "real": real,
        "fleet": bench_fleet.fleet,
        "session": bench_shapes.session,
        "files": bench_shapes.files,
        "result": bench_shapes.result,
    }


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"
    return f"{cores}, {memory:.0f} GB, Linux, load {os.getloadavg()[0]:.1f} at the start"


def run(name: str, part: Part, scale: float, rows: list[Row]) -> bool:
    """Adds the part's rows, and says whether it ran to its end."""
    began, own, ended = time.perf_counter(), list[Row](), True
    with TemporaryDirectory(prefix="fleetwatch-bench-") as folder:
        try:
            own.extend(part(Path(folder), scale))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            own.append([name, "", "", "", "", f"**FAILED**: {str(error).partition(chr(10))[0]}"])
            ended = False
    print(f"\n{name}, in {time.perf_counter() - began:.0f} s\n")
    print_table(HEADER, own)
    sys.stdout.flush()
    rows += own
    return ended


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts(Path()))}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size; the goals are meant for 1")
    parser.add_argument("--public", type=Path, default=ROOT.parent / "shared/public", help="a folder of real logs")
    args = parser.parse_intermixed_args()
    known = parts(args.public)
    if unknown := [name for name in args.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(known)}")
    if not args.scale > 0:
        parser.error("--scale must be above 0")
    if sys.platform != "linux":
        parser.error("this needs Linux, since it reads the memory of process trees from /proc")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that servers are stopped, as on Ctrl-C
        signal.signal(number, signal.default_int_handler)

    chosen, where, rows = args.parts or list(known), machine(), list[Row]()
    peers = [peer for peer in PEERS if any(peer in NEEDS.get(name, ()) for name in chosen) and not install(peer)]
    failed = [name for name in chosen if not run(name, known[name], args.scale, rows)]
    if len(chosen) > 1:
        print("\nAll parts\n")
        print_table(HEADER, rows)
    versions = [f"fleetwatch {version('fleetwatch')}", f"DuckDB {version('duckdb')}"]
    versions += [f"Python {platform.python_version()}", *(f"{peer.name} {peer.version}" for peer in peers)]
    print(f"\n{', '.join(versions)}. {where}." + f" Sizes are scaled by {args.scale:g}." * (args.scale != 1))
    if failed:
        print(f"FAILED: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
