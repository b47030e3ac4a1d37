"""What each real program is asked, and what the scripted model answers. Together they give the true figures."""

import json
from dataclasses import dataclass, field

from agents.programs import Claude, Codex, Gemini, Program
from agents.scripted_model import Reply

SESSION = "<the first prompt's session>"


@dataclass(frozen=True)
class Prompt:
    arguments: list[str]
    replies: list[Reply]
    stop: str = "completed"

    @property
    def figures(self):
        served = [reply for reply in self.replies if not reply.error]
        return {
            "stop_reason": self.stop,
            "turns": sum(reply.role == "turn" for reply in served),
            "tool_calls": sum(reply.calls for reply in served if reply.tool),
            "tool_errors": sum(reply.fails for reply in served),
            "input_tokens": sum(reply.input for reply in served),
            "cache_read_tokens": sum(reply.cached for reply in served),
            "output_tokens": sum(reply.output + reply.thoughts for reply in served),
        }


@dataclass(frozen=True)
class Scenario:
    program: type[Program]
    prompts: list[Prompt]
    settings: dict = field(default_factory=dict)
    incomplete: dict[str, str] = field(default_factory=dict)  # the views that lack tokens, each with the reason


def reply(size, tool=None, arguments=None, **more):
    return Reply(100 * size, 1000 * size, 10 * size, size, tool, arguments, **more)


def script(size, *commands, **more):
    """In Codex's code mode."""
    lines = (f"text((await tools.exec_command({{cmd: {json.dumps(command)}}})).output);" for command in commands)
    return reply(size, "exec", "\n".join(lines), calls=len(commands), **more)


def claude(*replies, more=(), **ending):
    printing = ["--output-format", "stream-json", "--verbose"]
    arguments = ["-p", "Fix it", "--model", "claude-sonnet-4-5", "--allowedTools", "Bash", *printing, *more]
    return Prompt(arguments, list(replies), **ending)


def codex(*replies, more=(), **ending):
    return Prompt(["exec", "--json", *more, "Fix it"], list(replies), **ending)


def gemini(output, *replies, more=("-m", "gemini-2.5-pro"), **ending):
    return Prompt(
        [*more, "--approval-mode", "yolo", "--output-format", output, "-p", "Fix it"], list(replies), **ending
    )


def shell(size, command, **more):
    return reply(size, "run_shell_command", {"command": command}, **more)


PATCH = 'text(await tools.apply_patch("*** Begin Patch\\n*** Add File: a.py\\n+1\\n*** End Patch"));'
ROUTED = json.dumps({"complexity_reasoning": "It is easy.", "complexity_score": 10})
OVERFLOW = {"code": "context_length_exceeded", "message": "Your input exceeds the context window of this model."}
SPAWN = {"task_name": "helper", "message": "Look around", "fork_turns": "none"}

SCENARIOS = {
    "claude": Scenario(
        Claude,
        [claude(reply(1, "Bash", {"command": "ls"}), reply(2, "Bash", {"command": "ls nope"}, fails=True), reply(3))],
    ),
    "codex_code_mode": Scenario(
        Codex,
        [codex(script(1, "ls"), script(2, "pwd", "ls nope", fails=True), reply(3, "exec", PATCH), reply(4))],
        {"service_tier": "fast"},
    ),
    "codex_direct_tools": Scenario(
        Codex, [codex(reply(1, "exec_command", {"cmd": "ls nope"}, fails=True), reply(2), more=["-m", "gpt-5.5"])]
    ),
    "codex_resume_and_fork": Scenario(
        Codex,
        [codex(reply(1)), codex(reply(2), more=["resume", SESSION]), codex(reply(3), more=["fork", SESSION])],
        incomplete={"stream": "a fork's output starts from its parent's total, and does not name the parent"},
    ),
    "codex_compaction": Scenario(
        Codex,
        [codex(script(30, "ls"), reply(31, text="A summary.", role="side"), reply(2))],
        {"model_auto_compact_token_limit": 20000},
    ),
    "codex_subagent": Scenario(
        Codex,
        [
            codex(
                reply(1, "collaboration.spawn_agent", SPAWN, when="Fix it"),
                reply(2, "collaboration.wait_agent", {"timeout_ms": 60000}, when="Fix it"),
                reply(3, when="Fix it"),
                script(4, "ls", role="subagent"),
                reply(5, role="subagent"),
            )
        ],
        incomplete=dict.fromkeys(("stream", "exec"), "its output leaves subagents out"),
    ),
    "codex_overflow": Scenario(
        Codex,
        [codex(script(1, "ls"), Reply(error=OVERFLOW), stop="max_tokens")],
        incomplete=dict.fromkeys(("stream", "exec", "otlp"), "after a failure it prints no usage, and exits at once"),
    ),
    "gemini_stream_then_json": Scenario(
        Gemini,
        [
            gemini("stream-json", shell(1, "ls"), shell(2, "ls nope", fails=True), reply(3)),
            gemini("json", shell(4, "pwd"), reply(5), more=["-m", "gemini-2.5-pro", "--resume", "latest"]),
        ],
    ),
    "gemini_routed_subagent": Scenario(
        Gemini,
        [
            gemini(
                "stream-json",
                reply(1, text=ROUTED, role="side"),
                reply(6, "invoke_agent", {"agent_name": "generalist", "prompt": "Look around"}),
                reply(2, text=ROUTED, role="side"),
                reply(4, "complete_task", {"result": {"response": "Seen."}}, role="subagent"),
                reply(7),
                more=(),
            )
        ],
        incomplete={"log": "a session file leaves out the calls that choose a model"},
    ),
    "gemini_error": Scenario(
        Gemini,
        [gemini("stream-json", shell(1, "ls"), Reply(status=400, error={"code": 400, "message": "No."}), stop="error")],
    ),
}
