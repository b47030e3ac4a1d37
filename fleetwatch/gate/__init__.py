"""Decides whether work may start: holds, probes, claims and the policies that grant them."""
