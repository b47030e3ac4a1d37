"""Whose work it is, as the gate and OTLP each spell that."""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

_SPACES = re.compile(r"[ \t\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
_HYPHENS = re.compile(r"[\u2010\u2011]")
_INVISIBLE = re.compile(r"[\xad\u061c\u180e\u200b\u200e\u200f\u202a-\u202c\u2060\u2066-\u2069\ufeff]")


def name(value: object) -> str | None:
    """An empty name is no name: the gate refuses one, and leaving it out only makes more holds apply."""
    return None if value is None else str(value).encode(errors="replace").decode().strip() or None


class Scope(NamedTuple):
    agent: str | None = None
    deploy: str | None = None
    tenant: str | None = None
    ticket: str | None = None
    labels: tuple[tuple[str, str], ...] = ()

    def narrowed(
        self, ticket: object = None, tenant: object = None, labels: Mapping[str, object] | None = None
    ) -> "Scope":
        added = {key: value for k, v in (labels or {}).items() if (key := name(k)) and (value := name(v))}
        merged = tuple(sorted((dict(self.labels) | added).items()))
        return self._replace(ticket=name(ticket) or self.ticket, tenant=name(tenant) or self.tenant, labels=merged)

    @property
    def names(self) -> dict[str, str]:
        return _stated(agent=self.agent, deploy=self.deploy, tenant=self.tenant)

    def as_hold(self) -> dict[str, str]:
        """As a hold's scope spells it."""
        return dict(self.labels) | self.names | _stated(ticket=self.ticket)

    def is_covered_by(self, hold: Mapping[str, str | None]) -> bool:
        """As at the gate: unless it names a different value for one of the hold's keys, in any letter case."""
        named = {_folded(key): _folded(value) for key, value in self.as_hold().items()}
        wanted = ((_folded(key), value and _folded(value)) for key, value in hold.items())
        return all(named.get(key, value) == value for key, value in wanted)

    def query(self) -> list[tuple[str, str]]:
        """The gate has one space of keys, in which a ticket is a label, and it refuses a key given twice."""
        labels = dict(self.labels) | _stated(ticket=self.ticket)
        pairs = (f"{key}={value}" for key, value in labels.items() if key not in self.names and "=" not in key)
        return [*self.names.items(), *(("label", pair) for pair in pairs)]

    def attributes(self) -> dict[str, str]:
        return {
            **{f"fleetwatch.{key}": value for key, value in self.names.items()},
            **({"ticket.id": self.ticket} if self.ticket else {}),
            **{f"fleetwatch.label.{key}": value for key, value in self.labels},
        }


def _folded(name: str) -> str:
    """As the gate compares names, however a space, a hyphen or an accent is written."""
    visible = _HYPHENS.sub("-", _INVISIBLE.sub("", name))
    return unicodedata.normalize("NFC", _SPACES.sub(" ", visible)).strip().casefold()


def _stated(**values: str | None) -> dict[str, str]:
    return {key: value for key, value in values.items() if value}
