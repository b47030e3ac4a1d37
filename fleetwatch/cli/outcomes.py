"""`outcomes`."""
