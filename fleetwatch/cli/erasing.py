"""`expire` and `erase`: the commands that destroy data."""

import sys
from typing import Annotated

from cyclopts import Parameter

from fleetwatch import display
from fleetwatch.cli.options import HERE, Json, Where
from fleetwatch.cli.output import paragraph, print_json, say
from fleetwatch.cli.person import confirm, user_name
from fleetwatch.display import counted
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import erasing, retaining
from fleetwatch.store.erasure import Kind

_GO_ON = "This cannot be undone. Go on?"
Yes = Annotated[bool, Parameter(help="Do not ask first.")]
DryRun = Annotated[bool, Parameter(help="Say what would go, and change nothing.")]


def _must_ask(command: str, yes: bool, dry_run: bool) -> bool:
    if not (yes or dry_run or (sys.stdin and sys.stdin.isatty())):
        raise UsageError(f"`{command}` destroys data, and there is no terminal to ask on: give --yes, or --dry-run")
    return not (yes or dry_run)


def expire(*, dry_run: DryRun = False, yes: Yes = False, json: Json = False, where: Where = HERE) -> None:
    """Apply the settings' retention now, as a server does by itself."""
    if _must_ask("expire", yes, dry_run):
        confirm(_expired(where.call(retaining.expire, retaining.ExpireRequest(dry_run=True))), _GO_ON)
    done = where.call(retaining.expire, retaining.ExpireRequest(dry_run))
    if json:
        print_json(done)
    else:
        say(_expired(done))


def _expired(done: retaining.Expired) -> str:
    lines = (
        f"the text of {counted(done.bodies, 'record')}, and {counted(done.rejected, 'rejected or unused line')}",
        f"{counted(done.steps, 'step')} of {counted(done.sealed_runs, 'run')}",
        f"{counted(done.runs, 'run')}, from every figure",
    )
    return "\n  ".join(("Would remove:" if done.dry_run else "Removed:", *lines))


def erase(
    *,
    session: Annotated[str | None, Parameter(help="The session's whole id.")] = None,
    ticket: Annotated[str | None, Parameter(help="The ticket, with its outcomes and pull requests.")] = None,
    tenant: Annotated[str | None, Parameter(help="The tenant, with its tickets.")] = None,
    names: Annotated[bool, Parameter(help="Replace its ids, and drop the labels that other runs share too.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    json: Json = False,
    where: Where = HERE,
) -> None:
    """Remove the text of a session, ticket or tenant for good. Its figures stay."""
    flags: dict[Kind, str | None] = {"session": session, "ticket": ticket, "tenant": tenant}
    given = [(kind, name) for kind, name in flags.items() if name is not None]
    if len(given) != 1:
        raise UsageError("give one of --session, --ticket and --tenant")
    [(kind, name)] = given
    if _must_ask("erase", yes, dry_run):
        confirm(_erased(where.call(erasing.erase, erasing.EraseRequest(kind, name, names, dry_run=True))), _GO_ON)
    done = where.call(erasing.erase, erasing.EraseRequest(kind, name, names, dry_run, user_name()))
    if json:
        print_json(done)
        return
    paragraph(_erased(done))
    if done.runs and not names:
        paragraph(
            f"`runs` and `show` still list its ids and shared labels. To remove those too, give --names with --{kind}."
        )
    if done.backups:
        paragraph("These backups still hold the text. Delete them, or erase again after a restore:")
    for backup in done.backups:
        say(f"  {backup.path} ({display.time(backup.at)}{'' if backup.present else '; moved or deleted'})")


def _erased(done: erasing.Erased) -> str:
    verb = "Would erase" if done.dry_run else "Erased"
    others = f" Sealed beside them, with their figures and steps: {counted(done.other_runs, 'other run')}."
    keys = display.one_line(", ".join(done.labels), 200)
    labels = f" Labels whose value no other run has go too: {keys}."
    holds = (
        f" These holds stay in force, under a hash of the erased name: {display.one_line(', '.join(done.holds), 200)}."
    )
    more = (others, done.other_runs), (labels, done.labels), (holds, done.holds)
    return f"{verb} the text of {counted(done.runs, 'run')}. The figures stay." + "".join(s for s, on in more if on)
