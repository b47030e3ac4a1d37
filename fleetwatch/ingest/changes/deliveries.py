"""Joins each commit to its pull request, so that a change counts once, and follows reverts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta

from msgspec.structs import replace

from fleetwatch.ingest.changes import references
from fleetwatch.ingest.changes.references import Pull
from fleetwatch.ingest.changes.sightings import account, latest
from fleetwatch.model.changes import Delivery, Sighting
from fleetwatch.model.times import EARLIEST, LATEST

_REVERT_TITLE = re.compile(r"""(Revert|Reapply) ["'](.*)["'](?: \(#\d+\))?$|revert(?:\(.*?\))?!?:""", re.IGNORECASE)
_NUMBER_AT_END = re.compile(r" \(#\d+\)$")
# A rebase-merge leaves no trace of the pull request, but stamps its commits with the time of the merge.
_SAME_MERGE = timedelta(seconds=30)
_SHORT_SHA = 7

Views = list[Sighting]  # of one change: the pull request first, if it is known


def deliveries(sightings: Iterable[Sighting]) -> list[Delivery]:
    views = _joined(sorted(latest(sightings), key=lambda s: (s.change.kind != "pull", s.change.id)))
    found = {id: _delivery(id, same) for id, same in views.items()}
    index = _Index(views, found)
    targets = {
        id: list(index.targets(found[id], same)) for id, same in views.items() if same[0].change.kind != "ticket"
    }
    _follow_reverts(found, {id: undone for id, undone in targets.items() if undone})
    if len({delivery.repo for delivery in found.values() if delivery.repo}) > 1:
        return [replace(delivery, sole_repo=False) for delivery in found.values()]
    return list(found.values())


def _joined(sightings: list[Sighting]) -> dict[str, Views]:
    views: dict[str, Views] = {}
    by_commit: dict[str, str] = {}
    by_number: dict[int | None, list[Sighting]] = defaultdict(list)
    by_name: dict[str, list[Sighting]] = defaultdict(list)

    def pull_of(commit: Sighting) -> str | None:
        change = commit.change
        if known := by_commit.get((change.commits or [""])[0]):
            return known
        if change.number and change.repo and (id := f"{change.repo}#{change.number}") in views:
            return id
        for pull in by_number.get(change.number, ()):
            if not (change.repo and pull.change.repo) and _bare(pull.change.title) == _bare(change.title):
                return pull.change.id
        if change.number:
            return f"{change.repo}#{change.number}" if change.repo else None
        for pull in (pull for name in _marks(commit) for pull in by_name.get(name, ())):
            merged = pull.change.settled_at if change.repo in (None, pull.change.repo) else None
            if merged and change.settled_at and abs(merged - change.settled_at) <= _SAME_MERGE:
                return pull.change.id
        return None

    for sighting in sightings:
        change, id = sighting.change, sighting.change.id or ""
        if change.kind == "pull":
            by_commit.update(dict.fromkeys(change.commits or (), id))
            by_number[change.number].append(sighting)
            for name in _marks(sighting) if change.state == "merged" else ():
                by_name[name].append(sighting)
        views.setdefault((change.kind == "commit" and pull_of(sighting)) or id, []).append(sighting)
    return views


def _bare(title: str | None) -> str:
    return _NUMBER_AT_END.sub("", title or "")


def _marks(sighting: Sighting) -> list[str]:
    """What a commit may share with its pull request."""
    names = [*_keywords(sighting), *(sighting.change.linked or ()), *_mentions(sighting)]
    return [_bare(sighting.change.title), *(references.name(written).key for written in names)]


def _keywords(sighting: Sighting) -> list[str]:
    if sighting.change.off_default or sighting.change.kind == "ticket":
        return []
    return [*references.closed_by(sighting.change.title or ""), *(sighting.closes or ())]


def _mentions(sighting: Sighting) -> list[str]:
    """The first place that names a ticket: a body often speaks of others too."""
    return sighting.in_branch or sighting.in_title or sighting.in_body or []


def _delivery(id: str, views: Views) -> Delivery:
    first = views[0].change
    # A commit on the main line proves the merge, even where the stored pull request is still open.
    settled = next((view.change for view in views if view.change.state == "merged"), first)
    number = next((view.change.number for view in views if view.change.number), None)
    repo = next((view.change.repo for view in views if view.change.repo), None)
    title = next((view.change.title for view in views if view.change.title), "")
    closes = [name for view in views for name in (*(view.change.linked or ()), *_keywords(view))]
    return Delivery(
        id=id,
        kind=first.kind,
        state=settled.state,
        url=next((view.change.url for view in views if view.change.url), None) or _handle(id, repo, number),
        title=title,
        repo=repo,
        number=number,
        authors=sorted({account(author) for view in views for author in view.change.authors or ()}),
        by_agent=max((view.by_agent for view in views if view.by_agent is not None), default=None),
        made_at=next((view.change.made_at for view in views if view.change.made_at), None),
        settled_at=settled.settled_at,
        closes=list(dict.fromkeys(closes)),
        mentions=next(filter(None, map(_mentions, views)), []),
        off_default=bool(first.off_default and views[0].closes),
        is_revert=first.kind != "ticket" and bool(_REVERT_TITLE.match(title)),
    )


def _handle(id: str, repo: str | None, number: int | None) -> str:
    return f"{repo or ''}#{number}" if number else id


class _Index:
    """Finds what a revert undoes."""

    def __init__(self, views: dict[str, Views], found: dict[str, Delivery]) -> None:
        self._found = found
        self._commits: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._pulls: dict[Pull, list[str]] = defaultdict(list)
        self._titles: dict[tuple[str | None, str], list[Delivery]] = defaultdict(list)
        for id, same in views.items():
            delivery = found[id]
            for sha in (sha for view in same for sha in view.change.commits or ()):
                self._commits[sha[:_SHORT_SHA]].append((sha, id))
            if delivery.number:
                self._pulls[Pull(delivery.repo, delivery.number)].append(id)
            if delivery.state == "merged" and delivery.kind != "ticket":
                self._titles[delivery.repo, _bare(delivery.title)].append(delivery)

    def targets(self, revert: Delivery, views: Views) -> Iterator[str]:
        named = [target for view in views for target in view.reverts or ()]
        ids = {id for target in named for id in self._named(target, revert)}
        if not ids and (quoted := _REVERT_TITLE.match(revert.title)) and quoted[2]:
            ids = set(self._titled(quoted[2] if quoted[1].lower() == "revert" else f'Revert "{quoted[2]}"', revert))
        yield from sorted(ids - {revert.id})

    def _named(self, target: str, revert: Delivery) -> list[str]:
        if "#" not in target and "/" not in target:
            return [id for sha, id in self._commits.get(target[:_SHORT_SHA], ()) if sha.startswith(target)]
        name = references.name(target)
        pull = references.pull(target) or (Pull(name.repo or revert.repo, int(name.key[1:])) if name.is_issue else None)
        if pull is None:
            return []
        if known := self._pulls.get(pull) or (not revert.repo and self._pulls.get(Pull(None, pull.number))):
            return known if len(known) == 1 else []
        if not pull.repo or revert.state != "merged":
            return []
        # It is not stored, but a run may have opened it.
        id = f"{pull.repo}#{pull.number}"
        self._found[id] = Delivery(id=id, kind="pull", state="merged", url=id, repo=pull.repo, number=pull.number)
        return [id]

    def _titled(self, title: str, revert: Delivery) -> list[str]:
        if number := _NUMBER_AT_END.search(title):
            return self._named(number[0].strip(" ()"), revert)
        before = revert.settled_at or LATEST
        same = [d.id for d in self._titles.get((revert.repo, title), ()) if (d.settled_at or EARLIEST) <= before]
        return same if len(same) == 1 else []


def _follow_reverts(found: dict[str, Delivery], targets: dict[str, list[str]]) -> None:
    for id in {*targets, *(id for id, delivery in found.items() if delivery.is_revert)}:
        undoes = _below(id, targets)
        # A revert often repeats the words of what it undoes, and must not ship that ticket anew.
        theirs = {references.name(n).key for other in undoes for n in (*found[other].closes, *found[other].mentions)}
        own = [n for n in found[id].closes if references.name(n).key not in theirs] if undoes else []
        found[id] = replace(found[id], is_revert=True, undoes=undoes, closes=own, mentions=[])
    # The reverts of a change lie deeper than it does, so each one's own fate is known when its turn comes.
    for id in sorted(targets, key=lambda id: (-len(found[id].undoes), id)):
        if (revert := found[id]).state != "merged":
            continue
        for target in (found[other] for other in targets[id]):
            times = (target.turned_at, target.settled_at, revert.settled_at, revert.turned_at)
            found[target.id] = replace(
                target,
                state="merged",  # only what was merged can be reverted
                settled_at=target.settled_at if target.state == "merged" else None,
                undone=target.undone or not revert.undone,
                turned_at=max(filter(None, times)) if revert.settled_at else target.turned_at,
            )


def _below(id: str, targets: dict[str, list[str]]) -> list[str]:
    seen, todo = {id}, [id]
    while todo:
        fresh = set(targets.get(todo.pop(), ())) - seen
        seen |= fresh
        todo += fresh
    return sorted(seen - {id})
