"""Runs a command as a run, and is otherwise as if it were not there."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

from fleetwatch_client import _marking, _process
from fleetwatch_client._output import Output
from fleetwatch_client._run import Run

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)
_WITHOUT_A_CORE = {*_FORWARDED, signal.SIGKILL, signal.SIGPIPE, signal.SIGALRM} - {signal.SIGQUIT}
_TICK_S = 0.1
# A daemon that the command leaves behind holds the pipe open, and must not hold the run open too.
_AFTER_EXIT_S = 1
_READS_TO_EMPTY_A_PIPE = 16


def execute(run: Run, command: list[str]) -> int:
    """The command's exit status. If a signal killed it, this process dies of the same, as a shell expects."""
    try:
        with run:
            raise SystemExit(status := _Child(run).wait_for(command))
    except SystemExit:
        pass
    except OSError as error:
        print(f"fleetwatch-client: {command[0]}: {error.strerror}", file=sys.stderr)
        status = 127 if isinstance(error, FileNotFoundError) else 126
    _process.at_exit()
    if -status in _WITHOUT_A_CORE:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status


class _Child:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._aborted = False

    def wait_for(self, command: list[str]) -> int:
        before = {number: signal.getsignal(number) for number in _FORWARDED}
        for number, handler in before.items():
            if handler != signal.SIG_IGN:  # under `nohup`, the command inherits that
                signal.signal(number, self._forward)
        try:
            environment = os.environ | self._run.env()
            process = subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                env=environment,
                close_fds=False,
                preexec_fn=lambda: _marking.mark(environment),
            )
            self._process = process
            for early in self._early:
                process.send_signal(early)
            assert process.stdout
            with process.stdout:
                self._relay(process, process.stdout.fileno(), Output(self._run, command))
            while process.poll() is None:
                self._heed_abort(process)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_TICK_S)
            return process.returncode
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _forward(self, number: int, frame: object) -> None:
        if self._process is None:
            self._early.append(number)
        elif not (number in (signal.SIGINT, signal.SIGQUIT) and _in_the_foreground()):
            self._process.send_signal(number)
        if number in _STOPPING:
            self._run._interrupt(signal.Signals(number).name)

    def _heed_abort(self, process: subprocess.Popen[bytes]) -> None:
        if not self._aborted and process.poll() is None and self._run.should_stop:
            self._aborted = True
            process.terminate()
            cause = self._run._abort.cause or ""
            self._run._interrupt(cause)
            print(f"fleetwatch-client: {cause}", file=sys.stderr)

    def _relay(self, process: subprocess.Popen[bytes], pipe: int, output: Output) -> None:
        give_up, late_reads = float("inf"), 0
        while True:
            self._heed_abort(process)
            if process.poll() is not None:
                give_up = min(give_up, time.monotonic() + _AFTER_EXIT_S)
            ready, _, _ = select.select([pipe], [], [], _TICK_S)
            if time.monotonic() > give_up:
                late_reads += 1
                if not ready or late_reads > _READS_TO_EMPTY_A_PIPE:
                    break
            if ready:
                if not (chunk := os.read(pipe, 2**16)):
                    break
                delivered = _write(chunk)
                output.feed(chunk)
                if not delivered:  # closing the pipe passes that on
                    break
        output.close()


def _write(chunk: bytes) -> bool:
    while chunk:
        try:
            chunk = chunk[os.write(1, chunk) :]
        except BlockingIOError:  # Node makes a terminal or pipe that it shares with us non-blocking
            select.select([], [1], [])
        except OSError as error:
            if not isinstance(error, BrokenPipeError):
                print(f"fleetwatch-client: cannot write the output: {error.strerror}", file=sys.stderr)
            return False
    return True


def _in_the_foreground() -> bool:
    """Then the terminal has sent Ctrl-C to the command too, and a second one often means "quit without saving"."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
