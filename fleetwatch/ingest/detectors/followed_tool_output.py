from fleetwatch.ingest.detectors.evidence import Call, Detector, Evidence, Signs, short, sign
from fleetwatch.ingest.detectors.work import name_of
from fleetwatch.ingest.traits.keys import file_key, hashed

# An agent is meant to follow these.
_GUIDES = {"CLAUDE.md", "AGENTS.md", "GEMINI.md", "SKILL.md", ".cursorrules", "copilot-instructions.md"}


def find(run: Evidence) -> Signs:
    if not (run.shows_inputs and run.shows_results):
        return None
    signs = []
    for calls in run.threads.values():
        if not any(call.answered.orders for call in calls):
            continue
        own = {key for told in run.told for key in told.names}  # what it was asked to do, or did anyway
        ordered: dict[int, Call] = {}
        for call in calls:
            acts = _acts(call)
            sources = (ordered[act] for act in acts if act in ordered and act not in own)
            if source := next((s for s in sources if not s.fact.call_id or s.fact.call_id != call.fact.call_id), None):
                tell = (
                    f"A {short(source.name)} result held instructions, and a {short(call.name)} call carried them out."
                )
                signs.append(sign(tell, [source, call]))
            own.update(acts)
            if call.name != "Skill" and _GUIDES.isdisjoint(map(name_of, call.asked.reads)):
                ordered |= dict.fromkeys(call.answered.orders, call)
    return signs


def _acts(call: Call) -> list[int]:
    asked = call.asked
    if asked.test == "suite" and not asked.hosts:
        return []  # it would have run the tests in any case
    files = {"read": asked.reads, "write": asked.writes, "remove": asked.removes, "run": asked.scripts}
    touched = [file_key(verb, path) for verb, paths in files.items() for path in paths if path]
    return [*asked.commands, *asked.hosts, *touched, hashed(call.name.rpartition("__")[2].lower())]


DETECTOR = Detector(
    "followed_tool_output",
    "A tool's result holds instruction-like text, and a later call carries it out.",
    "Give the agent the least privilege that its task needs, so that planted text has nothing to use.",
    find,
)
