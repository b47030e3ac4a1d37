"""Failures across runs, and the review queue."""
