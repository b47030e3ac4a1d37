"""What a shipped ticket costs."""

from fleetwatch.metrics.metric import Count, Metric, Ratio, percentiles

# One row for each ticket of a group. A run with no ticket is a row of its own, so that its spend counts.
TICKET_COLUMNS = """
    ticket_id is not null as is_ticket,
    coalesce(bool_or(ships), false) as shipped,
    coalesce(bool_or(ticket_status = 'open') and not bool_or(ticket_status = 'shipped'), false) as still_open,
    sum(cost_usd) as cost_usd,
    sum(case when ticket_status <> 'open' then cost_usd end) as settled_cost_usd,
    case when count(ticket_cost_usd) = count(case when ships then 1 end) then sum(ticket_cost_usd) end as whole_cost,
    case when count(ticket_turns) = count(case when ships then 1 end) then sum(ticket_turns) end as whole_turns
"""

METRICS: list[Metric] = [
    Count(
        "shipped_tickets",
        "Shipped tickets",
        "Tickets that are shipped and not reverted, by the run credited.",
        of="shipped",
        among="is_ticket",
        rows="tickets",
        worse="lower",
        opens="ships",
    ),
    Count(
        "open_tickets",
        "Open tickets",
        "Tickets that await an outcome.",
        of="still_open",
        among="is_ticket",
        rows="tickets",
        opens="ticket_status = 'open'",
    ),
    Ratio(
        "cost_per_shipped_ticket",
        "Cost per shipped ticket",
        "All spend, with failed, pending and unattributed runs, divided by shipped tickets.",
        of="cost_usd",
        per="shipped::integer",
        n_is_divisor=True,
        rows="tickets",
        unit="usd",
        worse="higher",
        opens="true",
    ),
    Ratio(
        "settled_cost_per_shipped_ticket",
        "Settled cost per shipped ticket",
        "Spend on tickets that are no longer open, divided by shipped tickets. Use it for trends and rules.",
        of="settled_cost_usd",
        per="shipped::integer",
        n_is_divisor=True,
        among="is_ticket and not still_open",
        rows="tickets",
        unit="usd",
        worse="higher",
        opens="ticket_status <> 'open'",
    ),
    *percentiles(
        "ticket_cost",
        "Shipped ticket's cost",
        "a shipped ticket's cost, summed over all its runs.",
        of="whole_cost",
        among="shipped",
        rows="tickets",
        unit="usd",
        opens="ticket_status = 'shipped'",
    ),
    *percentiles(
        "ticket_turns",
        "Shipped ticket's turns",
        "a shipped ticket's turns, summed over all its runs.",
        of="whole_turns",
        among="shipped",
        rows="tickets",
        unit="number",
        opens="ticket_status = 'shipped'",
    ),
]
