"""The bases of what is stored as JSON with each event."""

from datetime import datetime

from msgspec import Struct


class Stored(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    pass


class Fact(Stored, frozen=True, kw_only=True, tag=True, tag_field="is"):
    id: str | None = None  # the source's own id: a join key, which several records may share
    at: datetime | None = None
    subagent: str | None = None
    worker: str | None = None
