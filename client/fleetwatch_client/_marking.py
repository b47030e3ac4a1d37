"""Marks a run's child processes, so that a fleetwatch on this machine knows them even with their environment cleared.

The mark is Linux's hard limit on file locks, which the kernel has not enforced since 2.4.25. Every descendant inherits
it, and can only lower it. The server's `operations/wrapped_runs.py` reads it.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_RLIMIT_LOCKS = 10  # Python's `resource` has no name for it
_WITH_A_TOKEN, _WITH_NONE = 0, 1  # the server takes telemetry with no token only from a run that was given none

if sys.platform == "linux":
    import resource


def mark(environment: Mapping[str, str], pid: int = 0) -> None:
    """Marks the process that has this environment. By default it is the caller, as between fork and exec."""
    if sys.platform == "linux":
        limit = _WITH_A_TOKEN if environment.get("OTEL_EXPORTER_OTLP_HEADERS") else _WITH_NONE
        with suppress(OSError):  # it has ended, is marked already, or runs as another user
            resource.prlimit(pid, _RLIMIT_LOCKS, (limit, limit))


@functools.cache
def mark_children() -> None:
    """From now on, `subprocess` and `asyncio` mark each child that they start with a run's environment.

    The harness starts those itself, and often through an SDK, so there is no other place to do it. It is done just
    after the start, since a `preexec_fn` can deadlock a program that has threads of its own.
    """
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_mark(self: "subprocess.Popen[Any]", *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        environment = os.environ if kwargs.get("env") is None else kwargs["env"]
        with suppress(TypeError):  # os.environb takes only bytes
            if environment.get("FLEETWATCH_RUN_ID"):
                mark(environment, self.pid)

    if sys.platform == "linux" and isinstance(subprocess.Popen, type):  # a test may have put a mock in its place
        subprocess.Popen.__init__ = start_and_mark  # type: ignore[method-assign]
