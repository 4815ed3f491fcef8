"""Runs that have strategy.min_replicas, and so go on as replicas leave and return."""
