"""The `fleetwatch` command. Each subcommand parses, calls an operation and prints."""

import atexit
import gc
import io
import os
import sys

from fleetwatch import display
from fleetwatch.model.errors import Failure, UsageError

# Imports make many objects and little garbage. At Python's own threshold, collecting takes a fifth of a start.
_OBJECTS_A_COLLECTION = 100_000


def _require_text(arguments: list[str]) -> None:
    """Python passes on bytes that it cannot decode, which only a file's name may hold."""
    for argument in arguments:
        if any("\udc80" <= char <= "\udcff" for char in argument) and not os.path.exists(argument):
            raise UsageError(f"the argument {argument!a} is not UTF-8 text")


def _run(arguments: list[str]) -> int | None:
    if arguments[:1] == ["gate"]:
        from fleetwatch.cli.asking import plain_gate

        if ask := plain_gate(arguments[1:]):
            return ask()
    from cyclopts import CycloptsError

    from fleetwatch.cli.commands import app

    try:
        status: int | None = app(arguments, exit_on_error=False, result_action="return_value")
    except CycloptsError:
        return UsageError.exit_status
    return status


def main() -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)  # or the last collections walk every module
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show every character
    try:
        _require_text(sys.argv[1:])
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except Failure as failure:
        print(f"fleetwatch: {display.printable(str(failure))}", file=sys.stderr)
        status = failure.exit_status
    except RuntimeError as error:
        if "Query interrupted" not in str(error):  # what DuckDB 2.0 makes of Ctrl-C
            raise
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        status = 141
    sys.exit(status or 0)
