"""`prices`."""

from fleetwatch import display
from fleetwatch.cli.layout import cut
from fleetwatch.cli.options import HERE, Json, Where
from fleetwatch.cli.output import paragraph, print_json, print_table, say
from fleetwatch.cli.person import user_name
from fleetwatch.ingest.price_table import fetch
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import pricing

_LISTED = 20


def prices(*, update: bool = False, source: str | None = None, json: Json = False, where: Where = HERE) -> None:
    """Show the price table's date and the models with no price, or download the newest table.

    Parameters
    ----------
    update
        Download the table that genai-prices publishes, keep it in the database, and reprice the runs that had no price.
    source
        With --update: the address of a mirror to download from.
    """
    if source is not None and not update:
        raise UsageError("--source is for `prices --update`")
    if update:
        where.require_database()
        report = where.call(pricing.update_prices, pricing.NewPrices(fetch(source), user_name()))
    else:
        report = where.call(pricing.prices, None)
    if json:
        return print_json(report)
    table, lacking = report.table, report.unpriced_models
    if report.repriced_runs is None:
        paragraph(f"Tokens are priced by {table.name}, {display.counted(table.age_days, 'day')} old.")
    else:
        paragraph(f"Tokens are now priced by {table.name}.")
        say(f"Repriced {display.counted(report.repriced_runs, 'run')}.")
    if lacking:
        say()
        rows = [(cut(each.model, 70), f"{each.runs:,}") for each in lacking[:_LISTED]]
        print_table(("Model with no price", "Runs"), rows, numbers_from=1)
        if len(lacking) > _LISTED:
            say(f"and {len(lacking) - _LISTED:,} more")
        say()
    if not update and (table.old or lacking):
        paragraph("`fleetwatch prices --update` downloads the newest table.")
    elif lacking:
        paragraph("Give each of these a price under [prices] in the settings, then run `fleetwatch rebuild`.")
    return None
