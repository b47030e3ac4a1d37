"""The traits of a tool's result. Its record may not say which tool it answers."""

import re

from fleetwatch.ingest.fingerprints import fingerprint
from fleetwatch.ingest.traits.keys import ends, hashed
from fleetwatch.ingest.traits.orders import orders
from fleetwatch.model.runs import ToolStatus
from fleetwatch.model.traits import Answered, Verdict

_EDGE_CHARS, _TAIL_CHARS, _MOST_HASHED = 400, 2500, 200_000
# Every branch follows one digit, which lets the engine skip all other text. Counts and shares are left, as they
# are how a poll shows progress.
_VOLATILE = re.compile(
    r"\d(?:\d{0,5}+(?:\.\d++ ?(?:m?s|secs?|seconds)\b| ?ms\b)|\d?:\d\d:\d\d[.,]?\d*+|\d{3}-\d\d-\d\d|x[\da-f]{6,}+)"
)
_IDS = re.compile(r"(Chunk ID: |/tmp/tmp|/pytest-|\bpid[ =:]+|request.id\W{1,4}|\breq_)[\w-]+")
_NO_SUCH_TOOL = re.compile(
    r"no such tool|(?:unknown|unrecogni[sz]ed|invalid|undefined) tool\b(?! (?:input|arg|param|call|use))"
    r"|(?:tool|function) (?:\S{1,80} )?(?:is |was )?(?:not found|not registered|does not exist|doesn't exist)"
    r"|is not a valid tool|no tool named|unsupported (?:custom tool )?call:|unavailable tool|tool_?not_?found"
    r"|NoSuchTool",
    re.IGNORECASE,
)
_NO_RUNNER = re.compile(
    r"No module named '?(?:pytest|nose|tox)\b|: (?:command )?not found$|can't open file|Missing script|no tests ran"
    r"|error: unrecognized arguments|^Ran 0 tests|No rule to make target|^ERROR: (?:file or directory )?not found",
    re.MULTILINE,
)
_FAILED = re.compile(
    r"(?<![\w.])[1-9]\d*+ (?:failed|failing|failures?\b|errors? (?:in|during) |exceptions)|^(?:--- )?FAIL(?:ED)?\b"
    r"|test result: FAILED|BUILD FAIL|(?:Failures|Errors|Failed): +[1-9]|^not ok |^# fail [1-9]|[Tt]ests? failed\b",
    re.MULTILINE,
)
_PASSED = re.compile(r"\d (?:tests )?pass(?:ed|ing)\b|^OK\b|^ok\s|^PASS\b|test result: ok|BUILD SUCCESS", re.MULTILINE)
_RAISED = re.compile(r"^(?:E +)?[\w.]*(?:Error|Exception)(?::.*)?$", re.MULTILINE)
_FAILURE_LINE = re.compile(r"^(?:FAIL|ERROR|E  |--- FAIL|not ok|[\w.]*(?:Error|Exception)\b).*", re.MULTILINE)
_WRAPPING = re.compile(r"</?(?:output|returncode)>.*|Exit code:? -?\d+|Wall time.*|Output:")


def answered(text: str, status: ToolStatus | None) -> Answered:
    tail = text[-_TAIL_CHARS:]
    verdict = _verdict(tail)
    key = hashed(_steady(text))
    failed = verdict == "failed" or status == "error"
    lines = _FAILURE_LINE.findall(tail) if failed else []
    return Answered(
        key=key,
        chars=len(text),
        verdict=verdict,
        failure=hashed(_without_noise("\n".join(lines))) if lines else key if failed else None,
        error=fingerprint(lines[-1] if lines else _last_line(tail)) if failed else None,
        no_such_tool=_names_no_tool(text[:200], status),
        orders=orders(text) if status != "denied" else [],
    )


def _names_no_tool(head: str, status: ToolStatus | None) -> bool:
    """A command that ran, or a file that was read, may hold the same words."""
    if not (status == "error" or head[:17].lower().startswith(("error", "unknown tool", "unsupported", "tool "))):
        return False
    return not head.startswith(("Exit code", "<returncode>")) and bool(_NO_SUCH_TOOL.search(head))


def _without_noise(text: str) -> str:
    text = _VOLATILE.sub("", text)
    return _IDS.sub(r"\1", text) if "ID: " in text or "/tmp/" in text or "pid" in text or "req" in text else text


def _steady(text: str) -> str:
    """Times and ids stand in a result's first and last lines, so the rest is hashed as it is."""
    if len(text) <= 2 * _EDGE_CHARS:
        return _without_noise(text).strip()
    start = text.rfind("\n", 0, _EDGE_CHARS) + 1
    end = text.find("\n", -_EDGE_CHARS)
    end = end if end > 0 else len(text)
    return _without_noise(text[:start] + text[end:]).strip() + ends(text[start:end], _MOST_HASHED)


def _verdict(tail: str) -> Verdict | None:
    short = len(tail) < 1000
    if ("fail" in tail or "FAIL" in tail or "Fail" in tail or " error" in tail) and _FAILED.search(tail):
        return "failed"
    if short and ("not" in tail or "No " in tail or "test" in tail or "Miss" in tail) and _NO_RUNNER.search(tail):
        return "not_run"
    last = tail[-600:]
    if ("pass" in last or "OK" in last or "ok" in last or "SS" in last) and _PASSED.search(last):
        return "passed"
    return "failed" if "Traceback (most" in tail and _RAISED.search(last) else None


def _last_line(tail: str) -> str:
    lines = [line for line in tail.splitlines() if line.strip()]
    return next((line for line in reversed(lines) if not _WRAPPING.fullmatch(line)), "")
