"""The circuit breaker and flight recorder for fleets of agents. Its interfaces are the CLI and HTTP."""
