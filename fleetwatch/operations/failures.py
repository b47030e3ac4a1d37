"""Failures across runs."""
