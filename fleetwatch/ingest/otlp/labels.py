"""Whose work an item is, from its own attributes and then its resource's."""

from functools import lru_cache

import msgspec

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.otlp.items import Attributes, Item, text
from fleetwatch.ingest.record import LABEL_CHARS, MOST_LABELS
from fleetwatch.model.events import NO_LABELS, AnyFact, Labels, Reading

_LABEL = "fleetwatch.label."
# Where frameworks put what the app passes as a call's metadata.
_PASSED_ON = ("ai.telemetry.metadata.", "ai.settings.context.", "traceloop.association.properties.")
# A Pydantic AI delegate has a conversation id of its own, and names its caller's.
_SESSION = ("session.id", "pydantic_ai.root_conversation_id", "gen_ai.conversation.id", "sessionId", "session_id")
_TICKET = ("ticket.id", "fleetwatch.ticket", "ticket_id", "ticketId", "ticket")
_OURS = ("fleetwatch.", "ticket")
_TELLING = (*_OURS, *_PASSED_ON, *_SESSION, "metadata")


def reading_of(item: Item, facts: list[AnyFact], *, version_is_deploy: bool = True) -> Reading:
    stated = item.resource
    if own := _telling(tuple(item.attributes)):
        stated = stated | _passed_on(item.attributes, own) | {key: item.attributes[key] for key in own}
    service, version = text(stated, "service.name"), text(stated, "service.version")
    labelled = _has_ours(tuple(stated))
    return Reading(
        facts=facts,
        session=text(stated, *_SESSION),
        run=text(stated, "fleetwatch.run.id") if labelled else None,
        labels=_labels(stated) if labelled else NO_LABELS,
        product=service or "unknown_service",
        version=version if version_is_deploy else None,
    )


@lru_cache(maxsize=256)  # the spans of one library have the same keys
def _telling(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if key.startswith(_TELLING)]


@lru_cache(maxsize=256)
def _has_ours(keys: tuple[str, ...]) -> bool:
    return any(key.startswith(_OURS) for key in keys)


def _passed_on(attributes: Attributes, keys: list[str]) -> Attributes:
    found = {key.removeprefix(p): attributes[key] for key in keys for p in _PASSED_ON if key.startswith(p)}
    return json_object(attributes.get("metadata")) | found


def _labels(stated: Attributes) -> Labels:
    other = sorted((key, value) for key, value in stated.items() if key.startswith(_LABEL) and value not in (None, ""))
    return Labels(
        agent=text(stated, "fleetwatch.agent"),
        deploy=text(stated, "fleetwatch.deploy"),
        tenant=text(stated, "fleetwatch.tenant"),
        ticket=text(stated, *_TICKET),
        claim=text(stated, "fleetwatch.claim.id"),
        other={
            key.removeprefix(_LABEL)[:LABEL_CHARS]: as_text(value)[:LABEL_CHARS] for key, value in other[:MOST_LABELS]
        },
    )


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
