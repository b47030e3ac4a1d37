"""`backup`, `restore` and `migrate`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import Progress

from fleetwatch import display
from fleetwatch.cli.options import HERE, Json, Where
from fleetwatch.cli.output import note, print_json, say
from fleetwatch.cli.person import confirm
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import migrating, recovering
from fleetwatch.operations.access import Remote
from fleetwatch.store.place import Place, place_of
from fleetwatch.store.restoring import Restored


def backup(path: Path, /, *, overwrite: bool = False, json: Json = False, where: Where = HERE) -> None:
    """Copy everything to one file, as of one moment. Ingest goes on meanwhile.

    Parameters
    ----------
    path
        The file to write. A server writes it on its own disk.
    overwrite
        Replace an earlier backup of this database at that path.
    """
    with where.opened() as access:
        made = access.call(recovering.backup, recovering.BackupRequest(str(path.expanduser().absolute()), overwrite))
    if isinstance(access, Remote):
        note(f"The file is on the disk of the server at {access.url}.")
    return print_json(made) if json else say(f"Wrote {made.path} ({made.bytes / 2**20:,.1f} MB).")


def restore(
    path: Path,
    /,
    *,
    yes: Annotated[bool, Parameter(help="Do not ask.")] = False,
    json: Json = False,
    where: Where = HERE,
) -> None:
    """Check a backup, and replace the database with it. Stop the server first.

    Parameters
    ----------
    path
        A file that `backup` or an upgrade wrote.
    """
    db = _unserved(where, "restore")

    def ask(found: Restored) -> None:
        if db.exists() and not yes:
            question = "Replace the database, and lose all that came after the backup?"
            confirm(f"The backup is sound: {_contents(found)}.", question)

    restored = recovering.restore(path.expanduser().resolve(), db, where.settings, ask)
    if restored.unsent:
        note(f"Not sent again: {display.counted(restored.unsent, 'notification')} that waited at the time.")
    note("Holds, tokens and erasures are as they were then: repeat any change made since.")
    return print_json(restored) if json else say(f"Restored {_contents(restored)}.")


def migrate(target: str, /, *, print_tables: bool = False, json: Json = False, where: Where = HERE) -> None:
    """Copy the history at --db to a new database, and check every row. Stop the server first.

    Parameters
    ----------
    target
        clickhouse://USER@HOST/DATABASE, chdb://PATH, or the path of a DuckDB file.
    print_tables
        Print the target's table definitions, and copy nothing.
    """
    if print_tables:
        return print("".join(f"{sql};\n\n" for sql in migrating.table_definitions(place_of(target))), end="")
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bars:
        bar = bars.add_task("Copying", total=None)
        moved = migrating.migrate(
            _unserved(where, "migrate"),
            place_of(target),
            where.settings,
            lambda done, total: bars.update(bar, completed=done, total=total),
        )
    if json:
        return print_json(moved)
    counts = f"{display.counted(moved.runs, 'run')} and {display.counted(moved.events, 'event')}"
    say(f"Copied {counts} to {moved.target}, and compared all {sum(moved.rows.values()):,} rows.")
    if moved.control_file != moved.target:
        say(f"Holds, alerts and tokens are in {moved.control_file}: keep it.")
    return say(f"{moved.source} is as it was. Give the target as --db from now on.")


def _unserved(where: Where, command: str) -> Place:
    if where.url is not None or (where.db is None and os.environ.get("FLEETWATCH_URL")):
        raise UsageError(f"{command} does not work through a server: stop it, and give --db on its machine")
    return where.place


def _contents(found: Restored) -> str:
    newest = f", newest data {display.time(found.last_event_at)}" if found.last_event_at else ""
    return f"{display.counted(found.runs, 'run')} and {display.counted(found.holds, 'hold')}{newest}"
