"""The Failures page's list of the tickets that were hit."""

from fleetwatch import display
from fleetwatch.dashboard.address import FAILURES, RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, link, table, tag
from fleetwatch.dashboard.parts import causes, heading, one_of, pager, stop, switch
from fleetwatch.metrics.requeue import FATES, HitTicket
from fleetwatch.operations import failures
from fleetwatch.operations.failures import RequeueRequest
from fleetwatch.operations.pages import RUNS_A_PAGE
from fleetwatch.operations.service import Service


def section(service: Service, at: Address) -> Content:
    fate, view = one_of(at, "open", FATES, "requeue"), at.view()
    request = RequeueRequest(view=view, fate=fate, limit=RUNS_A_PAGE, page=at.number("page") or 1)
    found = failures.requeue(service, request)
    hit = at.filters() if view.filters.finding or view.filters.fingerprint else at.filters().and_(gap="failed")
    fates = (
        (at.to(FAILURES, open=key, page=None), f"{found.counts.get(key, 0):,} {name}", key == fate)
        for key, name in FATES.items()
    )
    ticketless = link(hit.to(RUNS, ticket=""), display.counted(found.runs_without_ticket, "run"))
    head = (
        (tag("th", name) for name in ("Ticket", "Status", "Last hit (UTC)", "Agent", "Deploy", "Stop", "Cause")),
        (tag("th.number", name) for name in ("Runs hit", "Their cost")),
    )
    return (
        heading("Tickets hit", switch(*fates)),
        tag("p.warn", ticketless, " with no ticket cannot be listed.") if found.runs_without_ticket else None,
        table("requeue", head, (_row(ticket, hit) for ticket in found.tickets)) if found.tickets else None,
        tag("p", pager(found.page, "ticket", at, FAILURES)),
        tag("p.dim", "The CSV holds only the tickets to requeue. A ticket whose change was reverted is among them."),
    )


def _row(ticket: HitTicket, at: Address) -> Html:
    runs = at.to(RUNS, ticket=ticket.ticket_id)
    return tag(
        "tr",
        tag("td.name", link(at.scope().to(SESSION, id=ticket.ticket_id), ticket.ticket_id, title=ticket.ticket_id)),
        tag("td", ticket.status),
        tag("td", link(at.scope().to(SESSION, id=ticket.last_run_id), f"{ticket.last_run_at:%Y-%m-%d %H:%M}")),
        tag("td.name", ticket.agent, title=ticket.agent),
        tag("td.name", ticket.deploy, title=ticket.deploy),
        tag("td", stop(ticket.stop_reason)),
        tag("td.causes", causes(ticket.findings, ticket.error_fingerprint, at)),
        tag("td.number", link(runs, f"{ticket.runs:,}")),
        tag("td.number", link(runs, display.money(ticket.cost_usd))),
    )
