"""Which runs a listing, a metric or a page is about."""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from fleetwatch.model.errors import UsageError


class Filters(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """With none set, every run. An empty text selects the runs that have no such value."""

    since: str | None = None  # an ISO time or an age such as 24h, on a run's start
    until: str | None = None
    agent: str | None = None
    deploy: str | None = None
    tenant: str | None = None
    model: str | None = None
    ticket: str | None = None
    labels: dict[str, str] = {}
    alert: str | None = None
    stop_reason: str | None = None
    behind: str | None = None  # a metric: the runs that it counts


def label_pairs(written: Iterable[str]) -> dict[str, str]:
    labels = {}
    for pair in written:
        key, equals, value = pair.partition("=")
        if not (key.strip() and equals):
            raise UsageError(f"a label is KEY=VALUE, not {pair!r}")
        labels[key.strip()] = value.strip()
    return labels


def filters_from(params: Mapping[str, str], labels: Iterable[str]) -> Filters:
    """From a URL's query, where each label is a `label=KEY=VALUE` of its own."""
    try:
        return msgspec.convert({**params, "labels": label_pairs(labels)}, Filters)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("Object contains unknown field", "unknown parameter")) from None
