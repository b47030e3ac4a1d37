"""How a block or a command ended, as the `harness_exit` and `stop_detail` of its run."""

import signal
import sys
from typing import Literal, NamedTuple

from fleetwatch_client._warnings import described

_STOP_SIGNALS = (1, 2, 15)  # SIGHUP, SIGINT, SIGTERM


class Ending(NamedTuple):
    exit: Literal["completed", "error", "interrupted"]
    detail: str | None = None


def of_status(status: int) -> Ending:
    """A negative status is the signal that killed the process, and a shell gives that as 128 more."""
    if status == 0:
        return Ending("completed")
    asked_to = -status in _STOP_SIGNALS or status - 128 in _STOP_SIGNALS
    names = {-number: f"killed by {number.name}" for number in signal.Signals}
    return Ending("interrupted" if asked_to else "error", names.get(status, f"exit status {status}"))


def of_exception(error: BaseException | None) -> Ending:
    if error is None:
        return Ending("completed")
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return of_status(error.code or 0)
    if isinstance(error, BaseExceptionGroup):  # a task group's own message says nothing
        endings = [of_exception(inner) for inner in error.exceptions]
        return next((ending for ending in endings if ending.exit == "error"), endings[0])
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
    interrupted = isinstance(error, (KeyboardInterrupt, GeneratorExit, cancelled))
    return Ending("interrupted" if interrupted else "error", described(error))
