"""What the rules on spend have to say beyond their verdicts: caps that a resume cannot lift, and stand-in prices."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from fleetwatch import display
from fleetwatch.alerts import thresholds
from fleetwatch.alerts.rules import UNPRICED, active_rules
from fleetwatch.alerts.verdicts import Reading, Verdict, is_cap
from fleetwatch.config import Rule, Settings
from fleetwatch.ingest.prices import STAND_IN
from fleetwatch.metrics import watched
from fleetwatch.metrics.watched import DAY, Watched, Windows, micros
from fleetwatch.model.control import Hold, Scope
from fleetwatch.model.errors import Failure
from fleetwatch.store.database import Database
from fleetwatch.store.store import Store

_GIVE_A_PRICE = "Run `fleetwatch prices --update`, or give it one under [prices], then run `fleetwatch rebuild`"
_GIVE_A_NAME = (
    "Send the model's name with the run's tokens. `codex exec --json` does not print it: "
    "load Codex's rollout too, or turn on its OTLP log events"
)
_MOST_MODELS = 5


def exceeded(store: Store, settings: Settings, now: datetime, holds: Sequence[Hold]) -> dict[str, str]:
    """For each hold whose cap is still exceeded and not snoozed, by its id: that, and the ways out."""
    found, snoozes = {}, store.alerts.snoozes(now)
    for rule in (rule for rule in active_rules(settings) if is_cap(rule) and rule.action == "pause"):
        own = [h for h in holds if h.rule == rule.name and not any(s.covers(rule.name, h.scope) for s in snoozes)]
        breaches = _breaches(store, settings, now, rule) if own else []
        for hold in own:
            if message := next((message for group, message in breaches if group == hold.scope), None):
                snooze = shlex.join(["fleetwatch", "snooze", rule.name, *display.scope_flags(hold.scope)])
                found[hold.id] = (
                    f"The cap {rule.name} is still exceeded for {display.scope(hold.scope)}, so its hold stays. "
                    f"{message}. Raise its `above` in the settings, or snooze it: "
                    f"`{snooze} --for 1h --reason WHY`. "
                    "This resume takes effect then, or when spend falls under the cap."
                )
    return found


def _breaches(store: Store, settings: Settings, now: datetime, rule: Rule) -> list[tuple[Scope, str]]:
    try:
        verdicts = thresholds.verdicts(store.db, rule, Windows(settings, now), (), range(micros(now), micros(now) + 1))
    except Failure:  # the runs cannot be read, so the last word stands
        return [(alert.group, alert.message) for alert in store.alerts.firing() if alert.rule == rule.name]
    return [(group, reading.message) for _, group, reading in verdicts if reading.result == "breached"]


def unpriced(db: Database, runs: Watched) -> Iterator[Verdict]:
    """One for each model whose tokens were counted at the stand-in price in the last day."""
    yield Verdict(UNPRICED, {}, Reading("healthy", "every model has a price"))
    for model, count, usd, first, last in watched.stand_ins(db, runs, micros(runs.now) - DAY, _MOST_MODELS):
        message = (
            f"{model or 'A model with no name'} has no price. Caps and runaway-spend count its tokens at a stand-in "
            f"price of ${STAND_IN.input:g} a million in and ${STAND_IN.output:g} out, which makes "
            f"{display.money(usd)} for {display.counted(count, 'run')} in the last day. "
        ) + (_GIVE_A_PRICE if model else _GIVE_A_NAME)
        yield Verdict(UNPRICED, {}, Reading("breached", message, first - 1, last, usd, 0, count, subject=model or "?"))
