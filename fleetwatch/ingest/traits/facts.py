"""Gives a fact of any kind the traits of its text."""

from msgspec.structs import replace

from fleetwatch.ingest.traits.calls import with_traits
from fleetwatch.ingest.traits.words import admits_failure, told
from fleetwatch.model.events import AnyFact, ModelCall, Prompt, Span, ToolCall, Words


def described(fact: AnyFact, given: object, result: str | None) -> AnyFact:
    """None stands for text that the record does not hold."""
    if given is None and result is None:
        return fact
    match fact:
        case ToolCall():
            return with_traits(fact, given, result)
        case ModelCall() | Words() if result and admits_failure(result):
            return replace(fact, admits=True)
        case Prompt() if isinstance(given, str):
            return replace(fact, told=told(given))
        case Span(tool=ToolCall() as tool):
            return replace(fact, tool=with_traits(tool, given, result))
        case Span(role="model", call=ModelCall() as call) if result and admits_failure(result):
            return replace(fact, call=replace(call, admits=True))
    return fact
