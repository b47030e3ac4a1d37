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
SKIP_TICKET, TRY_LATER = 65, 75  # exit statuses, as those of `fleetwatch-client exec`

fleet = Fleet(agent="coder", deploy=os.environ.get("GIT_SHA"))


async def work(ticket: str, prompt: str, test_command: str) -> int:
    answer = await asyncio.to_thread(fleet.try_claim, ticket, max_budget_usd=MAX_BUDGET_USD)
    if not answer.open:
        print(*answer.reasons, sep="\n", file=sys.stderr)
        return SKIP_TICKET if answer.skip_ticket else TRY_LATER
    with fleet.run(ticket=ticket, max_turns=MAX_TURNS, max_budget_usd=MAX_BUDGET_USD, scope=["src/**"]) as run:
        options = ClaudeAgentOptions(
            max_turns=MAX_TURNS,
            max_budget_usd=MAX_BUDGET_USD,
            permission_mode="acceptEdits",
            cli_path=os.environ.get("CLAUDE_CLI"),
            env=run.env(),  # it hides the worker's token, and adds the calls that the messages leave out
        )
        async for message in query(prompt=prompt, options=options):
            run.observe(message)
            if run.should_stop:
                return 1
        # The tests run the agent's code, so they must not see the worker's token either.
        tests = await asyncio.create_subprocess_shell(test_command, env=os.environ | run.env())
        passed = await tests.wait() == 0
        run.tests(passed=passed)
        # Here a worker pushes its branch, opens a pull request, and calls run.opened(url).
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(work(*sys.argv[1:])))
