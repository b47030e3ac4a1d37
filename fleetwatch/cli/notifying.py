"""The test page."""

from fleetwatch.cli.options import HERE, Json, Where
from fleetwatch.cli.output import paragraph, print_json
from fleetwatch.cli.person import user_name
from fleetwatch.operations.rehearsing import Paged, PageRequest, send_test_page


def page(*notifiers: str, resolve: bool = False, json: Json = False, where: Where = HERE) -> int:
    """Send a test page through each notifier. Exits with 1 if any fails.

    Parameters
    ----------
    notifiers
        The names of the notifiers to try; with none, all of them.
    resolve
        Resolve it at once, perhaps before a phone rings. Otherwise a running server does so after 2 minutes.
    """
    replies = where.call(send_test_page, PageRequest(notifiers, resolve, user_name()))
    if json:
        print_json(replies)
    else:
        for paged in replies:
            paragraph(f"{paged.channel} ({paged.kind}): {_how(paged, resolve)}")
    return int(any(paged.error for paged in replies))


def _how(paged: Paged, at_once: bool) -> str:
    if not paged.delivered:
        return f"FAILED: {paged.error}."
    if paged.resolved_at:
        later = f"delivered. The server resolves it at {paged.resolved_at:%H:%M:%S} UTC."
        return "delivered and resolved." if at_once else later
    why = f", but the resolve FAILED: {paged.error}." if paged.error else ". No server runs, so no resolve follows."
    return f"delivered{why} {paged.note or ''}"
