"""The one process: HTTP API, dashboard and background work, on one port."""
