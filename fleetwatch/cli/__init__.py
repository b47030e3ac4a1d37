"""The `fleetwatch` command. Each subcommand parses, calls an operation and prints."""

import io
import os
import sys

from cyclopts import CycloptsError

from fleetwatch import display
from fleetwatch.cli import (  # noqa: F401  (each adds its commands)
    alerting,
    capping,
    comparing,
    costs,
    doctor,
    erasing,
    exporting,
    failures,
    gating,
    loading,
    notifying,
    outcomes,
    querying,
    reading,
    recovering,
    reporting,
    serving,
    showing,
    tokens,
)
from fleetwatch.cli.options import app
from fleetwatch.model.errors import Failure, UsageError


def _require_text(arguments: list[str]) -> None:
    """Python passes on bytes that it cannot decode, which only a file's name may hold."""
    for argument in arguments:
        if any("\udc80" <= char <= "\udcff" for char in argument) and not os.path.exists(argument):
            raise UsageError(f"the argument {argument!a} is not UTF-8 text")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal can show every character
    try:
        _require_text(sys.argv[1:])
        status = app(sys.argv[1:], exit_on_error=False, result_action="return_value")
        sys.stdout.flush()
    except CycloptsError:
        status = UsageError.exit_status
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
