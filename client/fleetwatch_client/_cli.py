"""`fleetwatch-client`. Each command imports what it needs, so that `gate` starts quickly."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from fleetwatch_client._gate import Answer, Gate
from fleetwatch_client._scope import Scope
from fleetwatch_client._server import Server, Unreachable

if TYPE_CHECKING:
    from fleetwatch_client._fleet import Fleet

PAUSED = 75


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        server = Server(args.url)
    except ValueError as error:
        parser.error(str(error))
    try:
        sys.exit(args.act(args, server))
    except (Unreachable, OSError) as error:
        sys.exit(f"fleetwatch-client: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _gate(args: argparse.Namespace, server: Server) -> int:
    answer = _ask(args, server, claim=args.ticket is not None)
    if args.json:
        print(json.dumps({"open": answer.open, "reasons": answer.reasons}))
    return 0 if answer.open else PAUSED


def _exec(args: argparse.Namespace, server: Server) -> int:
    if os.name != "posix":
        sys.exit("fleetwatch-client: exec needs Linux, macOS or another POSIX system")
    if not _ask(args, server, claim=True).open:
        return PAUSED
    from fleetwatch_client._exec import execute
    from fleetwatch_client._fleet import Fleet

    names = {key: getattr(args, key) for key in ("agent", "deploy", "tenant", "exit_wait_s")}
    fields = ("ticket", "run_id", "max_turns", "max_budget_usd", "max_tokens", "deadline_s", "scope")
    fleet = Fleet(url=server.url, labels=dict(args.label), **names)
    return execute(fleet.run(**{key: getattr(args, key) for key in fields}), args.command)


def _send(args: argparse.Namespace, server: Server) -> int:
    from fleetwatch_client._upload import upload

    report = upload(server, _scope(args), args.files)
    for error in report.get("errors", []):
        _say(f"{error['file']}{':' + str(error['line']) if error['line'] else ''}: {error['cause']}")
    for file in (skipped := report.get("skipped", [])):
        _say(f"{file}: in no format that fleetwatch reads")
    for file in report.get("unfinished", []):
        _say(f"{file}: its last record is unfinished")
    counts = ", ".join(f"{key}: {report[key]}" for key in ("files", "runs", "events", "rejected"))
    print(json.dumps(report) if args.json else counts)
    # A folder may hold other things too, but a file that was named was meant.
    return int(bool(report["rejected"] or not report["files"] or set(skipped) & {*args.files, "<stdin>"}))


def _outcome(args: argparse.Namespace, server: Server) -> int:
    fields = {key: getattr(args, key) for key in ("review_minutes", "run_id", "deploy", "at")}
    return _report(args, server, lambda fleet: fleet.outcome(args.ticket, args.status, url=args.change, **fields))


def _deploy(args: argparse.Namespace, server: Server) -> int:
    return _report(args, server, lambda fleet: fleet.deployed(args.deploy, note=args.note, at=args.at))


def _report(args: argparse.Namespace, server: Server, write: Callable[["Fleet"], None]) -> int:
    from fleetwatch_client import _process
    from fleetwatch_client._fleet import Fleet

    write(fleet := Fleet(url=server.url, agent=getattr(args, "agent", None), exit_wait_s=args.exit_wait_s))
    _process.at_exit()
    return int(fleet.dropped > 0)


def _scope(args: argparse.Namespace) -> Scope:
    return Scope(args.agent, args.deploy).narrowed(args.ticket, args.tenant, dict(args.label))


def _ask(args: argparse.Namespace, server: Server, *, claim: bool) -> Answer:
    answer = Gate(server, args.when_unreachable).decide(_scope(args), claim=claim)
    for reason in answer.reasons:
        _say(reason if answer.open else f"paused: {reason}")
    return answer


def _say(text: str) -> None:
    print("fleetwatch-client:", "".join(c if c.isprintable() else " " for c in text), file=sys.stderr)


def _name(written: str) -> str:
    if not written.strip():  # an unset shell variable
        raise argparse.ArgumentTypeError("it is empty: give it a value, or leave it out")
    return written.strip()


def _label(written: str) -> tuple[str, str]:
    key, _, value = written.partition("=")
    if not (key.strip() and value.strip()):
        raise argparse.ArgumentTypeError(f"a label is KEY=VALUE, not {written!r}")
    return key, value


def _amount(written: str) -> float:
    try:
        if 0 <= float(written) < float("inf"):
            return float(written)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, not {written!r}")


def _count(written: str) -> int:
    if not written.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {written!r}")
    return int(written)


def _time(written: str) -> datetime:
    try:
        time = datetime.fromisoformat(written)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected an ISO 8601 time, not {written!r}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fleetwatch-client", description="Ask fleetwatch's gate and report runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(act: Callable[[argparse.Namespace, Server], int], does: str) -> argparse.ArgumentParser:
        # No abbreviations: a script that used one would break when a flag is added.
        added = commands.add_parser(act.__name__.lstrip("_"), help=does, description=does, allow_abbrev=False)
        added.add_argument("--url", type=_name, help="the server; by default FLEETWATCH_URL")
        added.set_defaults(act=act)
        return added

    gate = command(_gate, "Exit with 0 if work may start, and 75 if not.")
    run = command(_exec, "Ask the gate, then run a command and report it as a run.")
    send = command(_send, "Upload traces or records.")
    outcome = command(_outcome, "Say what became of a ticket.")
    deploy = command(_deploy, "Say that a deploy went out.")

    for each in (gate, run, send):
        for flag in ("--agent", "--deploy", "--tenant"):
            each.add_argument(flag, type=_name)
        each.add_argument("--label", type=_label, action="append", default=[], metavar="KEY=VALUE")
        each.add_argument("--claim" if each is gate else "--ticket", dest="ticket", type=_name)
    for each in (gate, run):
        each.add_argument("--when-unreachable", choices=("open", "closed"), default="closed", help="by default closed")
    for each in (gate, send):
        each.add_argument("--json", action="store_true", help="print the answer as JSON")
    for each in (run, outcome, deploy):
        each.add_argument("--exit-wait-s", type=_amount, default=10, help="how long to keep trying to send; 10")
    for each in (run, outcome):
        each.add_argument("--run-id", type=_name)
    for each in (outcome, deploy):
        each.add_argument("--at", type=_time, help="an ISO 8601 time; by default now")

    for flag, kind in {"turns": _count, "tokens": _count, "budget-usd": _amount}.items():
        run.add_argument(f"--max-{flag}", type=kind, help="reported, not imposed")
    run.add_argument("--deadline-s", type=_amount, help="reported, not imposed")
    run.add_argument("--scope", type=_name, action="append", metavar="GLOB", help="what the run may change")
    run.add_argument("command", nargs="+", metavar="COMMAND", help="after --")
    send.add_argument("files", nargs="+", metavar="FILE", help="a file, a folder, or - for stdin")
    outcome.add_argument("ticket", type=_name)
    outcome.add_argument("status", choices=("shipped", "rejected", "reverted", "open"))
    outcome.add_argument("--change", type=_name, metavar="URL", help="the pull request that it speaks of")
    outcome.add_argument("--review-minutes", type=_amount)
    outcome.add_argument("--deploy", type=_name, help="speak only of this deploy's runs")
    deploy.add_argument("deploy", type=_name)
    deploy.add_argument("--agent", type=_name)
    deploy.add_argument("--note")
    return parser
