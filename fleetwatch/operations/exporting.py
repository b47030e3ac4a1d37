"""Runs as records that `ingest` reads back."""
