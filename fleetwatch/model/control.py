"""The gate, and who moved it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

# Keys are agent, deploy, tenant or a label's name. None stands for the runs that have no such value.
Scope = dict[str, str | None]
ITSELF = "fleetwatch"  # as the `by` of what nobody asked for


class Hold(Struct, kw_only=True):
    """One reason to keep intake shut."""

    id: str
    scope: Scope
    reason: str
    by: str
    at: datetime
    alert_id: str | None = None
    abort: bool = False  # it also asks running work to stop
    probe_at: datetime | None = None  # of the next automatic probe: only a rule's hold for provider errors has one
    back_offs: int = 0  # how often the wait for that probe has doubled
    last_probe: str | None = None  # how its last probe failed


class Resume(Struct, kw_only=True):
    scope: Scope
    reason: str
    by: str
    at: datetime


class Place(Struct, kw_only=True):
    """One ticket that a probe let through."""

    scope: Scope  # as its claim named it, with the ticket if it named one
    at: datetime
    claimed: bool = True  # else the run of a harness that only asks
    old_runs: list[str] = []  # the ticket's runs that were known at the claim
    state: Literal["waiting", "passed", "failed", "freed"] = "waiting"
    run_id: str | None = None
    why: str = ""

    @property
    def ticket(self) -> str | None:
        return self.scope.get("ticket")


class Probe(Struct, kw_only=True):
    """A trial of the holds on one scope."""

    id: str
    scope: Scope
    hold_ids: list[str]
    size: int
    reason: str
    by: str
    at: datetime
    automatic: bool = False
    back_offs: int = 0
    places: list[Place] = []
    ended_at: datetime | None = None


class Progress(Struct, kw_only=True):
    scope: Scope
    size: int
    free: int
    done: int  # the failed ones too
    failed: int

    def __str__(self) -> str:
        return f"{self.done}/{self.size} done, {self.failed} failed"


class GateAnswer(Struct, omit_defaults=True):
    open: bool
    reasons: list[str]
    holds: list[Hold]
    probes: list[Progress] = []


class Ask(Struct, kw_only=True):
    """A harness's question to the gate."""

    at: datetime
    scope: Scope
    open: bool


class IgnoredHold(Struct, kw_only=True):
    """Runs that started although a hold covered them."""

    hold: Hold
    runs: int
    since: datetime
    last_at: datetime
    last_run_id: str


class AuditEntry(Struct, kw_only=True):
    at: datetime
    by: str
    action: str  # such as pause, resume, probe, snooze
    scope: Scope = {}
    reason: str = ""
    alert_id: str | None = None
    detail: str = ""  # what fleetwatch adds to the reason given


def overlap(scope: Scope, other: Scope) -> bool:
    """Neither names a different value for a key of the other."""
    return all(other.get(key, value) == value for key, value in scope.items())


def inside(scope: Scope, wider: Scope) -> bool:
    return wider.items() <= scope.items()
