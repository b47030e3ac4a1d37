"""Sends the records of `fleetwatch demo`'s simulated workers, one a line on stdin, to the server named in argv.

It is a process of its own because the product and the client never import each other.
"""

import os
import sys

from fleetwatch_client import Fleet

fleet = Fleet(url=sys.argv[1], token=os.environ.get("FLEETWATCH_INGEST_TOKEN", ""), state_dir="off")
for line in sys.stdin.buffer:
    fleet.record(line)
os._exit(0)  # the pipe closes when the demo ends, however it ends, and then there is no server to flush to
