"""`serve` and `demo`."""

from fleetwatch.cli.options import HERE, START, Where, app
from fleetwatch.model.errors import UsageError


@app.command(group=START)
def serve(*, host: str = "127.0.0.1", port: int = 4318, where: Where = HERE) -> None:
    """Serve the dashboard and the API, and evaluate the rules.

    Parameters
    ----------
    host
        The address to listen on; by default, loopback.
    port
        The port; by default 4318, and 0 takes a free one.
    """
    if where.url:
        raise UsageError("serve owns a database: give it --db, not --url")
    from fleetwatch.server.app import Server

    Server(where.path, where.config).serve(host, port)
