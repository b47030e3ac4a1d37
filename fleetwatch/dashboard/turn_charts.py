"""A run's cost, context size and cache reads, turn by turn. Every bar opens onto its step."""

from collections.abc import Mapping
from typing import Any

import altair as alt

from fleetwatch import display
from fleetwatch.dashboard.address import SESSION, Address
from fleetwatch.dashboard.charts import DOLLARS, INK, chart_of, draw, tips
from fleetwatch.dashboard.markup import show
from fleetwatch.dashboard.parts import heading, legend, notice
from fleetwatch.dashboard.theme import AMBER, BLUE, GREY
from fleetwatch.metrics.charts import TurnBar
from fleetwatch.operations.session_page import Session

_COSTS = {"Main agent": BLUE, "Subagents and side calls": AMBER}
_TOKENS = {"Cache read": BLUE, "Cache write": AMBER, "Uncached": GREY}
_MOST_MARKS = 50  # of a kind
_HEIGHT = 190

Rows = list[dict[str, object]]


def cost(session: Session, at: Address) -> None:
    unlisted = session.unlisted_cost_usd and f"{display.money(session.unlisted_cost_usd)} more belongs to no turn"
    unknown = any(bar.cost_usd is None or bar.other_cost_usd is None for bar in session.bars)
    remarks = (_grouping(session, "their sum"), unlisted or None, "unknown costs have no bar" if unknown else None)
    show(heading("Cost per turn", *remarks))
    places = display.money_places(bar.cost_usd for bar in session.bars)
    rows = [
        {**_turns(bar, at), "Part": part, "place": place, "amount": usd, "Amount": display.money(usd, places)}
        for bar in session.bars
        for place, (part, usd) in enumerate(zip(_COSTS, (bar.cost_usd, bar.other_cost_usd), strict=True))
        if usd
    ]
    _stacked(rows, _COSTS, session, DOLLARS, "cost", _marks(session, at, "first_error", "loop_start"))


def context(session: Session, at: Address) -> None:
    show(heading("Context size per turn", "in tokens", _grouping(session, "their largest")))
    rows = [
        {**_turns(bar, at), "Part": part, "place": place, "amount": tokens, "Amount": display.counted(tokens, "token")}
        for bar in session.bars
        for place, (part, tokens) in enumerate(
            zip(_TOKENS, (bar.peak.cache_read_tokens, bar.peak.cache_write_tokens, bar.peak.input_tokens), strict=True)
        )
        if tokens
    ]
    _stacked(rows, _TOKENS, session, "format(datum.value, '~s')", "context size", _marks(session, at, "compaction"))


def cache(session: Session, at: Address) -> None:
    show(heading("Cache reads per turn", "in tokens", _grouping(session, "their least")))
    rows = [
        {
            **_turns(bar, at),
            "Part": "Cache read",
            "place": 0,
            "amount": tokens,
            "Amount": display.counted(tokens, "token"),
        }
        | {"href": at.to(SESSION, step=bar.trough.seq)}
        for bar in session.bars
        if (tokens := bar.trough.cache_read_tokens) is not None
    ]
    _stacked(rows, _TOKENS, session, "format(datum.value, '~s')", "cache reads", _marks(session, at, "cache_break"))


def _marks(session: Session, at: Address, *kinds: str) -> Rows:
    return [
        {
            "turn": mark.turn or 1,
            "Mark": display.words(kind).capitalize(),
            "name": "" if place else display.words(kind),
            "height": -7 - 12 * lane,
            "Step": str(mark.seq),
            "href": at.to(SESSION, step=mark.seq),
        }
        for lane, kind in enumerate(kinds)
        for place, mark in enumerate([mark for mark in session.marks if mark.kind == kind][:_MOST_MARKS])
    ]


def _grouping(session: Session, shown: str) -> str | None:
    size = session.bars[0].last
    return f"a bar is {size} turns: {shown}" if size > 1 else None


def _turns(bar: TurnBar, at: Address) -> dict[str, object]:
    name = f"{bar.first:,}" if bar.first == bar.last else f"{bar.first:,} to {bar.last:,}"
    return {"first": bar.first, "last": bar.last, "Turn": name, "href": at.to(SESSION, step=bar.peak.seq)}


def _stacked(rows: Rows, parts: Mapping[str, str], session: Session, form: str, what: str, marks: Rows) -> None:
    if not rows:
        return show(notice(f"The source does not tell the {what} of its turns."))
    colour = alt.Color("Part:N", scale=alt.Scale(domain=[*parts], range=[*parts.values()]), legend=None)
    turns = alt.Scale(domain=[0.5, session.bars[-1].last + 0.5], nice=False, zero=False)
    bars = (
        chart_of(rows)
        .transform_calculate(left="datum.first - 0.42", right="datum.last + 0.42")
        .transform_stack(stack="amount", groupby=["first"], sort=[alt.SortField("place")], as_=["bottom", "top"])
        .mark_rect()
        .encode(
            x=alt.X("left:Q", title="Turn", scale=turns, axis=alt.Axis(format=",d", tickMinStep=1, grid=False)),
            x2="right:Q",
            y=alt.Y("bottom:Q", title=None, axis=alt.Axis(labelExpr=form, tickCount=4)),
            y2="top:Q",
            color=colour,
            **tips("Turn", "Part", "Amount"),
        )
    )
    layers: list[Any] = [bars]
    if marks:
        marked = chart_of(marks).encode(x=alt.X("turn:Q", title="Turn"), **tips("Mark", "Step"))
        layers += [
            marked.mark_rule(color=INK, strokeWidth=1.5, strokeDash=[4, 3]),
            marked.mark_text(color=INK, fontSize=11, y=alt.ExprRef("datum.height")).encode(text="name:N"),
        ]
    draw(layers, _HEIGHT, f"The {what} of each turn")
    used = {row["Part"] for row in rows}
    return show(legend({part: colour for part, colour in parts.items() if part in used}))
