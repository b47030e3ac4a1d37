"""Model spans, as calls. Two instrumentations may each record one: as parent and child, siblings, or in two traces."""

from collections import defaultdict
from datetime import timedelta

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch.ingest.fold.merging import filled
from fleetwatch.ingest.fold.traces.tree import Node
from fleetwatch.ingest.fold.usage import with_extras
from fleetwatch.model.events import ModelCall

_NO_CALL = ModelCall()
_UNNAMED_WITH_ID = "unnamed"
_CLOCKS_DIFFER = timedelta(milliseconds=5)
# In LangGraph, OpenInference ends a span a while after the provider's, so not every open call is the last few.
_MOST_COMPARED = 200


class Call(Struct, eq=False):
    nodes: list[Node]  # the outermost first

    @property
    def fact(self) -> ModelCall:
        if len(self.nodes) == 1:
            return _stated(self.nodes[0])
        calls = [_stated(node) for node in sorted(self.nodes, key=_trust, reverse=True)]
        best = filled(calls)
        if best.usage:
            views = [call.usage for call in calls if call.usage]
            usage = with_extras(best.usage, views)
            # Only some libraries show thinking tokens. One token more is OpenLLMetry's miscount.
            most = max(view.output or 0 for view in views if view.context == usage.context)
            best = replace(best, usage=replace(usage, output=most) if most > (usage.output or 0) + 1 else usage)
        return best


def _stated(node: Node) -> ModelCall:
    return node.span.call or _NO_CALL


def _trust(node: Node) -> tuple[object, ...]:
    """OpenLLMetry 0.62 counts one output token too many in a stream."""
    usage, library = _stated(node).usage, node.span.library
    knows_cache = usage is not None and usage.cache_read is not None
    miscounts = library == "opentelemetry.instrumentation.anthropic"
    return usage is not None, knows_cache, node.span.from_provider, not miscounts, node.start, node.span.id


def calls(ordered: list[Node]) -> tuple[list[Call], list[Node]]:
    """The calls that were answered, and the spans of those that failed."""
    outermost: dict[Node, Node] = {}
    nests: dict[Node, list[Node]] = defaultdict(list)
    for node in ordered:
        outer = outermost.get(node.parent) if node.parent else None
        if node.span.role == "model":
            outermost[node] = outer = outer or node
            nests[outer].append(node)
        elif outer and node.span.role in (None, "step"):
            outermost[node] = outer
    found, failed = [], []
    for outer, nest in nests.items():
        answered = [node for node in nest if _answered(node)]
        if not answered:
            failed.append(outer)
        elif len(answered) == 1:
            found.append(Call(answered))
        else:
            wrappers = {above for node in answered for above in node.ancestors}
            inner = _paired([Call([node]) for node in answered if node not in wrappers])
            found += [Call(answered)] if len(inner) == 1 else inner
    return _paired(found), failed


def _answered(node: Node) -> bool:
    usage = _stated(node).usage
    return not node.span.failed or bool(usage and (usage.context or usage.output))


def _paired(found: list[Call]) -> list[Call]:
    found.sort(key=lambda call: (call.nodes[0].start, call.nodes[0].span.id))
    kept: list[Call] = []
    open_calls: list[Call] = []
    for call in found:
        first = call.nodes[0]
        began = first.start - _CLOCKS_DIFFER
        open_calls = [other for other in open_calls[-_MOST_COMPARED:] if other.nodes[0].end >= began]
        if twins := [other for other in open_calls if _same(other, call)]:
            min(twins, key=lambda other: abs(other.nodes[0].end - first.end)).nodes += call.nodes
        else:
            kept.append(call)
            open_calls.append(call)
    return kept


def _same(one: Call, other: Call) -> bool:
    """One library records a call once, so equal spans of one library are two calls."""
    shared = {_library(node) for node in one.nodes}.intersection(map(_library, other.nodes))
    if shared - {_UNNAMED_WITH_ID}:
        return False
    a, b = one.fact, other.fact
    first, second = one.nodes[0], other.nodes[0]
    if first.span.trace != second.span.trace and _of_two_owners(first, second, one_id=bool(a.id and a.id == b.id)):
        return False
    if a.id and a.id == b.id:
        return not (a.usage and b.usage) or a.usage.context == b.usage.context or first.parent is second.parent
    if (a.id and b.id) or first.seen[0].event.reading.product != second.seen[0].event.reading.product:
        return False
    if a.usage and b.usage:
        return a.usage.context == b.usage.context and abs((a.usage.output or 0) - (b.usage.output or 0)) <= 1
    return first.parent is not None and first.parent is second.parent and second.end <= first.end + _CLOCKS_DIFFER


def _library(node: Node) -> str:
    """Spans that name none, as printed ones, show that they are of two only where one has a response id."""
    return node.span.library or (_UNNAMED_WITH_ID if _stated(node).id else "")


def _of_two_owners(first: Node, second: Node, *, one_id: bool) -> bool:
    """Two libraries may each have a session of their own, so a shared response id outweighs that."""
    pairs = list(zip(_owner(first), _owner(second), strict=True))
    return any(x and y and x != y for x, y in (pairs[1:] if one_id else pairs))


def _owner(node: Node) -> list[str | None]:
    """Its session, run, ticket, tenant and claim, each from the nearest span that names one."""
    readings = (above.seen[0].event.reading for above in (node, *node.ancestors))
    named = [(r.session, r.run, r.labels.ticket, r.labels.tenant, r.labels.claim) for r in readings]
    return [next(filter(None, values), None) for values in zip(*named, strict=True)]
