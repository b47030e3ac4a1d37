"""A Claude Agent SDK worker. It takes one ticket, if the gate lets it, and reports the run.

pip install ./client claude-agent-sdk
FLEETWATCH_URL=http://127.0.0.1:4318 python examples/claude_agent_worker.py T-7 "Fix the date test" "pytest -q"
"""

import asyncio
import os
import sys

from claude_agent_sdk import ClaudeAgentOptions, query

from fleetwatch_client import Fleet

MAX_TURNS = 30
MAX_BUDGET_USD = 2

fleet = Fleet(agent="coder", deploy=os.environ.get("GIT_SHA"))


async def work(ticket: str, prompt: str, test_command: str) -> int:
    if not await asyncio.to_thread(fleet.claim, ticket):
        return 75
    with fleet.run(ticket=ticket, max_turns=MAX_TURNS, max_budget_usd=MAX_BUDGET_USD, scope=["src/**"]) as run:
        options = ClaudeAgentOptions(
            max_turns=MAX_TURNS,
            max_budget_usd=MAX_BUDGET_USD,
            permission_mode="acceptEdits",
            cli_path=os.environ.get("CLAUDE_CLI"),
            env=run.env(),  # Claude Code's own events add the calls that the messages leave out
        )
        async for message in query(prompt=prompt, options=options):
            run.observe(message)
            if run.should_stop:
                return 1
        tests = await asyncio.create_subprocess_shell(test_command)
        passed = await tests.wait() == 0
        run.tests(passed=passed)
        # Here a worker pushes its branch, opens a pull request, and calls run.opened(url).
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(work(*sys.argv[1:])))
