"""`report`."""

import sys

from fleetwatch.cli.options import EVERYTHING, HERE, POSTMORTEM, Json, Where, Which, app
from fleetwatch.cli.output import print_json
from fleetwatch.cli.status_screen import server_of
from fleetwatch.operations import reporting


@app.command(group=POSTMORTEM)
def report(id: str | None = None, /, *, json: Json = False, which: Which = EVERYTHING, where: Where = HERE) -> None:
    """Write a postmortem in Markdown: of a session, of an alert (--alert), or of a window (--since, --until).

    Parameters
    ----------
    id
        A session, a run, a ticket or a pull request, as `show` takes it.
    """
    with where.opened() as access:
        request = reporting.ReportRequest(id=id, filters=which.filters, server=server_of(access))
        written = access.call(reporting.report, request)
    if json:
        print_json(written)
    else:
        sys.stdout.buffer.write(written.markdown.encode())  # UTF-8 in any locale, since it is bound for a file
