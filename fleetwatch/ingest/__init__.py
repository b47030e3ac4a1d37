"""From files to events, and from events to runs."""
