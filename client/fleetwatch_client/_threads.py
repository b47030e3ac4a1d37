"""The client's background threads."""

import threading
from collections.abc import Callable

from opentelemetry import context


def start(name: str, work: Callable[[], object]) -> None:
    def unobserved() -> None:
        # If the app instruments urllib, each of our requests would make a span, and sending that span another.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True, context.Context()))
        work()

    threading.Thread(target=unobserved, name=f"fleetwatch-{name}", daemon=True).start()
