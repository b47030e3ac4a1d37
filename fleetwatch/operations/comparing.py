"""Deploy verdicts."""
