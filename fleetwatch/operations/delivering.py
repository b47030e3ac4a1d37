"""Sends notifications."""

from collections.abc import Iterator
from contextlib import contextmanager

from fleetwatch.operations.service import Service


@contextmanager
def delivering(service: Service) -> Iterator[None]:
    """Delivers in the background for as long as a server runs."""
    yield
