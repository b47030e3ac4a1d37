"""Caps from evidence."""
